"""The gradient of the SVD as U · first + grad_u · second, so that each tall matrix is read once.

`derivative` has the formula as plain steps.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...matmul.fused import matmul
from ...runtime.floats import epsilon
from ...runtime.launch import Launch, ceil_div
from ...runtime.tiles import Matrix, load_tile, packed, store_tile
from ..derivative import RESOLVED

_TILE, _RESOLVED = tl.constexpr(32), tl.constexpr(RESOLVED)


@triton.jit
def _reciprocal(x: tl.tensor, largest: tl.tensor) -> tl.tensor:
    resolved = tl.abs(x) > largest * (_RESOLVED * epsilon(x))
    return tl.where(resolved, 1 / tl.where(resolved, x, 1), 0)


@triton.jit(do_not_specialize=["n", "has_u", "has_v", "parts"])
def gradient_kernel(
    s: tl.tensor,
    grad_s: tl.tensor,
    along_us: tl.tensor,
    along_vs: tl.tensor,
    outs: tl.tensor,
    n: tl.tensor,
    has_u: tl.tensor,
    has_v: tl.tensor,
    parts: tl.tensor,
) -> None:
    """One tile of `first`, and with two `parts` of `second` too, before they are times Vh."""
    side = tl.cdiv(n, _TILE)
    index, tile = (tl.program_id(0) // (side * side)).to(tl.int64), tl.program_id(0) % (side * side)
    top, left = tile // side * _TILE, tile % side * _TILE
    i, j = top + tl.arange(0, _TILE)[:, None], left + tl.arange(0, _TILE)[None, :]
    s += index * n
    column, row = tl.load(s + i, i < n, other=0.0), tl.load(s + j, j < n, other=0.0)
    largest = tl.load(s)
    # A side that has no gradient is read as a matrix without rows, which gives zeros.
    u = Matrix(along_us + index * n * n, has_u * n, n, n, 1)
    v = Matrix(along_vs + index * n * n, has_v * n, n, n, 1)
    along_u, along_v = load_tile(u, top, left, _TILE, _TILE), load_tile(v, top, left, _TILE, _TILE)
    skew_u = (along_u - tl.trans(load_tile(u, left, top, _TILE, _TILE))) / 2
    skew_v = (along_v - tl.trans(load_tile(v, left, top, _TILE, _TILE))) / 2
    first = tl.where(i == j, tl.load(grad_s + index * n + j, j < n, other=0.0), 0)
    first += (skew_u + skew_v) * _reciprocal(row - column, largest)
    first += (skew_u - skew_v) * _reciprocal(row + column, largest)
    if parts == 2:
        inverse = _reciprocal(row, largest)
        first -= along_u * inverse
        store_tile(packed(outs, 2 * index + 1, n, n, 1), top, left, tl.where(i == j, inverse, 0))
    store_tile(packed(outs, parts * index, n, n, 1), top, left, first)


@lru_cache(maxsize=256)
def _launch(batch: int, n: int, parts: int, has_u: bool, has_v: bool, _: torch.device) -> Launch:
    programs = batch * ceil_div(n, _TILE.value) ** 2
    return Launch(gradient_kernel, programs, n=n, parts=parts, has_u=int(has_u), has_v=int(has_v))


def gradient(
    u: Tensor,
    s: Tensor,
    vh: Tensor,
    grad_u: Tensor | None,
    grad_s: Tensor,
    along_u: Tensor | None,
    along_v: Tensor | None,
) -> Tensor:
    """`along_u` is Uᵀ · grad_u, and `along_v` the same for V."""
    batch, m, n = u.shape
    parts = 2 if grad_u is not None and m > n else 1
    inner = u.new_empty(batch, parts * n, n)
    launch = _launch(batch, n, parts, along_u is not None, along_v is not None, u.device)
    alongs = [inner if x is None else x for x in (along_u, along_v)]
    launch(s.contiguous(), grad_s.contiguous(), *alongs, inner)
    return matmul(u, matmul(inner, vh), beside=grad_u if parts == 2 else None)
