"""For each matrix X of a ragged batch, F with F Fᵀ = XᵀX, as accurate as a QR decomposition.

It is the Cholesky factor of a float64 Gram matrix, or on a card that is slow at that, the result of
the two passes of `grading`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...runtime.cards import card_of
from ...runtime.launch import Launch
from ...runtime.tiles import Tiling
from ...svd.fused.cholesky import cholesky_solver, scratch_size
from ...svd.fused.gram import gram_tiling, lower_tiles
from .. import Ragged, to_device
from . import grading, kernels
from .products import bucket, programs_for
from .table import HEIGHT, table_of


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
        solver = cholesky_solver(size)
        launch = Launch(kernels.root_kernel, len(scratch), SOLVER=solver, num_warps=solver.warps)
        launch(grams, scratch, factors)
    else:
        _in_two_passes((left, right), grams, scratch, factors)
    return factors[:, :, : left.width].unbind()


def _gram(x: Ragged, out: Tensor, tiles: int, tiling: Tiling) -> None:
    rows, kind, storage = table_of(x)
    settings = {"SIZE": out.shape[1], "STORAGE": storage, "TILING": tiling}
    Launch(kernels.ragged_gram_kernel, len(x) * tiles, **settings)(rows, kind, out)


def _in_two_passes(
    sides: Sequence[Ragged], grams: Tensor, scratch: Tensor, factors: Tensor
) -> None:
    _, batch, size, _ = grams.shape
    solver, device = cholesky_solver(size), grams.device
    widths = to_device(np.array([x.widths for x in sides]), device)
    rough, gains = torch.empty_like(widths), grams.new_empty(2, batch, size)
    shared = grams, scratch, factors, torch.empty_like(grams), gains, widths, rough
    settings = {"SOLVER": solver, "num_warps": solver.warps}
    Launch(grading.two_pass_kernel, 2 * batch, second=0, **settings)(*shared)
    for x, *own in zip(sides, grams, gains, rough, strict=True):
        _graded_gram(x, *own)
    Launch(grading.two_pass_kernel, 2 * batch, second=1, **settings)(*shared)


def _graded_gram(x: Ragged, maps: Tensor, gains: Tensor, rough: Tensor) -> None:
    """The Gram matrices of Y = X · map take the place of the maps."""
    size, card = maps.shape[1], card_of(x.device)
    graded = x.like(np.full(len(x), size), size, torch.float32)
    source, target, sharing = table_of(x), table_of(graded), programs_for(x)
    target.rows[:, HEIGHT.value] *= rough  # the others need no second pass
    tiling, of_gram = _tilings(size, card.precision(torch.float32, scaled=True))
    Launch(
        grading.grade_kernel,
        len(x) * sharing,
        sharing=sharing,
        SIZE=size,
        X=source.storage,
        OUT=target.storage,
        TILING=tiling,
    )(source.rows, source.kind, target.rows, target.kind, maps.view(torch.float16), gains)
    _gram(graded, maps, *lower_tiles(size, of_gram))


def _tilings(size: int, precision: str) -> tuple[Tiling, Tiling]:
    """For Y, and for its Gram matrix."""
    tile = min(size, 32) if size % 64 else 64
    warps = 4 if tile == 64 else 1
    return Tiling(128, tile, min(size, 32), "halves"), Tiling(tile, tile, 32, precision, warps)
