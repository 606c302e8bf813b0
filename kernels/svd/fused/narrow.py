"""The SVD of matrices with two or three columns: one-sided Jacobi on the columns themselves.

A column is a tile of (rows, matrices). Short matrices take a thread each, tall ones a program.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...runtime.floats import epsilon, exact_root, unit_scale
from ...runtime.launch import Launch, ceil_div, power_of_two

_MOST_BYTES = 16384  # of one column


class Column(NamedTuple):
    of_a: tl.tensor
    of_v: tl.tensor
    square: tl.tensor  # the squared length of the first


@triton.jit
def _inner(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.sum(x * y, 0, keep_dims=True)


@triton.jit
def _rotate(first: Column, second: Column, null: tl.tensor) -> tuple[Column, Column, tl.tensor]:
    """Make two columns orthogonal. Also returns where that took a rotation."""
    x, p, xx = first
    y, q, yy = second
    xy, gap = _inner(x, y), yy - xx
    rotates = (xy * xy > 16 * epsilon(xy) * epsilon(xy) * xx * yy) & (tl.minimum(xx, yy) > null)
    root = tl.where(rotates, tl.abs(gap) + tl.sqrt(gap * gap + 4 * xy * xy), 1)
    tangent = tl.where(rotates, tl.where(gap < 0, -2 * xy, 2 * xy) / root, 0)
    cosine = tl.rsqrt(1 + tangent * tangent)
    sine = cosine * tangent
    x, y = cosine * x - sine * y, sine * x + cosine * y
    p, q = cosine * p - sine * q, sine * p + cosine * q
    return Column(x, p, _inner(x, x)), Column(y, q, _inner(y, y)), rotates


@triton.jit
def _pick(take: tl.tensor, a: Column, b: Column) -> Column:
    of_a, of_v = tl.where(take, a.of_a, b.of_a), tl.where(take, a.of_v, b.of_v)
    return Column(of_a, of_v, tl.where(take, a.square, b.square))


@triton.jit
def _longer_first(a: Column, b: Column) -> tuple[Column, Column]:
    return _pick(a.square < b.square, b, a), _pick(a.square < b.square, a, b)


@triton.jit
def _direction(
    column: Column, null: tl.tensor, p: tl.tensor, q: tl.tensor, m: tl.tensor
) -> tl.tensor:
    """The column at unit length; for a null one, a unit vector orthogonal to p and q."""
    x, _, xx = column
    u = x * tl.rsqrt(tl.where(xx <= null, 1, xx))
    if tl.max((xx <= null).to(tl.int32)) > 0:
        row = tl.arange(0, x.shape[0])[:, None]
        taken = tl.where(row < m, p * p + q * q, 2)
        least = tl.where(taken == tl.min(taken, 0, keep_dims=True), row, m)
        axis = (row == tl.min(least, 0, keep_dims=True)).to(x.dtype)
        axis -= _inner(axis, p) * p + _inner(axis, q) * q
        u = tl.where(xx <= null, axis * tl.rsqrt(_inner(axis, axis)), u)
    return u


@triton.jit
def _store(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    count: tl.tensor,
    m: tl.tensor,
    N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """Write `count` m × N matrices from their columns, in an order that fills whole cache lines."""
    if N == 2:
        tile = tl.join(x, y)
    else:
        tile = tl.reshape(tl.join(tl.join(x, z), tl.join(y, z)), (x.shape[0], x.shape[1], 4))
    tile = tl.permute(tile, (1, 2, 0)) if TRANSPOSED else tl.permute(tile, (1, 0, 2))
    matrix = tl.arange(0, tile.shape[0])[:, None, None]
    i, j = tl.arange(0, tile.shape[1])[None, :, None], tl.arange(0, tile.shape[2])[None, None, :]
    tl.store(out + (matrix * m + i) * N + j, tile, (matrix < count) & (i < m) & (j < N))


@triton.jit(
    do_not_specialize=["batch", "m", "batch_stride", "row_stride", "column_stride", "sweeps"]
)
def narrow_kernel(
    a: tl.tensor,
    u: tl.tensor,
    s: tl.tensor,
    vh: tl.tensor,
    batch: tl.tensor,
    m: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    sweeps: tl.tensor,
    N: tl.constexpr,
    ROWS: tl.constexpr,
    MATRICES: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * MATRICES
    count = tl.minimum(batch - first, MATRICES).to(tl.int32)
    row, matrix = tl.arange(0, ROWS)[:, None], tl.arange(0, MATRICES)[None, :]
    inside = (row < m) & (matrix < count)
    a += (first + matrix) * batch_stride + row.to(tl.int64) * row_stride
    if MATRICES > 1:  # never aligned enough to widen a load: this only gives each lane a matrix
        a = tl.max_contiguous(tl.multiple_of(a, (1, 1)), (1, 2))
    x, y = tl.load(a, inside, other=0.0), tl.load(a + column_stride, inside, other=0.0)
    z = tl.zeros_like(x)
    if N == 3:
        z = tl.load(a + column_stride + column_stride, inside, other=0.0)
    peaks = tl.maximum(tl.maximum(tl.abs(x), tl.abs(y)), tl.abs(z))
    scale = unit_scale(tl.max(peaks, 0, keep_dims=True))
    x, y, z = x * scale, y * scale, z * scale
    xx, yy, zz = _inner(x, x), _inner(y, y), _inner(z, z)
    null = epsilon(xx) * epsilon(xx) * (xx + yy + zz)
    poison = 0 * null  # NaN for a matrix that is not finite
    axis = tl.arange(0, 2 * N - 2)[:, None]
    c0 = Column(x, (axis == 0).to(x.dtype) + poison, xx)
    c1 = Column(y, (axis == 1).to(x.dtype) + poison, yy)
    c2 = Column(z, (axis == 2).to(x.dtype) + poison, zz)

    while sweeps > 0:
        c0, c1, moved = _rotate(c0, c1, null)
        if N == 3:
            c0, c2, second = _rotate(c0, c2, null)
            c1, c2, third = _rotate(c1, c2, null)
            moved |= second | third
        sweeps = (sweeps - 1) * tl.max(moved.to(tl.int32))

    c0, c1 = _longer_first(c0, c1)
    if N == 3:
        c1, c2 = _longer_first(c1, c2)
        c0, c1 = _longer_first(c0, c1)
    none = tl.zeros_like(x)
    x = _direction(c0, null, none, none, m) + poison
    y = _direction(c1, null, x, none, m) + poison
    s += (first + matrix) * N
    tl.store(s, exact_root(c0.square) / scale + poison, matrix < count)
    tl.store(s + 1, exact_root(c1.square) / scale + poison, matrix < count)
    if N == 3:
        z = _direction(c2, null, x, y, m) + poison
        tl.store(s + 2, exact_root(c2.square) / scale + poison, matrix < count)
    _store(u + first * m * N, x, y, z, count, m, N, False)
    _store(vh + first * N * N, c0.of_v, c1.of_v, c2.of_v, count, N, N, True)


def fits(a: Tensor, block_m: int | None) -> bool:
    """Whether whole columns go in registers, and in the row tile if one is given."""
    _, m, n = a.shape
    return n in (2, 3) and m <= min(_MOST_BYTES // a.dtype.itemsize, block_m or m)


@lru_cache(maxsize=256)
def launch(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    sweeps: int,
) -> Launch:
    batch, m, n = shape
    rows = power_of_two(m)
    matrices = 128 if rows <= 16 else 1
    return Launch(
        narrow_kernel,
        ceil_div(batch, matrices),
        batch=batch,
        m=m,
        **dict(zip(("batch_stride", "row_stride", "column_stride"), strides, strict=True)),
        sweeps=sweeps,
        N=n,
        ROWS=rows,
        MATRICES=matrices,
        num_warps=4 if matrices > 1 else power_of_two(rows // 512, most=8),
    )
