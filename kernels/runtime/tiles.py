"""Tiles of a matrix in memory, and their products."""

from typing import NamedTuple

import triton
import triton.language as tl

from .floats import COMPILED


class Matrix(NamedTuple):
    """A matrix as a kernel sees it."""

    pointer: tl.tensor
    rows: tl.tensor
    columns: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


class Storage(NamedTuple):
    """What is known at compile time of how matrices lie in memory."""

    transposed: bool  # column-major
    align: int  # every line starts and ends on a multiple of this many elements
    parts: int = 1  # blocks of columns, each at an address of its own


class Tiling(NamedTuple):
    """A product's launch settings: a program sums rows × columns entries, `depth` at a time."""

    rows: int
    columns: int
    depth: int
    precision: str  # of `dot`
    warps: int = 4
    stages: int = 3
    one_tile: bool = False  # whether a tile is as wide as the whole result


@triton.jit
def view(
    pointer: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
) -> Matrix:
    """A row-major or column-major matrix whose lines start and end on multiples of ALIGN."""
    # Rounding down changes nothing, and shows the compiler that it may use wide loads.
    stride = stride // ALIGN * ALIGN
    if TRANSPOSED:
        return Matrix(pointer, rows // ALIGN * ALIGN, columns, 1, stride)
    else:
        return Matrix(pointer, rows, columns // ALIGN * ALIGN, stride, 1)


@triton.jit
def member(
    base: tl.tensor,
    index: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    batch_stride: tl.tensor,
    stride: tl.tensor,
    STORAGE: tl.constexpr,
) -> Matrix:
    """One matrix of a strided batch."""
    offset = index.to(tl.int64) * batch_stride // STORAGE.align * STORAGE.align
    return view(base + offset, rows, columns, stride, STORAGE.transposed, STORAGE.align)


@triton.jit
def packed(
    base: tl.tensor, index: tl.tensor, rows: tl.tensor, columns: tl.tensor, ALIGN: tl.constexpr
) -> Matrix:
    """One matrix of a contiguous batch."""
    size = tl.cast(rows, tl.int64) * columns
    offset = index.to(tl.int64) * size // ALIGN * ALIGN
    return view(base + offset, rows, columns, columns, False, ALIGN)


@triton.jit
def transposed(x: Matrix) -> Matrix:
    return Matrix(x.pointer, x.columns, x.rows, x.column_stride, x.row_stride)


@triton.jit
def _tile(
    x: Matrix, top: tl.tensor, left: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    corner = (
        x.pointer
        + tl.cast(top, tl.int64) * x.row_stride
        + tl.cast(left, tl.int64) * x.column_stride
    )
    return corner + (i * x.row_stride + j * x.column_stride), (i < x.rows - top) & (
        j < x.columns - left
    )


@triton.jit
def load_tile(
    x: Matrix, top: tl.tensor, left: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The tile with this corner, zero outside the matrix."""
    pointers, inside = _tile(x, top, left, ROWS, COLUMNS)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_tile(x: Matrix, top: tl.tensor, left: tl.tensor, tile: tl.tensor) -> None:
    pointers, inside = _tile(x, top, left, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile, inside)


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """x rounded to TF32, and the rest."""
    head = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return head, x - head


@triton.jit
def half_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`tl.dot` of 16-bit tiles. Triton's interpreter would take bfloat16 for integers."""
    return tl.dot(a, b, total) if COMPILED else tl.dot(a.to(tl.float32), b.to(tl.float32), total)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b, in the dtype of total.

    A float32 product is summed on its own first, so that rounding errors do not pile up along a
    tall matrix. Triton's own `tf32x3` takes twice the instructions, to keep infinities from NaN.
    `fp16x3` is as exact and faster, for entries whose largest lie between 2⁴ and 2¹⁵.
    `halves` is for two tiles of one 16-bit dtype, whose products are exact as they are.
    """
    if PRECISION != "halves":
        b = b.to(total.dtype)
    if total.dtype == tl.float64:
        return tl.dot(a.to(tl.float64), b, total, input_precision="ieee", out_dtype=tl.float64)
    elif PRECISION == "halves":
        return tl.fma(half_dot(a, b, None), 1.0, total)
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
    a: Matrix,
    b: Matrix,
    top: tl.tensor,
    left: tl.tensor,
    scale: tl.tensor,
    total: tl.tensor,
    TILING: tl.constexpr,
) -> tl.tensor:
    """`total` plus one tile of (scale · a) @ b; the scale may be None."""
    PRECISION: tl.constexpr = TILING.precision
    for k in range(0, a.columns, TILING.depth):
        rows = load_tile(a, top, k, total.shape[0], TILING.depth)
        if scale is not None:
            rows *= scale
        total = dot(rows, load_tile(b, k, left, TILING.depth, total.shape[1]), total, PRECISION)
    return total


@triton.jit
def zero_tile(TILING: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.zeros((tl.constexpr(TILING.rows), tl.constexpr(TILING.columns)), DTYPE)
