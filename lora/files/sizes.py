"""How many bytes a LoRA's file will have, at any choice of ranks.

What is not known until the ranks are chosen, such as the digits of an offset or of an error in the
header, is counted as its longest possible text. So the count is never under the true size.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch

from ..core.layers import Layer, LowRank, Outline
from ..core.spelling import Key, Spelling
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
    written = {name: _written(lora, name, target) for name in lora.layers}
    per_component = {
        name: sum(sum(shape) for _, shape in parts) * dtype.itemsize
        for name, parts in written.items()
    }
    fixed = sum(tensor.numel() * kind.itemsize for tensor, kind in singles.values())
    # Every offset in the header has at most as many digits as the largest file that can result.
    largest = fixed + sum(
        (per_component[name] + 4 * _magnitudes(x)) * x.rank + 4 for name, x in lora.layers.items()
    )
    offsets = 2 * len(str(largest))

    def entry(key_size: int, kind: torch.dtype, shape: tuple[int, ...]) -> int:
        return key_size + _ENTRY + len(CODES[kind]) + offsets + len(repr(shape)) - len(shape) - 1

    overhead, as_it_is, components = {}, {}, set()
    for name, layer in lora.layers.items():
        kernel, magnitude = layer.kernel, layer.magnitude
        rank = layer.rank if name in target.keys else limits.RANK  # fusing may add up ranks
        kind = dtype if rank < 256 and alpha_dtype(255, dtype) == dtype else torch.float32
        plain = shared = 0
        for key, (out, inputs) in written[name]:
            stem = len(key.stem) + 2 if _is_plain(key.stem) else len(encode_json(key.stem))
            alpha = entry(stem + len(".alpha"), kind, (1,)) + kind.itemsize
            plain += entry(stem + len(key.pair.up), dtype, (out, rank, *[1] * len(kernel)))
            plain += entry(stem + len(key.pair.down), dtype, (rank, inputs, *kernel))
            if key.alpha:
                plain += alpha
            elif place := adapter_module(key):
                components.add(place[0])
                plain += _text_size([place[1], place[1], place[1]]) - _text_size(["", ""])
            if magnitude is not None:
                shared += entry(stem + len(".dora_scale"), torch.bfloat16, (*magnitude.shape,))
        shared += 0 if magnitude is None else magnitude.nbytes
        overhead[name] = plain + shared
        if not isinstance(layer, LowRank | Outline):
            whole = alpha + sum(
                entry(stem + len(ending), dtype, (*x.shape,)) + x.numel() * dtype.itemsize
                for ending, x in write_layer(layer, key.pair).items()
            )
            # Split, each piece repeats the factors. Fused, a piece is padded with zeros.
            copies = max(len(written[name]), math.ceil(out / layer.shape[0]))
            as_it_is[name] = shared + copies * whole

    for name, key in single_keys(lora, target).items():
        tensor, kind = singles[name]
        fixed += entry(len(encode_json(key.stem + key.ending)), kind, (*tensor.shape, 1))
    ranks = min(len(lora.layers), max((x.rank for x in lora.layers.values()), default=0))
    fixed += _metadata_size(lora, step or {}) + sum(_adapter_size(x, ranks) for x in components)
    return SizeModel(fixed, overhead, per_component, as_it_is)


def _written(lora: Lora, name: str, target: Spelling) -> list[tuple[Key, Shape]]:
    """The layers of the file that this one becomes, or becomes a part of."""
    layer, family = lora.layers[name], family_of(target)
    if name in target.keys:
        return [(target.keys[name], layer.shape)]
    shapes = {name: layer.shape}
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


def _text_size(value: Any) -> int:
    """Of a value as JSON inside one of the header's texts."""
    return len(json.dumps(json.dumps(value, separators=(",", ":"))))


def _magnitudes(layer: Layer) -> int:
    return 0 if layer.magnitude is None else math.prod(layer.magnitude.shape)


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable() and '"' not in text and "\\" not in text
