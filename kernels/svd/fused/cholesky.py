"""The Cholesky factor of one Gram matrix, singular or not.

It goes left to right in panels. Tensor cores subtract the earlier panels; then a thread takes each
row, and every warp factors the panel's diagonal block for itself. Rows of the identity, put under
the matrix, come out as the inverse of the factor's transpose.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.floats import epsilon, places
from ...runtime.launch import power_of_two
from ...runtime.tiles import Matrix, dot, load_tile, store_tile

PANEL = tl.constexpr(16)
MOST_SHRINK = tl.constexpr(0.01)


class Solver(NamedTuple):
    """The launch settings of a program that works on one square matrix."""

    size: int  # a multiple of 16
    padded: int  # the next power of two
    warps: int
    slots: int = 0  # for Jacobi alone: a block has slots × lanes columns
    lanes: int = 0


def cholesky_solver(size: int) -> Solver:
    return Solver(size, power_of_two(size), warps=power_of_two(size // 64, most=4))


def scratch_size(size: int) -> int:
    """The factor and its inverse, by columns; one panel of them; the order; the row scales."""
    return (2 * size + 2 * PANEL.value + 2) * size


@triton.jit
def scratch_of(base: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return base + index.to(tl.int64) * ((2 * SIZE + 2 * PANEL + 2) * SIZE)


@triton.jit
def _eliminate(
    panel: tl.tensor,
    columns: tl.tensor,
    start: tl.tensor,
    top: tl.tensor,
    end: tl.tensor,
    SIZE: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """Turn some rows of a panel into those of the factor. Returns the least pivot."""
    place = tl.arange(0, WARPS)[:, None] * 32 + tl.arange(0, 32)[None, :]
    row, nowhere = top + place, 0 * place
    smallest = tl.full(place.shape, 1, panel.dtype.element_ty)
    block, rows, finished = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for _ in tl.static_range(PANEL):
        block += (smallest,)
    rows = block
    # Triton takes seconds over many loads and stores, so these loops are left for LLVM to unroll.
    for column in tl.range(PANEL, num_stages=1):
        source = panel + column * 2 * SIZE
        block = block[1:] + (tl.load(source + start + place % PANEL),)  # noqa: RUF005
        rows = rows[1:] + (tl.load(source + row, row < end, other=0.0),)  # noqa: RUF005
    for k in tl.static_range(PANEL):
        pivot = tl.gather(block[0], nowhere + k, 1)
        smallest = tl.minimum(smallest, pivot)
        root = tl.rsqrt(tl.where(pivot > epsilon(pivot), pivot, 1))
        done_block, done = block[0] * root, tl.where(row >= start + k, rows[0] * root, 0)
        finished += (done,)
        later_block, later = (), ()  # type: tl.tuple, tl.tuple
        for j in tl.static_range(1, PANEL - k):
            share = tl.gather(done_block, nowhere + (k + j), 1)
            later_block += (block[j] - done_block * share,)
            later += (rows[j] - done * share,)
        block, rows = later_block, later
    for column in tl.range(PANEL, num_stages=1):
        tl.store(columns + (start + column) * 2 * SIZE + row, finished[0], row < end)
        finished = finished[1:] + finished[:1]
    return smallest


@triton.jit
def _order_and_weights(scratch: tl.tensor, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    order = scratch + (2 * SIZE + 2 * PANEL) * SIZE
    return order, order + SIZE


@triton.jit
def arrange(
    gram: tl.tensor,
    scratch: tl.tensor,
    n: tl.tensor,
    floor: tl.tensor,
    sort: tl.tensor,
    SOLVER: tl.constexpr,
) -> None:
    """Notes the order of the pivots, and the weights that give gram + floor · I a unit diagonal."""
    SIZE: tl.constexpr = SOLVER.size
    order, weights = _order_and_weights(scratch, SIZE)
    i = tl.arange(0, SOLVER.padded)
    position = tl.where(sort, places(gram, SIZE + 1, n, SOLVER.padded), i)
    squares = tl.load(gram + i * (SIZE + 1), i < n, other=0.0) + tl.where(i < n, floor, 0)
    tl.store(order + position, i, i < SIZE)
    unusable = 0 * squares  # NaN unless finite
    weight = tl.where(squares > 0, tl.rsqrt(tl.where(squares > 0, squares, 1)), 0) + unusable
    tl.store(weights + position, weight, i < SIZE)
    tl.debug_barrier()


@triton.jit
def attempt(
    gram: tl.tensor,
    scratch: tl.tensor,
    n: tl.tensor,
    shrink: tl.tensor,
    invert: tl.tensor,
    SOLVER: tl.constexpr,
) -> tl.tensor:
    """Factors the arranged matrix in the scratch, with its off-diagonal entries shrunk by a share.

    Returns whether it failed: rounding may have made the matrix indefinite.
    """
    SIZE: tl.constexpr = SOLVER.size
    WARPS: tl.constexpr = SOLVER.warps
    ROWS: tl.constexpr = min(SOLVER.padded, 32 * WARPS)
    panel = scratch + 2 * SIZE * SIZE
    order, weights = _order_and_weights(scratch, SIZE)
    step, down = tl.arange(0, PANEL)[None, :], tl.arange(0, ROWS)[:, None]
    by_columns = Matrix(scratch, SIZE, SIZE, 2 * SIZE, 1)
    smallest = tl.full((WARPS, 32), 1, gram.dtype.element_ty)
    for start in tl.range(0, SIZE, PANEL, num_stages=1):
        end = tl.where(invert, SIZE + start + PANEL, SIZE)
        sources = tl.load(order + start + step).to(tl.int32)
        shares = tl.load(weights + start + step) * (1 - shrink)
        for top in tl.range(start, end, ROWS, num_stages=1):
            row = top + down
            own = tl.load(order + row, row < SIZE, other=SIZE).to(tl.int32)
            tile = tl.load(gram + sources * SIZE + own, (own < n) & (sources < n), other=0.0)
            tile *= tl.load(weights + row, row < SIZE, other=0.0) * shares
            tile = tl.where((row == start + step) | (row == SIZE + start + step), -1, -tile)
            for k in tl.range(0, start, PANEL, num_stages=2):
                earlier = Matrix(scratch, tl.minimum(end, SIZE + k + PANEL), SIZE, 1, 2 * SIZE)
                pivots = load_tile(by_columns, k, start, PANEL, PANEL)
                tile = dot(load_tile(earlier, top, k, ROWS, PANEL), pivots, tile, "ieee")
            store_tile(Matrix(panel, end, PANEL, 1, 2 * SIZE), top, 0, -tile)
        tl.debug_barrier()
        for top in tl.range(start, end, 32 * WARPS, num_stages=1):
            least = _eliminate(panel, scratch, start, top, end, SIZE, WARPS)
            smallest = tl.minimum(smallest, least)
        tl.debug_barrier()
    return tl.min(smallest) <= epsilon(shrink)


@triton.jit
def write(
    scratch: tl.tensor, out: tl.tensor, scale: tl.tensor, inverse: tl.tensor, SOLVER: tl.constexpr
) -> tl.tensor:
    """Writes scale · F, or the `inverse` F⁻ᵀ, row-major. For the inverse, returns the most that it
    amplifies rounding errors."""
    SIZE: tl.constexpr = SOLVER.size
    ROWS: tl.constexpr = min(SOLVER.padded, 32 * SOLVER.warps)
    order, weights = _order_and_weights(scratch, SIZE)
    step, down = tl.arange(0, PANEL)[None, :], tl.arange(0, ROWS)[:, None]
    growth = tl.zeros((1, PANEL), out.dtype.element_ty)
    for start in tl.range(0, SIZE, PANEL, num_stages=1):
        lengths = tl.zeros_like(growth)
        for top in tl.range(0, SIZE, ROWS, num_stages=1):
            row, column = top + down, start + step
            written = (row < SIZE) & tl.where(inverse, row <= column, row >= column)
            half = scratch + tl.where(inverse, SIZE, 0)
            tile = tl.load(half + column * 2 * SIZE + row, written, other=0.0)
            lengths += tl.sum((tile * tile).to(growth.dtype), 0, keep_dims=True)
            weight = tl.load(weights + row, row < SIZE, other=0.0)
            direct = tl.where(weight == 0, 0, scale) / tl.where(weight == 0, 1, weight)
            own = tl.load(order + row, row < SIZE, other=0.0).to(tl.int32)
            targets = out + own * SIZE + column
            tl.store(targets, tile * tl.where(inverse, weight, direct), row < SIZE)
        growth = tl.maximum(growth, lengths)
    tl.debug_barrier()
    return tl.sqrt(tl.max(growth))


@triton.jit
def cholesky(
    gram: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    floor: tl.tensor,
    scale: tl.tensor,
    invert: tl.tensor,
    SOLVER: tl.constexpr,
) -> tl.tensor:
    """`write` of F, where F Fᵀ = gram + floor · I; both are SIZE × SIZE and row-major.

    Pivots go in the order of the diagonal, largest first, which Jacobi needs in order to be quick
    on graded columns. With `invert` they go in their own order, and F⁻ᵀ is triangular. A failed
    attempt is made again, shrunk by a few rounding errors at first.
    """
    arrange(gram, scratch, n, floor, ~invert, SOLVER)
    shrink = tl.zeros((), gram.dtype.element_ty)
    again = True
    while again:
        again = attempt(gram, scratch, n, shrink, invert, SOLVER) & (shrink < MOST_SHRINK)
        shrink = tl.maximum(8 * shrink, 16 * epsilon(shrink))
    return write(scratch, out, scale, invert, SOLVER)
