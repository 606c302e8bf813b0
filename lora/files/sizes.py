"""An upper bound on the size of a LoRA's file, before its ranks are chosen.

The bytes of the tensors are exact. For the header, we measure the real metadata and one real entry
with the longest numbers, and add some room for what is not known yet.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..core.layers import Layer, LayerOutline, LowRank
from ..core.spelling import Key, Style
from ..core.value import Lora
from ..families import rows
from ..families.dialects import new_key, target_keys
from ..families.family import family_of
from .encoding import vector_dtype
from .header import TensorEntry, encode_header
from .kinds import write_layer
from .metadata import NETWORK_ARGUMENTS, RANK_FIELDS, adapter_module, true_metadata
from .peft_folder import as_pattern
from .safetensors import CODES, file_size

_RECIPE_ROOM = 200  # for the limits and errors of the last steps in the recipe
_RANK_ROOM = 8  # for each rank in the metadata, which may become "Dynamic"
_COMPONENT_ROOM = 300  # for PEFT's settings of one component, without the names of its modules
_MODULE_ROOM = 9  # for a module's rank and alpha in those settings


class SizeModel(NamedTuple):
    """A file has at most `fixed` bytes, plus `overhead + rank × per_component` for each layer."""

    fixed: int
    overhead: dict[str, int]
    per_component: dict[str, int]
    as_it_is: dict[str, int]  # all the bytes of a LoHa, LoKr or dense layer that keeps its kind


def size_model(
    lora: Lora,
    *,
    layers: Mapping[str, Layer | LayerOutline] | None = None,
    step: Mapping[str, object] | None = None,
    dtype: torch.dtype | None = None,
) -> SizeModel:
    """The bound for any ranks up to the present ones, with `step` added to the recipe.

    `layers` replace the LoRA's own. Only their names, shapes and kinds are used.
    """
    outlines: Any = lora.layers if layers is None else layers
    lora = replace(lora, layers=outlines, recipe=(*lora.recipe, step or {}))
    own, stored_as = (lora.spelling.style, lora.spelling.keys), dtype or lora.dtype
    style, keys = own if lora.spelling.loader == "diffusers" else target_keys(lora, None)
    fixed = sum(x.numel() for x in lora.vectors.values()) * vector_dtype(lora, dtype).itemsize
    fixed += sum(x.nbytes for x in lora.carried.values())
    entry = _longest_entry(lora, stored_as, fixed, regrouped=not lora.layers.keys() <= keys.keys())

    overhead, per_component, as_it_is = (dict.fromkeys(lora.layers, 0) for _ in range(3))
    components = set()
    for name, layer in lora.layers.items():
        height, width = layer.shape
        for key, out in [(keys[name], height)] if name in keys else _regrouped(lora, name, style):
            tensor = entry + len(json.dumps(key.stem))  # in the header, without ending and shape
            shape = len(f"{max(out, width)},{layer.rank}") + sum(len(f",{n}") for n in layer.kernel)
            alpha, extra = tensor + len(".alpha") + 4, 0
            if layer.magnitude is not None:
                extra += tensor + shape + len(".dora_scale") + layer.magnitude.nbytes
            if place := adapter_module(key):  # PEFT's settings name the module three times.
                components.add(place[0])
                extra += 3 * len(json.dumps(json.dumps(as_pattern(place[1])))) + _MODULE_ROOM
            overhead[name] += 2 * (tensor + shape) + len("".join(key.pair))
            overhead[name] += extra + alpha if key.alpha else extra
            per_component[name] += (out + width) * stored_as.itemsize
            if not isinstance(layer, LowRank | LayerOutline):
                parts = write_layer(layer, key.pair).items()
                size = sum(
                    tensor + shape + len(k) + x.numel() * stored_as.itemsize for k, x in parts
                )
                # A slice that is fused gets rows of zeros, up to the height of the whole weight.
                as_it_is[name] += (size + alpha + extra) * math.ceil(out / height)

    for name, single in (*lora.vectors.items(), *lora.carried.items()):
        key = keys.get(name) or new_key(lora, name, style)
        fixed += entry + len(json.dumps([key.stem, key.ending, single.shape]))
    metadata = true_metadata(replace(lora, layers={}, vectors={}), folder=False)
    ranks = len(metadata.keys() & RANK_FIELDS) + 8 * (NETWORK_ARGUMENTS in metadata)
    fixed += file_size({}, metadata) + _RECIPE_ROOM + _RANK_ROOM * ranks
    return SizeModel(fixed + _COMPONENT_ROOM * len(components), overhead, per_component, as_it_is)


def size_as_it_is(lora: Lora) -> int:
    """The bound for the LoRA's present ranks."""
    model = size_model(lora)
    return model.fixed + sum(
        model.as_it_is[name] or model.overhead[name] + layer.rank * model.per_component[name]
        for name, layer in lora.layers.items()
    )


def _longest_entry(lora: Lora, dtype: torch.dtype, other_bytes: int, regrouped: bool) -> int:
    """The most bytes of a tensor's entry in the header, without its key and its shape."""
    # Four more components for each layer leave room for alphas and magnitudes.
    values = sum(sum(layer.shape) * (layer.rank + 4) for layer in lora.layers.values())
    offset = other_bytes + values * dtype.itemsize
    offset *= 10 if regrouped else 1  # Splitting or fusing can make layers a few times larger.
    # A header is padded to a multiple of 8 bytes, so we measure 8 entries.
    entries = {str(n): TensorEntry(offset, offset, CODES[dtype], ()) for n in range(8)}
    return (len(encode_header(entries, {})) - len(encode_header({}, {}))) // 8 - len('""')


def _regrouped(lora: Lora, name: str, style: Style) -> list[tuple[Key, int]]:
    """The key and the height of each layer that this one is split into, or fused into."""
    family, (height, width) = family_of(lora), lora.layers[name].shape
    if style.paths == "diffusers":
        heights = {k: rows.count(x) for k, x in family.split(name, (height, width)).items()}
    else:
        heights = {name: max(height, family.slice(family.slice(name).weight).height(width))}
    return [(new_key(lora, k, style), out) for k, out in (heights or {name: height}).items()]
