"""The memory in which one square matrix is decomposed, and the copy that puts it there."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.floats import unit_scale
from ...runtime.tiles import Matrix, load_tile, member, store_tile

ALIGNMENT = tl.constexpr(32)  # rows are padded to a multiple of this many entries
LEFT, RIGHT = map(tl.constexpr, range(2))  # the sides: U and V
# Three rows come first: the bidiagonal form, and what the matrix was multiplied by.
DIAGONAL, ABOVE, SCALE, ROWS = map(tl.constexpr, range(4))
# Then come four square matrices: the matrix itself and three spare ones, and later two of vectors
# for each side. Two more hold each side's reflections. The records of `divide` are at the end.
MATRIX, SPARE, VECTORS, REFLECTIONS, RECORDS = map(tl.constexpr, (0, 1, 0, 4, 6))


class Workspace(NamedTuple):
    pointer: tl.tensor
    n: tl.tensor
    size: tl.tensor  # the padded length of a row


@triton.jit
def workspace(works: tl.tensor, index: tl.tensor, stride: tl.tensor, n: tl.tensor) -> Workspace:
    # Rounding the stride changes nothing, and shows the compiler that it may use wide loads.
    pointer = works + index.to(tl.int64) * (stride // ALIGNMENT * ALIGNMENT)
    return Workspace(pointer, n, tl.cdiv(n, ALIGNMENT) * ALIGNMENT)


@triton.jit
def row_of(work: Workspace, which: tl.tensor) -> tl.tensor:
    return work.pointer + which * work.size


@triton.jit
def matrix_of(work: Workspace, which: tl.tensor) -> Matrix:
    return Matrix(row_of(work, ROWS + which * work.size), work.n, work.size, work.size, 1)


@triton.jit(do_not_specialize=["work_stride", "n", "batch_stride", "stride"])
def prepare_kernel(
    x: tl.tensor,
    works: tl.tensor,
    work_stride: tl.tensor,
    n: tl.tensor,
    batch_stride: tl.tensor,
    stride: tl.tensor,
    STORAGE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Copies a matrix to its workspace, scaled to entries near 1. One that is not finite becomes
    zero, with a scale of NaN."""
    work = workspace(works, tl.program_id(0), work_stride, n)
    a = member(x, tl.program_id(0), n, n, batch_stride, stride, STORAGE)
    side, peaks = tl.cdiv(n, TILE), tl.zeros((TILE, TILE), x.dtype.element_ty)
    for place in range(side * side):
        sizes = tl.abs(load_tile(a, place // side * TILE, place % side * TILE, TILE, TILE))
        peaks = tl.maximum(peaks, tl.where(sizes < float("inf"), sizes, float("inf")))
    peak = tl.max(peaks)
    finite, scale = peak < float("inf"), unit_scale(peak)
    tl.store(row_of(work, SCALE), tl.where(finite, scale, float("nan")))
    for place in range(side * side):
        top, left = place // side * TILE, place % side * TILE
        tile = tl.where(finite, load_tile(a, top, left, TILE, TILE), 0)
        store_tile(matrix_of(work, MATRIX), top, left, tile * scale)
