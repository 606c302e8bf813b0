"""The first pass of `steps` without Jacobi, for a matrix that is well conditioned.

The eigenvectors of its Gram matrix are then V to float32's accuracy. They come from `tridiagonal`,
and matrix products make them orthonormal. A matrix that fails any check is left to Jacobi.

All this takes place in the parts of the workspace that Jacobi would fill anew:

    ORDER, DITHER   T's diagonal, and the entries beside it
    FACTOR          R; then the correction to V
    MAP             G; then T's vectors, still to be multiplied by GAINS; then the map from A to U
    COLUMNS         pivots; then V
"""

import triton
import triton.language as tl

from ...runtime.tiles import Matrix, load_tile, product_tile, store_tile, transposed, zero_tile
from .steps import (
    COLUMNS,
    DIRECT,
    DITHER,
    FACTOR,
    GAINS,
    LONGEST,
    MAP,
    MEAN,
    NUMBERS,
    ORDER,
    SQUARES,
    add_parts,
    input_scale,
    measure,
    square,
    vector,
    workspace,
)
from .tridiagonal import Tridiagonal, eigenvalues, eigenvectors, reduce

_MOST_CONDITION = tl.constexpr(4.0)
# Of the eigenvalues over their mean. Few matrices with more are within that condition.
_MOST_VARIANCE = tl.constexpr(0.5)
# Of ‖VᵀV − I‖², which a correction squares: where a few corrections mend it, and where one does.
_MENDABLE, _NEARLY = tl.constexpr(0.04), tl.constexpr(1e-6)


@triton.jit
def _matrix(work: tl.tensor, n: tl.tensor, SIZE: tl.constexpr, WHICH: tl.constexpr) -> Matrix:
    """With all SIZE columns, which lets loads be wide."""
    return Matrix(square(work, SIZE, WHICH), n, SIZE, SIZE, 1)


@triton.jit
def _tridiagonal(work: tl.tensor, n: tl.tensor, SIZE: tl.constexpr) -> Tridiagonal:
    return Tridiagonal(vector(work, SIZE, ORDER), vector(work, SIZE, DITHER), n)


@triton.jit(do_not_specialize=["n", "splits"])
def reduce_kernel(
    grams: tl.tensor,
    works: tl.tensor,
    n: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    N: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Adds up the Gram matrix's parts, and reduces it over its mean eigenvalue, less I."""
    index = tl.program_id(0).to(tl.int64)
    work, gram = workspace(works, index, SIZE), grams + index * splits * SIZE * SIZE
    add_parts(gram, splits, SIZE)
    largest, i = measure(gram, work, n, SIZE, N), tl.arange(0, N)
    mean = tl.sum(tl.load(gram + i * (SIZE + 1), i < n, other=0.0)) / n
    g = (load_tile(Matrix(gram, n, SIZE, SIZE, 1), 0, 0, N, N) * (1 / mean)).to(tl.float32)
    g = tl.where(i[None, :] < n, g - (i[:, None] == i[None, :]), 0)
    suits = tl.sum(g * g) <= _MOST_VARIANCE * n
    tl.store(vector(work, SIZE, NUMBERS) + DIRECT, suits)
    tl.store(vector(work, SIZE, NUMBERS) + MEAN, mean / largest)
    if suits:
        shifted, r = _matrix(work, n, SIZE, MAP), _matrix(work, n, SIZE, FACTOR)
        store_tile(shifted, 0, 0, g)
        store_tile(r, 0, 0, (i[:, None] == i[None, :]).to(tl.float32))
        tl.debug_barrier()
        reduce(shifted, r, _tridiagonal(work, n, SIZE), N, WARPS)


@triton.jit(do_not_specialize=["n"])
def vectors_kernel(works: tl.tensor, n: tl.tensor, SIZE: tl.constexpr, N: tl.constexpr) -> None:
    """Each thread of a warp finds an eigenvalue, and its vector of the tridiagonal form."""
    warps = tl.cdiv(n, 32)
    work = workspace(works, tl.program_id(0) // warps, SIZE)
    j = tl.program_id(0) % warps * 32 + tl.arange(0, 32)
    if tl.load(vector(work, SIZE, NUMBERS) + DIRECT) != 0:
        t = _tridiagonal(work, n, SIZE)
        values = eigenvalues(t, tl.minimum(j, n - 1), N)
        out, spare = square(work, SIZE, MAP) + j, square(work, SIZE, COLUMNS) + j
        gains = eigenvectors(t, values, out, spare, j < SIZE, SIZE)
        tl.store(vector(work, SIZE, SQUARES) + j, 1 + values, j < n)
        tl.store(vector(work, SIZE, GAINS) + j, gains, j < n)


@triton.jit(do_not_specialize=["n"])
def polish_kernel(
    works: tl.tensor,
    s: tl.tensor,
    vh: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Writes what `steps.solve` does, and leaves DIRECT set only if that is true.

    V − V (VᵀV − I) / 2 mixes two vectors by about the rounding error over the gap between their
    eigenvalues, and so leaves each one's residual as small as it was.
    """
    N: tl.constexpr = TILING.columns
    index, j = tl.program_id(0).to(tl.int64), tl.arange(0, N)
    work = workspace(works, index, SIZE)
    numbers, squares = vector(work, SIZE, NUMBERS), vector(work, SIZE, SQUARES)
    if tl.load(numbers + DIRECT) != 0:
        own = tl.load(squares + j, j < n, other=1.0)
        descends = tl.min((own >= tl.load(squares + j + 1, j + 1 < n, other=0.0)).to(tl.int32)) > 0
        passed = descends & (tl.max(own) <= _MOST_CONDITION * _MOST_CONDITION * tl.min(own))
        values = tl.sqrt(own * tl.load(numbers + MEAN)) * tl.load(numbers + LONGEST)
        tl.store(s + index * n + j, values / input_scale(work, SIZE), j < n)
        v, excess = _matrix(work, n, SIZE, COLUMNS), _matrix(work, n, SIZE, FACTOR)
        if passed:
            gains = tl.load(vector(work, SIZE, GAINS) + j, j < n, other=0.0)[None, :]
            r, z = transposed(_matrix(work, n, SIZE, FACTOR)), _matrix(work, n, SIZE, MAP)
            for top in range(0, n, TILING.rows):
                rows = product_tile(r, z, top, 0, None, zero_tile(TILING, tl.float32), TILING)
                store_tile(v, top, 0, tl.where(j[None, :] < n, rows * gains, 0))
            tl.debug_barrier()
        again = passed
        while again:
            distance = _write_excess(v, excess, n, TILING)
            for top in range(0, n, TILING.rows):
                rows = load_tile(v, top, 0, TILING.rows, N)
                rows = product_tile(v, excess, top, 0, None, rows, TILING)
                tl.debug_barrier()
                store_tile(v, top, 0, rows)
                store_tile(Matrix(vh + index * n * n, n, n, 1, n), top, 0, rows)
                store_tile(_matrix(work, n, SIZE, MAP), top, 0, rows * (1 / values)[None, :])
            tl.debug_barrier()
            passed = distance <= _MENDABLE
            again = passed & (distance > _NEARLY)
        tl.debug_barrier()
        tl.store(numbers + DIRECT, passed)
        tl.store(numbers + tl.arange(0, 8), 0)  # no later pass


@triton.jit
def _write_excess(v: Matrix, out: Matrix, n: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    """Writes (I − VᵀV) / 2, and returns ‖VᵀV − I‖²."""
    i, j = tl.arange(0, TILING.rows)[:, None], tl.arange(0, TILING.columns)[None, :]
    distance = 0.0
    for top in range(0, n, TILING.rows):
        tile = product_tile(transposed(v), v, top, 0, None, zero_tile(TILING, tl.float32), TILING)
        tile -= (top + i == j) & (j < n)
        distance += tl.sum(tile * tile)
        store_tile(out, top, 0, -0.5 * tile)
    tl.debug_barrier()
    return distance
