"""From a `Lora` to the named tensors of its file."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from ..core.errors import LoraError
from ..core.layers import Dense, LowRank, Tucker, factors
from ..core.value import Lora
from ..runtime.dtypes import narrow
from . import kinds


def encode(lora: Lora) -> dict[str, Tensor]:
    """The file's tensors, for a LoRA that is rounded and has a key for everything."""
    tensors: dict[str, Tensor] = {}
    for key, tensor, is_factor in named_tensors(lora):
        if key in tensors:
            raise LoraError(f"two of its tensors would both be written as {key}")
        narrowed = is_factor and tensor.dtype != lora.dtype
        tensors[key] = narrow(tensor, lora.dtype) if narrowed else tensor
    # The alphas of one dtype and device are made together, since on a GPU each is a slow copy.
    alphas: dict[tuple[torch.dtype, torch.device], dict[str, int]] = {}
    for name, layer in lora.layers.items():
        own = lora.spelling.keys[name]
        if own.alpha if isinstance(layer, LowRank | Tucker) else not isinstance(layer, Dense):
            rank = kinds.alpha_rank(layer) or 1
            group = _alpha_dtype(rank, lora.dtype), next(factors(layer)).device
            alphas.setdefault(group, {})[f"{own.stem}.alpha"] = rank
    for (dtype, device), ranks in alphas.items():
        values = torch.tensor(list(ranks.values()), dtype=dtype, device=device)
        tensors.update(zip(ranks, values.unbind(), strict=True))
    return tensors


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
