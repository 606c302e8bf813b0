"""A differentiable batched product that neither autocast nor the TF32 switch can touch."""

from typing import Any

import torch
from torch import Tensor

from ..runtime.dispatch import triton_code, uses_triton
from ..runtime.operators import operator
from ..runtime.precision import precise_matmul

_MOST_DEPTH = 4096  # one program sums a tile, so a longer sum is the library's job


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return matmul(a.detach(), b.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        a, b = ctx.saved_tensors
        return matmul(grad, b.mT), matmul(a.mT, grad)

    @staticmethod
    def jvp(ctx: Any, change_a: Tensor, change_b: Tensor) -> Tensor:
        a, b = ctx.saved_tensors
        return matmul(change_a, b) + matmul(a, change_b)


@operator(
    "matmul(Tensor a, Tensor b) -> Tensor",
    lambda a, b: a.new_empty(*a.shape[:2], b.shape[2]),
    _Product.apply,
)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """(batch, m, k) @ (batch, k, n), in float32 or float64."""
    if uses_triton(a.device) and a.numel() and b.numel() and a.shape[2] <= _MOST_DEPTH:
        return triton_code("matmul.fused").matmul(a, b)
    return precise_matmul(a, b)
