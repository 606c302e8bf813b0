"""Tiles of a matrix in memory, and their products.

Inside a kernel a matrix is the tuple (pointer, rows, columns, row stride, column stride).
"""

import triton
import triton.language as tl



@triton.jit
def view(
    pointer: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """A row-major or column-major matrix whose lines start and end on multiples of ALIGN."""
    # Rounding down changes nothing, and shows the compiler that it may use wide loads.
    stride = stride // ALIGN * ALIGN
    if TRANSPOSED:
        return pointer, rows // ALIGN * ALIGN, columns, 1, stride
    else:
        return pointer, rows, columns // ALIGN * ALIGN, stride, 1


@triton.jit
def member(
    base: tl.tensor,
    index: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    batch_stride: tl.tensor,
    stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """One matrix of a strided batch."""
    offset = index.to(tl.int64) * batch_stride // ALIGN * ALIGN
    return view(base + offset, rows, columns, stride, TRANSPOSED, ALIGN)


@triton.jit
def transposed(x: tl.tuple) -> tl.tuple:
    return x[0], x[2], x[1], x[4], x[3]


@triton.jit
def _tile(
    x: tl.tuple, top: tl.tensor, left: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    corner = x[0] + tl.cast(top, tl.int64) * x[3] + tl.cast(left, tl.int64) * x[4]
    return corner + (i * x[3] + j * x[4]), (top + i < x[1]) & (left + j < x[2])


@triton.jit
def load_tile(
    x: tl.tuple, top: tl.tensor, left: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The tile with this corner, zero outside the matrix."""
    pointers, inside = _tile(x, top, left, ROWS, COLUMNS)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_tile(x: tl.tuple, top: tl.tensor, left: tl.tensor, tile: tl.tensor) -> None:
    pointers, inside = _tile(x, top, left, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile, inside)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b, in the dtype of total."""
    a, b = a.to(total.dtype), b.to(total.dtype)
    if total.dtype == tl.float32 and PRECISION == "ieee":
        # Summed apart, as tf32x3 does, so that rounding errors do not pile up along a tall matrix.
        return tl.fma(tl.dot(a, b, input_precision=PRECISION), 1.0, total)
    else:
        return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def product_tile(
    a: tl.tuple,
    b: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """One tile of (scale · a) @ b."""
    total = tl.zeros((ROWS, COLUMNS), DTYPE)
    for k in range(0, a[2], DEPTH):
        rows = load_tile(a, top, k, ROWS, DEPTH).to(DTYPE) * scale
        total = dot(rows, load_tile(b, k, left, DEPTH, COLUMNS), total, PRECISION)
    return total


@triton.jit
def gram_tile(
    x: tl.tuple,
    out: tl.tuple,
    index: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ONE_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Tile `index` of the lower triangle of YᵀY, and its mirror image; Y = scale · x[first:last]."""
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    row = ((tl.sqrt(8.0 * index + 2.0) - 1.0) * 0.5).to(tl.int32)
    top, left = row * TILE, (index - row * (row + 1) // 2) * TILE
    total = tl.zeros((TILE, TILE), DTYPE)
    for k in range(first, last, DEPTH):
        a = load_tile(x, k, top, DEPTH, TILE).to(DTYPE) * scale
        b = a if ONE_TILE else load_tile(x, k, left, DEPTH, TILE).to(DTYPE) * scale
        total = dot(tl.trans(a), b, total, PRECISION)
    store_tile(out, top, left, total)
    if not ONE_TILE and top != left:
        store_tile(transposed(out), top, left, total)
