"""Means and covariances in one launch, and the move in another: no centred copy is ever made."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.cards import Card, card_of
from ..runtime.floats import unit_scale
from ..runtime.launch import Launch, power_of_two
from ..runtime.tiles import Matrix, dot, load_tile, packed, store_tile
from .reference import Moments

_MOST_COLUMNS, _MOST_POINTS = 64, 8192
PEAK = tl.constexpr(2.0**12)


@triton.jit
def _centred(
    x: Matrix, mean: tl.tensor, top: tl.tensor, ROWS: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    inside = top + tl.arange(0, ROWS)[:, None] < x.rows
    return tl.where(inside, load_tile(x, top, 0, ROWS, N) - mean, 0)


@triton.jit
def _add_product(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if total.shape[0] < 16:  # a tensor core would work on little but padding
        return total + tl.sum(a[:, :, None] * b[:, None, :], 0)
    else:
        return dot(tl.trans(a), b, total, PRECISION)


@triton.jit
def _survey(x: Matrix, ROWS: tl.constexpr, N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The mean, and a scale that brings the largest entry near PEAK."""
    sums, peaks = tl.zeros((ROWS, N), tl.float32), tl.zeros((ROWS, N), tl.float32)
    for top in tl.range(0, x.rows, ROWS, num_stages=1 if N < 16 else 4):
        tile = load_tile(x, top, 0, ROWS, N)
        sums, peaks = sums + tile, tl.maximum(peaks, tl.abs(tile))
    return tl.sum(sums, 0, keep_dims=True) / x.rows, unit_scale(tl.max(peaks) / PEAK)


@triton.jit(do_not_specialize=["m", "n"])
def moments_kernel(
    xs: tl.tensor,
    ys: tl.tensor,
    means: tl.tensor,
    units: tl.tensor,
    products: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    index, batch = tl.program_id(0), tl.num_programs(0)
    x = packed(xs, index, m, n, ALIGN)
    y = packed(ys, index, m, n, ALIGN)
    x_mean, x_scale = _survey(x, ROWS, N)
    y_mean, y_scale = _survey(y, ROWS, N)
    zeros = tl.zeros((N, N), tl.float32)
    xx, yy, xy = zeros, zeros, zeros
    for top in range(0, m, ROWS):
        a = _centred(x, x_mean, top, ROWS, N) * x_scale
        b = _centred(y, y_mean, top, ROWS, N) * y_scale
        xx, xy = _add_product(a, a, xx, PRECISION), _add_product(a, b, xy, PRECISION)
        yy = _add_product(b, b, yy, PRECISION)
    store_tile(packed(means, index, 1, n, ALIGN), 0, 0, x_mean)
    store_tile(packed(means, index + batch, 1, n, ALIGN), 0, 0, y_mean)
    tl.store(units + index, 1 / x_scale)
    tl.store(units + index + batch, 1 / y_scale)
    store_tile(packed(products, index, n, n, ALIGN), 0, 0, xx)
    store_tile(packed(products, index + batch, n, n, ALIGN), 0, 0, yy)
    store_tile(packed(products, index + 2 * batch, n, n, ALIGN), 0, 0, xy)


@triton.jit(do_not_specialize=["m", "n"])
def move_kernel(
    xs: tl.tensor,
    means: tl.tensor,
    products: tl.tensor,
    maps: tl.tensor,
    outs: tl.tensor,
    cosines: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    index, batch = tl.program_id(0), tl.num_programs(0)
    x = packed(xs, index, m, n, ALIGN)
    out = packed(outs, index, m, n, ALIGN)
    before = load_tile(packed(means, index, 1, n, ALIGN), 0, 0, 1, N)
    after = load_tile(packed(means, index + batch, 1, n, ALIGN), 0, 0, 1, N)
    mapping = load_tile(packed(maps, index, n, n, ALIGN), 0, 0, N, N)
    unit = mapping * unit_scale(tl.max(tl.abs(mapping)))
    xx = load_tile(packed(products, index, n, n, ALIGN), 0, 0, N, N)
    squares = tl.sum(dot(xx, unit, tl.zeros_like(xx), PRECISION) * unit)
    yy, i = packed(products, index + batch, n, n, ALIGN), tl.arange(0, N)
    squares *= tl.sum(tl.load(yy.pointer + i * (n + 1), i < n, other=0.0))
    xy = load_tile(packed(products, index + 2 * batch, n, n, ALIGN), 0, 0, N, N)
    tl.store(cosines + index, tl.sum(unit * xy) * tl.rsqrt(tl.maximum(squares, 1e-37)))
    for top in range(0, m, ROWS):
        rows = load_tile(x, top, 0, ROWS, N) - before
        store_tile(out, top, 0, dot(rows, mapping, tl.broadcast_to(after, (ROWS, N)), PRECISION))


def fits(x: Tensor) -> bool:
    _, m, n = x.shape
    return x.dtype == torch.float32 and n <= _MOST_COLUMNS and m <= _MOST_POINTS and len(x) > 0


@lru_cache(maxsize=64)
def _launches(shape: torch.Size, device: torch.device, card: Card) -> tuple[Launch, Launch]:
    batch, m, n = shape
    size, shared = power_of_two(n, 16), {"m": m, "n": n, "ALIGN": 1 if n % 4 else 4}
    plain, scaled = card.precision(torch.float32), card.precision(torch.float32, scaled=True)
    tiling = {"N": size, "num_warps": size // 16, "num_stages": 2}
    if n <= 4:
        tiling = {"N": 4, "num_warps": 1, "num_stages": 1}
    return (
        Launch(moments_kernel, batch, **shared, **tiling, PRECISION=scaled, ROWS=32),
        Launch(move_kernel, batch, **shared, N=size, ROWS=64, PRECISION=plain),
    )


def moments(x: Tensor, y: Tensor) -> Moments:
    batch, _, n = x.shape
    found = Moments(
        x.new_empty(2, batch, 1, n), x.new_empty(2, batch, 1, 1), x.new_empty(3, batch, n, n)
    )
    _launches(x.shape, x.device, card_of(x.device))[0](x.contiguous(), y.contiguous(), *found)
    return found


def moved(x: Tensor, found: Moments, mapping: Tensor) -> tuple[Tensor, Tensor]:
    out, cosines = x.new_empty(x.shape), x.new_empty(len(x))
    launch = _launches(x.shape, x.device, card_of(x.device))[1]
    launch(x.contiguous(), found.means, found.products, mapping.contiguous(), out, cosines)
    return out, cosines
