"""For each matrix X of a ragged batch, F with F Fᵀ = XᵀX, as accurate as a QR decomposition.

It is the Cholesky factor of a float64 Gram matrix, or on a card that is slow at that, the result of
the two passes of `grading`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...runtime.cards import card_of
from ...runtime.launch import Launch, power_of_two
from ...runtime.tiles import Tiling
from ...svd.fused.cholesky import cholesky_warps, scratch_size
from ...svd.fused.gram import gram_tiling, lower_tiles
from .. import Ragged, to_device
from . import grading, kernels
from .products import bucket, programs_for
from .table import table_of


def roots(left: Ragged, right: Ragged) -> Sequence[Tensor]:
    """Of two batches of one length and width, each as (batch, width, its bucket)."""
    size, card = bucket(left.width), card_of(left.device)
    dtype = torch.float64 if card.fast_float64 else torch.float32
    grams = torch.empty(2, len(left), size, size, dtype=dtype, device=left.device)
    for x, out in zip((left, right), grams, strict=True):
        _gram(x, out, *gram_tiling(size, x.dtype, table_of(x).storage, card, dtype))
    factors = torch.empty_like(grams, dtype=torch.float32)
    scratch = grams.new_empty(2 * len(left), scratch_size(size))
    if card.fast_float64:
        warps = cholesky_warps(size, dtype)
        launch = Launch(kernels.root_kernel, len(scratch), SIZE=size, WARPS=warps, num_warps=warps)
        launch(grams, scratch, factors)
    else:
        _in_two_passes((left, right), grams, scratch, factors)
    return factors[:, :, : left.width].unbind()


def _gram(x: Ragged, out: Tensor, tiles: int, tiling: Tiling) -> None:
    rows, kind, storage = table_of(x)
    settings = {"SIZE": out.shape[-1], "STORAGE": storage, "TILING": tiling}
    Launch(kernels.ragged_gram_kernel, len(x) * tiles, **settings)(rows, kind, out)


def _in_two_passes(
    sides: Sequence[Ragged], grams: Tensor, scratch: Tensor, factors: Tensor
) -> None:
    _, batch, size, _ = grams.shape
    warps, device = cholesky_warps(size, grams.dtype), grams.device
    heights, widths = np.concatenate([(x.heights, x.widths) for x in sides], 1)
    widths *= heights > 0  # a matrix with no rows can have no second pass, and its root is zero
    graded = Ragged.empty(
        heights,
        np.full(2 * batch, size),
        width=size,
        transposed=False,
        dtype=torch.float32,
        device=device,
    )
    y, gains = table_of(graded), grams.new_empty(2 * batch, size)
    tensors = grams, scratch, factors, torch.empty_like(grams), gains, to_device(widths, device)
    settings = {"SIZE": size, "PADDED": power_of_two(size), "WARPS": warps, "num_warps": warps}
    Launch(grading.two_pass_kernel, 2 * batch, second=0, **settings)(*tensors, y.rows)

    tile, maps = min(size, 32) if size % 64 else 64, grams.view(torch.float16)
    for first, x in zip((0, batch), sides, strict=True):
        source, sharing = table_of(x), programs_for(x)
        Launch(
            grading.grade_kernel,
            batch * sharing,
            first=first,
            sharing=sharing,
            SIZE=size,
            X=source.storage,
            Y=y.storage,
            TILING=Tiling(128, tile, min(size, 32), "halves"),
        )(source.rows, source.kind, y.rows, y.kind, maps, gains)
    precision = card_of(device).precision(torch.float32, scaled=True)
    _gram(
        graded, grams, *lower_tiles(size, Tiling(tile, tile, 32, precision, 4 if tile > 32 else 1))
    )
    Launch(grading.two_pass_kernel, 2 * batch, second=1, **settings)(*tensors, y.rows)
