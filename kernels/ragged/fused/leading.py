"""The first singular components of square matrices, without the cost of finding the others.

Subspace iteration on CᵀC, shifted by the roots of a Chebyshev polynomial that damps what lies under
the block. A matrix is done when the residuals of its components are down to rounding. One whose
spectrum is too flat for that gets the whole SVD, so the result never rests on a guess.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ...matmul.fused import matmul
from ...svd.fused import batch_invariant_svd as svd
from ...svd.fused import orthonormalise
from ...svd.reference import Factors
from .lengths import row_lengths

_NORM = 2.0**12  # of each matrix, which suits the float16 products
_WARM_UP = 2  # plain steps, before the least singular value in the block is worth measuring
_DEGREES = (9, 14)  # of each round
# How far the block's least squared value lies under the first one outside it, before each round.
_SHORTFALLS = (1.5, 1.1)
# The residual that a component may have: shares of the largest singular value, and of its own.
_OF_LARGEST, _OF_OWN = 2e-6, 1e-5


def leading_svd(a: Tensor, count: int, block: int) -> Factors:
    """`block` components, of which the first `count` are singular ones, and the norm of what they
    leave as one more column of s."""
    gain = (_NORM / _norms(a)).clamp_(max=2.0**126).float()
    c = a * gain[:, :, None]
    x = _iterate(c, _start(a.shape[2], block, a.device).expand(len(a), -1, -1), [None] * _WARM_UP)
    u, s, vh = _converge(c, x, svd(matmul(c, x), wanted="values")[1], count)
    rest = _norms(matmul(u * s[:, None], vh).sub_(c)).float()
    return u, torch.cat([s, rest], 1).div_(gain), vh


def _converge(c: Tensor, x: Tensor, s: Tensor, count: int, done: int = 0) -> Factors:
    """From the basis x with the values s, after `done` rounds."""
    block = x.shape[2]
    if done == len(_DEGREES):
        u, s, vh = svd(c)
        return u[:, :, :block], s[:, :block], vh[:, :block]
    # No true value lies under its estimate, so the polynomial damps none that is wanted.
    edge = torch.minimum(_SHORTFALLS[done] * s[:, -1].square(), s[:, count - 1].square())
    shifts = torch.outer(_chebyshev_roots(_DEGREES[done], c.device), edge)[:, :, None, None]
    basis = svd(matmul(c, _iterate(c, x, shifts.unbind())))[0]
    v, s, wh = svd(matmul(c.mT, basis))
    u, vh = matmul(basis, wh.mT), v.mT.contiguous()
    # Cᵀ u = s v holds by construction. NaN does not pass.
    residuals = matmul(vh[:, :count], c.mT).addcmul_(u.mT[:, :count], s[:, :count, None], value=-1)
    passed = (row_lengths(residuals) <= _OF_LARGEST * s[:, :1] + _OF_OWN * s[:, :count]).all(1)
    late = passed.logical_not_().nonzero()[:, 0]
    if len(late):
        u[late], s[late], vh[late] = _converge(c[late], v[late], s[late], count, done + 1)
    return u, s, vh


def _iterate(c: Tensor, x: Tensor, shifts: Sequence[Tensor | None]) -> Tensor:
    """x is small for float16 products, which costs a few rounding errors; the check is exact."""
    for shift in shifts:
        y = matmul(c.mT, matmul(c, x, scaled=True), scaled=True)
        x = orthonormalise(y if shift is None else y.addcmul_(x, shift, value=-1))
    return x


def _norms(a: Tensor) -> Tensor:
    return row_lengths(row_lengths(a)[:, None, :])


@lru_cache(maxsize=8)
def _chebyshev_roots(degree: int, device: torch.device) -> Tensor:
    """On [0, 1], largest first: the last steps must damp the rounding errors of the others."""
    angles = (math.pi * (k + 0.5) / degree for k in range(degree))
    roots = [(1 + math.cos(angle)) / 2 for angle in angles]
    return torch.tensor(roots, dtype=torch.float32, device=device)


@lru_cache(maxsize=8)
def _start(size: int, block: int, device: torch.device) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    x = torch.randn(size, block, generator=generator, dtype=torch.float32, device="cpu")
    return (x / size**0.5).to(device)
