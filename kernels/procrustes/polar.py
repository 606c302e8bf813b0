"""The orthogonal matrix nearest to a square one, with a derivative of its own."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..matmul import matmul
from ..runtime.operators import wants_gradient
from ..svd import decompose
from ..svd.derivative import reciprocal


def _determinant(r: Tensor) -> Tensor:
    if r.shape[-1] == 3:
        return (torch.linalg.cross(r[:, 0], r[:, 1]) * r[:, 2]).sum(-1)
    return torch.linalg.det(r)


class _Polar(torch.autograd.Function):
    """U Vh, as a function of the matrix that has this SVD. Its derivative divides by sums of
    singular values, where the SVD's divides by differences."""

    generate_vmap_rule = True

    @staticmethod
    def forward(m: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> Tensor:
        return matmul(u, vh)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _Polar.jvp(ctx, grad), None, None, None  # The derivative is its own transpose.

    @staticmethod
    def jvp(ctx: Any, change: Tensor, *_: Tensor) -> Tensor:
        u, s, vh = ctx.saved_tensors
        inner = matmul(matmul(u.mT, change), vh.mT)
        skew = (inner - inner.mT) * reciprocal(s[:, :, None] + s[:, None, :], s)
        return matmul(matmul(u, skew), vh)


def polar(m: Tensor, proper: bool = False) -> Tensor:
    """The orthogonal R with the largest trace of Rᵀ m; a rotation if `proper`. (batch, n, n)."""
    u, s, vh = decompose(m.detach())
    if proper:  # The last singular value takes the sign that makes the determinant +1.
        sign = _determinant(torch.cat([u, vh])).view(2, -1).prod(0).sign()
        u[:, :, -1] *= sign[:, None]
        s[:, -1] *= sign
    return _Polar.apply(m, u, s, vh) if wants_gradient(m) else matmul(u, vh)
