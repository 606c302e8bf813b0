"""The orthogonal matrix nearest to a square one, with a derivative of its own."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..matmul import matmul
from ..runtime.arguments import wants_gradient
from ..svd import decompose, reciprocal


def _determinant(r: Tensor) -> Tensor:
    if r.shape[-1] == 3:
        return (torch.linalg.cross(r[:, 0], r[:, 1]) * r[:, 2]).sum(-1)
    return torch.linalg.det(r)


def _signed_svd(m: Tensor, proper: bool) -> tuple[Tensor, Tensor, Tensor]:
    """An SVD; if `proper`, one with det(U Vh) = +1, whose last singular value may be negative."""
    u, s, vh = decompose(m)
    if proper:
        sign = _determinant(torch.cat([u, vh])).view(2, -1).prod(0).sign()
        u[:, :, -1] *= sign[:, None]
        s[:, -1] *= sign
    return u, s, vh


class _Polar(torch.autograd.Function):
    """Its derivative divides by sums of singular values, where the SVD's divides by differences."""

    @staticmethod
    def forward(ctx: Any, m: Tensor, proper: bool) -> Tensor:
        u, s, vh = _signed_svd(m, proper)
        ctx.save_for_backward(u, s, vh)
        return matmul(u, vh)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        u, s, vh = ctx.saved_tensors
        inner = matmul(matmul(u.mT, grad), vh.mT)
        skew = (inner - inner.mT) * reciprocal(s[:, :, None] + s[:, None, :], s)
        return matmul(matmul(u, skew), vh), None


def polar(m: Tensor, proper: bool = False) -> Tensor:
    """The orthogonal R with the largest trace of Rᵀ m; a rotation if `proper`. (batch, n, n)."""
    if wants_gradient(m):
        return _Polar.apply(m, proper)
    u, _, vh = _signed_svd(m, proper)
    return matmul(u, vh)
