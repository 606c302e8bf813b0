"""The first singular components of square matrices, without the cost of finding the others.

This is subspace iteration on CᵀC, shifted by the roots of a Chebyshev polynomial that damps what
lies under the block. A matrix is done when the residuals of its components are down to rounding.
One whose spectrum is too flat or too steep for that gets the whole SVD, so the result never rests
on a guess.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..svd.reference import Factors
from .interface import Backend

_LEAST_BLOCK = 64  # A narrower block converges too slowly.
_NORM = 2.0**12  # of each matrix, which suits float16 products
_WARM_UP = 2  # plain steps, before the least singular value in the block is worth measuring
_DEGREES = (9, 14)  # of each round
# How far the block's least squared value lies under the first one outside it, before each round.
_SHORTFALLS = (1.5, 1.1)
# The residual that a component may have: shares of the largest singular value, and of its own.
_OF_LARGEST, _OF_OWN = 2e-6, 1e-5
# Under this share of the matrix's norm, what the components leave may be only their own rounding.
_LEAST_REST = 1e-4


class Steps(NamedTuple):
    """What the iteration needs of a back end, besides its public operations."""

    backend: Backend
    whole_svd: Callable[[Tensor, int], Factors]  # all values, and at least so many vectors
    quick_matmul: Callable[[Tensor, Tensor], Tensor]  # for entries that suit float16
    orthonormalise: Callable[[Tensor], Tensor]  # roughly
    row_lengths: Callable[[Tensor], Tensor]  # as float64
    least_blocks: int  # A matrix that is fewer blocks wide is quicker done whole.


def first_components(steps: Steps, a: Tensor, count: int) -> Factors:
    """An SVD that is true for `count` components. The squares of `s` add up to the matrix's."""
    block = max(_LEAST_BLOCK, 2 * count)
    if steps.least_blocks * block > a.shape[2]:
        return steps.whole_svd(a, count)
    return leading_svd(steps, a, count, block)


def leading_svd(steps: Steps, a: Tensor, count: int, block: int) -> Factors:
    """`count` components, from a basis of `block`. One more column of s is the norm of the rest."""
    gain = (_NORM / _norms(steps, a)).clamp_(max=2.0**126).float()
    c, start = a * gain[:, :, None], _start(a.shape[2], block, a.device)
    x = _iterate(steps, c, start.expand(len(a), -1, -1), [None] * _WARM_UP)
    u, s, vh = _converge(steps, c, x, steps.backend.svdvals(steps.backend.matmul(c, x)), count)
    return u, s.div_(gain), vh


def _converge(steps: Steps, c: Tensor, x: Tensor, s: Tensor, count: int, done: int = 0) -> Factors:
    """From the basis x with the values s, after `done` rounds."""
    matmul, svd = steps.backend.matmul, steps.backend.svd
    if done == len(_DEGREES):
        u, s, vh = steps.whole_svd(c, count)
        rest = steps.row_lengths(s[:, None, count:]).float()
        return u[:, :, :count], torch.cat([s[:, :count], rest], 1), vh[:, :count]
    # No true value lies under its estimate, so the polynomial damps none that is wanted.
    edge = torch.minimum(_SHORTFALLS[done] * s[:, -1].square(), s[:, count - 1].square())
    shifts = torch.outer(_chebyshev_roots(_DEGREES[done], c.device), edge)[:, :, None, None]
    basis = svd(matmul(c, _iterate(steps, c, x, shifts.unbind())))[0]
    x, values, turn = svd(matmul(c.mT, basis))
    u, s, vh = matmul(basis, turn[:, :count].mT), values[:, :count], x[:, :, :count].mT.contiguous()

    # Cᵀ u = s v holds by construction. NaN does not pass.
    residuals = steps.row_lengths(matmul(vh, c.mT).addcmul_(u.mT, s[:, :, None], value=-1))
    rest = _norms(steps, matmul(u * s[:, None], vh).sub_(c)).float()
    passed = (residuals <= _OF_LARGEST * s[:, :1] + _OF_OWN * s).all(1)
    passed &= ((rest > _LEAST_REST * _NORM) | (rest == 0))[:, 0]
    s, late = torch.cat([s, rest], 1), passed.logical_not_().nonzero()[:, 0]
    if len(late):
        u[late], s[late], vh[late] = _converge(
            steps, c[late], x[late], values[late], count, done + 1
        )
    return u, s, vh


def _iterate(steps: Steps, c: Tensor, x: Tensor, shifts: Sequence[Tensor | None]) -> Tensor:
    """x is small for float16 products, which costs a few rounding errors. The check is exact."""
    for shift in shifts:
        y = steps.quick_matmul(c.mT, steps.quick_matmul(c, x))
        x = steps.orthonormalise(y if shift is None else y.addcmul_(x, shift, value=-1))
    return x


def _norms(steps: Steps, a: Tensor) -> Tensor:
    return steps.row_lengths(steps.row_lengths(a)[:, None, :])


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
