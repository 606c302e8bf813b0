"""Householder reflections that make a square matrix bidiagonal (Golub and Kahan, 1965).

Step k reflects the columns so that row k has only its diagonal entry, and then the rows so that
column k has only one more entry, just above that. The steps go from the last row to the first, so
what is left to do is always the top left corner. Each launch halves that corner: in memory while it
is large, and then in registers.

A step turns A into A − x vᵀ − u yᵀ, where I − v vᵀ and I − u uᵀ are its two reflections. Each side
keeps its vector, u or v, as row k of its matrix of reflections.
"""

import triton
import triton.language as tl

from ...runtime.floats import least
from ...runtime.tiles import Matrix, dot, load_tile, store_tile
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


# A tile has four axes: a thread's rows, chunks of columns, GROUPS of threads, and the CHUNK of
# columns that the threads of a group share. A group lies within one warp, and has whole rows.


@triton.jit
def _rows(ROWS: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    own = tl.arange(0, ROWS // GROUPS)[:, None, None, None] * GROUPS
    return own + tl.arange(0, GROUPS)[None, None, :, None]


@triton.jit
def _columns(N: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    chunks = tl.arange(0, N // CHUNK)[None, :, None, None] * CHUNK
    return chunks + tl.arange(0, CHUNK)[None, None, None, :]


@triton.jit
def _pointers(base: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """The hints are true of the last axis, the only one along which a load is widened. On the
    others they only make the compiler give the threads and warps to the third."""
    return tl.max_contiguous(tl.multiple_of(base + offsets, (4, 4, 4, 16)), (1, 1, 2, 4))


@triton.jit
def _across(tile: tl.tensor) -> tl.tensor:
    """The sum of each row."""
    return tl.sum(tl.sum(tile, 1, keep_dims=True), 3, keep_dims=True)


@triton.jit
def _down(tile: tl.tensor) -> tl.tensor:
    """The sum of each column, as a plain vector.

    The new axis makes the compiler hand each column to one thread. Its own sum across warps takes
    several times as long.
    """
    parts = tl.permute(tl.sum(tile, 0), (1, 0, 2))
    parts = tl.reshape(parts, (parts.shape[0], parts.shape[1] * parts.shape[2]))
    return tl.reshape(tl.sum(parts[None, :, :], 1), (parts.shape[1],))


@triton.jit
def _as_row(vector: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.reshape(vector, (vector.shape[0] // CHUNK, CHUNK))[None, :, None, :]


@triton.jit(do_not_specialize=["work_stride", "n", "stop"])
def reduce_kernel(
    works: tl.tensor,
    work_stride: tl.tensor,
    n: tl.tensor,
    stop: tl.tensor,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Reduces a corner of N × N, in registers, until `stop` rows are left."""
    work = workspace(works, tl.program_id(0), work_stride, n)
    lefts, rights = matrix_of(work, REFLECTIONS + LEFT), matrix_of(work, REFLECTIONS + RIGHT)
    i, j, group, size = _rows(N, GROUPS), _columns(N, CHUNK), _rows(GROUPS, GROUPS), work.size
    pointers = _pointers(matrix_of(work, MATRIX).pointer, i * size + j)
    tile = tl.load(pointers, (i < n) & (j < size), other=0.0)
    last, place = tl.minimum(n, N) - 1, group * CHUNK + _columns(CHUNK, CHUNK)
    nothing = 0 * tl.sum(tile, 0, keep_dims=True)  # gives a row the layout of the tile
    row = _as_row(_down(tl.where(i == last, tile, 0)), CHUNK) + nothing
    diagonal, above = tl.zeros(place.shape, tile.dtype), tl.zeros(place.shape, tile.dtype)
    for k in range(last, stop - 1, -1):
        in_column, in_row = (j == k).to(tile.dtype), (i == k - 1).to(tile.dtype)
        row = tl.where(j <= k, row, 0)
        pivot = _across(row * in_column)
        entry, gain = _reflection(_across(row * row), pivot)
        v, diagonal = (row - entry * in_column) * gain, tl.where(place == k, entry, diagonal)
        x, column = _across(tile * v), _across(tile * in_column)
        # The column must have the very bits of the tile's, whose products give its length.
        column = tl.where(i < k, tl.fma(-x, (pivot - entry) * gain, column), 0)
        tile = tl.fma(-x, v, tile)
        tl.store(_pointers(rights.pointer, (k + group) * size + j), v, (group == 0) & (j < size))

        products = _as_row(_down(tile * column), CHUNK) + nothing
        row = _as_row(_down(tile * in_row), CHUNK) + nothing
        pivot = _across(row * in_column)
        entry, gain = _reflection(_across(products * in_column), pivot)
        u, y = (column - entry * in_row) * gain, (products - entry * row) * gain
        tile, row = tile - u * y, row - (pivot - entry) * gain * y
        tl.store(lefts.pointer + k * size + i, u, i < size)
        above = tl.where(place == k, entry, above)
    tl.store(pointers, tile, (i < stop) & (j < stop // 4 * 4))
    tl.store(_pointers(row_of(work, DIAGONAL), place), diagonal, place < tl.minimum(size, N))
    tl.store(_pointers(row_of(work, ABOVE), place), above, place < tl.minimum(size, N))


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
    return tl.load(_pointers(a.pointer, i * a.row_stride + j), inside, other=0.0)


@triton.jit(do_not_specialize=["work_stride", "n"])
def stream_kernel(
    works: tl.tensor,
    work_stride: tl.tensor,
    n: tl.tensor,
    N: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Reduces a corner of N × N, in memory, until half of its rows are left.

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
    i, j, s = _rows(ROWS, WARPS), _columns(N, CHUNK), _rows(TERMS, WARPS)
    place, last, noted = tl.arange(0, N), tl.minimum(n, N) - 1, 0
    row = tl.load(a + last * size + place, place <= last, other=0.0)
    for k in range(last, N // 2 - 1, -1):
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
        direction = _as_row(tl.where(place == k, 1, 0) - v_k * v, CHUNK)
        along = tl.reshape(_across(_tile(q, s, j) * direction), (TERMS,))
        tl.store(corrections + place, _combined(p, along, N), place < size)
        tl.store(rights.pointer + k * size + place, v, place < size)
        tl.store(row_of(work, DIAGONAL) + k, entry)
        tl.debug_barrier()

        # One pass gives that column, and its products with all the other columns.
        products, first = tl.zeros((1, j.shape[1], WARPS, CHUNK), row.dtype), _columns(CHUNK, CHUNK)
        for _ in tl.range(0, k, ROWS, num_stages=STAGES):
            correction = tl.load(corrections + own, own < k, other=0.0)
            if STAGES == 1:
                tile, following = following, _tile(corner, own + onwards, j)
            else:
                tile = _tile(corner, own, j)
            entries = _across(tile * direction) - correction
            products += tl.sum(tile * entries, 0, keep_dims=True)
            # Each entry is stored four times. A single one would first be moved to another warp.
            tl.store(_pointers(columns, 4 * own + first), entries, (own < k) & (first < 4))
            own += onwards
        tl.debug_barrier()

        # The second reflection follows from those sums.
        column = tl.load(columns + 4 * place, place < k, other=0.0)
        along = _across(_tile(p, s, j) * _as_row(column, CHUNK))
        products = _down(products - tl.sum(_tile(q, s, j) * along, 0, keep_dims=True))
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
