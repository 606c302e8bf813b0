"""For each matrix X of a ragged batch, F with F Fᵀ = XᵀX, as accurate as a QR decomposition."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...matmul.fused import matmul
from ...runtime.cards import card_of
from ...runtime.launch import Launch
from ...svd.fused import batch_invariant_svd
from ...svd.fused.cholesky import cholesky_solver, scratch_size
from ...svd.fused.gram import gram_tiling
from .. import Ragged
from . import kernels
from .lengths import row_lengths
from .products import bucket, multiply
from .table import table_of


def roots(left: Ragged, right: Ragged) -> Sequence[Tensor]:
    """Of two batches of one length and width, each as (batch, width, its bucket)."""
    if card_of(left.device).fast_float64:
        padded = _cholesky([left, right], torch.float64)
    else:
        padded = torch.stack([_in_float32(left), _in_float32(right)])
    return padded[:, :, : left.width].unbind()


def _in_float32(x: Ragged) -> Tensor:
    """A float32 Gram matrix resolves only the larger singular values, unless the columns are
    graded already. The first one yields a basis that grades them, and the second one the root."""
    [rough] = _cholesky([x], torch.float32)
    size, lengths = rough.shape[1], row_lengths(rough).float().clamp_min(1e-18)[:, :, None]
    basis = batch_invariant_svd((rough / lengths).mT, "basis")[2].mT
    graded = x.like(np.full(len(x), size), size, torch.float32)
    multiply(x, basis / lengths, graded)
    return matmul(basis * lengths, _cholesky([graded], torch.float32)[0])


def _cholesky(sides: Sequence[Ragged], dtype: torch.dtype) -> Tensor:
    batch, size, device = len(sides[0]), bucket(sides[0].width), sides[0].device
    grams = torch.empty(len(sides), batch, size, size, dtype=dtype, device=device)
    for x, out in zip(sides, grams, strict=True):
        rows, kind, storage = table_of(x)
        tiles, tiling = gram_tiling(size, x.dtype, storage, card_of(device), dtype)
        settings = {"SIZE": size, "STORAGE": storage, "TILING": tiling}
        Launch(kernels.ragged_gram_kernel, batch * tiles, **settings)(rows, kind, out)
    count, factors = len(sides) * batch, torch.empty_like(grams, dtype=torch.float32)
    solver = cholesky_solver(size)
    launch = Launch(kernels.root_kernel, count, SOLVER=solver, num_warps=solver.warps)
    launch(grams, grams.new_empty(count, scratch_size(size)), factors)
    return factors
