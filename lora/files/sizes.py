"""How many bytes a LoRA's file will have, at any choice of ranks."""

import json
import math
from typing import NamedTuple

import torch

from ..core.layers import Layer, LowRank
from ..core.spelling import Key, Spelling
from ..core.value import Lora
from ..families import fusion
from ..families.dialects import layer_key, single_keys, target_spelling
from ..families.family import Shape
from ..families.stems import family_of
from . import peft
from .encoding import alpha_dtype, vector_dtype
from .header import CODES, encode_header, encode_json
from .kinds import write_layer
from .metadata import NETWORK_ARGUMENTS, RANK_FIELDS, RECIPE_FIELD, adapter_module, recipe_text
from .writer import HASH_FIELDS, LEGACY_HASH_FIELD

_NEXT_STEPS = 384  # of the recipe: the cut that is being planned, and the save
_ADAPTER_FIELDS = 320  # of one component's lora_adapter_metadata, less its modules
_ADAPTER_RANK = 18  # and for each distinct rank
_ENTRY = len(',:{"dtype":"","shape":[],"data_offsets":[,]}')


class SizeModel(NamedTuple):
    """A file has at most `fixed`, plus `overhead + rank × per_component` for each layer in it."""

    fixed: int
    overhead: dict[str, int]
    per_component: dict[str, int]
    as_it_is: dict[str, int]  # all the bytes of a layer that is no LowRank, if it keeps its kind


def size_model(
    lora: Lora, *, dtype: torch.dtype | None = None, dialect: str | None = None
) -> SizeModel:
    """For the LoRA's layers written as LowRank, each at its present rank at most."""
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
        # Fusing adds up the ranks of up to four layers.
        rank = layer.rank if name in target.keys else 10 * layer.rank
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
                plain += 3 * (len(json.dumps(json.dumps(place[1]))) - 4) + 3
            if magnitude is not None:
                shared += entry(stem + len(".dora_scale"), torch.bfloat16, (*magnitude.shape,))
        shared += 0 if magnitude is None else magnitude.nbytes
        overhead[name] = plain + shared
        if not isinstance(layer, LowRank):
            whole = alpha + sum(
                entry(stem + len(ending), dtype, (*x.shape,)) + x.numel() * dtype.itemsize
                for ending, x in write_layer(layer, key.pair).items()
            )
            # Fused, a piece is padded with zeros to at most seven times its height.
            copies = 7 if ":" in name and name not in target.keys else len(written[name])
            as_it_is[name] = shared + copies * whole

    for name, key in single_keys(lora, target).items():
        tensor, kind = singles[name]
        fixed += entry(len(encode_json(key.stem + key.ending)), kind, (*tensor.shape, 1))
    ranks = min(len(lora.layers), max((x.rank for x in lora.layers.values()), default=0))
    fixed += _metadata_size(lora) + (_ADAPTER_FIELDS + _ADAPTER_RANK * ranks) * len(components)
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
            parts = {piece: sum(b - a for a, b in spans) for piece, spans in pieces}
            shapes = {piece: (rows, layer.shape[1]) for piece, rows in parts.items()} or shapes
        elif ":" in name:
            height = fusion.fused_height(name, layer.shape, family)
            shapes = {name: (height or layer.shape[0], layer.shape[1])}
    return [
        (target.keys.get(x) or layer_key(lora, x, target), shape) for x, shape in shapes.items()
    ]


def _metadata_size(lora: Lora) -> int:
    longest = dict.fromkeys(RANK_FIELDS, "Dynamic")
    longest |= dict.fromkeys(HASH_FIELDS, "0" * 66) | {LEGACY_HASH_FIELD: "0" * 8}
    metadata = {"format": "pt", **lora.metadata, RECIPE_FIELD: recipe_text(lora)}
    metadata.pop(peft.HEADER_FIELD, None)
    for field in longest.keys() & metadata.keys():
        metadata[field] = max(metadata[field], longest[field], key=len)
    # Written anew, the arguments may gain a space after each separator, and a longer rank or two.
    arguments = metadata.get(NETWORK_ARGUMENTS, "")
    growth = arguments.count(",") + arguments.count(":") + 48 * bool(arguments)
    return len(encode_header({}, metadata)) + growth + _NEXT_STEPS


def _magnitudes(layer: Layer) -> int:
    return 0 if layer.magnitude is None else math.prod(layer.magnitude.shape)


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable() and '"' not in text and "\\" not in text
