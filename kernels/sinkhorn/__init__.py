"""Scaling the rows and columns of a matrix in turn until they are balanced."""

import math
from typing import Any

import torch
from torch import Tensor

from ..runtime.arguments import check_count, check_floats
from ..runtime.dispatch import triton_code, uses_triton
from ..runtime.operators import operator
from . import reference


def _fusable(x: Tensor) -> bool:
    return x.dtype != torch.float64 and x.numel() > 0 and uses_triton(x.device)


def _check_eps(eps: float) -> None:
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be a finite number of at least 0, not {eps!r}")


@operator(
    "mhc_sinkhorn(Tensor x, int repeat, float eps) -> Tensor",
    lambda x, *_: x.new_empty(x.shape),
    lambda x, *rest: (_Recomputed.apply if _fusable(x) else reference.mhc_sinkhorn)(x, *rest),
)
def _mhc_sinkhorn(x: Tensor, repeat: int, eps: float) -> Tensor:
    is_fused = _fusable(x) and max(x.shape[1:]) <= triton_code("sinkhorn.fused").MOST_SIDE
    return (triton_code("sinkhorn.fused") if is_fused else reference).mhc_sinkhorn(x, repeat, eps)


class _Recomputed(torch.autograd.Function):
    """Keeps only its input: the rounds are run again for the derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, repeat: int, eps: float) -> Tensor:
        return _mhc_sinkhorn(x.detach(), repeat, eps)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, float], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.rounds = lambda x: reference.mhc_sinkhorn(x, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return torch.func.vjp(ctx.rounds, *ctx.saved_tensors)[1](grad)[0], None, None


def _empty_scaled(x: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return (
        x.new_empty(x.shape),
        x.new_empty(x.shape[0], dtype=dtype),
        x.new_empty(x.shape[1], dtype=dtype),
    )


@operator(
    "l2_sinkhorn(Tensor x, int iters, float eps, float alpha) -> (Tensor, Tensor, Tensor)",
    _empty_scaled,
    reference.l2_sinkhorn,
    batched=False,
)
def _l2_sinkhorn(x: Tensor, iters: int, eps: float, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    is_fused = _fusable(x) and x.shape[1] <= triton_code("sinkhorn.fused").MOST_COLUMNS
    return (triton_code("sinkhorn.fused") if is_fused else reference).l2_sinkhorn(
        x, iters, eps, alpha
    )


def mhc_sinkhorn(x: Tensor, repeat: int = 10, eps: float = 1e-6) -> Tensor:
    """Turn logits x, (..., m, n), into matrices whose columns, and nearly rows, sum to 1.

    A softmax along the rows plus `eps`, a division by the column sums, then `repeat` − 1 rounds of
    rows and columns. Each sum has `eps` added.
    """
    check_floats("x", x, "(..., m, n)", 2)
    check_count("repeat", repeat, 1)
    _check_eps(eps)
    batch = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    return _mhc_sinkhorn(batch, repeat, float(eps)).view(x.shape)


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
    return _l2_sinkhorn(matrix, iters, float(eps), alpha)
