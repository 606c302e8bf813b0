"""Which weight of one checkpoint is which of another, also across a known model's two formats."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...core.accounting import is_setting
from ...core.errors import LoraError
from ...families import encoders, rows
from ...families.model import LayerPart, Model, Target
from .weights import Weights

# Buffers that nothing trains. Programs store them or not, and some merging tools round them.
_BUFFER = re.compile(
    r"(^|\.)(position_ids|token_type_ids|relative_position_index|num_batches_tracked|logit_scale"
    r"|rotary_emb\.inv_freq|attn\.(masked_)?bias|model_sampling\.\w+)$"
)
_UNUSED = "text_projection.weight"  # Some programs add it to a CLIP whose output does not use it.


@dataclass
class Pairing:
    """Every key of the two checkpoints is in `pairs`, in `lone` or in `skipped`."""

    base: Weights
    tuned: Weights
    # By the base's key: the tuned model's key, or the pieces of its weights that make this one.
    pairs: dict[str, str | list[tuple[str, LayerPart]]] = field(default_factory=dict)
    lone: list[tuple[Weights, str]] = field(default_factory=list)  # with the one that has it
    skipped: list[str] = field(default_factory=list)  # the tensors that no LoRA changes
    uncompared: list[tuple[Weights, str]] = field(default_factory=list)  # whole encoders, say

    @classmethod
    def of(cls, base: Weights, tuned: Weights) -> "Pairing":
        """Refuses two models that have under half of their own weights in common."""
        self = cls(base.stored_like(tuned), tuned.stored_like(base))
        shared = {*map(_part_of, base.keys)} & {*map(_part_of, tuned.keys)}
        old, new = (self._compared_keys(x, shared) for x in (self.base, self.tuned))
        if old == new:
            self.pairs = {key: key for key in sorted(old)}
        else:
            self._pair_by_name(old, new)
        own = [sum(not _part_of(key) for key in keys) for keys in (old, new, self.pairs)]
        if not self.pairs or 2 * own[2] < min(own[:2]):
            samples = (min(x.keys - self.pairs.keys(), default="none") for x in (base, tuned))
            raise LoraError(
                "they are different models, or two formats of a model that we do not know: they "
                f"have {len(self.pairs)} weights in common, and others such as "
                + " and ".join(samples),
                file=self.files,
            )
        return self

    @property
    def files(self) -> str:
        return f"{self.base.name} and {self.tuned.name}"

    def tuned_key(self, key: str) -> str:
        """The key of the tuned weight, or of the first of them, that goes with the base's key."""
        pair = self.pairs[key]
        return pair if isinstance(pair, str) else pair[0][0]

    def read_tuned(self, key: str, device: torch.device) -> Tensor:
        """The tuned model's values for a weight of the base, fused or split as the base has it."""
        return self._joined(key, lambda own: self.tuned.read(own, device))

    def tuned_steps(self, key: str, device: torch.device) -> Tensor:
        """The same for the steps of their grid."""
        return self._joined(key, lambda own: self.tuned.steps(own, device))

    def _joined(self, key: str, read: Callable[[str], Tensor]) -> Tensor:
        if isinstance(pieces := self.pairs[key], str):
            return read(pieces)
        taken = [rows.take(read(own), part.placed) for own, part in pieces]
        spans = [part.taken for _, part in pieces]
        return rows.add_rows(taken, spans, sum(map(rows.count, spans)))

    def _compared_keys(self, weights: Weights, parts: set[str]) -> set[str]:
        self.skipped += weights.others
        keys = set()
        for key in weights.keys:
            if is_setting(key) or _BUFFER.search(key):
                self.skipped.append(key)
            elif _part_of(key) in parts:
                keys.add(key)
            else:
                self.uncompared.append((weights, key))
        return keys

    def _pair_by_name(self, old: set[str], new: set[str]) -> None:
        family = self.base.family or self.tuned.family
        models = [replace(x.model, known_family=family) for x in (self.base, self.tuned)]
        used: Counter[str] = Counter()  # how many rows of each tuned weight are paired
        for key in sorted(old):
            if pieces := [*_pieces(key, old, new, *models)]:
                (own, part), height = pieces[0], _height(models[1], pieces[0][0])
                is_whole = len(pieces) == 1 and part.is_whole
                self.pairs[key] = own if is_whole else pieces
                for own, part in pieces:
                    used[own] += height if is_whole else rows.count(part.placed)
        unpaired = [(self.base, key) for key in sorted(old - self.pairs.keys())]
        unpaired += [(self.tuned, k) for k in sorted(new) if used[k] < _height(models[1], k)]
        for weights, key in unpaired:
            is_counter = not key.endswith(".weight") and weights.model.shapes[key] is None
            if is_counter or key in weights.outside or key.endswith(_UNUSED):
                self.skipped.append(key)
            else:
                self.lone.append((weights, key))


def _part_of(key: str) -> str:
    """The text encoder that a key belongs to, or "" for the model itself."""
    return key.split(".")[1] if encoders.is_text_encoder(key) else ""


def _height(model: Model, key: str) -> int:
    return (model.shapes[key.removesuffix(".weight")] or (1,))[0]


def _pieces(
    key: str, old: set[str], new: set[str], base: Model, tuned: Model
) -> Iterator[tuple[str, LayerPart]]:
    """The tuned model's keys that hold the rows of one key of the base."""
    path = key.removesuffix(".weight")
    module = path.removesuffix(".bias") if path.removesuffix(".bias") in base.shapes else path
    ending, shape = path[len(module) :], base.shapes[module] or (1, 1)
    name = base.family.name_of(module, shape)
    if key in new and not name:
        yield key, LayerPart(path, [(0, shape[0])], Target(path))
        return
    parts = tuned.parts(name or module, shape)
    keys = [x.target.path + ending for x in parts]
    keys = [x if x in new else f"{x}.weight" for x in keys]
    # Only a family can say that a key means another weight in the other checkpoint.
    if new.issuperset(keys) and (name or old.isdisjoint(keys)):
        is_whole = len(parts) == 1 and parts[0].is_whole
        if is_whole or all(x.fits(tuned.shapes[x.target.path], shape) for x in parts):
            yield from zip(keys, parts, strict=True)
