"""The root of XᵀX without float64: shifted Cholesky QR in two passes (Fukaya et al., 2020).

A float32 Gram matrix resolves only X's larger singular values. If that is all of them, its
Cholesky factor F is the root. Otherwise F is rough: Y = X F⁻ᵀ is then far better conditioned than
X, and F times the factor of Y's Gram matrix is the root.

The long products are in float16, each number as the sum of two. So all are scaled to suit that.
"""

import triton
import triton.language as tl

from ...runtime.floats import epsilon, unit_scale
from ...runtime.tiles import Matrix, load_tile, store_tile, zero_tile
from ...svd.fused.cholesky import (
    MOST_SHRINK,
    Cholesky,
    attempt,
    scratch_of,
    times_triangle,
    weigh,
    write,
)
from .table import ADDRESSES, HEIGHT, entry

# How much F⁻ᵀ may amplify rounding: for F to be the root, and for Y to be true to X. The shift
# keeps it to 2⁸, and the second allows √2 more. A larger shift would blur the values that are zero.
_HARMLESS, _MOST_GROWTH, _SHIFT = tl.constexpr(4), tl.constexpr(362), tl.constexpr(2.0**-16)
# A squared length under this has lost digits, so the column is measured in the second pass.
_FLOOR = tl.constexpr(2.0**-104)
# What a unit column of X, its map and Y are multiplied by.
_OF_X, _OF_MAP, _OF_Y = tl.constexpr(2.0**13), tl.constexpr(2.0**5), tl.constexpr(2.0**14)


@triton.jit(do_not_specialize=["second"])
def two_pass_kernel(
    grams: tl.tensor,
    scratches: tl.tensor,
    factors: tl.tensor,
    spares: tl.tensor,
    gains: tl.tensor,
    widths: tl.tensor,
    y_table: tl.tensor,
    second: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """The first pass writes F. If that is rough, the map for `grade_kernel` takes the place of the
    Gram matrix, and if not, Y gets a height of 0. The second pass has Y's Gram matrix there, and
    corrects F."""
    index, first = tl.program_id(0).to(tl.int64), second == 0
    gram, scratch = grams + index * SIZE * SIZE, scratch_of(scratches, index, SIZE)
    factor, spare = factors + index * SIZE * SIZE, spares + index * SIZE * SIZE
    height = y_table + (ADDRESSES + 1) * index + HEIGHT
    if first | (tl.load(height) != 0):
        n = tl.load(widths + index).to(tl.int32)
        no = n < 0  # these functions take their switches at run time
        c = Cholesky(gram, scratch, n, SIZE)
        weigh(c, tl.where(first, _FLOOR, 0.0), WARPS)
        shrink, growth = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
        again = True
        while again:
            failed = attempt(c, shrink, first, SIZE, WARPS)
            growth = write(c, spare, 1 / _OF_Y, first, WARPS)
            again = (failed | (first & (growth > _MOST_GROWTH))) & (shrink < MOST_SHRINK)
            shrink = tl.maximum(8 * shrink, tl.where(first, _SHIFT, 16 * epsilon(shrink)))
        if first:
            write(c, factor, 1.0, no, WARPS)
            i = tl.arange(0, PADDED)
            squares = tl.load(gram + i * (SIZE + 1), i < n, other=1.0)
            if (growth > _HARMLESS) | (tl.min(squares) < 2.0**24 * _FLOOR):
                units = unit_scale(tl.sqrt(squares + _FLOOR))
                tl.store(gains + index * SIZE + i, units * _OF_X, i < SIZE)
                tl.debug_barrier()
                _split_map(spare, gains + index * SIZE, gram, SIZE)
            else:
                tl.store(height, 0)
        else:
            rough, rest = Matrix(factor, SIZE, SIZE, SIZE, 1), Matrix(spare, SIZE, SIZE, SIZE, 1)
            times_triangle(rough, rest, min(SIZE, 32))


@triton.jit
def _split_map(map_: tl.tensor, gains: tl.tensor, out: tl.tensor, SIZE: tl.constexpr) -> None:
    """The map for X's columns times their gains, as two float16 matrices that add up to it."""
    halves = out.to(tl.pointer_type(tl.float16))
    for start in range(0, SIZE * SIZE, 256):
        i = start + tl.arange(0, 256)
        values = tl.load(map_ + i) / tl.load(gains + i // SIZE) * (_OF_X * _OF_MAP)
        head = values.to(tl.float16)
        tl.store(halves + i, head)
        tl.store(halves + SIZE * SIZE + i, (values - head).to(tl.float16))


@triton.jit(do_not_specialize=["first", "sharing"])
def grade_kernel(
    x_table: tl.tensor,
    x_kind: tl.tensor,
    y_table: tl.tensor,
    y_kind: tl.tensor,
    maps: tl.tensor,
    gains: tl.tensor,
    first: tl.tensor,
    sharing: tl.tensor,
    SIZE: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Y, of which `sharing` programs share the rows. The first X has the Y, the gains and the
    upper triangular map at the place `first`."""
    ROWS: tl.constexpr = TILING.rows
    COLUMNS: tl.constexpr = TILING.columns
    DEPTH: tl.constexpr = TILING.depth
    index = tl.program_id(0) // sharing
    place = (first + index).to(tl.int64)
    y = entry(y_table, y_kind, place, 0, Y)
    head = Matrix(maps + place * 2 * SIZE * SIZE, SIZE, SIZE, SIZE, 1)
    rest = Matrix(head.pointer + SIZE * SIZE, SIZE, SIZE, SIZE, 1)
    gain = Matrix(gains + place * SIZE, 1, SIZE, 0, 1)
    for top in range(tl.program_id(0) % sharing * ROWS, y.rows, sharing * ROWS):
        for left in range(0, SIZE, COLUMNS):
            total = zero_tile(TILING, tl.float32)
            for part in range(X.parts):
                x = entry(x_table, x_kind, index, part, X)
                before = part * (x.columns // DEPTH * DEPTH)  # the columns of the earlier parts
                for k in range(0, tl.minimum(x.columns, left + COLUMNS - before), DEPTH):
                    rows = load_tile(x, top, k, ROWS, DEPTH) * load_tile(
                        gain, 0, before + k, 1, DEPTH
                    )
                    rows_head = rows.to(tl.float16)
                    map_head = load_tile(head, before + k, left, DEPTH, COLUMNS)
                    terms = tl.dot(rows_head, load_tile(rest, before + k, left, DEPTH, COLUMNS))
                    if x_kind.dtype.element_ty == tl.float32:  # other numbers are their head
                        terms = tl.dot((rows - rows_head).to(tl.float16), map_head, terms)
                    total += tl.dot(rows_head, map_head, terms)
            store_tile(y, top, left, total * (_OF_Y / (_OF_X * _OF_MAP)))
