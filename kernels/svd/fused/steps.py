"""The steps of the SVD of one tall matrix A, m × n.

A pass is: a Gram matrix, its Cholesky factor, and a product that rewrites U.

- SOLVE: Jacobi on the factor of AᵀA gives V and S, and U = A V / S. Where A is well conditioned,
  `direct` may find V and S first.
- REFINE, where the Gram matrix is no more precise than A and A is not well conditioned: U = A V
  has graded columns, so its Gram matrix resolves the small singular values. Solve again from it.
- REPAIR and later, where S spans too much for A V / S to be orthonormal: Cholesky QR of U, which
  corrects short columns against long ones and so leaves U S Vᵀ as it was.

A matrix's workspace holds three size × size matrices, four vectors and a few numbers; among those,
one for each pass says whether the matrix needs it.
"""

import triton
import triton.language as tl

from ...runtime.floats import epsilon, scramble, unit_scale
from ...runtime.tiles import Matrix, dot, load_tile, product_tile, store_tile, zero_tile
from .cholesky import cholesky
from .jacobi import interleaved, orthogonalise

SOLVE, REFINE, REPAIR = map(tl.constexpr, range(3))
FACTOR, COLUMNS, MAP = map(tl.constexpr, range(3))
SQUARES, ORDER, DITHER, GAINS, NUMBERS = map(tl.constexpr, range(5))
PEAK, LONGEST, DIRECT, MEAN = map(tl.constexpr, range(8, 12))  # the last two are for `direct`

# The longest column that Jacobi is given: products of its squares then fill float32's range.
LENGTH = tl.constexpr(2.0**18)
# In rounding errors of the largest singular value: what is added to every singular value so that
# V is complete whatever the rank, and the size under which a singular value is zero.
FLOOR, NULL = tl.constexpr(2.5), tl.constexpr(4.0)


def workspace_size(size: int) -> int:
    return 3 * size * size + 4 * size + 16


@triton.jit
def workspace(base: tl.tensor, index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return base + index.to(tl.int64) * (3 * SIZE * SIZE + 4 * SIZE + 16)


@triton.jit
def square(work: tl.tensor, SIZE: tl.constexpr, WHICH: tl.constexpr) -> tl.tensor:
    return work + WHICH * SIZE * SIZE


@triton.jit
def vector(work: tl.tensor, SIZE: tl.constexpr, WHICH: tl.constexpr) -> tl.tensor:
    return work + 3 * SIZE * SIZE + WHICH * SIZE


@triton.jit
def needs(work: tl.tensor, SIZE: tl.constexpr, step: tl.tensor) -> tl.tensor:
    return (step == SOLVE) | (tl.load(vector(work, SIZE, NUMBERS) + step) != 0)


@triton.jit
def is_solved(work: tl.tensor, SIZE: tl.constexpr, tried: tl.tensor) -> tl.tensor:
    """Whether `direct` was `tried` in this pass, and did its work."""
    return (tried != 0) & (tl.load(vector(work, SIZE, NUMBERS) + DIRECT) != 0)


@triton.jit
def input_scale(work: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return unit_scale(tl.load(vector(work, SIZE, NUMBERS) + PEAK))


@triton.jit
def add_parts(gram: tl.tensor, splits: tl.tensor, SIZE: tl.constexpr) -> None:
    """The sum of `splits` Gram matrices takes the place of the first."""
    if splits > 1:
        for start in range(0, SIZE * SIZE, 256):
            entries = gram + start + tl.arange(0, 256)
            total = tl.load(entries)
            for part in tl.range(1, splits, loop_unroll_factor=8):
                total += tl.load(entries + part * SIZE * SIZE)
            tl.store(entries, total)
        tl.debug_barrier()


@triton.jit
def measure(
    gram: tl.tensor, work: tl.tensor, n: tl.tensor, SIZE: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """Returns the largest diagonal entry. LONGEST is that column's length in A once it is scaled.
    Both are NaN for a matrix that is not finite."""
    WORK: tl.constexpr = work.dtype.element_ty
    numbers, i = vector(work, SIZE, NUMBERS), tl.arange(0, N)
    squares = tl.load(gram + i * (SIZE + 1), i < n, other=0.0)
    largest = tl.where(tl.sum(squares) < float("inf"), tl.max(squares), float("nan"))
    longest = tl.sqrt(largest)
    if gram.dtype.element_ty != WORK:  # float64 needed no scaling, so nothing has found the peak
        peak = tl.minimum(longest, 2.0**127).to(WORK)
        tl.store(numbers + PEAK, peak)
        longest *= unit_scale(peak)
    tl.store(numbers + LONGEST, longest)
    return largest


@triton.jit
def factorise(
    gram: tl.tensor,
    scratch: tl.tensor,
    work: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    SOLVER: tl.constexpr,
) -> None:
    """Before REPAIR: the factor for Jacobi, with LENGTH in place of LONGEST.

    From then on: the map that makes U orthonormal, and whether it takes another pass.
    """
    WORK: tl.constexpr = work.dtype.element_ty
    SIZE: tl.constexpr = SOLVER.size
    numbers, repairs = vector(work, SIZE, NUMBERS), step >= REPAIR
    largest = measure(gram, work, n, SIZE, SOLVER.padded)
    largest = tl.where(largest > 0, largest, 1)
    floor = FLOOR * epsilon(tl.zeros((), WORK))
    floor = tl.where(repairs, 0, floor * floor * largest)
    out = square(work, SIZE, FACTOR) + tl.where(repairs, (MAP - FACTOR) * SIZE * SIZE, 0)
    growth = cholesky(gram, scratch, out, n, floor, LENGTH / tl.sqrt(largest), repairs, SOLVER)
    if repairs:
        # Rounding in the product grows by that much; in a plain Gram matrix, by its square.
        most = 4 if gram.dtype.element_ty == WORK else 16
        tl.store(numbers + step + 1, tl.where(growth > most, 1, 0))


@triton.jit
def solve(
    work: tl.tensor,
    s: tl.tensor,
    vh: tl.tensor,
    n: tl.tensor,
    step: tl.tensor,
    SOLVER: tl.constexpr,
    REFINES: tl.constexpr,
) -> None:
    """From the factor: S, Vh, the map from A to U, and the passes that are still needed."""
    WORK: tl.constexpr = work.dtype.element_ty
    SIZE: tl.constexpr = SOLVER.size
    TILE: tl.constexpr = min(SOLVER.padded, 32)
    factor = Matrix(square(work, SIZE, FACTOR), n, n, SIZE, 1)
    to_u = Matrix(square(work, SIZE, MAP), n, n, SIZE, 1)
    columns, squares = square(work, SIZE, COLUMNS), vector(work, SIZE, SQUARES)
    order, numbers = vector(work, SIZE, ORDER), vector(work, SIZE, NUMBERS)
    i, j = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]

    for top in range(0, n, TILE):
        for left in range(0, n, TILE):
            if REFINES and step == REFINE:  # the factor is that of A V: undo V
                tile = tl.zeros((TILE, TILE), WORK)
                for k in range(0, n, 16):
                    rows = load_tile(to_u, top, k, TILE, 16)
                    tile = dot(rows, load_tile(factor, k, left, 16, TILE), tile, "ieee")
            else:
                tile = load_tile(factor, top, left, TILE, TILE)
            inside = (top + i < SIZE) & (left + j < SIZE)
            tl.store(columns + interleaved(top + i, left + j, SIZE), tile, inside)
    orthogonalise(columns, squares, order, n, SOLVER)

    unit = tl.load(numbers + LONGEST) / LENGTH
    poison = 0 * unit
    eps = epsilon(unit)
    largest = tl.sqrt(tl.load(squares + tl.load(order).to(tl.int32)))
    smallest = tl.sqrt(tl.load(squares + tl.load(order + n - 1).to(tl.int32)))
    # U is off by a few rounding errors times the condition, or its square with a plain Gram.
    refine = REFINES & (step == SOLVE) & (largest > 5 * smallest) & (unit > 0)
    repair = ((largest > 16 * smallest) & (unit > 0)) | (unit == 0)
    null = NULL * eps * largest
    for left in range(0, n, TILE):
        used = left + j < n
        ids = tl.load(order + left + j, used, other=0.0).to(tl.int32)
        lengths = tl.load(squares + ids)
        values = tl.sqrt(tl.maximum(lengths - FLOOR * FLOOR * LENGTH * LENGTH * eps * eps, 0))
        gains = 1 / (tl.maximum(values, null) * tl.where(unit > 0, unit, 1))
        # Where rounding noise is all that a column of A V holds, it may repeat another column.
        dither = tl.where(values < 64 * null, null / tl.maximum(values, null), 0)
        tl.store(vector(work, SIZE, DITHER) + left + j, dither, used)
        values = tl.where(values > null, values, 0) * unit / input_scale(work, SIZE)
        tl.store(s + left + j, values, used)
        for top in range(0, n, TILE):
            v = tl.load(columns + interleaved(top + i, ids, SIZE), top + i < n, other=0.0)
            v = v / tl.sqrt(lengths) + poison
            store_tile(Matrix(vh, n, n, 1, n), top, left, v)
            store_tile(to_u, top, left, tl.where(refine, v, v * gains))
    later = tl.arange(0, 8)
    following = tl.where(refine, REFINE, tl.where(repair, REPAIR, -1))
    tl.store(numbers + later, (later == following).to(WORK), later > step)


@triton.jit
def _dithered(
    tile: tl.tensor, u: Matrix, amounts: tl.tensor, top: tl.tensor, left: tl.tensor
) -> tl.tensor:
    i, j = tl.arange(0, tile.shape[0])[:, None], left + tl.arange(0, tile.shape[1])[None, :]
    lengths = tl.load(amounts + j, j < u.columns, other=0.0)
    return tile + scramble(top + i, j) * (lengths * tl.rsqrt(u.rows / 3.0))


@triton.jit
def rewrite_rows(
    source: Matrix,
    u: Matrix,
    work: tl.tensor,
    SIZE: tl.constexpr,
    first: tl.tensor,
    last: tl.tensor,
    step: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """U[first:last] = source[first:last] @ map. The source may be U if the map is triangular."""
    ROWS: tl.constexpr = TILING.rows
    TILE: tl.constexpr = TILING.columns
    PRECISION: tl.constexpr = TILING.precision
    n, amounts = u.columns, vector(work, SIZE, DITHER)
    to_u = Matrix(square(work, SIZE, MAP), n, n, SIZE, 1)
    scale = tl.where(step < REPAIR, input_scale(work, SIZE), 1)
    dithers = (step < REPAIR) & needs(work, SIZE, REPAIR)
    if TILING.one_tile:
        # A product is at least 16 deep, so narrower rows go side by side, each with its own map.
        SIDE: tl.constexpr = max(16, TILE)
        i, j = tl.arange(0, SIDE)[:, None], tl.arange(0, SIDE)[None, :]
        inside = (i // TILE == j // TILE) & (i % TILE < n) & (j % TILE < n)
        whole_map = tl.load(to_u.pointer + i % TILE * SIZE + j % TILE, inside, other=0.0)
        if PRECISION == "fp16x3":  # each column of the map, and the scaled source, are near 1
            gains = unit_scale(tl.max(tl.abs(whole_map), 0, keep_dims=True))
            whole_map, back = whole_map * gains * 2.0**13, 2.0**-21 / gains
        for top in range(first, last, ROWS):
            rows = load_tile(source, top, 0, ROWS, TILE) * scale
            rows = tl.reshape(rows, (ROWS * TILE // SIDE, SIDE))
            if PRECISION == "fp16x3":
                tile = dot(rows * 2.0**8, whole_map, tl.zeros_like(rows), PRECISION) * back
            else:
                tile = dot(rows, whole_map, tl.zeros_like(rows), PRECISION)
            tile = tl.reshape(tile, (ROWS, TILE))
            if dithers:
                tile = _dithered(tile, u, amounts, top, 0)
            store_tile(u, top, 0, tile)
    else:
        for top in range(first, last, ROWS):
            for done in range(tl.cdiv(n, TILE)):
                left = ((n - 1) // TILE - done) * TILE
                tile = zero_tile(TILING, work.dtype.element_ty)
                tile = product_tile(source, to_u, top, left, scale, tile, TILING)
                if dithers:
                    tile = _dithered(tile, u, amounts, top, left)
                tl.debug_barrier()
                store_tile(u, top, left, tile)
