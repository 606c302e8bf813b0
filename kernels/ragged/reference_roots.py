"""Cholesky factors of Gram matrices, one matrix at a time.

A Gram matrix squares the condition number, so it is float64 unless float32 is shown to be enough.
Only its upper triangle is needed, and little of the rest is formed.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..runtime.precision import has_plain_float32, precise
from . import Ragged

_EPSILON = torch.finfo(torch.float64).eps
# The columns in a band of a Gram matrix: a multiple of the tiles that CPU libraries multiply.
_QUICK_BAND, _PRECISE_BAND = 32, 24
# Up to this width, float64 costs no more than float32 and its check.
_NARROW = 16
# A float32 sum over this many rows is right to about 1e-7. A library's own longer sum may not be.
_BLOCK = 256
# Of the Gram matrix of unit columns, as a share of its rows' RMS length, which its rounding errors
# grow with. At this bound, singular values move by about 2e-5 of the largest where the two factors
# all but cancel, and otherwise by about 1e-6.
_LEAST_EIGENVALUE = 2**-7
# The squared lengths of columns whose products neither vanish nor overflow in float32.
_SHORTEST, _LONGEST = 1e-24, 1e30

_cholesky = partial(torch.linalg.cholesky_ex, upper=True)


def root(x: Ragged) -> Tensor:
    """F with F Fᵀ = XᵀX, as (batch, x.width, x.width); NaN for an X that is not finite."""
    roots = _quick_roots(x) if x.width > _NARROW and has_plain_float32(x.device) else {}
    if others := [i for i in range(len(x)) if i not in roots]:
        matrices = x.tall()
        grams = torch.stack([_precise_gram(matrices[i], x.width) for i in others]).cpu()
        roots.update(zip(others, precise_roots(grams), strict=True))
    return torch.stack([roots[i] for i in range(len(x))]).to(x.device)


@np.errstate(all="ignore")
def _quick_roots(x: Ragged) -> dict[int, Tensor]:
    """By their places, of the matrices that are well conditioned."""
    grams = np.zeros((len(x), x.width, x.width), np.float32)
    for i in np.flatnonzero((x.widths == x.width) & (x.heights > x.width)).tolist():
        _add_quick_gram(x.tensors[i], x.transposed, grams[i])
    squares = grams.diagonal(0, 1, 2)
    in_range = ((squares > _SHORTEST) & (squares < _LONGEST)).all(1)
    lowered = _lowered(grams, 1 / np.sqrt(squares))
    return {
        i: _cholesky(torch.from_numpy(grams[i]))[0].T
        for i in np.flatnonzero(in_range).tolist()
        if not _cholesky(torch.from_numpy(lowered[i]))[1]
    }


def _lowered(grams: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Of unit columns, less the bound: they have a Cholesky factor if no eigenvalue is under it."""
    cosines = np.triu(grams, 1)
    cosines *= gains[:, :, None]
    cosines *= gains[:, None, :]
    row_lengths = np.sqrt(1 + 2 * np.square(cosines).sum(2).mean(1, keepdims=True))
    np.einsum("bii->bi", cosines)[:] = 1 - _LEAST_EIGENVALUE * row_lengths
    return cosines


def _add_quick_gram(stored: Tensor, transposed: bool, out: np.ndarray) -> None:
    a = stored.to(torch.float32, copy=True)  # a copy is aligned wherever the input lies
    height, width = a.shape[::-1] if transposed else a.shape
    down, across = (1, height) if transposed else (width, 1)
    whole, rest = divmod(height, _BLOCK)
    for top, blocks, rows in ((0, whole, _BLOCK), (height - rest, 1, rest)):
        for left in range(0, width if blocks * rows else 0, _QUICK_BAND):
            # One call for each view: slicing would cost as much as a small product.
            corner, columns = top * down + left * across, min(_QUICK_BAND, width - left)
            band = a.as_strided((blocks, columns, rows), (rows * down, across, down), corner)
            right = a.as_strided((blocks, rows, width - left), (rows * down, down, across), corner)
            out[left : left + columns, left:] += torch.bmm(band, right).sum(0).numpy()


def _precise_gram(a: Tensor, size: int) -> Tensor:
    a = precise(a.float())  # a CPU widens half precision faster in two steps
    width = a.shape[1]
    step = _PRECISE_BAND if a.is_cpu else size
    if width == size <= step:
        return torch.mm(a.T, a)
    gram = a.new_zeros(size, size)
    for start in range(0, width, step):
        stop = min(start + step, width)
        gram[start:stop, start:width] = torch.mm(a[:, start:].T, a[:, start:stop]).T
    return gram


def precise_roots(grams: Tensor) -> Tensor:
    finite = np.isfinite(grams.numpy().diagonal(0, 1, 2)).all(1).tolist()
    factors = [
        _lifted_cholesky(gram).T if ok else torch.full_like(gram, torch.nan)
        for gram, ok in zip(grams, finite, strict=True)
    ]
    return torch.stack(factors).float()


def _lifted_cholesky(gram: Tensor) -> Tensor:
    factor, failed = _cholesky(gram)
    lift = 16 * _EPSILON
    while failed:  # singular, or indefinite by rounding: lift the diagonal by rounding errors
        empty = gram.diagonal() == 0
        factor, failed = _cholesky(gram + torch.diag(lift * gram.diagonal() + empty))
        factor[:, empty] = 0
        lift *= 8
    return factor
