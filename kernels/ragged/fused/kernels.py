"""Kernels over a ragged batch, which they find through its `table`."""

import triton
import triton.language as tl

from ...runtime.floats import epsilon, unit_scale
from ...runtime.tiles import (
    Matrix,
    half_dot,
    load_tile,
    packed,
    product_tile,
    store_tile,
    transposed,
    zero_tile,
)
from ...svd.fused.cholesky import MOST_SHRINK, Cholesky, attempt, scratch_of, weigh, write
from ...svd.fused.gram import gram_tile, lower_corner
from .table import entry, entry_around, nth_tallest

_FINER = tl.constexpr(2.0**10)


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
        again = attempt(c, shrink, no, SIZE, WARPS) & (shrink < MOST_SHRINK)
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


@triton.jit(do_not_specialize=["sharing"])
def rounding_kernel(
    table: tl.tensor,
    kind: tl.tensor,
    out_table: tl.tensor,
    out_kind: tl.tensor,
    error_table: tl.tensor,
    sharing: tl.tensor,
    BFLOAT: tl.constexpr,
    X: tl.constexpr,
    OUT: tl.constexpr,
) -> None:
    """Copies each matrix, and writes its rounding error beside the copy."""
    index = tl.program_id(0) // sharing
    x, copy = entry(table, kind, index, 0, X), entry(out_table, out_kind, index, 0, OUT)
    errors = entry(error_table, out_kind, index, 0, OUT)
    for top in range(tl.program_id(0) % sharing * 64, x.rows, sharing * 64):
        for left in range(0, copy.columns, 64):
            tile = load_tile(x, top, left, 64, 64)
            error = _rounding(tile, BFLOAT)
            if out_kind.dtype.element_ty == tl.bfloat16:
                tile, error = tile + _rounding(tile, True), error + _rounding(error, True)
            store_tile(copy, top, left, tile)
            store_tile(errors, top, left, error)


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


@triton.jit(do_not_specialize=["depth", "n"])
def split_kernel(
    maps: tl.tensor,
    pieces: tl.tensor,
    units: tl.tensor,
    depth: tl.tensor,
    n: tl.tensor,
    PIECES: tl.constexpr,
) -> None:
    """Writes 32 columns of a map as 16-bit pieces, each `_FINER` than the one before it.

    For float16, each column is first divided by its unit, which brings it into range.
    """
    HALF: tl.constexpr = pieces.dtype.element_ty
    index, left = tl.program_id(0) // tl.cdiv(n, 32), tl.program_id(0) % tl.cdiv(n, 32) * 32
    whole, peaks = packed(maps, index, depth, n, 8), tl.zeros((64, 32), tl.float32)
    for top in range(0, depth, 64):
        peaks = tl.maximum(peaks, tl.abs(load_tile(whole, top, left, 64, 32)))
    gains = unit_scale(tl.max(peaks, 0, keep_dims=True) * 2.0**-14)
    gains = tl.where(tl.float16 == HALF, gains, 1)
    store_tile(packed(units, index, 1, n, 8), 0, left, 1 / gains)
    for top in range(0, depth, 64):
        rest = load_tile(whole, top, left, 64, 32) * gains
        for k in tl.static_range(PIECES):
            piece = rest.to(HALF)
            store_tile(packed(pieces, PIECES * index + k, depth, n, 8), top, left, piece)
            rest = (rest - piece.to(tl.float32)) * _FINER


@triton.jit
def _times_pieces(
    x: Matrix,
    first: Matrix,
    step: tl.tensor,
    corner: tl.tuple,
    total: tl.tensor,
    PIECES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`product_tile` for a 16-bit X, and a map whose pieces lie `step` entries apart."""
    for k in range(0, x.columns, DEPTH):
        rows, part = load_tile(x, corner[0], k, total.shape[0], DEPTH), tl.zeros_like(total)
        for finer in tl.static_range(PIECES - 1, -1, -1):
            piece = Matrix(
                first.pointer + finer * step, first.rows, first.columns, first.columns, 1
            )
            piece = load_tile(piece, k, corner[1], DEPTH, total.shape[1])
            part = half_dot(rows, piece, part * (1 / _FINER))
        total += part
    return total


@triton.jit(do_not_specialize=["depth", "n", "sharing"])
def multiply_kernel(
    x_table: tl.tensor,
    x_kind: tl.tensor,
    out_table: tl.tensor,
    out_kind: tl.tensor,
    maps: tl.tensor,
    units: tl.tensor,
    depth: tl.tensor,
    n: tl.tensor,
    sharing: tl.tensor,
    PIECES: tl.constexpr,
    X: tl.constexpr,
    OUT: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`sharing` programs share the rows of one matrix. The maps' width is a multiple of 8.

    With several PIECES, the maps and their units are those of `split_kernel`.
    """
    DEPTH: tl.constexpr = TILING.depth
    index = tl.program_id(0) // sharing
    x, out = entry(x_table, x_kind, index, 0, X), entry(out_table, out_kind, index, 0, OUT)
    n = n // 8 * 8
    maps += index.to(tl.int64) * PIECES * depth * n
    for top in range(tl.program_id(0) % sharing * TILING.rows, x.rows, sharing * TILING.rows):
        for left in range(0, out.columns, TILING.columns):
            tile = zero_tile(TILING, tl.float32)
            for part in range(X.parts):
                own = entry(x_table, x_kind, index, part, X) if X.parts > 1 else x
                right = Matrix(maps + part * x.columns * n, x.columns, n, n, 1)
                if PIECES > 1:
                    tile = _times_pieces(own, right, depth * n, (top, left), tile, PIECES, DEPTH)
                else:
                    tile = product_tile(own, right, top, left, None, tile, TILING)
            if PIECES > 1:
                tile *= load_tile(packed(units, index, 1, n, 8), 0, left, 1, TILING.columns)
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
