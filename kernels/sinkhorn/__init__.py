"""Scaling the rows and columns of a matrix in turn until they are balanced."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.arguments import check_count, check_floats, wants_gradient
from ..runtime.dispatch import or_torch, triton_code, uses_triton
from . import reference


class _MhcSinkhorn(torch.autograd.Function):
    """Keeps only its input: the rounds are run again for the derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, repeat: int, eps: float) -> Tensor:
        ctx.save_for_backward(x)
        ctx.options = repeat, eps
        return triton_code("sinkhorn.fused").mhc_sinkhorn(x, repeat, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            balanced = reference.mhc_sinkhorn(x, *ctx.options)
            return torch.autograd.grad(balanced, x, grad)[0], None, None


def _fusable(x: Tensor) -> bool:
    return x.dtype != torch.float64 and x.numel() > 0 and uses_triton(x.device)


def _check_eps(eps: float) -> None:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be a finite number of at least 0, not {eps!r}")


@or_torch
def mhc_sinkhorn(x: Tensor, repeat: int = 10, eps: float = 1e-6) -> Tensor:
    """Turn logits x, (..., m, n), into matrices whose columns, and nearly rows, sum to 1.

    A softmax along the rows plus `eps`, a division by the column sums, then `repeat` − 1 rounds of
    rows and columns. Each sum has `eps` added.
    """
    check_floats("x", x, "(..., m, n)", 2)
    check_count("repeat", repeat, 1)
    _check_eps(eps)
    if not (_fusable(x) and max(x.shape[-2:]) <= triton_code("sinkhorn.fused").MOST_SIDE):
        return reference.mhc_sinkhorn(x, repeat, eps)
    run = _MhcSinkhorn.apply if wants_gradient(x) else triton_code("sinkhorn.fused").mhc_sinkhorn
    return run(x.reshape(-1, *x.shape[-2:]), repeat, float(eps)).view(x.shape)


@or_torch
def l2_sinkhorn(
    matrix: Tensor, iters: int = 8, eps: float = 1e-20, alpha: float | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Scale rows and columns to equal L2 norms: `iters` rounds of both, then the rows again.

    Returns (balanced, row_scale, col_scale), where balanced = alpha · row_scale[:, None] · matrix
    · col_scale has rows of norm `alpha` (by default √columns). Scales are at least float32.
    Each norm has `eps` added before it divides.
    """
    check_floats("matrix", matrix, "(rows, columns)", 2, 2)
    check_count("iters", iters, 0)
    _check_eps(eps)
    alpha = math.sqrt(matrix.shape[1]) if alpha is None else float(alpha)
    fusable = _fusable(matrix) and not wants_gradient(matrix)
    if fusable and matrix.shape[1] <= triton_code("sinkhorn.fused").MOST_COLUMNS:
        return triton_code("sinkhorn.fused").l2_sinkhorn(matrix, iters, float(eps), alpha)
    return reference.l2_sinkhorn(matrix, iters, eps, alpha)
