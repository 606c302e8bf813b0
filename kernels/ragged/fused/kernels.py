"""Kernels over a ragged batch, which they find through its `table`."""

import triton
import triton.language as tl

from ...runtime.floats import epsilon
from ...runtime.tiles import Matrix, dot, load_tile, product_tile, store_tile, transposed, zero_tile
from ...svd.fused.cholesky import MOST_SHRINK, Cholesky, attempt, scratch_of, weigh, write
from ...svd.fused.gram import gram_tile, lower_corner
from .table import entry, entry_around, nth_tallest


@triton.jit
def ragged_gram_kernel(
    table: tl.tensor,
    kind: tl.tensor,
    grams: tl.tensor,
    SIZE: tl.constexpr,
    STORAGE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    SIDE: tl.constexpr = (SIZE + TILING.rows - 1) // TILING.rows
    TILES: tl.constexpr = SIDE * (SIDE + 1) // 2
    index = nth_tallest(table, tl.program_id(0) // TILES, STORAGE)
    top, left = lower_corner(tl.program_id(0) % TILES, TILING)
    x = entry_around(table, kind, index, left, STORAGE)
    other = x.pointer
    if STORAGE.parts > 1:
        other = entry_around(table, kind, index, top, STORAGE).pointer
    out = Matrix(grams + index * SIZE * SIZE, SIZE, SIZE, SIZE, 1)
    gram_tile(x, other, out, (top, left), 0, x.rows, 1, TILING)


@triton.jit
def root_kernel(
    grams: tl.tensor, scratches: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, WARPS: tl.constexpr
) -> None:
    """A factorisation that fails is tried again, shrunk by a few rounding errors at first."""
    index = tl.program_id(0).to(tl.int64)
    c = Cholesky(grams + index * SIZE * SIZE, scratch_of(scratches, index, SIZE), SIZE, SIZE)
    weigh(c, 0.0, WARPS)
    shrink, no, again = tl.zeros((), grams.dtype.element_ty), index < 0, True
    while again:
        again = attempt(c, shrink, no, WARPS) & (shrink < MOST_SHRINK)
        shrink = tl.maximum(8 * shrink, 16 * epsilon(shrink))
    write(c, out + index * SIZE * SIZE, 1.0, no, WARPS)


@triton.jit(do_not_specialize=["m", "n"])
def cross_kernel(
    x_table: tl.tensor,
    x_kind: tl.tensor,
    y_table: tl.tensor,
    y_kind: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    X: tl.constexpr,
    Y: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    across = tl.cdiv(n, TILING.columns)
    tiles = tl.cdiv(m, TILING.rows) * across
    index, tile = nth_tallest(x_table, tl.program_id(0) // tiles, X), tl.program_id(0) % tiles
    x, y = transposed(entry(x_table, x_kind, index, 0, X)), entry(y_table, y_kind, index, 0, Y)
    i, j = tile // across * TILING.rows, tile % across * TILING.columns
    total = zero_tile(TILING, tl.float32)
    if (i < x.rows) & (j < y.columns):
        total = product_tile(x, y, i, j, None, total, TILING)
    store_tile(Matrix(out + index * m * n, m, n, n, 1), i, j, total)


@triton.jit
def _rounding(x: tl.tensor, BFLOAT: tl.constexpr) -> tl.tensor:
    """What rounding to bfloat16, or else to float16, adds to x."""
    if BFLOAT:  # by its bits, because Triton's interpreter would round towards zero
        bits = x.to(tl.int32, bitcast=True)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).to(tl.float32, bitcast=True) - x
    else:
        return x.to(tl.float16).to(tl.float32) - x


@triton.jit(do_not_specialize=["n"])
def rounding_kernel(
    table: tl.tensor,
    kind: tl.tensor,
    with_x: tl.tensor,
    with_itself: tl.tensor,
    n: tl.tensor,
    BFLOAT: tl.constexpr,
    STORAGE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """One tile each of EᵀX and EᵀE, where E is the rounding error of X. E is never written out."""
    TILE: tl.constexpr = TILING.rows
    PRECISION: tl.constexpr = TILING.precision
    side = tl.cdiv(n, TILE)
    tiles = side * side
    index, tile = nth_tallest(table, tl.program_id(0) // tiles, STORAGE), tl.program_id(0) % tiles
    x, i, j = entry(table, kind, index, 0, STORAGE), tile // side * TILE, tile % side * TILE
    first, second = zero_tile(TILING, tl.float32), zero_tile(TILING, tl.float32)
    for k in range(0, tl.where(tl.maximum(i, j) < x.columns, x.rows, 0), TILING.depth):
        errors = _rounding(load_tile(transposed(x), i, k, TILE, TILING.depth), BFLOAT)
        rows = load_tile(x, k, j, TILING.depth, TILE)
        first = dot(errors, rows, first, PRECISION)
        second = dot(errors, _rounding(rows, BFLOAT), second, PRECISION)
    store_tile(Matrix(with_x + index * n * n, n, n, n, 1), i, j, first)
    store_tile(Matrix(with_itself + index * n * n, n, n, n, 1), i, j, second)


@triton.jit(do_not_specialize=["n"])
def project_kernel(
    vector: tl.tensor,
    table: tl.tensor,
    kind: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    STORAGE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    tiles = tl.cdiv(n, TILING.columns)
    index = nth_tallest(table, tl.program_id(0) // tiles, STORAGE)
    left = tl.program_id(0) % tiles * TILING.columns
    x = entry_around(table, kind, index, left, STORAGE)
    row = Matrix(vector, 1, tl.cdiv(x.rows, 8) * 8, 0, 1)
    total = product_tile(row, x, 0, left, None, zero_tile(TILING, tl.float32), TILING)
    store_tile(Matrix(out + index * n, 1, n, 0, 1), 0, left, total)


@triton.jit(do_not_specialize=["depth", "n", "sharing"])
def multiply_kernel(
    x_table: tl.tensor,
    x_kind: tl.tensor,
    out_table: tl.tensor,
    out_kind: tl.tensor,
    maps: tl.tensor,
    depth: tl.tensor,
    n: tl.tensor,
    sharing: tl.tensor,
    X: tl.constexpr,
    OUT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`sharing` programs share the rows of one matrix. The maps' width is a multiple of 4."""
    index = tl.program_id(0) // sharing
    x, out = entry(x_table, x_kind, index, 0, X), entry(out_table, out_kind, index, 0, OUT)
    n = n // 4 * 4
    maps += index.to(tl.int64) * depth * n
    for top in range(tl.program_id(0) % sharing * TILING.rows, x.rows, sharing * TILING.rows):
        for left in range(0, out.columns, TILING.columns):
            tile = zero_tile(TILING, tl.float32)
            for part in range(X.parts):
                own = entry(x_table, x_kind, index, part, X) if X.parts > 1 else x
                right = Matrix(maps + part * x.columns * n, x.columns, n, n, 1)
                tile = product_tile(own, right, top, left, None, tile, TILING)
            store_tile(out, top, left, tile)


@triton.jit(do_not_specialize=["sharing"])
def copy_kernel(
    table: tl.tensor,
    x_kind: tl.tensor,
    out_kind: tl.tensor,
    sharing: tl.tensor,
    STORAGE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The table lists pairs: a matrix, and a wider one whose address is where the first goes."""
    index = tl.program_id(0) // sharing
    x = entry(table, x_kind, 2 * index, 0, STORAGE)
    wide = entry(table, out_kind, 2 * index + 1, 0, STORAGE)
    out = Matrix(wide.pointer, x.rows, x.columns, wide.row_stride, wide.column_stride)
    for top in range(tl.program_id(0) % sharing * ROWS, x.rows, sharing * ROWS):
        for left in range(0, x.columns, COLUMNS):
            store_tile(out, top, left, load_tile(x, top, left, ROWS, COLUMNS))
