"""Kernels over a ragged batch, which they find through its `listing`."""

import triton
import triton.language as tl

from .cholesky import cholesky, scratch_of
from .listing import entry, entry_around, in_turn
from .tiles import gram_tile, load_tile, lower_corner, product_tile, store_tile, transposed


@triton.jit
def ragged_gram_kernel(
    table: tl.tensor,
    kind: tl.tensor,
    grams: tl.tensor,
    SIZE: tl.constexpr,
    PARTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ONE_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    SIDE: tl.constexpr = (SIZE + TILE - 1) // TILE
    TILES: tl.constexpr = SIDE * (SIDE + 1) // 2
    index = in_turn(table, tl.program_id(0) // TILES, PARTS)
    top, left = lower_corner(tl.program_id(0) % TILES, TILE, ONE_TILE)
    x = entry_around(table, kind, index, left, PARTS, TRANSPOSED, ALIGN)
    other = x[0]
    if PARTS > 1:
        other = entry_around(table, kind, index, top, PARTS, TRANSPOSED, ALIGN)[0]
    out = (grams + index * SIZE * SIZE, SIZE, SIZE, SIZE, 1)
    gram_tile(x, other, out, (top, left), 0, x[1], 1, TILE, DEPTH, ONE_TILE, PRECISION)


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
    index, tile = in_turn(x_table, tl.program_id(0) // tiles, 1), tl.program_id(0) % tiles
    x = transposed(entry(x_table, x_kind, index, 0, 1, X_TRANSPOSED, ALIGN))
    y = entry(y_table, y_kind, index, 0, 1, Y_TRANSPOSED, ALIGN)
    i, j = tile // across * ROWS, tile % across * COLUMNS
    total = product_tile(x, y, i, j, None, tl.zeros((ROWS, COLUMNS), tl.float32), DEPTH, PRECISION)
    store_tile((out + index * m * n, m, n, n, 1), i, j, total)


@triton.jit(do_not_specialize=["n"])
def project_kernel(
    vector: tl.tensor,
    table: tl.tensor,
    kind: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    PARTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tiles = tl.cdiv(n, COLUMNS)
    index, left = (
        in_turn(table, tl.program_id(0) // tiles, PARTS),
        tl.program_id(0) % tiles * COLUMNS,
    )
    x = entry_around(table, kind, index, left, PARTS, TRANSPOSED, ALIGN)
    row, total = (vector, 1, tl.cdiv(x[1], 8) * 8, 0, 1), tl.zeros((16, COLUMNS), tl.float32)
    total = product_tile(row, x, 0, left, None, total, 32, PRECISION)
    store_tile((out + index * n, 1, n, 0, 1), 0, left, total)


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
    PARTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    OUT_ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`sharing` programs share the rows of one matrix. The maps' width is a multiple of 4."""
    index = tl.program_id(0) // sharing
    x = entry(x_table, x_kind, index, 0, PARTS, TRANSPOSED, ALIGN)
    out = entry(out_table, out_kind, index, 0, 1, TRANSPOSED, OUT_ALIGN)
    n = n // 4 * 4
    maps += index.to(tl.int64) * depth * n
    for top in range(tl.program_id(0) % sharing * ROWS, x[1], sharing * ROWS):
        for left in range(0, out[2], COLUMNS):
            tile = tl.zeros((ROWS, COLUMNS), tl.float32)
            for part in range(PARTS):
                own = x
                if PARTS > 1:
                    own = entry(x_table, x_kind, index, part, PARTS, TRANSPOSED, ALIGN)
                right = (maps + part * x[2] * n, x[2], n, n, 1)
                tile = product_tile(own, right, top, left, None, tile, DEPTH, PRECISION)
            store_tile(out, top, left, tile)


@triton.jit(do_not_specialize=["sharing"])
def copy_kernel(
    table: tl.tensor,
    x_kind: tl.tensor,
    out_kind: tl.tensor,
    sharing: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The table lists pairs: a matrix, and a wider one whose address is where the first goes."""
    index = tl.program_id(0) // sharing
    x = entry(table, x_kind, 2 * index, 0, 1, TRANSPOSED, ALIGN)
    wide = entry(table, out_kind, 2 * index + 1, 0, 1, TRANSPOSED, ALIGN)
    out = (wide[0], x[1], x[2], wide[3], wide[4])
    for top in range(tl.program_id(0) % sharing * ROWS, x[1], sharing * ROWS):
        for left in range(0, x[2], COLUMNS):
            store_tile(out, top, left, load_tile(x, top, left, ROWS, COLUMNS))
