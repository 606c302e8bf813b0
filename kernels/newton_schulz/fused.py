"""The coupled Newton-Schulz iteration with one small matrix in registers."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.cards import Card, card_of
from ..runtime.launch import Launch, power_of_two
from ..runtime.tiles import Matrix, dot, load_tile, store_tile
from .reference import gains

MOST_ROW_BYTES = 256
_FEW_STEPS = 10  # in which Z grows less than 2¹¹ times, so that it fits float16


@triton.jit
def _times(
    a: tl.tensor,
    b: tl.tensor,
    A_SCALE: tl.constexpr,
    B_SCALE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    return dot(a * A_SCALE, b * B_SCALE, tl.zeros_like(a), PRECISION) * (1 / (A_SCALE * B_SCALE))


@triton.jit(do_not_specialize=["n", "iters"])
def roots_kernel(
    g: tl.tensor,
    roots: tl.tensor,
    inverse_roots: tl.tensor,
    schedule: tl.tensor,
    n: tl.tensor,
    iters: tl.tensor,
    ridge: tl.tensor,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    offset = tl.program_id(0).to(tl.int64) * n * n
    y = load_tile(Matrix(g + offset, n, n, n, 1), 0, 0, N, N)
    row = tl.arange(0, N)[:, None]
    eye = (row == tl.arange(0, N)[None, :]) & (row < n)
    bound = tl.max(tl.sum(tl.abs(y), 1))
    bound = tl.where(bound > 0, bound, 1)
    y, z = y / bound + tl.where(eye, ridge, 0), eye.to(y.dtype)
    for k in range(iters):
        gain = tl.load(schedule + k)
        t = gain * (tl.where(eye, 1.5, 0) - 0.5 * gain * gain * _times(z, y, 16, 4096, PRECISION))
        y, z = _times(y, t, 4096, 4096, PRECISION), _times(t, z, 4096, 16, PRECISION)
    store_tile(Matrix(roots + offset, n, n, n, 1), 0, 0, y * tl.sqrt(bound))
    store_tile(Matrix(inverse_roots + offset, n, n, n, 1), 0, 0, z / tl.sqrt(bound))


@lru_cache(maxsize=64)
def _prepare(
    shape: torch.Size,
    iters: int,
    ridge: float,
    dtype: torch.dtype,
    device: torch.device,
    card: Card,
) -> tuple[Launch, Tensor]:
    size = power_of_two(shape[1], 16)
    launch = Launch(
        roots_kernel,
        shape[0],
        n=shape[1],
        iters=iters,
        ridge=ridge,
        N=size,
        PRECISION=card.precision(dtype, scaled=iters <= _FEW_STEPS),
        num_warps=size // 16,
    )
    return launch, torch.tensor(gains(iters, dtype), dtype=dtype, device=device)


def roots(g: Tensor, iters: int, ridge: float) -> tuple[Tensor, Tensor]:
    launch, schedule = _prepare(g.shape, iters, ridge, g.dtype, g.device, card_of(g.device))
    root, inverse_root = g.new_empty(g.shape), g.new_empty(g.shape)
    launch(g.contiguous(), root, inverse_root, schedule)
    return root, inverse_root
