"""From a `Lora` to the tensors of its file, and how large that file will be."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.errors import LoraError
from ..core.layers import Dense, Layer, LayerOutline, LowRank, Tucker, factors
from ..core.spelling import Key, Manifest, Style
from ..core.value import Lora
from ..families import rows
from ..families.dialects import new_key, target_keys
from ..families.family import Shape, family_of
from ..runtime.dtypes import narrow
from . import kinds, peft_folder
from .header import Entry, encode_header
from .metadata import NETWORK_ARGUMENTS, RANK_FIELDS, adapter_module, true_metadata
from .safetensors import CODES, file_size

# Generous numbers of header bytes for what is only known once the ranks are chosen.
_RECIPE_ROOM = 200  # the limits and errors of the last steps in the recipe
_FIELD_ROOM = 8  # each number in the metadata that may become "Dynamic"
_COMPONENT_ROOM = 300  # PEFT's settings for one component, without the names of its modules


def encode(lora: Lora) -> dict[str, Tensor]:
    """The file's tensors, for a LoRA that is rounded and has a key for everything."""
    tensors: dict[str, Tensor] = {}
    for key, tensor, is_factor in named_tensors(lora):
        if key in tensors:
            raise LoraError(f"two of its tensors would both be written as {key}")
        narrowed = is_factor and tensor.dtype != lora.dtype
        tensors[key] = narrow(tensor, lora.dtype) if narrowed else tensor
    # The alphas are made together, because on a GPU each one would be a separate copy.
    groups: dict[tuple[torch.dtype, torch.device], dict[str, int]] = {}
    for stem, rank, layer in _alphas(lora):
        place = _alpha_dtype(rank, lora.dtype), next(factors(layer)).device
        groups.setdefault(place, {})[f"{stem}.alpha"] = rank
    for (dtype, device), group in groups.items():
        values = torch.tensor(list(group.values()), dtype=dtype, device=device)
        tensors.update(zip(group, values.unbind(), strict=True))
    return tensors


def planned_manifest(lora: Lora) -> Manifest:
    """The manifest of the file that a LoRA from `convert` is saved as."""
    lora, config = peft_folder.as_peft(lora) if lora.spelling.loader == "peft" else (lora, None)
    shapes = {key: tuple(tensor.shape) for key, tensor, _ in named_tensors(lora)}
    alphas = {stem: float(rank) for stem, rank, _ in _alphas(lora)}
    shapes |= {f"{stem}.alpha": () for stem in alphas}
    return Manifest(shapes, alphas, true_metadata(lora, folder=bool(config)), config)


def named_tensors(lora: Lora) -> Iterator[tuple[str, Tensor, bool]]:
    """Each tensor except the alphas, with its key and whether it is a factor."""
    keys = lora.spelling.keys
    magnitude = ".lora_magnitude_vector" if lora.spelling.loader == "peft" else ".dora_scale"
    for name, layer in lora.layers.items():
        for ending, factor in kinds.write_layer(layer, keys[name].pair).items():
            yield keys[name].stem + ending, factor, True
        if layer.magnitude is not None:
            yield keys[name].stem + magnitude, layer.magnitude, False
    for name, tensor in (*lora.vectors.items(), *lora.carried.items()):
        if keys[name].stem:
            yield keys[name].stem + keys[name].ending, tensor, False


def _alphas(lora: Lora) -> Iterator[tuple[str, int, Layer]]:
    """The stem and the alpha of each layer that is written with one."""
    for name, layer in lora.layers.items():
        key = lora.spelling.keys[name]
        if key.alpha if isinstance(layer, LowRank | Tucker) else not isinstance(layer, Dense):
            yield key.stem, kinds.alpha_rank(layer) or 1, layer


@cache
def _alpha_dtype(rank: int, dtype: torch.dtype) -> torch.dtype:
    """The dtype of the factors if it holds this rank exactly, and otherwise float32."""
    exact = dtype.itemsize > 1 and torch.tensor(rank, dtype=dtype).item() == rank
    return dtype if exact else torch.float32


def vector_dtype(lora: Lora, dtype: torch.dtype | None) -> torch.dtype:
    """The dtype for biases and norms. Rounding them to fp8 would turn most values into zeros."""
    own = lora.spelling.vector_dtype
    chosen = dtype or own or lora.dtype
    return torch.float16 if chosen.itemsize == 1 and chosen != own else chosen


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
    """An upper bound on the size of the LoRA's file, for any ranks up to the present ones.

    `layers` replace the LoRA's own. `step` is the step that its recipe is about to get.
    """
    outlines: Any = lora.layers if layers is None else layers
    lora = replace(lora, layers=outlines, recipe=(*lora.recipe, step or {}))
    own = lora.spelling.style, lora.spelling.keys
    style, keys = own if lora.spelling.loader == "diffusers" else target_keys(lora, None)
    written = {name: _written_as(lora, name, style, keys) for name in lora.layers}
    factor_dtype, singles = dtype or lora.dtype, {**lora.vectors, **lora.carried}
    per_component = {
        name: sum(sum(shape) for _, shape in parts) * factor_dtype.itemsize
        for name, parts in written.items()
    }
    fixed = sum(x.numel() for x in lora.vectors.values()) * vector_dtype(lora, dtype).itemsize
    fixed += sum(x.nbytes for x in lora.carried.values())
    # No offset in the header can have more digits than twice the size at the present ranks.
    offset = 2 * (fixed + sum((x.rank + 2) * per_component[k] for k, x in lora.layers.items()))
    sample = {str(n): Entry(offset, offset, CODES[factor_dtype], ()) for n in range(8)}
    entry_bytes = (len(encode_header(sample, {})) - len(encode_header({}, {}))) // len(sample)
    entry_bytes -= len('""')

    def entry(key: str, *shape: int) -> int:
        """The bytes that a tensor takes in the header."""
        return entry_bytes + len(json.dumps(key)) + len(",".join(map(str, shape)))

    overhead, as_it_is, components = dict.fromkeys(lora.layers, 0), dict[str, int](), set()
    for name, layer in lora.layers.items():
        for key, (out, inputs) in written[name]:
            common = entry(f"{key.stem}.alpha") + 4 if key.alpha else 0
            if layer.magnitude is not None:
                magnitude = layer.magnitude
                common += entry(f"{key.stem}.dora_scale", *magnitude.shape) + magnitude.nbytes
            if found := adapter_module(key):  # PEFT's settings name the module three times.
                components.add(found[0])
                common += 3 * len(json.dumps(json.dumps(peft_folder.as_pattern(found[1])))) + 9
            overhead[name] += common + entry(key.stem + key.pair.up, out, layer.rank, *layer.kernel)
            overhead[name] += entry(key.stem + key.pair.down, layer.rank, inputs, *layer.kernel)
            if not isinstance(layer, LowRank | LayerOutline):
                size = common + (0 if key.alpha else entry(f"{key.stem}.alpha") + 4)
                for ending, x in kinds.write_layer(layer, key.pair).items():
                    size += entry(key.stem + ending, *x.shape) + x.numel() * factor_dtype.itemsize
                # A slice that is fused is padded with zeros to the height of the whole weight.
                as_it_is[name] = as_it_is.get(name, 0) + size * math.ceil(out / layer.shape[0])
    for name, tensor in singles.items():
        key = keys.get(name) or new_key(lora, name, style)
        fixed += entry(key.stem + key.ending, *tensor.shape) + len("F8_E4M3")

    metadata = true_metadata(replace(lora, layers={}, vectors={}), folder=False)
    fields = len(metadata.keys() & RANK_FIELDS) + 8 * (NETWORK_ARGUMENTS in metadata)
    fixed += file_size({}, metadata) + _RECIPE_ROOM + _FIELD_ROOM * fields
    return SizeModel(fixed + _COMPONENT_ROOM * len(components), overhead, per_component, as_it_is)


def _written_as(
    lora: Lora, name: str, style: Style, keys: Mapping[str, Key]
) -> list[tuple[Key, Shape]]:
    """The layers of the file that this layer is split into, or that it is fused into."""
    family, (height, width) = family_of(lora), lora.layers[name].shape
    heights = {name: height}
    if name not in keys and style.paths == "diffusers":
        slices = family.split(name, (height, width))
        heights = {part: rows.count(spans) for part, spans in slices.items()} or heights
    elif name not in keys:
        heights[name] = max(height, family.slice(family.slice(name).weight).height(width))
    return [(keys.get(x) or new_key(lora, x, style), (out, width)) for x, out in heights.items()]
