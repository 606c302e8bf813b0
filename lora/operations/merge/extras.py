"""Merging what is no layer: biases, norms and carried tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.errors import LoraError
from ...core.value import Lora


def merge_vectors(loras: Sequence[Lora], weights: Sequence[float], mean: bool) -> dict[str, Tensor]:
    """Each vector's weighted sum, or its weighted mean over the inputs that have it."""
    merged = {}
    for name in dict.fromkeys(name for lora in loras for name in lora.vectors):
        terms = [
            (x.vectors[name], w) for x, w in zip(loras, weights, strict=True) if name in x.vectors
        ]
        first, divisor = terms[0][0], sum(w for _, w in terms) if mean else 1.0
        total = torch.zeros_like(first, dtype=torch.float32)
        for vector, weight in terms:
            if vector.numel() != first.numel():
                shapes = f"{list(first.shape)} and {list(vector.shape)}"
                raise LoraError(f"the inputs have the shapes {shapes}", layer=name)
            total += vector.to(total).view_as(total) * (weight / divisor)
        merged[name] = total
    return merged


def merge_carried(loras: Sequence[Lora]) -> dict[str, Tensor]:
    merged: dict[str, Tensor] = {}
    for lora in loras:
        for name, tensor in lora.carried.items():
            kept = merged.setdefault(name, tensor)
            if kept is not tensor and not torch.equal(kept.cpu().double(), tensor.cpu().double()):
                cause = f"{name} is no additive change, and differs from an earlier input's"
                raise LoraError(cause, file=lora.name)
    return merged
