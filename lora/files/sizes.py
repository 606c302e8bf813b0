"""How many bytes a LoRA's file will have, at any choice of ranks.

What is not known until the ranks are chosen, such as the digits of an offset or of an error in the
header, is counted as its longest possible text. So the count is never under the true size.
"""

import json
import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from ..core.layers import Layer, LowRank, Outline
from ..core.spelling import Key, Pair, Spelling
from ..core.value import Lora
from ..families import fusion, rows
from ..families.dialects import layer_key, single_keys, target_spelling
from ..families.family import Shape
from ..families.stems import family_of
from . import limits, peft
from .encoding import alpha_dtype, vector_dtype
from .header import CODES, encode_header, encode_json
from .kinds import write_layer
from .metadata import (
    NETWORK_ARGUMENTS,
    RANK_FIELDS,
    RECIPE_FIELD,
    adapter_module,
    json_object,
    recipe_text,
)
from .writer import HASH_FIELDS, LEGACY_HASH_FIELD

_LONGEST_FLOAT = 1.2345678901234567e-100
_LONGEST_LIMITS = {"rank": 2**63, "max_error": _LONGEST_FLOAT, "error": _LONGEST_FLOAT}
_LONGEST_SAVE = {"command": "save", "dtype": "fp8_e5m2", "error": _LONGEST_FLOAT}
_ENTRY = len(',:{"dtype":"","shape":[],"data_offsets":[,]}')

_Written = list[tuple[Key, Shape]]  # the layers of a file that one layer of a LoRA becomes


class SizeModel(NamedTuple):
    """A file has at most `fixed`, plus `overhead + rank × per_component` for each layer in it."""

    fixed: int
    overhead: dict[str, int]
    per_component: dict[str, int]
    as_it_is: dict[str, int]  # all the bytes of a layer that is no LowRank, if it keeps its kind


def size_model(
    lora: Lora,
    *,
    layers: Mapping[str, Layer | Outline] | None = None,
    step: Mapping[str, object] | None = None,
    dtype: torch.dtype | None = None,
    dialect: str | None = None,
) -> SizeModel:
    """For the LoRA's layers written as LowRank, each at its present rank at most.

    `layers` take the place of its own. `step` is the cut that will join its recipe.
    """
    if layers is not None:  # only their names, sizes and kinds are looked at
        lora = replace(lora, layers=cast(Mapping[str, Layer], layers))
    target = target_spelling(lora, dialect)
    singles = {name: (x, vector_dtype(lora, dtype)) for name, x in lora.vectors.items()}
    singles |= {name: (x, x.dtype) for name, x in lora.carried.items()}
    dtype = dtype or lora.dtype

    # The values come first, since the length of an offset in the header follows from them.
    written = {name: _written(lora, name, target) for name in lora.layers}
    ranks = {name: layer.rank for name, layer in lora.layers.items()}
    fixed = sum(tensor.numel() * kind.itemsize for tensor, kind in singles.values())
    per_component, largest = {}, fixed
    for name, layer in lora.layers.items():
        per_component[name] = sum([sum(shape) for _, shape in written[name]]) * dtype.itemsize
        largest += (per_component[name] + 4 * _magnitudes(layer)) * ranks[name] + 4
    header = _Header(dtype, len(str(largest)))

    overhead, as_it_is = {}, {}
    for name, layer in lora.layers.items():
        rank = ranks[name] if name in target.keys else limits.RANK  # fusing may add up ranks
        magnitude = header.magnitude(layer, written[name])
        overhead[name] = magnitude + header.plain_factors(written[name], rank, layer.kernel)
        if not isinstance(layer, LowRank | Outline):
            as_it_is[name] = magnitude + header.own_kind(layer, written[name], rank)

    for name, key in single_keys(lora, target).items():
        tensor, kind = singles[name]
        fixed += header.entry(len(encode_json(key.stem + key.ending)), kind, (*tensor.shape, 1))
    distinct_ranks = min(len(ranks), max(ranks.values(), default=0))
    fixed += sum(_adapter_size(component, distinct_ranks) for component in header.components)
    return SizeModel(fixed + _metadata_size(lora, step or {}), overhead, per_component, as_it_is)


class _Header:
    """Counts the bytes of a header's entries, for a file whose factors have one dtype."""

    def __init__(self, dtype: torch.dtype, offset_digits: int) -> None:
        self._dtype, self._offset_digits = dtype, offset_digits
        self._low_alpha = alpha_dtype(255, dtype)
        self._pairs: dict[Hashable, int] = {}  # most layers share their shape with many others
        self.components: set[str] = set()  # those seen that need PEFT's fields in the metadata

    def entry(self, key_size: int, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
        """Of one tensor, whose key has this size in quotes."""
        numbers = len(repr(shape)) - len(shape) - 1  # the sizes, with commas between them
        return key_size + _ENTRY + len(CODES[dtype]) + 2 * self._offset_digits + numbers

    def plain_factors(self, written: _Written, rank: int, kernel: tuple[int, ...]) -> int:
        """Of a layer's factors and what states their scale, without the factors' values."""
        size = 0
        for key, shape in written:
            like = key.pair, key.alpha, shape, rank, kernel
            if like not in self._pairs:
                self._pairs[like] = self._without_stems(*like)
            size += self._pairs[like] + (3 if key.alpha else 2) * _quoted_size(key.stem)
            if not key.alpha and (place := adapter_module(key)):
                component, module = place
                self.components.add(component)
                size += _listing_size(module)
        return size

    def own_kind(self, layer: Layer, written: _Written, rank: int) -> int:
        """Of a layer that is no LowRank, with its values."""
        key, (height, _) = written[-1]
        stem, dtype = _quoted_size(key.stem), self._dtype
        tensors = sum(
            self.entry(stem + len(ending), dtype, (*x.shape,)) + x.numel() * dtype.itemsize
            for ending, x in write_layer(layer, key.pair).items()
        )
        # Split, each piece repeats the factors. Fused, a piece is padded with zeros.
        copies = max(len(written), math.ceil(height / layer.shape[0]))
        return copies * (tensors + stem + self._alpha(rank))

    def magnitude(self, layer: Layer, written: _Written) -> int:
        """Of a DoRA's magnitude, with its values."""
        if layer.magnitude is None:
            return 0
        entry = self.entry(len(".dora_scale"), torch.bfloat16, (*layer.magnitude.shape,))
        return layer.magnitude.nbytes + sum(entry + _quoted_size(key.stem) for key, _ in written)

    def _without_stems(
        self, pair: Pair, alpha: bool, shape: Shape, rank: int, kernel: tuple[int, ...]
    ) -> int:
        up = self.entry(len(pair.up), self._dtype, (shape[0], rank, *[1] * len(kernel)))
        down = self.entry(len(pair.down), self._dtype, (rank, shape[1], *kernel))
        return up + down + (self._alpha(rank) if alpha else 0)

    def _alpha(self, rank: int) -> int:
        """With its value, and without its stem."""
        dtype = self._low_alpha if rank < 256 else torch.float32
        return self.entry(len(".alpha"), dtype, (1,)) + dtype.itemsize


def _written(lora: Lora, name: str, target: Spelling) -> _Written:
    """The layers of the file that this one becomes, or becomes a part of."""
    layer = lora.layers[name]
    if name in target.keys:
        return [(target.keys[name], layer.shape)]
    shapes, family = {name: layer.shape}, family_of(target)
    if family and name in family.paths:
        if target.style.diffusers:
            pieces = fusion.pieces_of(name, layer.shape, family).items()
            shapes = {piece: (rows.count(x), layer.shape[1]) for piece, x in pieces} or shapes
        elif ":" in name:
            height = fusion.fused_height(name, layer.shape, family)
            shapes = {name: (height or layer.shape[0], layer.shape[1])}
    return [
        (target.keys.get(x) or layer_key(lora, x, target), shape) for x, shape in shapes.items()
    ]


def _metadata_size(lora: Lora, step: Mapping[str, object]) -> int:
    recipe = replace(lora, recipe=(*lora.recipe, {**step, **_LONGEST_LIMITS}, _LONGEST_SAVE))
    metadata = {"format": "pt", **lora.metadata, RECIPE_FIELD: recipe_text(recipe)}
    metadata.pop(peft.HEADER_FIELD, None)
    longest = dict.fromkeys(RANK_FIELDS, "Dynamic")
    longest |= dict.fromkeys(HASH_FIELDS, "0x" + "0" * 64) | {LEGACY_HASH_FIELD: "0" * 8}
    rewritten = dict.fromkeys(("conv_dim", "conv_alpha", "algo"), "Dynamic")
    arguments = {**json_object(metadata.get(NETWORK_ARGUMENTS)), **rewritten}
    longest[NETWORK_ARGUMENTS] = json.dumps(arguments)
    for field in longest.keys() & metadata.keys():
        metadata[field] = max(metadata[field], longest[field], key=lambda x: len(encode_json(x)))
    return len(encode_header({}, metadata)) + 7  # the header is padded to a multiple of 8


def _adapter_size(component: str, ranks: int) -> int:
    """Of PEFT's fields in the header for one component, with this many distinct ranks."""
    config = peft.unit_scale_config({"": limits.RANK})
    fields = {f"{component}.{field}": value for field, value in config.items()}
    pattern = _text_size({"": limits.RANK}) - _text_size({}) + len(",")  # of ranks, or of alphas
    return _text_size({peft.HEADER_FIELD: fields}) + 2 * ranks * pattern


def _listing_size(module: str) -> int:
    """Of a module's name in PEFT's fields: among the targets, and in both patterns."""
    if _is_plain(module):
        return 3 * len(module) + len(r",\"\"")
    return _text_size([module] * 3) - _text_size(["", ""])


def _text_size(value: Any) -> int:
    """Of a value as JSON inside one of the header's texts."""
    return len(json.dumps(json.dumps(value, separators=(",", ":"))))


def _magnitudes(layer: Layer) -> int:
    return 0 if layer.magnitude is None else math.prod(layer.magnitude.shape)


def _quoted_size(text: str) -> int:
    return len(text) + 2 if _is_plain(text) else len(encode_json(text))


def _is_plain(text: str) -> bool:
    """Whether JSON holds it with no escapes."""
    return text.isascii() and text.isprintable() and '"' not in text and "\\" not in text
