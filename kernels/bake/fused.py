"""`add_product` in one pass over the weight: multiply, add, round and measure."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.cards import card_of
from ..runtime.launch import Launch, ceil_div
from ..runtime.tiles import Matrix, Tiling, load_tile, product_tile, store_tile, zero_tile
from . import reference
from .reference import Dither, Grid

MANY_STEPS = tl.constexpr(reference.MANY_STEPS)
EXPONENT_BITS = tl.constexpr(reference.EXPONENT_BITS)
_SIDE = 64


@triton.jit(do_not_specialize=["m", "n", "rank"])
def bake_kernel(
    weights: tl.tensor,
    ups: tl.tensor,
    downs: tl.tensor,
    row_seeds: tl.tensor,
    column_seeds: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    rank: tl.tensor,
    EPSILON: tl.constexpr,
    LEAST_STEP: tl.constexpr,
    HIGHEST: tl.constexpr,
    SPREAD: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """A program makes one tile, and gives the three `sums` of it."""
    ROWS: tl.constexpr = TILING.rows
    COLUMNS: tl.constexpr = TILING.columns
    tile, across = tl.program_id(0), tl.cdiv(n, COLUMNS)
    top, left = tile // across * ROWS, tile % across * COLUMNS
    up, down = Matrix(ups, m, rank, rank, 1), Matrix(downs, rank, n, n, 1)
    change = product_tile(up, down, top, left, None, zero_tile(TILING, tl.float32), TILING)
    before = load_tile(Matrix(weights, m, n, n, 1), top, left, ROWS, COLUMNS).to(tl.float32)
    exact = before + change

    power = (exact.to(tl.int32, bitcast=True) & EXPONENT_BITS).to(tl.float32, bitcast=True)
    step = tl.maximum(power * EPSILON, LEAST_STEP)
    i, j = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
    rows = tl.load(row_seeds + i, i < m, other=0).to(tl.uint32, bitcast=True)
    columns = tl.load(column_seeds + j, j < n, other=0).to(tl.uint32, bitcast=True)
    random = (rows[:, None] * columns[None, :]).to(tl.int32, bitcast=True).to(tl.float32)
    is_small = (tl.abs(change) < step * MANY_STEPS) & (change != 0)
    threshold = 0.5 + tl.where(is_small, random * (SPREAD * 2.0**-32), 0.0)
    steps = tl.div_rn(exact, step)
    below = tl.floor(steps)
    after = tl.where(steps - below > threshold, below + 1, below) * step
    after = tl.minimum(tl.maximum(after, -HIGHEST), HIGHEST)
    store_tile(Matrix(out, m, n, n, 1), top, left, after.to(out.dtype.element_ty))

    miss = after - before - change
    tl.store(sums + 3 * tile, tl.sum(change * change))
    tl.store(sums + 3 * tile + 1, tl.sum(miss * change))
    tl.store(sums + 3 * tile + 2, tl.sum(miss * miss))


def add_product(weight: Tensor, up: Tensor, down: Tensor, out: Tensor, dither: Dither) -> Tensor:
    (m, n), grid = weight.shape, Grid.of(out.dtype)
    tiles = ceil_div(m, _SIDE) * ceil_div(n, _SIDE)
    sums = up.new_empty(tiles, 3)
    launch = Launch(
        bake_kernel,
        tiles,
        m=m,
        n=n,
        rank=len(down),
        EPSILON=grid.epsilon,
        LEAST_STEP=grid.least_step,
        HIGHEST=grid.highest,
        SPREAD=dither.spread,
        TILING=Tiling(_SIDE, _SIDE, 16, card_of(weight.device).precision(torch.float32), stages=2),
    )
    launch(*(x.contiguous() for x in (weight, up, down)), dither.rows, dither.columns, out, sums)
    return sums.sum(0, dtype=torch.float64).cpu()
