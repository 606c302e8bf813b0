"""Where in a checkpoint each tensor of a LoRA goes, or why it cannot go anywhere."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from ...core.accounting import is_setting, leave_out
from ...core.arguments import dora_layers
from ...core.errors import LoraError, in_file
from ...core.layers import factors
from ...core.value import Lora
from ...families import rows
from ...families.model import Placed, match, placed
from ...files.checkpoints import Weights
from ...files.checkpoints.weights import Place
from ...spectral.changes import Term, as_matrix

TensorShape = tuple[int, ...]


@dataclass
class Placement:
    """The terms of the LoRAs that were added so far, by the key of the tensor that they change."""

    base: Weights
    partial: bool
    terms: dict[str, list[Term]] = field(default_factory=dict)
    shapes: dict[str, TensorShape] = field(default_factory=dict)  # of new and of resized tensors
    loras: list[Lora] = field(default_factory=list)  # under the checkpoint's names
    accounted: set[str] = field(default_factory=set)

    def add(self, lora: Lora, weight: float, dora_strengths: Sequence[float] = ()) -> None:
        """Places all of a LoRA. What has no place is an error, or is left out if `partial`.

        A DoRA's layer cannot be scaled beforehand, so each may have a strength here, in order.
        """
        with in_file(lora.name):
            base = self.base.as_seen_by(lora)
            lora = match(lora, base.model)
            doras = dora_layers(lora) if dora_strengths else []
            strengths = dict(zip(doras, dora_strengths, strict=True))
            lora = replace(lora, vectors=rows.fuse_biases(lora.vectors, base.family))
            parts, causes = placed(lora, base.model)
        if causes:  # A packed weight has another name, so it only seems to be missing.
            with in_file(base.name):
                base.quantisation.check_readable_names()
        causes |= self.base.may_be_transposed(lora)

        terms: list[tuple[str, str, Term]] = []
        shapes, resizing = dict(self.shapes), {}
        # A tensor gets its new shape before any layer is held to that shape.
        for part in sorted(parts, key=lambda part: not part.resizes):
            key, place = _key_and_place(part, base)
            if shape := self._new_shape(lora, part, place, weight):
                shapes[key], resizing[part.name] = shape, key
            term = _term(part, weight * strengths.get(part.name, 1), place, shapes.get(key), base)
            if isinstance(term, str):
                causes.setdefault(part.name, term)
            else:
                terms.append((part.name, key, term))

        # These are no change by themselves: a loader's settings, a layer's new shape, and zeros.
        silent = {x for x in lora.carried if is_setting(x) or _resized_layer(x) in lora.layers}
        silent |= {name for name, vector in lora.vectors.items() if not vector.float().any()}
        causes = {name: cause for name, cause in causes.items() if name not in silent}
        self.loras.append(leave_out(lora, causes, self.partial, weight))
        self.accounted |= silent
        self.shapes |= {key: shapes[key] for name, key in resizing.items() if name not in causes}
        for name, key, term in sorted(terms, key=lambda item: item[2].replaces):
            if name not in causes:
                self.terms.setdefault(key, []).append(term)
                self.accounted.add(name)

    def _new_shape(self, lora: Lora, part: Placed, place: Place, weight: float) -> TensorShape:
        """The shape that this part gives to its tensor; empty if that stays as it is."""
        old = _stored_shape(place, self.base)
        if not part.resizes or place.part:
            return ()
        if old is None:  # A new head has no old values that a weight could mix it with.
            return tuple(lora.carried[part.name].shape) if weight == 1 else ()
        (height, width), window = part.layer.shape, old[2:]
        shape = (height, width // math.prod(window), *window)[: len(old)]
        grows = all(a >= b for a, b in zip(shape, old, strict=True))
        has_other_tokens = part.replaces and shape[1:] == old[1:]
        is_allowed = has_other_tokens if part.replaces else grows
        return shape if is_allowed and shape != old else ()


def _stored_shape(place: Place, base: Weights) -> TensorShape | None:
    """None if there is no such tensor. It refuses one that we cannot compute with."""
    if place.key not in base.slots:
        return None
    with in_file(base.name):
        base.check_readable(place.key)
        return base.quantisation.shape_of(place.key)


def _resized_layer(name: str) -> str | None:
    return name.removesuffix(".reshape_weight") if name.endswith(".reshape_weight") else None


def _key_and_place(part: Placed, base: Weights) -> tuple[str, Place]:
    """The key of the tensor that the part changes, and where its old values are stored."""
    path = part.target.path
    for name in (f"{path}.weight", path):
        if place := base.places.get(name):
            is_tied_head = base.tie and name.endswith("lm_head.weight")
            return base.tie.head if base.tie and is_tied_head else place.key, place
    if not part.resizes:
        raise LoraError(f"in {base.name}, {path} is no weight", layer=part.name)
    key = path if path.endswith(".bias") else f"{path}.weight"
    return key, Place(key)


def _term(
    part: Placed, weight: float, place: Place, shape: TensorShape | None, base: Weights
) -> Term | str:
    """A part at its tensor, which may have a new `shape`. If it does not fit, the cause."""
    layer, old = part.layer, _stored_shape(place, base)
    cause = f"{base.name} has no such weight, so it can only be added at a weight of 1"
    for candidate in (x for x in (old, shape) if x is not None):
        stored = place.view(torch.empty(candidate, device="meta"))
        height, width = as_matrix(stored).shape
        spans = part.target.rows or [(0, height)]
        channels = layer.shape[0], *stored.shape[1:2]  # A DoRA has a magnitude for one of these.
        magnitude_fits = layer.magnitude is None or layer.magnitude.numel() in channels
        if (rows.count(spans), width) == layer.shape and max(spans)[1] <= height and magnitude_fits:
            if max(spans)[1] > (shape or (height,))[0]:
                return f"another LoRA leaves only {(shape or ())[0]} of its {height} rows"
            return Term(layer, weight, place, spans, part.replaces, part.stage)
        sizes = "it is {}×{} where {} has {}×{}".format(*layer.shape, base.name, height, width)
        cause = f"{sizes}: it was made for another model"
        if (known := base.quantisation.format_of(place.key)) and known.may_be_padded:
            cause += f", or {known.name} has padded the weight, which needs the float model"
    return cause


def shares_one_change(first: list[Term], second: list[Term]) -> bool:
    """Whether two weights get the same terms, as PEFT's `ensure_weight_tying` gives them."""

    def same(a: Term, b: Term) -> bool:
        x, y = ([*factors(term.layer), term.layer.magnitude] for term in (a, b))
        alike = (a.weight, a.replaces, a.layer.scale) == (b.weight, b.replaces, b.layer.scale)
        return alike and len(x) == len(y) and all(map(_equal, x, y))

    return len(first) == len(second) and all(map(same, first, second))


def _equal(a: torch.Tensor | None, b: torch.Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and a.float().equal(b.float()))
