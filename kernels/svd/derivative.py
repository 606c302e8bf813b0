"""The derivatives of the thin SVD of tall matrices (Townsend, 2016).

At repeated or zero singular values U and V have none, and the infinite terms are left out.
"""

import torch
from torch import Tensor

from ..matmul import matmul
from ..runtime.dispatch import triton_code, uses_triton
from ..runtime.operators import operator
from .reference import Factors

RESOLVED = 8  # in rounding errors of the largest singular value: the least that is not zero


def reciprocal(x: Tensor, s: Tensor) -> Tensor:
    """1 / x, but 0 where x is within rounding of zero beside the singular values s."""
    resolved = x.abs() > RESOLVED * torch.finfo(s.dtype).eps * s[:, :1, None]
    return resolved / torch.where(resolved, x, 1)


def _backward(
    u: Tensor, s: Tensor, vh: Tensor, grad_u: Tensor | None, grad_s: Tensor, grad_vh: Tensor | None
) -> Tensor:
    along_u = torch.zeros_like(vh) if grad_u is None else matmul(u.mT, grad_u)
    along_v = torch.zeros_like(vh) if grad_vh is None else matmul(vh, grad_vh.mT)
    skew_u, skew_v = (along_u - along_u.mT) / 2, (along_v - along_v.mT) / 2
    column, row = s[:, :, None], s[:, None, :]
    inner = torch.diag_embed(grad_s) + (skew_u + skew_v) * reciprocal(row - column, s)
    left = matmul(u, inner + (skew_u - skew_v) * reciprocal(row + column, s))
    if grad_u is not None and u.shape[1] > u.shape[2]:
        left = left + (grad_u - matmul(u, along_u)) * reciprocal(row, s)
    return matmul(left, vh)


@operator(
    "svd_backward(Tensor u, Tensor s, Tensor vh, Tensor? grad_u, Tensor grad_s, Tensor? grad_vh)"
    " -> Tensor",
    lambda u, *_: u.new_empty(u.shape),
    _backward,
)
def backward(
    u: Tensor, s: Tensor, vh: Tensor, grad_u: Tensor | None, grad_s: Tensor, grad_vh: Tensor | None
) -> Tensor:
    """The gradient of A from those of its factors. One that is None counts as zero."""
    if not (u.numel() and uses_triton(u.device)):
        return _backward(u, s, vh, grad_u, grad_s, grad_vh)
    along_u = None if grad_u is None else matmul(u.mT, grad_u)
    along_v = None if grad_vh is None else matmul(vh, grad_vh.mT)
    return triton_code("svd.fused.gradient").gradient(u, s, vh, grad_u, grad_s, along_u, along_v)


def forward(u: Tensor, s: Tensor, vh: Tensor, change: Tensor) -> Factors:
    """How the factors change with A."""
    turned = matmul(change, vh.mT)
    inner, column, row = matmul(u.mT, turned), s[:, :, None], s[:, None, :]
    even = (inner + inner.mT) / 2 * reciprocal(row - column, s)
    odd = (inner - inner.mT) / 2 * reciprocal(row + column, s)
    change_u = matmul(u, even + odd) + (turned - matmul(u, inner)) * reciprocal(row, s)
    return change_u, inner.diagonal(0, 1, 2).clone(), matmul((even - odd).mT, vh)
