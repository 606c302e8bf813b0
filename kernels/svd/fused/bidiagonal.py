"""Householder reflections that make a square matrix bidiagonal (Golub and Kahan, 1965).

Step k reflects the columns so that row k has only its diagonal entry, and then the rows so that
column k has only one more entry, just above that. The steps go from the last row to the first, so
what is left to do is always the top left corner. Each launch shrinks that corner: in memory while
it is large, and then in registers.

A step turns A into A − x vᵀ − u yᵀ, where I − v vᵀ and I − u uᵀ are its two reflections. Each side
keeps its vector, u or v, as row k of its matrix of reflections.
"""

import triton
import triton.language as tl

from ...runtime.floats import least
from ...runtime.tiles import Matrix, dot, load_tile, store_tile
from .registers import (
    across,
    as_row,
    chunk_starts,
    column_indices,
    down,
    only,
    row_indices,
    row_starts,
    tile_pointers,
)
from .workspace import (
    ABOVE,
    DIAGONAL,
    LEFT,
    MATRIX,
    REFLECTIONS,
    RIGHT,
    SPARE,
    matrix_of,
    row_of,
    workspace,
)


@triton.jit
def _reflection(square: tl.tensor, pivot: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """For a vector a of this squared length, whose entry k is the pivot: the entry that is left of
    it, and the gain in v = gain · (a − that entry · eₖ). A vector of almost zero is left alone."""
    reflects = square > least(square) * 2.0**30
    length = tl.sqrt(tl.where(reflects, square, 1))
    gain = tl.rsqrt(length * (length + tl.abs(pivot)))
    entry = tl.where(pivot < 0, length, -length)
    return tl.where(reflects, entry, pivot), tl.where(reflects, gain, 0)


@triton.jit(do_not_specialize=["work_stride", "n"])
def reduce_kernel(
    works: tl.tensor,
    work_stride: tl.tensor,
    n: tl.tensor,
    CORNER: tl.constexpr,
    STOP: tl.constexpr,
    STAGE: tl.constexpr,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Reduces a corner of CORNER rows, in a tile of N × N registers, until STOP rows are left.

    Each STAGE of rows has a loop of its own, which works only on what is left of the corner.
    """
    work = workspace(works, tl.program_id(0), work_stride, n)
    lefts, rights = matrix_of(work, REFLECTIONS + LEFT), matrix_of(work, REFLECTIONS + RIGHT)
    i, j, group = row_indices(N, GROUPS), column_indices(N, CHUNK), row_indices(GROUPS, GROUPS)
    tops, starts, size = row_starts(N, GROUPS), chunk_starts(N, CHUNK), work.size
    pointers = tile_pointers(matrix_of(work, MATRIX).pointer, i * size + j)
    in_corner = (tops < CORNER) & (starts < CORNER)
    tile = only(in_corner, tl.load(pointers, in_corner & (i < n) & (j < size), other=0.0))
    last, place = tl.minimum(n, CORNER) - 1, group * CHUNK + column_indices(CHUNK, CHUNK)
    nothing = tl.sum(only(tops < 0, tile), 0, keep_dims=True)  # gives a row the layout of the tile
    row = as_row(down(tl.where(i == last, tile, 0)), CHUNK) + nothing
    diagonal, above = tl.zeros(place.shape, tile.dtype), tl.zeros(place.shape, tile.dtype)
    for END in tl.static_range(CORNER, STOP, -STAGE):
        # What is left of the corner, and the parts of it where column k and row k − 1 can be.
        rows, columns = tops < END, starts < END
        left, has_k = rows & columns, columns & (starts + CHUNK > END - STAGE)
        has_next = left & (tops + GROUPS >= END - STAGE)
        for k in range(tl.minimum(last, END - 1), END - STAGE - 1, -1):
            in_column, in_row = (j == k).to(tile.dtype), (i == k - 1).to(tile.dtype)
            row = tl.where(has_k, tl.where(j <= k, row, 0), only(columns, row))
            pivot = across(only(has_k, row * in_column))
            entry, gain = _reflection(across(only(columns, row * row)), pivot)
            v = only(columns, tl.where(has_k, row - entry * in_column, row) * gain)
            diagonal = tl.where(place == k, entry, diagonal)
            x = across(only(left, tile * v))
            column = across(only(rows & has_k, tile * in_column))
            # The column must have the very bits of the tile's, whose products give its length.
            column = tl.where(i < k, tl.fma(-x, (pivot - entry) * gain, column), 0)
            tile = only(left, tl.fma(-x, v, tile))
            stored = (group == 0) & (starts < (END + 31) // 32 * 32) & (j < size)
            tl.store(tile_pointers(rights.pointer, (k + group) * size + j), v, stored)

            products = as_row(down(only(left, tile * column)), CHUNK) + nothing
            row = as_row(down(only(has_next, tile * in_row)), CHUNK) + nothing
            pivot = across(only(has_k, row * in_column))
            entry, gain = _reflection(across(only(has_k, products * in_column)), pivot)
            u, y = only(rows, (column - entry * in_row) * gain), (products - entry * row) * gain
            tile, row = only(left, tile - u * y), row - (pivot - entry) * gain * y
            tl.store(lefts.pointer + k * size + i, u, i < size)
            above = tl.where(place == k, entry, above)
    tl.store(pointers, tile, (tops < STOP) & (starts < STOP) & (i < STOP) & (j < STOP))
    tl.store(tile_pointers(row_of(work, DIAGONAL), place), diagonal, place < CORNER)
    tl.store(tile_pointers(row_of(work, ABOVE), place), above, place < CORNER)


@triton.jit
def _combined(terms: Matrix, shares: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """The sum of the terms' rows, each times its share."""
    s, j = tl.arange(0, shares.shape[0])[:, None], tl.arange(0, N)[None, :]
    # The hint keeps the loads narrow, so that each thread has whole columns.
    pointers = tl.multiple_of(terms.pointer + s * terms.row_stride + j, (4, 4))
    tile = tl.load(pointers, (s < terms.rows) & (j < terms.columns), other=0.0)
    return tl.sum(tile * shares[:, None], 0)


@triton.jit
def _column(a: Matrix, k: tl.tensor, N: tl.constexpr) -> tl.tensor:
    i = tl.arange(0, N)
    return tl.load(a.pointer + i * a.row_stride + k, i < a.rows, other=0.0)


@triton.jit
def _tile(a: Matrix, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    inside = (i >= 0) & (i < a.rows) & (j < a.columns)
    return tl.load(tile_pointers(a.pointer, i * a.row_stride + j), inside, other=0.0)


@triton.jit(do_not_specialize=["work_stride", "n", "stop"])
def stream_kernel(
    works: tl.tensor,
    work_stride: tl.tensor,
    n: tl.tensor,
    stop: tl.tensor,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Reduces a corner of N × N, in memory, until `stop` rows are left.

    A step reads the corner once, ROWS rows at a time. Its two terms are only noted, so the true
    corner is A − Pᵀ Q, with x and u as rows of P, and v and y as rows of Q. When there are TERMS of
    them, one matrix product subtracts them all.
    """
    TERMS: tl.constexpr = TILING.depth
    WARPS: tl.constexpr = TILING.warps
    STAGES: tl.constexpr = TILING.stages
    PRECISION: tl.constexpr = TILING.precision
    work = workspace(works, tl.program_id(0), work_stride, n)
    a, spare, size = matrix_of(work, MATRIX).pointer, matrix_of(work, SPARE).pointer, work.size
    lefts, rights = matrix_of(work, REFLECTIONS + LEFT), matrix_of(work, REFLECTIONS + RIGHT)
    corrections, columns = spare + 2 * TERMS * size, spare + (2 * TERMS + 1) * size
    i, j, s = row_indices(ROWS, WARPS), column_indices(N, CHUNK), row_indices(TERMS, WARPS)
    place, last, noted = tl.arange(0, N), tl.minimum(n, N) - 1, 0
    row = tl.load(a + last * size + place, place <= last, other=0.0)
    for k in range(last, stop - 1, -1):
        used = (k // 8 + 1) * 8  # the columns up to k, rounded up for wide loads
        p = Matrix(spare, noted, used, size, 1)
        q = Matrix(spare + TERMS * size, noted, used, size, 1)
        corner = Matrix(a, k, used, size, 1)
        # Every other pass goes upwards, so that it starts with the rows that the cache still has.
        own, onwards = i + k % 2 * ((k - 1) // ROWS * ROWS), (1 - k % 2 * 2) * ROWS
        following = _tile(corner, own, j)  # Only with one stage is this read, ahead of its use.
        old_column = _column(corner, k, N) - _combined(p, _column(q, k, TERMS), N)
        old_row = tl.load(a + (k - 1) * size + place, place < used, other=0.0)
        old_row -= _combined(q, _column(p, k - 1, TERMS), N)

        # The first reflection makes column k the product of the corner and `direction`.
        square, pivot = tl.split(tl.sum(tl.join(row * row, tl.where(place == k, row, 0)), 0))
        entry, gain = _reflection(square, pivot)
        v, v_k = tl.where(place == k, row - entry, row) * gain, (pivot - entry) * gain
        direction = as_row(tl.where(place == k, 1, 0) - v_k * v, CHUNK)
        along = tl.reshape(across(_tile(q, s, j) * direction), (TERMS,))
        tl.store(corrections + place, _combined(p, along, N), place < size)
        tl.store(rights.pointer + k * size + place, v, place < size)
        tl.store(row_of(work, DIAGONAL) + k, entry)
        tl.debug_barrier()

        # One pass gives that column, and its products with all the other columns.
        products, first = (
            tl.zeros((1, j.shape[1], WARPS, CHUNK), row.dtype),
            column_indices(CHUNK, CHUNK),
        )
        next_correction = tl.load(corrections + own, own < k, other=0.0)
        for _ in tl.range(0, k, ROWS, num_stages=STAGES):
            if STAGES == 1:
                tile, following = following, _tile(corner, own + onwards, j)
                correction, later = next_correction, own + onwards
                next_correction = tl.load(
                    corrections + later, (later >= 0) & (later < k), other=0.0
                )
            else:
                tile, correction = (
                    _tile(corner, own, j),
                    tl.load(corrections + own, own < k, other=0.0),
                )
            entries = across(tile * direction) - correction
            products += tl.sum(tile * entries, 0, keep_dims=True)
            # Each entry is stored four times. A single one would first be moved to another warp.
            tl.store(tile_pointers(columns, 4 * own + first), entries, (own < k) & (first < 4))
            own += onwards
        tl.debug_barrier()

        # The second reflection follows from those sums.
        column = tl.load(columns + 4 * place, place < k, other=0.0)
        along = across(_tile(p, s, j) * as_row(column, CHUNK))
        products = down(products - tl.sum(_tile(q, s, j) * along, 0, keep_dims=True))
        x = (old_column - column) * tl.where(gain != 0, 1 / v_k, 0)
        x = tl.where(place < k, x, 0)
        sums = tl.join(column, x)
        square, x_along = tl.split(tl.sum(sums * column[:, None], 0))
        pivot, x_pivot = tl.split(tl.sum(tl.where(place[:, None] == k - 1, sums, 0), 0))
        entry, gain = _reflection(square, pivot)
        u, old_row = tl.where(place == k - 1, column - entry, column) * gain, old_row - x_pivot * v
        y = tl.where(place < k, (products - x_along * v - entry * old_row) * gain, 0)
        row = tl.where(place < k, old_row - (pivot - entry) * gain * y, 0)
        tl.store(lefts.pointer + k * size + place, u, place < size)
        tl.store(row_of(work, ABOVE) + k, entry)
        tl.store(p.pointer + noted * size + place, x, place < size)
        tl.store(q.pointer + noted * size + place, v, place < size)
        tl.store(p.pointer + (noted + 1) * size + place, u, place < size)
        tl.store(q.pointer + (noted + 1) * size + place, y, place < size)
        tl.debug_barrier()

        noted += 2
        if k % (TERMS // 2) == 0:
            all_p = Matrix(spare, used, noted, 1, size)
            all_q = Matrix(q.pointer, noted, used, size, 1)
            for top in range(0, k, TILING.rows):
                shares = -load_tile(all_p, top, 0, TILING.rows, TERMS)
                for left in tl.range(0, k, TILING.columns, num_stages=STAGES):
                    part = load_tile(corner, top, left, TILING.rows, TILING.columns)
                    terms = load_tile(all_q, 0, left, TERMS, TILING.columns)
                    store_tile(corner, top, left, dot(shares, terms, part, PRECISION))
            noted = 0
            tl.debug_barrier()
