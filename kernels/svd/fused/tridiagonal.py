"""The eigenvectors of a symmetric matrix G with a norm near 1, through its tridiagonal form T.

Householder reflections give T = R G Rᵀ, Sturm counts its eigenvalues, and a twisted factorisation
each eigenvector (Dhillon and Parlett, 2004). That is a fraction of Jacobi's arithmetic. But the
vectors of close eigenvalues are not orthogonal, and small eigenvalues have few true digits.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...runtime.tiles import Matrix

_TINY = tl.constexpr(2.0**-80)  # a square that is nothing
_PADDING = tl.constexpr(1024.0)  # a diagonal entry above every eigenvalue
_MOST_RESIDUAL = tl.constexpr(2e-6)
_GROUP = tl.constexpr(8)  # rows that are loaded together. T is padded to a multiple of it.


class Tridiagonal(NamedTuple):
    diagonal: tl.tensor
    beside: tl.tensor  # entry k joins the rows k − 1 and k
    n: tl.tensor


@triton.jit
def _down(x: tl.tensor) -> tl.tensor:
    """The sum over the rows of a tile of `_clear_rows`."""
    return tl.sum(tl.sum(x, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _as_column(row: tl.tensor, like: tl.tensor) -> tl.tensor:
    # New axes, unlike a reshape, keep the compiler from passing this layout on to the tiles.
    return tl.trans(tl.reshape(row, (like.shape[2], like.shape[0])))[:, None, :, None]


@triton.jit
def _places(x: Matrix, i: tl.tensor, j: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The pointers and the mask of a tile.

    The hints are true of the last axis, the only one along which a load is widened. On the others
    they just rank the axes for lanes and warps to take.
    """
    pointers = tl.multiple_of(x.pointer + i * x.row_stride + j, (4, 4, 4, 16))
    return tl.max_contiguous(pointers, (1, 2, 4, 8)), (i < x.rows) & (j < x.columns)


@triton.jit
def _clear_rows(
    g: Matrix,
    r: Matrix,
    t: Tridiagonal,
    last: tl.tensor,
    least: tl.tensor,
    N: tl.constexpr,
    PARTS: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Reflects the first N rows of G and R in place, for each row from `last` back to `least`, and
    writes that part of T. R is PARTS tiles wide.

    A tile's axes are a thread's rows, the warps, the lanes' rows, and a warp's columns. So a warp
    has whole columns, and no sum crosses warps, which would take several times as long.
    """
    COLUMNS: tl.constexpr = N // WARPS
    LANES: tl.constexpr = 128 // COLUMNS
    i = tl.arange(0, N // LANES)[:, None, None, None]
    i += tl.arange(0, LANES)[None, None, :, None] * (N // LANES)
    j = (
        tl.arange(0, WARPS)[None, :, None, None] * COLUMNS
        + tl.arange(0, COLUMNS)[None, None, None, :]
    )
    tile = tl.load(*_places(g, i, j), other=0.0)
    parts = ()  # type: tl.tuple
    for part in tl.static_range(PARTS):
        parts += (tl.load(*_places(r, i, j + part * N), other=0.0),)

    diagonal, beside = tl.full(j.shape, _PADDING, tl.float32), tl.zeros(j.shape, tl.float32)
    # Adding a zero that comes from the tile gives whole columns its layout.
    nothing = 0 * tl.sum(tl.sum(_down(tile), 1, keep_dims=True), 3, keep_dims=True)
    own = (i == last) + nothing
    for k in range(last, least - 1, -1):
        row = _down(tile * own)
        across = tl.where(j < k, row, 0)
        x, own = _as_column(across, i) + nothing, tl.where(i == k - 1, 1, nothing)
        square, nearest = _down(x * x), _down(x * own)
        length = tl.where(nearest < 0, 1, -1) * tl.sqrt(square)
        gain = tl.where(square > _TINY, tl.rsqrt(square - nearest * length + 2.0**-120), 0)
        diagonal, beside = tl.where(j == k, row, diagonal), tl.where(j == k, length, beside)
        # The reflection is I − v vᵀ.
        v, v_across = (
            (x - own * length) * gain,
            tl.where(j == k - 1, across - length, across) * gain,
        )
        p_across = _down(tile * v)
        parts = [each - v * _down(each * v) for each in parts]
        p = _as_column(p_across, i)
        tile = tile - v * (p_across - _down(p * v) * v_across) - p * v_across

    pointers, inside = _places(g, i, j)
    tl.store(pointers, tile, inside)
    for part in tl.static_range(PARTS):
        pointers, inside = _places(r, i, j + part * N)
        tl.store(pointers, parts[part], inside)
    tl.store(t.diagonal + j, diagonal, (j >= least) & (j < g.columns))
    tl.store(t.beside + j, beside, (j >= least) & (j < g.columns))
    tl.debug_barrier()


@triton.jit
def reduce(g: Matrix, r: Matrix, t: Tridiagonal, N: tl.constexpr, WARPS: tl.constexpr) -> None:
    """Writes T, and turns the identity in `r` into R. G fills over half of N × N, and is lost."""
    if N > 32:  # half way, smaller tiles are worth having
        _clear_rows(g, r, t, t.n - 1, N // 2, N, 1, WARPS)
        _clear_rows(g, r, t, N // 2 - 1, 0, N // 2, 2, WARPS)
    else:
        _clear_rows(g, r, t, t.n - 1, 0, N, 1, WARPS)


@triton.jit
def _over(numerator: tl.tensor, x: tl.tensor) -> tl.tensor:
    """numerator / x, in a third of a division's instructions. An x of 0 counts as 2⁻⁵⁰."""
    return tl.where(x < 0, -numerator, numerator) * tl.rsqrt(x * x + 2.0**-100)


@triton.jit
def _pivot(diagonal: tl.tensor, beside: tl.tensor, previous: tl.tensor) -> tl.tensor:
    return diagonal - _over(beside * beside + _TINY, previous)


@triton.jit
def eigenvalues(t: Tridiagonal, above: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Those that have this many `above` them, to 27 bits of the spectrum's width.

    A round tries two points in each interval. As many eigenvalues lie under a point as T less
    that point has negative pivots.
    """
    i = tl.arange(0, N)
    centres = tl.load(t.diagonal + i, i < t.n, other=0.0)
    radii = tl.abs(tl.load(t.beside + i, i < t.n, other=0.0))
    radii += tl.abs(tl.load(t.beside + i + 1, i + 1 < t.n, other=0.0))
    low = tl.zeros(above.shape, tl.float32) + tl.min(centres - radii)
    step = tl.max(centres + radii) - tl.min(centres - radii)
    for _ in range(17):
        step /= 3
        points = low[None, :] + tl.arange(1, 3)[:, None] * step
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
