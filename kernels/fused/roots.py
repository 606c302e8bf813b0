"""For each matrix X of a ragged batch, F with F Fᵀ = XᵀX, as accurate as a QR decomposition."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..ragged import Ragged
from . import ragged_kernels as kernels
from .card import card_of
from .cholesky import cholesky_constants, scratch_size
from .launch import Launch
from .lengths import row_lengths
from .listing import listing
from .matmul import matmul
from .ragged import bucket, multiply
from .svd import svd
from .tiling import gram_tiling


def roots(sides: Sequence[Ragged]) -> Tensor:
    """Of batches of one length and width: (sides, batch, width, its bucket)."""
    if card_of(sides[0].device).fast_float64:
        padded = _cholesky(sides, torch.float64)
    else:
        padded = torch.stack([_in_float32(x) for x in sides])
    return padded[:, :, : sides[0].width]


def _in_float32(x: Ragged) -> Tensor:
    """A float32 Gram matrix resolves only the larger singular values, unless the columns are
    graded already. The first one yields a basis that grades them, and the second one the root."""
    [rough] = _cholesky([x], torch.float32)
    size, lengths = rough.shape[1], row_lengths(rough).float().clamp_min(1e-18)[:, :, None]
    basis = svd((rough / lengths).mT.contiguous(), wanted="basis", same_in_any_batch=True)[2].mT
    graded = x.like(np.full(len(x), size), size, torch.float32)
    multiply(x, basis / lengths, graded)
    return matmul(basis * lengths, _cholesky([graded], torch.float32)[0])


def _cholesky(sides: Sequence[Ragged], dtype: torch.dtype) -> Tensor:
    batch, size, device = len(sides[0]), bucket(sides[0].width), sides[0].device
    grams = torch.empty(len(sides), batch, size, size, dtype=dtype, device=device)
    for x, out in zip(sides, grams, strict=True):
        table, kind, parts, align = listing(x)
        tiles, tiling = gram_tiling(size, x.dtype, x.transposed, align > 1, card_of(device), dtype)
        layout = {"SIZE": size, "PARTS": parts, "TRANSPOSED": x.transposed, "ALIGN": align}
        Launch(kernels.ragged_gram_kernel, batch * tiles, **layout, **tiling)(table, kind, out)
    count, factors = len(sides) * batch, torch.empty_like(grams, dtype=torch.float32)
    launch = Launch(kernels.root_kernel, count, **cholesky_constants(size))
    launch(grams, grams.new_empty(count, scratch_size(size)), factors)
    return factors
