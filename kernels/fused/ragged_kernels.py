"""Kernels over a ragged batch, which they find through a table with a row for each matrix.

A row is (address, height, width, turn). The turns list the matrices from the tallest down: a
program that takes a whole matrix would hold up the launch if it began a tall one last.

A tensor argument named `kind` only gives the matrices' dtype. With ALIGN above 1, every address is
a multiple of 16 bytes and every line a multiple of ALIGN elements.
"""

import triton
import triton.language as tl

from .cholesky import cholesky, scratch_of
from .tiles import gram_tile, load_tile, product_tile, store_tile, transposed, view


@triton.jit
def _entry(
    table: tl.tensor,
    kind: tl.tensor,
    index: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    pointer = tl.load(table + 4 * index).to(kind.dtype)
    if ALIGN > 1:
        pointer = tl.multiple_of(pointer, 16)
    height = tl.load(table + 4 * index + 1).to(tl.int32)
    width = tl.load(table + 4 * index + 2).to(tl.int32)
    return view(pointer, height, width, height if TRANSPOSED else width, TRANSPOSED, ALIGN)


@triton.jit
def ragged_gram_kernel(
    table: tl.tensor,
    kind: tl.tensor,
    grams: tl.tensor,
    SIZE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ONE_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    SIDE: tl.constexpr = (SIZE + TILE - 1) // TILE
    TILES: tl.constexpr = SIDE * (SIDE + 1) // 2
    index = tl.load(table + tl.program_id(0) // TILES * 4 + 3)
    x = _entry(table, kind, index, TRANSPOSED, ALIGN)
    out = (grams + index * SIZE * SIZE, SIZE, SIZE, SIZE, 1)
    gram_tile(x, out, tl.program_id(0) % TILES, 0, x[1], 1, TILE, DEPTH, ONE_TILE, PRECISION)


@triton.jit
def root_kernel(
    grams: tl.tensor,
    scratch: tl.tensor,
    roots: tl.tensor,
    SIZE: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * SIZE * SIZE
    own = scratch_of(scratch, tl.program_id(0), SIZE)
    cholesky(grams + offset, own, roots + offset, SIZE, 0.0, 1.0, offset < 0, SIZE, N, WARPS)


@triton.jit(do_not_specialize=["m", "n"])
def cross_kernel(
    x_table: tl.tensor,
    x_kind: tl.tensor,
    y_table: tl.tensor,
    y_kind: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    X_TRANSPOSED: tl.constexpr,
    Y_TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    across = tl.cdiv(n, COLUMNS)
    tiles = tl.cdiv(m, ROWS) * across
    index, tile = tl.load(x_table + tl.program_id(0) // tiles * 4 + 3), tl.program_id(0) % tiles
    x = transposed(_entry(x_table, x_kind, index, X_TRANSPOSED, ALIGN))
    y = _entry(y_table, y_kind, index, Y_TRANSPOSED, ALIGN)
    i, j = tile // across * ROWS, tile % across * COLUMNS
    total = product_tile(x, y, i, j, None, ROWS, COLUMNS, DEPTH, tl.float32, PRECISION)
    store_tile((out + index * m * n, m, n, n, 1), i, j, total)


@triton.jit(do_not_specialize=["depth", "n", "parts"])
def multiply_kernel(
    x_table: tl.tensor,
    x_kind: tl.tensor,
    out_table: tl.tensor,
    out_kind: tl.tensor,
    maps: tl.tensor,
    depth: tl.tensor,
    n: tl.tensor,
    parts: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`parts` programs share the rows of one matrix. The maps' width is a multiple of 4."""
    index = tl.program_id(0) // parts
    x = _entry(x_table, x_kind, index, TRANSPOSED, ALIGN)
    out = _entry(out_table, out_kind, index, TRANSPOSED, OUT_ALIGN)
    right = view(maps + index.to(tl.int64) * depth * (n // 4) * 4, x[2], n, n, False, 4)
    for top in range(tl.program_id(0) % parts * ROWS, x[1], parts * ROWS):
        for left in range(0, out[2], COLUMNS):
            tile = product_tile(
                x, right, top, left, None, ROWS, COLUMNS, DEPTH, tl.float32, PRECISION
            )
            store_tile(out, top, left, tile)


@triton.jit(do_not_specialize=["parts"])
def copy_kernel(
    table: tl.tensor,
    x_kind: tl.tensor,
    out_kind: tl.tensor,
    parts: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The table lists pairs: a matrix, and a wider one whose address is where the first goes."""
    index = tl.program_id(0) // parts
    x = _entry(table, x_kind, 2 * index, TRANSPOSED, ALIGN)
    wide = _entry(table, out_kind, 2 * index + 1, TRANSPOSED, ALIGN)
    out = (wide[0], x[1], x[2], wide[3], wide[4])
    for top in range(tl.program_id(0) % parts * ROWS, x[1], parts * ROWS):
        for left in range(0, x[2], COLUMNS):
            store_tile(out, top, left, load_tile(x, top, left, ROWS, COLUMNS))
