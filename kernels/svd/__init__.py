"""The batched SVD and its derivative."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..matmul import matmul
from ..runtime.arguments import check_count, check_floats, restored, wants_gradient, working
from ..runtime.dispatch import MOST_WIDTH, or_torch, triton_code, uses_triton
from . import reference
from .reference import Factors

_METHODS = ("auto", "triton", "gram_eigh", "torch")


class _SVD(torch.autograd.Function):
    """Of tall matrices. Where the derivative of U or V does not exist, at repeated or zero
    singular values, the terms that would be infinite are left out."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, decompose: Callable[[Tensor], Factors]) -> Factors:
        u, s, vh = decompose(a)
        ctx.save_for_backward(u, s, vh)
        ctx.set_materialize_grads(False)
        return u, s, vh

    @staticmethod
    def backward(
        ctx: Any, grad_u: Tensor | None, grad_s: Tensor | None, grad_vh: Tensor | None
    ) -> tuple[Tensor, None]:
        u, s, vh = ctx.saved_tensors
        inner = torch.zeros_like(vh) if grad_s is None else torch.diag_embed(grad_s)
        if grad_u is None and grad_vh is None:
            return matmul(u, matmul(inner, vh)), None
        along_u = torch.zeros_like(vh) if grad_u is None else matmul(u.mT, grad_u)
        along_v = torch.zeros_like(vh) if grad_vh is None else matmul(vh, grad_vh.mT)
        skew_u, skew_v = (along_u - along_u.mT) / 2, (along_v - along_v.mT) / 2
        column, row = s[:, :, None], s[:, None, :]
        inner = inner + (skew_u + skew_v) * reciprocal(row - column, s)
        inner = inner + (skew_u - skew_v) * reciprocal(row + column, s)
        left = matmul(u, inner)
        if grad_u is not None and u.shape[1] > u.shape[2]:
            left = left + (grad_u - matmul(u, along_u)) * reciprocal(row, s)
        return matmul(left, vh), None


def reciprocal(x: Tensor, s: Tensor) -> Tensor:
    """1 / x, but 0 where x is within rounding of zero beside the singular values s."""
    resolved = x.abs() > 8 * torch.finfo(s.dtype).eps * s[:, :1, None]
    return resolved / torch.where(resolved, x, 1)


def _runs_fused(a: Tensor, method: str) -> bool:
    width = min(a.shape[1:])
    if method == "triton" and width > MOST_WIDTH:
        raise ValueError(
            f"method 'triton' takes a shorter side of at most {MOST_WIDTH}, not {width}"
        )
    return width <= MOST_WIDTH and uses_triton(a.device, method)


def decompose(
    a: Tensor, method: str = "auto", block_m: int | None = None, sweeps: int = 6
) -> Factors:
    """The SVD of a batch in the `working` form."""
    batch, m, n = a.shape
    if m < n:
        v, s, uh = decompose(a.mT, method, block_m, sweeps)
        return uh.mT, s, v.mT
    is_fused = _runs_fused(a, method)

    def run(a: Tensor) -> Factors:
        if batch == 0 or n == 0:
            return a.new_empty(batch, m, n), a.new_empty(batch, n), a.new_empty(batch, n, n)
        if is_fused:
            return triton_code("svd.fused").svd(a, block_m, sweeps)
        return reference.gram_eigh_svd(a) if method == "gram_eigh" else reference.svd(a)

    return _SVD.apply(a, run) if wants_gradient(a) else run(a)


def right_vectors(a: Tensor) -> Tensor:
    """V of tall matrices in the `working` form."""
    if a.numel() and _runs_fused(a, "auto") and not wants_gradient(a):
        return triton_code("svd.fused").svd(a, wanted="values")[2].mT
    return decompose(a)[2].mT


@or_torch
def _svd(a: Tensor, method: str, block_m: int | None, sweeps: int = 6) -> Factors:
    if block_m is not None:
        check_count("block_m", block_m, 16)
        if block_m & (block_m - 1):
            raise ValueError(f"block_m must be a power of two, not {block_m}")
    u, s, vh = decompose(working(a), method, block_m, sweeps)
    return restored(u, a), restored(s, a), restored(vh, a)


def batched_svd(A: Tensor, method: str = "auto", block_m: int | None = None) -> Factors:
    """The thin SVD of A, (..., m, n): U (..., m, k), S (..., k) descending, Vh (..., k, n).

    `method` is `auto`, `triton`, `gram_eigh` or `torch`. `block_m` overrides Triton's row tile.
    A matrix that is not finite gives NaN, and leaves the others alone.
    """
    check_floats("A", A, "(..., m, n)", 2)
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, not {method!r}")
    return _svd(A, method, block_m)


@or_torch
def batched_svdvals(A: Tensor) -> Tensor:
    """The singular values of A, (..., m, n), descending: (..., min(m, n))."""
    check_floats("A", A, "(..., m, n)", 2)
    a = working(A.mT if A.shape[-2] < A.shape[-1] else A)
    if wants_gradient(a) or not a.numel():
        return restored(decompose(a)[1], A)
    code = triton_code("svd.fused") if _runs_fused(a, "auto") else reference
    return restored(code.svdvals(a), A)


def _check_columns(a: Tensor, n: int) -> None:
    check_floats("A", a, f"(..., m, {n})", 2)
    if a.shape[-1] != n:
        raise ValueError(f"A must have the shape (..., m, {n}), not {tuple(a.shape)}")


def batched_svd2(A: Tensor, block_m: int | None = None) -> Factors:
    """`batched_svd` of A, (..., m, 2), with its `block_m` and its results."""
    _check_columns(A, 2)
    return _svd(A, "auto", block_m)


def batched_svd3(A: Tensor, block_m: int | None = None, jacobi_iters: int = 6) -> Factors:
    """`batched_svd` of A, (..., m, 3), with its `block_m`, in at most `jacobi_iters` sweeps."""
    _check_columns(A, 3)
    check_count("jacobi_iters", jacobi_iters, 1)
    return _svd(A, "auto", block_m, jacobi_iters)


def gram_eigh_svd(A: Tensor) -> Factors:
    """`batched_svd` through the eigenvectors of AᵀA, which is formed in float64."""
    return batched_svd(A, "gram_eigh")
