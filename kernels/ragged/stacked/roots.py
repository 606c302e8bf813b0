"""For each matrix X of a ragged batch, F with F Fᵀ = XᵀX, from float32 products alone.

This is shifted Cholesky QR in two passes (Fukaya et al., 2020). A float32 Gram matrix resolves only
the larger singular values, but its factor L makes Y = X L⁻ᵀ well conditioned, and then Y's Gram
matrix resolves the rest. The rare matrix for which that is not enough is done alone, in float64.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.precision import product_dtype
from .. import Ragged, reference_roots
from .stacking import blocked_cross, blocks, stacks

_NOISE = 2e-7  # of a column's length
# The squared lengths of columns whose products neither vanish nor overflow in float32.
_SHORTEST, _LONGEST = 1e-24, 1e30
# A column whose squares vanish is either zero or tiny. Times this, a tiny one shows.
_MAGNIFIER = 2.0**100
# How much larger than float32's rounding the error of a column may be, on its way to Y and back.
_MOST_GROWTH = 64


class Cholesky(NamedTuple):
    """A Gram matrix is about F Fᵀ, with F = diag(lengths) · lower."""

    lower: Tensor  # of unit columns; an empty column counts as one at right angles to the others
    lengths: Tensor  # (batch, width, 1)
    failed: Tensor  # (batch,): not 0 where there is no factor

    def inverse(self) -> Tensor:
        """Of `lower`."""
        identity = torch.eye(self.lower.shape[1], dtype=self.lower.dtype, device=self.lower.device)
        return torch.linalg.solve_triangular(self.lower, identity, upper=False)


def shifted_cholesky(grams: Tensor) -> Cholesky:
    """The cosines between columns are shrunk a little, so that dependent ones have a factor too."""
    lengths = grams.diagonal(0, 1, 2).sqrt()[:, :, None]
    gains = lengths.reciprocal().nan_to_num_(0, 0)
    cosines = (grams * gains).mul_(gains.mT * (1 - _shift(grams.shape[1])))
    cosines.diagonal(0, 1, 2).fill_(1)
    lower, failed = torch.linalg.cholesky_ex(cosines)
    return Cholesky(lower, lengths, failed)


def orthonormalise(x: Tensor) -> Tensor:
    """One pass of shifted Cholesky QR over a stack of matrices."""
    x = x.to(product_dtype(x.device))
    found = shifted_cholesky(torch.bmm(x.mT, x))
    return torch.bmm(x, (found.inverse().mT / found.lengths).nan_to_num_(0, 0, 0)).float()


def root(x: Ragged) -> Tensor:
    """F as (batch, x.width, x.width); NaN for an X that is not finite."""
    first = shifted_cholesky(_grams(x))
    inverse, empty = first.inverse(), first.lengths == 0
    gains = first.lengths.reciprocal().masked_fill_(empty, _MAGNIFIER)
    second = shifted_cholesky(_grams(x, inverse.mT * gains))
    roots = torch.bmm(first.lower * first.lengths, second.lower * second.lengths).float()

    if others := (~_is_accurate(first, inverse, second)).cpu().nonzero()[:, 0].tolist():
        rare = Ragged([x.tensors[i] for i in others], width=x.width, transposed=x.transposed)
        roots[others] = reference_roots.root(rare)
    return roots


def _is_accurate(first: Cholesky, inverse: Tensor, second: Cholesky) -> Tensor:
    """For each matrix, whether the two passes are as good as a QR decomposition."""
    squares, y_lengths = first.lengths[:, :, 0].square(), second.lengths[:, :, 0]
    in_range = (squares > _SHORTEST) & (squares < _LONGEST) | (squares == 0) & (y_lengths == 0)
    squared_growth = torch.bmm(first.lower.square(), inverse.square().sum(2, keepdim=True))[:, :, 0]
    # A pivot is what a column has apart from those before it. One that is mostly the second shift
    # must be too small to pass for a component.
    x_pivots, y_pivots = (factor.lower.diagonal(0, 1, 2) for factor in (first, second))
    is_true = y_pivots.square() > 16 * _shift(squares.shape[1])
    is_null = x_pivots * y_lengths * y_pivots < _NOISE
    columns = in_range & (squared_growth < _MOST_GROWTH**2) & (is_true | is_null)
    return columns.all(1) & (first.failed == 0) & (second.failed == 0)


def _shift(width: int) -> float:
    """More than rounding takes from an eigenvalue of the Gram matrix of unit columns."""
    return 5e-7 * width**0.5


def _grams(x: Ragged, maps: Tensor | None = None) -> Tensor:
    """Of each X, or of X times its upper triangular map."""
    grams = torch.zeros(len(x), x.width, x.width, dtype=product_dtype(x.device), device=x.device)
    for run in stacks(x):
        a = blocks(x, run, x.width)
        width = a.shape[3]
        if maps is not None:
            a = torch.bmm(a.flatten(1, 2), maps[run, :width, :width]).view(a.shape)
        grams[run, :width, :width] = blocked_cross(a, a)
    return grams
