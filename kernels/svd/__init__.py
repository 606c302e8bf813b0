"""The batched SVD."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.arguments import check_count, check_floats, restored, working
from ..runtime.dispatch import MOST_WIDTH, triton_code, uses_triton
from ..runtime.operators import is_traced, operator
from . import derivative, reference
from .reference import Factors

_METHODS = ("auto", "triton", "gram_eigh", "torch")
_SWEEPS = 6


class SVD(NamedTuple):
    """A = U · diag(S) · Vh, with the field names of `torch.linalg.svd`."""

    U: Tensor
    S: Tensor
    Vh: Tensor


class _Differentiable(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, method: str, block_m: int | None, sweeps: int) -> Factors:
        return _tall_svd(a.detach(), method, block_m, sweeps)

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: Factors) -> None:
        ctx.save_for_backward(*output)
        ctx.save_for_forward(*output)
        # A gradient that is None saves work, but the `vmap` of torch 2.6 fails on one.
        ctx.set_materialize_grads(is_traced())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, None, None, None]:
        (u, s, vh), (grad_u, grad_s, grad_vh) = ctx.saved_tensors, grads
        grad_s = torch.zeros_like(s) if grad_s is None else grad_s
        return derivative.backward(u, s, vh, grad_u, grad_s, grad_vh), None, None, None

    @staticmethod
    def jvp(ctx: Any, change: Tensor, *_: None) -> Factors:
        u, s, vh = ctx.saved_tensors
        return derivative.forward(u, s, vh, change)


def _empty_factors(a: Tensor, *_: object) -> Factors:
    batch, m, n = a.shape
    return a.new_empty(batch, m, n), a.new_empty(batch, n), a.new_empty(batch, n, n)


def _runs_fused(a: Tensor, method: str) -> bool:
    if method == "triton" and a.shape[2] > MOST_WIDTH:
        raise ValueError(
            f"method 'triton' takes a shorter side of at most {MOST_WIDTH}, not {a.shape[2]}"
        )
    return a.shape[2] <= MOST_WIDTH and uses_triton(a.device, method)


@operator(
    "svd(Tensor a, str method, int? block_m, int sweeps) -> (Tensor, Tensor, Tensor)",
    _empty_factors,
    _Differentiable.apply,
)
def _tall_svd(a: Tensor, method: str, block_m: int | None, sweeps: int) -> Factors:
    is_fused = _runs_fused(a, method)
    if not a.numel():
        return _empty_factors(a)
    if is_fused:
        return triton_code("svd.fused").svd(a, block_m, sweeps)
    return reference.gram_eigh_svd(a) if method == "gram_eigh" else reference.svd(a)


@operator("svdvals(Tensor a) -> Tensor", lambda a: _empty_factors(a)[1], lambda a: decompose(a)[1])
def _tall_svdvals(a: Tensor) -> Tensor:
    if not a.numel():
        return _empty_factors(a)[1]
    return (triton_code("svd.fused") if _runs_fused(a, "auto") else reference).svdvals(a)


def decompose(
    a: Tensor, method: str = "auto", block_m: int | None = None, sweeps: int = _SWEEPS
) -> Factors:
    """The SVD of a batch in the `working` form."""
    if a.shape[1] < a.shape[2]:
        v, s, uh = _tall_svd(a.mT, method, block_m, sweeps)
        return uh.mT, s, v.mT
    return _tall_svd(a, method, block_m, sweeps)


def _svd(a: Tensor, method: str, block_m: int | None, sweeps: int = _SWEEPS) -> SVD:
    if block_m is not None:
        check_count("block_m", block_m, 16)
        if block_m & (block_m - 1):
            raise ValueError(f"block_m must be a power of two, not {block_m}")
    u, s, vh = decompose(working(a), method, block_m, sweeps)
    return SVD(restored(u, a), restored(s, a), restored(vh, a))


def batched_svd(
    A: Tensor, method: str = "auto", block_m: int | None = None, *, full_matrices: bool = False
) -> SVD:
    """The thin SVD of A, (..., m, n): U (..., m, k), S (..., k) descending, Vh (..., k, n).

    `method` is `auto`, `triton`, `gram_eigh` or `torch`. `block_m` lowers Triton's row tile.
    `full_matrices` is there so that this can replace `torch.linalg.svd`; only a square matrix may
    have it True. A matrix that is not finite gives NaN, and leaves the others alone.
    """
    check_floats("A", A, "(..., m, n)", 2)
    if method not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, not {method!r}")
    if full_matrices and A.shape[-2] != A.shape[-1]:
        raise ValueError("only the thin SVD is computed: pass full_matrices=False")
    return _svd(A, method, block_m)


def batched_svdvals(A: Tensor) -> Tensor:
    """The singular values of A, (..., m, n), descending: (..., min(m, n))."""
    check_floats("A", A, "(..., m, n)", 2)
    return restored(_tall_svdvals(working(A.mT if A.shape[-2] < A.shape[-1] else A)), A)


def _check_columns(a: Tensor, n: int) -> None:
    check_floats("A", a, f"(..., m, {n})", 2)
    if a.shape[-1] != n:
        raise ValueError(f"A must have the shape (..., m, {n}), not {tuple(a.shape)}")


def batched_svd2(A: Tensor, block_m: int | None = None) -> SVD:
    """`batched_svd` of A, (..., m, 2), with its `block_m` and its results."""
    _check_columns(A, 2)
    return _svd(A, "auto", block_m)


def batched_svd3(A: Tensor, block_m: int | None = None, jacobi_iters: int = _SWEEPS) -> SVD:
    """`batched_svd` of A, (..., m, 3), with its `block_m`, in at most `jacobi_iters` sweeps."""
    _check_columns(A, 3)
    check_count("jacobi_iters", jacobi_iters, 1)
    return _svd(A, "auto", block_m, jacobi_iters)


def gram_eigh_svd(A: Tensor) -> SVD:
    """`batched_svd` through the eigenvectors of AᵀA, which is formed in float64."""
    return batched_svd(A, "gram_eigh")
