"""Running a model with LoRAs whose strengths can change at any time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from ..attachment.attachment import Attachment, attached
from ..attachment.placement import Term, locate
from ..core.arguments import check_loras, weight_list
from ..core.errors import LoraError
from ..core.notes import first_few
from ..core.value import Lora


class AttachedLoras:
    """The LoRAs that `attach` has put on a model."""

    def __init__(
        self, attachment: Attachment, terms: list[list[Term]], left_out: list[str]
    ) -> None:
        self._attachment, self._terms, self.left_out = attachment, terms, left_out
        self._weights = (1.0,) * len(terms)

    @property
    def weights(self) -> Sequence[float]:
        """A strength for each LoRA. Assign new ones, and they hold from the next forward pass."""
        return self._weights

    @weights.setter
    def weights(self, weights: Sequence[float]) -> None:
        weights = weight_list(weights)
        if len(weights) != len(self._terms) or not all(map(math.isfinite, weights)):
            count = len(self._terms)
            raise LoraError(f"each of the {count} LoRAs needs one finite weight, not {weights}")
        pairs = zip(self._terms, weights, strict=True)
        self._attachment.set_gains({term: weight for own, weight in pairs for term in own})
        self._weights = tuple(weights)


@contextmanager
def attach(
    model: nn.Module,
    loras: Sequence[Lora],
    weights: Sequence[float] | None = None,
    *,
    partial: bool = False,
) -> Iterator[AttachedLoras]:
    """Runs a model with these LoRAs inside a `with` block. Afterwards the model is as it was.

    The LoRAs run beside the weights, so a quantised model works too. What cannot do so, such as a
    DoRA or any layer of a compiled model, goes into a copy of its weight.

    Args:
        model: Any module, such as the `unet` or the `transformer` of a diffusers pipeline.
        loras: Any number of LoRAs for it, in any spellings.
        weights: A strength for each LoRA, 1 by default.
        partial: Go on if the model cannot take some layers. Otherwise that is an error.

    Yields:
        An object whose `weights` can be set. Its `left_out` names what `partial` has left out.
    """
    check_loras(loras)
    placements = [locate(model, lora) for lora in loras]
    left_out: list[str] = []

    def leave_out(lora: Lora, names: list[str], cause: str) -> None:
        if names and not partial:
            cause = f"{cause}: {first_few(names)}"
            raise LoraError(cause, file=lora.name, layer=names[0], code="needs_partial")
        left_out.extend(name for name in names if name not in left_out)

    def check_applied(attachment: Attachment) -> None:
        unapplied = set(attachment.unapplied())
        for lora, placement in zip(loras, placements, strict=True):
            names = [term.name for term in placement.terms if term in unapplied]
            leave_out(lora, names, "these can go neither beside their weight nor into it")

    for lora, placement in zip(loras, placements, strict=True):
        leave_out(lora, placement.lacking, "the model has no weight for some layers")
    with attached(model, [term for x in placements for term in x.terms]) as attachment:
        stack = AttachedLoras(attachment, [x.terms for x in placements], left_out)
        stack.weights = stack.weights if weights is None else weights
        check_applied(attachment)
        yield stack
        check_applied(attachment)
