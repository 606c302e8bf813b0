"""From a LoRA to named tensors."""

from functools import lru_cache

import torch
from torch import Tensor

from ..core.dtypes import all_finite, dtype_name, narrow
from ..core.errors import LoraError
from ..core.layers import Dense, LowRank, Tucker
from ..core.value import Lora
from . import kinds


def encode(lora: Lora, *, magnitude: str = ".dora_scale") -> dict[str, Tensor]:
    """For a LoRA that is rounded, and has a key for everything."""
    keys = lora.spelling.keys
    tensors: dict[str, Tensor] = {}
    alphas: dict[tuple[torch.dtype, torch.device], dict[str, int]] = {}

    def put(key: str, tensor: Tensor) -> None:
        if key in tensors:
            raise LoraError(f"two of its tensors would both be written as {key}")
        tensors[key] = tensor

    for name, layer in lora.layers.items():
        key = keys[name]
        for ending, factor in kinds.write_layer(layer, key.pair).items():
            stored = factor if factor.dtype == lora.dtype else narrow(factor, lora.dtype)
            put(key.stem + ending, stored)
        if layer.magnitude is not None:
            put(key.stem + magnitude, layer.magnitude)
        if key.alpha if isinstance(layer, LowRank | Tucker) else not isinstance(layer, Dense):
            rank = kinds.alpha_rank(layer) or 1
            group = alphas.setdefault((alpha_dtype(rank, lora.dtype), factor.device), {})
            group[f"{key.stem}.alpha"] = rank
    for (dtype, device), group in alphas.items():
        values = torch.tensor(list(group.values()), dtype=dtype, device=device)
        tensors.update(zip(group, values.unbind(), strict=True))
    for name, tensor in (*lora.vectors.items(), *lora.carried.items()):
        if keys[name].stem:
            put(keys[name].stem + keys[name].ending, tensor)
    return tensors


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
