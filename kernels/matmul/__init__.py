"""A differentiable batched product that neither autocast nor the TF32 switch can touch."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.arguments import wants_gradient
from ..runtime.dispatch import or_torch, triton_code, uses_triton
from ..runtime.precision import precise_matmul

_MOST_DEPTH = 4096  # one program sums a tile, so a longer sum is the library's job


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return triton_code("matmul.fused").matmul(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return matmul(grad, b.mT), matmul(a.mT, grad)


@or_torch
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """(batch, m, k) @ (batch, k, n), in float32 or float64."""
    if not (uses_triton(a.device) and a.numel() and b.numel() and a.shape[2] <= _MOST_DEPTH):
        return precise_matmul(a, b)
    run = _Product.apply if wants_gradient(a, b) else triton_code("matmul.fused").matmul
    return run(a, b)
