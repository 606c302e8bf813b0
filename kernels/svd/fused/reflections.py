"""From the vectors of the bidiagonal form to those of the matrix, through its reflections.

Short vectors stay in registers, and take one reflection after the other. Long ones take them in
blocks: a block of reflections, the rows of Y, multiplies to I − Yᵀ T Y with a triangular T
(Schreiber and Van Loan, 1989). So all their work is in matrix products.
"""

import triton
import triton.language as tl

from ...runtime.tiles import Matrix, dot, load_tile, store_tile, transposed
from .registers import across, chunk_starts, column_indices, only, row_indices, tile_pointers
from .workspace import ALIGNMENT, LEFT, REFLECTIONS, SCALE, Workspace, matrix_of, row_of, workspace

BLOCK = ALIGNMENT
_UNIT = tl.constexpr(2.0**12)  # No entry here is above 2, so this suits float16.


@triton.jit(do_not_specialize=["work_stride", "n", "count", "spare"])
def reflect_in_turn_kernel(
    works: tl.tensor,
    u: tl.tensor,
    vh: tl.tensor,
    work_stride: tl.tensor,
    n: tl.tensor,
    count: tl.tensor,
    spare: tl.tensor,
    N: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """As `reflect_kernel`, for all vectors of one side. They have at most N entries.

    Reflection k changes no entry after the kth. So each chunk of reflections has a loop of its own,
    which leaves the later chunks of entries alone.
    """
    CHUNK: tl.constexpr = 16
    index, side = tl.program_id(0) // 2, tl.program_id(0) % 2
    work = workspace(works, index, work_stride, n)
    i, j, size = row_indices(N, GROUPS), column_indices(N, CHUNK), work.size
    vectors = tile_pointers(matrix_of(work, 2 - spare + side).pointer, (n - 1 - i) * size + j)
    tile = tl.load(vectors, i < count, other=0.0)
    reflections = matrix_of(work, REFLECTIONS + side).pointer
    j_of_groups = j + row_indices(GROUPS, GROUPS) // GROUPS  # every group reads the same entries
    for START in tl.static_range(0, N, CHUNK):
        changed = chunk_starts(N, CHUNK) <= START
        row = reflections + tl.minimum(START, n - 1) * size
        following = tl.load(tile_pointers(row, j_of_groups), changed, other=0.0)
        for k in tl.range(START, tl.minimum(START + CHUNK, n), loop_unroll_factor=128 // N):
            v, row = following, reflections + tl.minimum(k + 1, n - 1) * size
            following = tl.load(tile_pointers(row, j_of_groups), changed, other=0.0)
            tile = tl.where(changed, tile - across(only(changed, tile * v)) * v, tile)

    tile += 0 * tl.load(row_of(work, SCALE))  # NaN for a matrix that is not finite
    offset, inside = index.to(tl.int64) * n * count, (i < count) & (j < n)
    if side == LEFT:
        tl.store(u + offset + (j * count + i), tile, inside)
    else:
        tl.store(vh + offset + (i * n + j), tile, inside)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    total = tl.zeros((a.shape[0], b.shape[1]), a.dtype)
    return dot(a * _UNIT, b * _UNIT, total, PRECISION) * (1 / (_UNIT * _UNIT))


@triton.jit
def _block(work: Workspace, side: tl.tensor, top: tl.tensor) -> Matrix:
    """Y for the block that starts with reflection `top`, without its columns of zeros."""
    pointer = matrix_of(work, REFLECTIONS + side).pointer + top * work.size
    return Matrix(pointer, work.n - top, top + BLOCK, work.size, 1)


@triton.jit(do_not_specialize=["work_stride", "n", "spare"])
def triangle_kernel(
    works: tl.tensor,
    work_stride: tl.tensor,
    n: tl.tensor,
    spare: tl.tensor,
    PRECISION: tl.constexpr,
) -> None:
    """Writes T for one block of one side, on the diagonal of that side's `spare` matrix.

    T is the inverse of I plus the upper triangle of Y Yᵀ. Its diagonal blocks double in each round.
    """
    blocks = tl.cdiv(n, BLOCK)
    work = workspace(works, tl.program_id(0) // (2 * blocks), work_stride, n)
    side, top = tl.program_id(0) // blocks % 2, tl.program_id(0) % blocks * BLOCK
    y, products = _block(work, side, top), tl.zeros((BLOCK, BLOCK), works.dtype.element_ty)
    for left in range(0, y.columns, BLOCK):
        rows = load_tile(y, 0, left, BLOCK, BLOCK)
        products += _product(rows, tl.trans(rows), PRECISION)
    i, j = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    t = tl.where(i == j, 1, tl.where((i < j) & (i ^ j == 1), -products, 0))
    for doubling in range(1, 5):
        joining = tl.where((i < j) & ((i ^ j) >> doubling == 1), products, 0)
        t -= _product(_product(t, joining, PRECISION), t, PRECISION)
    out = matrix_of(work, spare + side)
    store_tile(Matrix(out.pointer, out.columns, out.columns, out.columns, 1), top, top, t)


@triton.jit(do_not_specialize=["work_stride", "n", "count", "spare"])
def reflect_kernel(
    works: tl.tensor,
    u: tl.tensor,
    vh: tl.tensor,
    work_stride: tl.tensor,
    n: tl.tensor,
    count: tl.tensor,
    spare: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """Writes some of the first `count` vectors of one side.

    The vectors are the rows of the side's other matrix than `spare`, the weakest first. One pass
    over them applies a block, and takes their products with the next block.
    """
    ROWS: tl.constexpr = TILING.rows
    PRECISION: tl.constexpr = TILING.precision
    parts = tl.cdiv(count, ROWS)
    index, side = tl.program_id(0) // (2 * parts), tl.program_id(0) // parts % 2
    work, first = workspace(works, index, work_stride, n), tl.program_id(0) % parts * ROWS
    size, triangles = work.size, matrix_of(work, spare + side)
    x = Matrix(matrix_of(work, 2 - spare + side).pointer + (n - 1) * size, count, size, -size, 1)
    shares = tl.zeros((ROWS, BLOCK), works.dtype.element_ty)
    for top in range(0, n, BLOCK):
        y, earlier = _block(work, side, top), _block(work, side, top - BLOCK)
        along = tl.zeros_like(shares)
        for left in range(0, y.columns, BLOCK):
            rows = load_tile(x, first, left, ROWS, BLOCK)
            rows -= _product(shares, load_tile(earlier, 0, left, BLOCK, BLOCK), PRECISION)
            store_tile(x, first, left, rows)
            along += _product(rows, load_tile(transposed(y), left, 0, BLOCK, BLOCK), PRECISION)
        shares = _product(along, load_tile(triangles, top, top, BLOCK, BLOCK), PRECISION)
        tl.debug_barrier()

    y, offset = _block(work, side, size - BLOCK), index.to(tl.int64) * n * count
    poison = 0 * tl.load(row_of(work, SCALE))  # NaN for a matrix that is not finite
    for left in range(0, n, BLOCK):
        rows = load_tile(x, first, left, ROWS, BLOCK) + poison
        rows -= _product(shares, load_tile(y, 0, left, BLOCK, BLOCK), PRECISION)
        if side == LEFT:
            store_tile(Matrix(u + offset, count, n, 1, count), first, left, rows)
        else:
            store_tile(Matrix(vh + offset, count, n, n, 1), first, left, rows)
