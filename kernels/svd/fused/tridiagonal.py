"""The eigenvectors of a symmetric matrix G with a norm near 1, through its tridiagonal form T.

Householder reflections give T = R G Rᵀ, bisection its eigenvalues, and a twisted factorisation
each eigenvector (Dhillon and Parlett, 2004). That is a fraction of Jacobi's arithmetic. But the
vectors of close eigenvalues are not orthogonal, and small eigenvalues have few true digits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.tiles import Matrix, load_tile, store_tile

_TINY = tl.constexpr(2.0**-80)  # a square that is nothing
_PADDING = tl.constexpr(1024.0)  # a diagonal entry above every eigenvalue
_MOST_RESIDUAL = tl.constexpr(2e-6)
_GROUP = tl.constexpr(8)  # rows that are loaded together. T is padded to a multiple of it.


class Tridiagonal(NamedTuple):
    diagonal: tl.tensor
    beside: tl.tensor  # entry k joins the rows k − 1 and k
    n: tl.tensor


@triton.jit
def _clear_rows(
    g: tl.tensor, r: tl.tensor, t: Tridiagonal, last: tl.tensor, least: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Reflects G and R, for each row from `last` up to `least`. Writes T from there to `end`."""
    j = tl.arange(0, g.shape[0])
    diagonal, beside = tl.full(j.shape, _PADDING, tl.float32), tl.zeros(j.shape, tl.float32)
    for k in range(last, least - 1, -1):
        row = tl.sum(tl.where(j[:, None] == k, g, 0), 0)
        x = tl.where(j < k, row, 0)
        square, nearest = tl.sum(x * x, 0), tl.sum(tl.where(j == k - 1, row, 0), 0)
        length = tl.where(nearest < 0, 1, -1) * tl.sqrt(square)
        gain = tl.where(square > _TINY, tl.rsqrt(square - nearest * length + 2.0**-120), 0)
        v = tl.where(j == k - 1, x - length, x) * gain  # the reflection is I − v vᵀ
        diagonal, beside = tl.where(j == k, row, diagonal), tl.where(j == k, length, beside)
        p = tl.sum(g * v[:, None], 0)
        r -= v[:, None] * tl.sum(r * v[:, None], 0)[None, :]
        w = p - 0.5 * tl.sum(p * v, 0) * v
        g = g - v[:, None] * w[None, :] - w[:, None] * v[None, :]
    tl.store(t.diagonal + j, diagonal, (j >= least) & (j < end))
    tl.store(t.beside + j, beside, (j >= least) & (j < end))
    return g, r


@triton.jit
def reduce(g: tl.tensor, t: Tridiagonal, out: Matrix, spare: Matrix) -> None:
    """Writes T, and R to `out`. The tile g has G, which fills over half of it each way."""
    N: tl.constexpr = g.shape[0]
    HALF: tl.constexpr = N // 2 if N > 64 else 0  # from there on, smaller tiles are worth having
    j = tl.arange(0, N)
    identity = (j[:, None] == j[None, :]).to(tl.float32)
    g, r = _clear_rows(g, identity, t, t.n - 1, HALF, out.columns)
    store_tile(out, 0, 0, r)
    if HALF:
        store_tile(spare, 0, 0, g)
        tl.debug_barrier()
        g, r = load_tile(spare, 0, 0, HALF, HALF), load_tile(out, 0, 0, HALF, N)
        store_tile(out, 0, 0, _clear_rows(g, r, t, HALF - 1, 0, HALF)[1])


@triton.jit
def _over(numerator: tl.tensor, x: tl.tensor) -> tl.tensor:
    """numerator / x, in a third of a division's instructions. An x of 0 counts as 2⁻⁵⁰."""
    return tl.where(x < 0, -numerator, numerator) * tl.rsqrt(x * x + 2.0**-100)


@triton.jit
def _pivot(diagonal: tl.tensor, beside: tl.tensor, previous: tl.tensor) -> tl.tensor:
    return diagonal - _over(beside * beside + _TINY, previous)


@triton.jit
def eigenvalues(
    t: Tridiagonal, above: tl.tensor, N: tl.constexpr, POINTS: tl.constexpr
) -> tl.tensor:
    """Those that have this many `above` them, to 27 bits of the spectrum's width.

    A round tries POINTS points in each interval. As many eigenvalues lie under a point as T less
    that point has negative pivots.
    """
    ROUNDS: tl.constexpr = 27 if POINTS == 1 else 17 if POINTS == 2 else 12
    i = tl.arange(0, N)
    centres = tl.load(t.diagonal + i, i < t.n, other=0.0)
    radii = tl.abs(tl.load(t.beside + i, i < t.n, other=0.0))
    radii += tl.abs(tl.load(t.beside + i + 1, i + 1 < t.n, other=0.0))
    low = tl.zeros(above.shape, tl.float32) + tl.min(centres - radii)
    step = tl.max(centres + radii) - tl.min(centres - radii)
    for _ in range(ROUNDS):
        step /= POINTS + 1
        points = low[None, :] + (tl.arange(0, POINTS)[:, None] + 1) * step
        pivots, under = tl.full(points.shape, 1, tl.float32), tl.zeros(points.shape, tl.int32)
        for start in range(0, t.n, _GROUP):
            for k in tl.static_range(_GROUP):
                shifted = tl.load(t.diagonal + start + k) - points
                pivots = _pivot(shifted, tl.load(t.beside + start + k), pivots)
                under += pivots < 0
        low += tl.sum((under < t.n - above[None, :]).to(tl.int32), 0) * step
    return low + 0.5 * step


@triton.jit
def eigenvectors(
    t: Tridiagonal,
    values: tl.tensor,
    out: tl.tensor,
    spare: tl.tensor,
    used: tl.tensor,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Writes T's vectors down the `used` columns that begin at `out`. Returns one over their
    lengths, or NaN for a vector that is not true to its value.

    T less a value is factored from the top and from the bottom. The vector is 1 in the row where
    the two meet best, and the pivots of each give it on one side of that row.
    """
    rows = tl.cdiv(t.n, _GROUP) * _GROUP
    ones = tl.full(values.shape, 1, tl.float32)
    down, up, below = ones, ones, 0.0
    for start in range(0, rows, _GROUP):
        for step in tl.static_range(_GROUP):
            k, back = start + step, rows - 1 - start - step
            down = _pivot(tl.load(t.diagonal + k) - values, tl.load(t.beside + k), down)
            up = _pivot(tl.load(t.diagonal + back) - values, below, up)
            below = tl.load(t.beside + back)
            tl.store(out + k * STRIDE, down, used)
            tl.store(spare + back * STRIDE, up, used)
    tl.debug_barrier()

    miss, meeting = ones, tl.zeros(values.shape, tl.int32)
    for start in range(0, rows, _GROUP):
        downs, ups = _group(out, start, 1, used, STRIDE), _group(spare, start, 1, used, STRIDE)
        for step in tl.static_range(_GROUP):
            own = tl.abs(downs[step] + ups[step] - (tl.load(t.diagonal + start + step) - values))
            own += 2.0**-24 * (tl.abs(downs[step]) + tl.abs(ups[step]))  # what rounding may hide
            meeting, miss = (
                tl.where(own < miss, start + step, meeting),
                tl.where(own < miss, own, miss),
            )

    upper, lower, square, below = ones, ones, ones, 0.0
    for start in range(0, rows, _GROUP):
        downs = _group(out, rows - 1 - start, -1, used, STRIDE)
        ups = _group(spare, start, 1, used, STRIDE)
        for step in tl.static_range(_GROUP):
            k, back = start + step, rows - 1 - start - step
            upper = tl.where(back < meeting, -_over(below, downs[step]) * upper, 1)
            lower = tl.where(k > meeting, -_over(tl.load(t.beside + k), ups[step]) * lower, 1)
            below = tl.load(t.beside + back)
            square += tl.where(back < meeting, upper * upper, 0) + tl.where(
                k > meeting, lower * lower, 0
            )
            tl.store(out + back * STRIDE, upper, used & (back < meeting))
            tl.store(out + k * STRIDE, lower, used & (k >= meeting))
    gain = tl.rsqrt(square)
    return tl.where(miss * gain <= _MOST_RESIDUAL, gain, float("nan"))


@triton.jit
def _group(
    columns: tl.tensor, first: tl.tensor, STEP: tl.constexpr, used: tl.tensor, STRIDE: tl.constexpr
) -> tl.tuple:
    """Some rows at once, so that their loads wait for memory together."""
    rows = ()  # type: tl.tuple
    for k in tl.static_range(_GROUP):
        rows += (tl.load(columns + (first + k * STEP) * STRIDE, used, other=1.0),)
    return rows
