"""From a LoRA to named tensors."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..core.errors import LoraError
from ..core.layers import Dense, Layer, LowRank, Tucker, factors
from ..core.spelling import Manifest
from ..core.value import Lora
from ..runtime.dtypes import all_finite, dtype_name, narrow
from . import kinds
from .folders import MAGNITUDE as PEFT_MAGNITUDE
from .metadata import true_metadata


def encode(lora: Lora, *, magnitude: str = ".dora_scale") -> dict[str, Tensor]:
    """The file's tensors, for a LoRA that is rounded and has a key for everything."""
    tensors: dict[str, Tensor] = {}
    for key, tensor, is_factor in _named(lora, magnitude):
        if key in tensors:
            raise LoraError(f"two of its tensors would both be written as {key}")
        narrowed = is_factor and tensor.dtype != lora.dtype
        tensors[key] = narrow(tensor, lora.dtype) if narrowed else tensor
    # Alphas are made together, because on a GPU each would be a copy of its own.
    groups: dict[tuple[torch.dtype, torch.device], dict[str, int]] = {}
    for stem, rank, layer in _alphas(lora):
        place = alpha_dtype(rank, lora.dtype), _device(layer)
        groups.setdefault(place, {})[f"{stem}.alpha"] = rank
    for (dtype, device), group in groups.items():
        values = torch.tensor(list(group.values()), dtype=dtype, device=device)
        tensors.update(zip(group, values.unbind(), strict=True))
    return tensors


def manifest_of(lora: Lora, config: Mapping[str, Any] | None = None) -> Manifest:
    """Of the file that a LoRA with a key for everything becomes. `config` makes it a folder."""
    named = _named(lora, PEFT_MAGNITUDE if config else ".dora_scale")
    shapes: dict[str, tuple[int, ...]] = {key: tensor.shape for key, tensor, _ in named}
    alphas = {stem: float(rank) for stem, rank, _ in _alphas(lora)}
    shapes |= {f"{stem}.alpha": () for stem in alphas}
    return Manifest(shapes, alphas, true_metadata(lora, folder=bool(config)), config)


def _named(lora: Lora, magnitude: str) -> Iterator[tuple[str, Tensor, bool]]:
    """Each tensor but the alphas with its key, and whether it is a factor."""
    keys = lora.spelling.keys
    for name, layer in lora.layers.items():
        key = keys[name]
        for ending, factor in kinds.write_layer(layer, key.pair).items():
            yield key.stem + ending, factor, True
        if layer.magnitude is not None:
            yield key.stem + magnitude, layer.magnitude, False
    for name, tensor in (*lora.vectors.items(), *lora.carried.items()):
        if keys[name].stem:
            yield keys[name].stem + keys[name].ending, tensor, False


def _alphas(lora: Lora) -> Iterator[tuple[str, int, Layer]]:
    """The stem and the alpha of each layer that is written with one."""
    for name, layer in lora.layers.items():
        key = lora.spelling.keys[name]
        if key.alpha if isinstance(layer, LowRank | Tucker) else not isinstance(layer, Dense):
            yield key.stem, kinds.alpha_rank(layer) or 1, layer


def _device(layer: Layer) -> torch.device:
    return (layer.up if isinstance(layer, LowRank) else next(factors(layer))).device


def vector_dtype(lora: Lora, dtype: torch.dtype | None) -> torch.dtype:
    chosen = dtype or lora.spelling.vector_dtype or lora.dtype
    # Nothing balances a vector, so in fp8 most of it would be zeros.
    return (
        torch.float16 if chosen.itemsize == 1 and chosen != lora.spelling.vector_dtype else chosen
    )


@lru_cache(1024)
def alpha_dtype(rank: int, dtype: torch.dtype) -> torch.dtype:
    """The factors' dtype, where it holds this rank exactly."""
    exact = dtype.itemsize > 1 and torch.tensor(rank, dtype=dtype).item() == rank
    return dtype if exact else torch.float32


def check_finite(tensors: dict[str, Tensor]) -> None:
    if all_finite(tensors.values()):
        return
    key = next(key for key, tensor in tensors.items() if not all_finite([tensor]))
    dtype = tensors[key].dtype
    advice = "" if torch.finfo(dtype).max > 1e38 else ": save it as bf16 or fp32"
    raise LoraError(f"{key} overflows {dtype_name(dtype)}{advice}")
