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
    return corner + (i * x[3] + j * x[4]), (i < x[1] - top) & (j < x[2] - left)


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
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """x rounded to TF32, and the rest."""
    head = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return head, x - head


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b, in the dtype of total.

    A float32 product is summed on its own first, so that rounding errors do not pile up along a
    tall matrix. Triton's own `tf32x3` takes twice the instructions, to keep infinities from NaN.
    `fp16x3` is as exact and faster, for entries whose largest lie between 2⁴ and 2¹⁵.
    """
    b = b.to(total.dtype)
    if total.dtype == tl.float64:
        return tl.dot(a.to(tl.float64), b, total, input_precision="ieee", out_dtype=tl.float64)
    elif PRECISION == "ieee":
        return tl.fma(tl.dot(a.to(tl.float32), b, input_precision="ieee"), 1.0, total)
    elif PRECISION == "fp16x3":
        a_head, b_head = a.to(tl.float16), b.to(tl.float16)
        part = tl.dot((a - a_head).to(tl.float16), b_head)
        part = tl.dot(a_head, (b - b_head).to(tl.float16), part)
        return total + tl.dot(a_head, b_head, part)
    else:
        b_head, b_rest = _split(b)
        if a.dtype == tl.float32:
            a_head, a_rest = _split(a)
            part = tl.dot(a_rest, b_head, input_precision="tf32")
            part = tl.dot(a_head, b_rest, part, input_precision="tf32")
        else:  # 16-bit numbers are exact in TF32
            a_head = a.to(tl.float32)
            part = tl.dot(a_head, b_rest, input_precision="tf32")
        return total + tl.dot(a_head, b_head, part, input_precision="tf32")


@triton.jit
def product_tile(
    a: tl.tuple,
    b: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    scale: tl.tensor,
    total: tl.tensor,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """`total` plus one tile of (scale · a) @ b; the scale may be None."""
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    for k in range(0, a[2], DEPTH):
        rows = load_tile(a, top, k, ROWS, DEPTH)
        if scale is not None:
            rows *= scale
        total = dot(rows, load_tile(b, k, left, DEPTH, COLUMNS), total, PRECISION)
    return total


@triton.jit
def _widened(tile: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if tile.dtype.primitive_bitwidth == 16 and DTYPE.is_fp64():
        # Triton cannot compile a float64 product that it can trace back to a 16-bit load. A sum
        # over an axis of one hides the trail.
        return tl.sum(tile.to(tl.float32)[:, :, None], 2).to(DTYPE)
    else:
        return tile.to(DTYPE)


@triton.jit
def lower_corner(index: tl.tensor, TILE: tl.constexpr, ONE_TILE: tl.constexpr) -> tl.tuple:
    """(top, left) of a tile of a lower triangle, counted row by row."""
    top, left = 0, 0
    if not ONE_TILE:
        left = index * TILE
        while left > top:
            top += TILE
            left -= top
    return top, left


@triton.jit
def gram_tile(
    x: tl.tuple,
    other: tl.tensor,
    out: tl.tuple,
    corner: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    scale: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
    ONE_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One tile of YᵀY and its mirror image, for Y = scale · x[first:last].

    The columns that make the tile's rows are read through the pointer `other`, often x's own.
    """
    DTYPE: tl.constexpr = out[0].dtype.element_ty
    top, left = corner
    total = tl.zeros((TILE, TILE), DTYPE)
    for k in range(first, last, DEPTH):
        b = _widened(load_tile(x, k, left, DEPTH, TILE), DTYPE) * scale
        if ONE_TILE:
            a = tl.trans(b)
        else:
            columns = (other, x[2], x[1], x[4], x[3])
            a = _widened(load_tile(columns, top, k, TILE, DEPTH), DTYPE) * scale
        total = dot(a, b, total, PRECISION)
    store_tile(out, top, left, total)
    if not ONE_TILE and top != left:
        store_tile(transposed(out), top, left, total)
