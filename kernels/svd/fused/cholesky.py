"""The Cholesky factor of one Gram matrix, singular or not.

The matrix is first scaled to a unit diagonal. If it is singular within rounding, its other entries
are shrunk by a small share, which is a shift of its eigenvalues. A small matrix is then factored in
registers, and a large one in panels. Rows of the identity, put under the matrix, come out as the
inverse of the factor's transpose.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ...runtime.floats import epsilon
from ...runtime.launch import power_of_two
from ...runtime.tiles import Matrix, dot, load_tile, store_tile, transposed
from .registers import only

PANEL = tl.constexpr(16)
MOST_SHRINK = tl.constexpr(0.01)
_STAGE = tl.constexpr(8)  # rows that one loop of `_in_registers` eliminates


class Cholesky(NamedTuple):
    """The memory of one factorisation.

    The scratch holds, column by column, the factor F above F⁻ᵀ. Outside their triangles they may
    hold anything. Then come the `weights`.
    """

    gram: tl.tensor  # size × size, of which n × n are used
    scratch: tl.tensor
    n: tl.tensor
    size: tl.tensor  # a multiple of PANEL


def scratch_size(size: int) -> int:
    return (2 * size + 1) * size


def cholesky_warps(size: int, dtype: torch.dtype) -> int:
    """Where a column fits in a thread's registers, enough for a thread each."""
    if size <= (128 if dtype == torch.float32 else 80):
        return power_of_two(size, 32) // 32
    return 2 if size < 192 else 4


@triton.jit
def scratch_of(base: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return base + index.to(tl.int64) * ((2 * size + 1) * size)


@triton.jit
def weights(scratch: tl.tensor, size: tl.tensor) -> tl.tensor:
    """One over the length of each column, or 0 for an empty one."""
    return scratch + 2 * size * size


@triton.jit
def weigh(c: Cholesky, floor: tl.tensor, WARPS: tl.constexpr) -> None:
    """Notes the weights of gram + floor · I. That of a column that is not finite is NaN."""
    for top in range(0, c.size, 32 * WARPS):
        i = top + tl.arange(0, 32 * WARPS)
        squares = tl.where(i < c.n, tl.load(c.gram + i * (c.size + 1), i < c.n) + floor, 0)
        weight = tl.where(squares > 0, tl.rsqrt(tl.where(squares > 0, squares, 1)), 0)
        tl.store(weights(c.scratch, c.size) + i, weight + 0 * squares, i < c.size)
    tl.debug_barrier()


@triton.jit
def _inverse_root(pivot: tl.tensor) -> tl.tensor:
    """A pivot that is lost in rounding gives a root so large that the attempt counts as failed.
    In float64 this is quicker than Triton's own root."""
    x = tl.where(pivot > 0.25 * epsilon(pivot), pivot, 0.25 * epsilon(pivot))
    root = tl.rsqrt(x.to(tl.float32)).to(x.dtype)
    if x.dtype == tl.float64:
        excess = 1 - x * root * root
        root += root * excess * (0.5 + 0.375 * excess)
    return root


@triton.jit
def _eliminate(corner: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Factors the diagonal block at this place of the scratch, and writes its block of F⁻ᵀ too.

    Half of a warp's threads take the block's rows, and the others those of the identity. Returns
    whether the block is singular within rounding.
    """
    lane = tl.arange(0, 32)
    row, nowhere = lane % PANEL, 0 * lane
    pointers = corner + tl.where(lane < PANEL, row, size + row)
    largest = tl.zeros((32,), corner.dtype.element_ty)
    columns, finished = (), ()  # type: tl.tuple, tl.tuple
    for _ in tl.static_range(PANEL):
        columns += (largest,)
    # Triton takes seconds over many loads and stores, so these loops are left for LLVM to unroll.
    for column in tl.range(PANEL, num_stages=1):
        entries = tl.load(pointers + column * 2 * size, lane < PANEL, other=0.0)
        columns = columns[1:] + (tl.where(lane == PANEL + column, 1, entries),)  # noqa: RUF005
        largest += 0 * entries
    # Adding these zeros makes all the loads start now. The compiler would start each one late.
    columns = (columns[0] + largest,) + columns[1:]  # noqa: RUF005
    tl.debug_barrier()
    for k in tl.static_range(PANEL):
        pivot = tl.gather(columns[0], nowhere + k, 0)
        root = _inverse_root(pivot)
        done, later = tl.where(lane >= k, columns[0] * root, 0), ()  # type: tl.tensor, tl.tuple
        for j in tl.static_range(1, PANEL - k):
            later += (columns[j] - done * tl.gather(done, nowhere + (k + j), 0),)
        columns, largest = later, tl.maximum(largest, tl.abs(done))
        finished += (done,)
    for column in tl.range(PANEL, num_stages=1):
        tl.store(pointers + column * 2 * size, finished[0])
        finished = finished[1:] + finished[:1]
    return tl.max(largest * largest) * epsilon(largest) >= 1


@triton.jit
def _in_registers(
    c: Cholesky, shrink: tl.tensor, SIZE: tl.constexpr, WARPS: tl.constexpr
) -> tl.tensor:
    """`attempt` by Gaussian elimination, with a thread for each column.

    The inverse takes the place of the entries that have become zero. So row k ends as column k of
    F⁻ᵀ up to the diagonal, and of F from there on.
    """
    gram, scratch, n, _ = c
    columns, gains = tl.arange(0, 32 * WARPS), weights(scratch, SIZE)
    i, j = columns[:, None], columns[None, :]
    # The hint keeps the loads narrow, so that each thread has a whole column.
    tile = tl.load(tl.multiple_of(gram + i * SIZE + j, (4, 4)), (i < SIZE) & (j < SIZE), other=0.0)
    own = tl.load(gains + columns, columns < n, other=0.0)
    tile *= own[:, None] * (own * (1 - shrink))[None, :]
    tile = only(i < SIZE, tl.where(i == j, 1, tl.where((i < n) & (j < n), tile, 0)))
    largest = tl.zeros((32 * WARPS,), tl.float32)
    for FIRST in tl.static_range(0, SIZE, _STAGE):
        has_k = (i >= FIRST) & (i < FIRST + _STAGE)
        for k in tl.range(FIRST, FIRST + _STAGE, num_stages=1):
            row = tl.sum(only(has_k, only(i == k, tile)), 0)
            column = tl.broadcast_to(row[:, None], tile.shape)  # What is left is symmetric.
            pivot = tl.sum(only(has_k, only(i == k, column)), 0)
            root = _inverse_root(pivot)
            inverse = tl.where(columns == k, 1, row) * root
            # The 1 that is added here leaves the inverse's entries in column k.
            shares = tl.where(columns == k, row + 1, row) * (root * root)
            tile = only((i >= FIRST) & (i < SIZE), tile - column * shares[None, :])
            largest = tl.maximum(largest, tl.abs(inverse.to(tl.float32)))
            out = tl.multiple_of(scratch + k * 2 * SIZE + columns, 4)
            tl.store(out, row * root, columns < SIZE)
            tl.store(out + SIZE, inverse, columns < SIZE)
    tl.debug_barrier()
    return tl.max(largest * largest) * epsilon(shrink) >= 1


@triton.jit
def _in_panels(c: Cholesky, shrink: tl.tensor, invert: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """`attempt` from left to right: one warp factors and inverts a panel's diagonal block, and
    matrix products do the rest."""
    ROWS: tl.constexpr = 32 * WARPS
    gram, scratch, n, size = c
    gains, failed = weights(scratch, size), size < 0
    step, down = tl.arange(0, PANEL)[None, :], tl.arange(0, ROWS)[:, None]
    by_columns = Matrix(scratch, 2 * size, size, 1, 2 * size)
    for first in tl.range(0, size, PANEL, num_stages=1):
        start = tl.multiple_of(first, 16)
        end, column = tl.where(invert, size + start, size), start + step
        panel = Matrix(scratch, end, size, 1, 2 * size)
        shares = tl.load(gains + column) * (1 - shrink)
        for top in tl.range(start, end, ROWS, num_stages=1):
            row, total = top + down, tl.zeros((ROWS, PANEL), gram.dtype.element_ty)
            tile = load_tile(Matrix(gram, size, size, 1, size), top, start, ROWS, PANEL)
            tile *= tl.load(gains + row, row < size, other=0.0) * shares
            tile = tl.where(row == column, 1, tl.where((row < n) & (column < n), tile, 0))
            for k in tl.range(0, start, PANEL, num_stages=3):
                earlier = Matrix(scratch, tl.minimum(end, size + k + PANEL), size, 1, 2 * size)
                pivots = load_tile(transposed(by_columns), k, start, PANEL, PANEL)
                total = dot(load_tile(earlier, top, k, ROWS, PANEL), pivots, total, "ieee")
            store_tile(panel, top, start, tile - total)
        tl.debug_barrier()
        failed |= _eliminate(scratch + start * (2 * size + 1), size)
        tl.debug_barrier()
        block = load_tile(transposed(by_columns), start, start, PANEL, PANEL)
        inverse = load_tile(by_columns, size + start, start, PANEL, PANEL)
        for top in tl.range(start + PANEL, end, ROWS, num_stages=1):
            # One step of refinement makes the product with the inverse as exact as a substitution.
            tile = load_tile(panel, top, start, ROWS, PANEL)
            rough = dot(tile, inverse, tl.zeros_like(tile), "ieee")
            rest = tile - dot(rough, block, tl.zeros_like(tile), "ieee")
            store_tile(panel, top, start, dot(rest, inverse, rough, "ieee"))
        tl.debug_barrier()
    return failed


@triton.jit
def attempt(
    c: Cholesky, shrink: tl.tensor, invert: tl.tensor, SIZE: tl.constexpr, WARPS: tl.constexpr
) -> tl.tensor:
    """Factors the weighted matrix, with its off-diagonal entries shrunk by a share.

    Returns whether it failed: rounding may have made the matrix indefinite.
    """
    if SIZE <= 32 * WARPS:
        return _in_registers(c, shrink, SIZE, WARPS)
    else:
        return _in_panels(c, shrink, invert, WARPS)


@triton.jit
def write(
    c: Cholesky, out: tl.tensor, scale: tl.tensor, inverse: tl.tensor, WARPS: tl.constexpr
) -> tl.tensor:
    """Writes scale · F, or the `inverse` F⁻ᵀ, row-major and without the weights. For the inverse,
    returns the most that it amplifies rounding errors."""
    _, scratch, _, size = c
    step, down = tl.arange(0, PANEL)[None, :], tl.arange(0, 32 * WARPS)[:, None]
    growth = tl.zeros((1, PANEL), out.dtype.element_ty)
    for start in tl.range(0, size, PANEL, num_stages=1):
        lengths = tl.zeros_like(growth)
        for top in tl.range(0, size, 32 * WARPS, num_stages=1):
            row, column = top + down, start + step
            written = (row < size) & tl.where(inverse, row <= column, row >= column)
            half = scratch + tl.where(inverse, size, 0)
            tile = tl.load(half + column * 2 * size + row, written, other=0.0)
            lengths += tl.sum((tile * tile).to(growth.dtype), 0, keep_dims=True)
            weight = tl.load(weights(scratch, size) + row, row < size, other=0.0)
            direct = tl.where(weight == 0, 0, scale) / tl.where(weight == 0, 1, weight)
            tile *= tl.where(inverse, weight, direct)
            tl.store(out + row * size + column, tile, row < size)
        growth = tl.maximum(growth, lengths)
    tl.debug_barrier()
    return tl.sqrt(tl.max(growth))


@triton.jit
def times_triangle(a: Matrix, b: Matrix, TILE: tl.constexpr) -> None:
    """a = a @ b, where both are lower triangular."""
    for top in range(0, a.rows, TILE):
        for left in range(0, top + 1, TILE):
            total = tl.zeros((TILE, TILE), a.pointer.dtype.element_ty)
            for k in range(left, top + TILE, 16):
                rows = load_tile(a, top, k, TILE, 16)
                total = dot(rows, load_tile(b, k, left, 16, TILE), total, "ieee")
            tl.debug_barrier()
            store_tile(a, top, left, total)
