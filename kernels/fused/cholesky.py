"""The Cholesky factor of one Gram matrix, singular or not."""

import triton
import triton.language as tl

from .floats import epsilon, places
from .tiles import dot, load_tile, store_tile

PANEL = tl.constexpr(16)


@triton.jit
def _eliminate(
    panel: tl.tensor, inverse: tl.tensor, position: tl.tensor, count: tl.tensor, INVERT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gaussian elimination among a panel's first columns. Row i is pivot `position[i]` of it."""
    step = tl.arange(0, PANEL)[None, :]
    pivots = tl.full((1, PANEL), 1, panel.dtype)
    for k in range(count):
        row = tl.sum(tl.where(position == k, panel, 0), 0, keep_dims=True)
        pivot = tl.sum(tl.where(step == k, row, 0), 1, keep_dims=True)
        pivots = tl.where(step == k, pivot, pivots)
        shares = tl.where(step > k, row, 0) * (1 / tl.where(pivot > epsilon(pivot), pivot, 1))
        panel -= tl.sum(tl.where(step == k, panel, 0), 1, keep_dims=True) * shares
        if INVERT:
            inverse -= tl.sum(tl.where(step == k, inverse, 0), 1, keep_dims=True) * shares
    return panel, inverse, pivots


@triton.jit
def cholesky(
    gram: tl.tensor,
    scratch: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    SIZE: tl.constexpr,
    floor: tl.tensor,
    scale: tl.tensor,
    N: tl.constexpr,
    INVERT: tl.constexpr,
) -> tl.tensor:
    """Write scale · F, where F Fᵀ = gram + floor · I; the buffers are SIZE × SIZE, row-major.

    Pivots go in the order of the diagonal, largest first, which Jacobi needs in order to be quick
    on graded columns. With INVERT they go in their own order and the triangular F⁻ᵀ is written,
    and the result is the most that it amplifies rounding errors. `scratch` holds two matrices.

    A matrix that rounding has made indefinite is tried again with its off-diagonal entries shrunk,
    by a few rounding errors at first.
    """
    DTYPE: tl.constexpr = gram.dtype.element_ty
    lower = (scratch, SIZE, SIZE, SIZE, 1)
    upper = (scratch + SIZE * SIZE, SIZE, SIZE, SIZE, 1)
    row = tl.arange(0, N)[:, None]
    step = tl.arange(0, PANEL)[None, :]
    position = row if INVERT else places(gram, SIZE + 1, n, N)[:, None]
    squares = tl.load(gram + row * (SIZE + 1), row < n, other=0.0) + tl.where(row < n, floor, 0)
    inverse_norms = tl.where(squares > 0, 1 / tl.sqrt(tl.where(squares > 0, squares, 1)), 0)
    norms = squares * inverse_norms

    shrink = tl.zeros((), DTYPE)
    growth = tl.zeros((), DTYPE)
    again = True
    while again:
        failed = tl.zeros((1, PANEL), tl.int1)
        growth = tl.zeros((), DTYPE)
        for start in range(0, n, PANEL):
            chosen = position == start + step
            pivot_rows = tl.sum(tl.where(chosen, row, 0), 0, keep_dims=True)
            weights = tl.sum(tl.where(chosen, inverse_norms, 0), 0, keep_dims=True) * (1 - shrink)
            panel = tl.load(gram + row * SIZE + pivot_rows, (row < n) & (pivot_rows < n), other=0.0)
            panel = tl.where(chosen, 1, panel * inverse_norms * weights)
            inverse = chosen.to(DTYPE)
            for k in tl.range(0, start, PANEL, num_stages=1):
                done = -tl.load(scratch + pivot_rows * SIZE + k + tl.arange(0, PANEL)[:, None])
                panel = dot(load_tile(lower, 0, k, N, PANEL), done, panel, "ieee")
                if INVERT:
                    inverse = dot(load_tile(upper, 0, k, N, PANEL), done, inverse, "ieee")
            count = tl.minimum(n - start, PANEL)
            panel, inverse, pivots = _eliminate(panel, inverse, position - start, count, INVERT)
            failed |= pivots <= epsilon(pivots)
            roots = 1 / tl.sqrt(tl.where(pivots > epsilon(pivots), pivots, 1))
            panel = tl.where(position >= start + step, panel * roots, 0)
            store_tile(lower, 0, start, panel)
            if INVERT:
                inverse *= roots
                store_tile(upper, 0, start, inverse)
                store_tile((out, SIZE, SIZE, SIZE, 1), 0, start, inverse * inverse_norms)
                growth = tl.maximum(growth, tl.max(tl.sum(inverse * inverse, 0)))
            else:
                store_tile((out, SIZE, SIZE, SIZE, 1), 0, start, panel * (norms * scale))
            tl.debug_barrier()
        again = (tl.max(failed.to(tl.int32)) > 0) & (shrink < 0.01)
        shrink = tl.maximum(8 * shrink, 16 * epsilon(shrink))
    return tl.sqrt(growth)
