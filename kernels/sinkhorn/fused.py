"""Sinkhorn scaling: of small matrices in registers, and of a tall one at one read a round."""

import math
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.cards import card_of
from ..runtime.launch import Launch, ceil_div, power_of_two

MOST_SIDE = 128  # of a matrix of `mhc_sinkhorn`
MOST_COLUMNS = 4096  # of the matrix of `l2_sinkhorn`


@triton.jit(do_not_specialize=["batch", "repeat"])
def mhc_kernel(
    x: tl.tensor,
    out: tl.tensor,
    batch: tl.tensor,
    repeat: tl.tensor,
    eps: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    MATRICES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    matrix = tl.program_id(0).to(tl.int64) * MATRICES + tl.arange(0, MATRICES)[:, None, None]
    i, j = tl.arange(0, ROWS)[None, :, None], tl.arange(0, COLUMNS)[None, None, :]
    offsets, inside = matrix * (M * N) + i * N + j, (i < M) & (j < N)
    p = tl.load(x + offsets, inside & (matrix < batch), other=0.0).to(tl.float32)
    p = tl.where(j < N, p, -float("inf"))
    p = tl.exp(p - tl.max(p, 2, keep_dims=True))
    p = tl.where(inside, p / tl.sum(p, 2, keep_dims=True) + eps, 0)
    row_eps, column_eps = tl.where(i < M, eps, 1), tl.where(j < N, eps, 1)
    p /= tl.sum(p, 1, keep_dims=True) + column_eps
    for _ in range(repeat - 1):
        p *= 1 / (tl.sum(p, 2, keep_dims=True) + row_eps)
        p *= 1 / (tl.sum(p, 1, keep_dims=True) + column_eps)
    tl.store(out + offsets, p, inside & (matrix < batch))


@lru_cache(maxsize=256)
def _mhc_launch(
    shape: torch.Size, repeat: int, eps: float, dtype: torch.dtype, device: torch.device
) -> Launch:
    batch, m, n = shape
    rows, columns = power_of_two(m), power_of_two(n)
    matrices = max(1, 512 // (rows * columns))
    return Launch(
        mhc_kernel,
        ceil_div(batch, matrices),
        batch=batch,
        repeat=repeat,
        eps=eps,
        M=m,
        N=n,
        MATRICES=matrices,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=max(1, rows * columns // 2048),
    )


def mhc_sinkhorn(x: Tensor, repeat: int, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _mhc_launch(x.shape, repeat, eps, x.dtype, x.device)(x.contiguous(), out)
    return out


@triton.jit(do_not_specialize=["m", "backwards"])
def row_step_kernel(
    x: tl.tensor,
    column_scale: tl.tensor,
    sums: tl.tensor,
    balanced: tl.tensor,
    row_scale: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    alpha: tl.tensor,
    backwards: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    LAST: tl.constexpr,
) -> None:
    """Scale the rows. Write the result if LAST; else this program's sums of squares by column."""
    j = tl.arange(0, COLUMNS)[None, :]
    # Loaded as a whole tile, or the rows would take this load's layout and be slow to sum.
    scale = tl.load(tl.broadcast_to(column_scale + j, (ROWS, COLUMNS)), j < n, other=0.0)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    tiles = tl.cdiv(m, ROWS)
    for step in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=3):
        # Every other round starts with the rows that the last one left in the cache.
        tile = tl.where(backwards != 0, tiles - 1 - step, step)
        i = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        rows = tl.load(x + i * stride + j, (i < m) & (j < n), other=0.0).to(tl.float32)
        scaled = rows * scale
        lengths = tl.sqrt(tl.sum(scaled * scaled, 1, keep_dims=True)) + eps
        inverse = 1 / tl.where(i < m, lengths, 1)
        if LAST:
            tl.store(balanced + i * n + j, scaled * inverse * alpha, (i < m) & (j < n))
            tl.store(row_scale + i, inverse, i < m)
        else:
            rows *= inverse
            squares += rows * rows
    if not LAST:
        tl.store(sums + tl.program_id(0) * n + j, tl.sum(squares, 0, keep_dims=True), j < n)


@triton.jit(do_not_specialize=["parts"])
def column_step_kernel(
    sums: tl.tensor,
    column_scale: tl.tensor,
    parts: tl.tensor,
    n: tl.tensor,
    eps: tl.tensor,
    aim: tl.tensor,
    PARTS: tl.constexpr,
) -> None:
    i, j = tl.arange(0, PARTS)[:, None], tl.program_id(0) * 8 + tl.arange(0, 8)
    total = tl.sum(tl.load(sums + i * n + j[None, :], (i < parts) & (j[None, :] < n), other=0.0), 0)
    tl.store(column_scale + j, aim / (tl.sqrt(total) + eps), j < n)


@lru_cache(maxsize=64)
def _l2_launches(
    m: int, n: int, stride: int, eps: float, alpha: float, dtype: torch.dtype, device: torch.device
) -> tuple[int, dict[tuple[bool, int], Launch], Launch]:
    columns, most = power_of_two(n), 4 * card_of(device).processors
    rows = max(1, 4096 // columns)
    parts = min(ceil_div(m, rows), most)
    shared = {"m": m, "n": n, "stride": stride, "eps": eps, "alpha": alpha, "ROWS": rows}
    row_steps = {
        (last, odd): Launch(
            row_step_kernel, parts, **shared, backwards=odd, COLUMNS=columns, LAST=last
        )
        for last in (False, True)
        for odd in (0, 1)
    }
    aim, padded = math.sqrt(m / n), power_of_two(most)
    column_step = Launch(
        column_step_kernel, ceil_div(n, 8), parts=parts, n=n, eps=eps, aim=aim, PARTS=padded
    )
    return parts, row_steps, column_step


def l2_sinkhorn(x: Tensor, iters: int, eps: float, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    m, n = x.shape
    x = x if x.stride(1) == 1 else x.contiguous()
    parts, row_steps, column_step = _l2_launches(m, n, x.stride(0), eps, alpha, x.dtype, x.device)
    column_scale = x.new_ones(n, dtype=torch.float32)
    sums, row_scale = column_scale.new_empty(parts, n), column_scale.new_empty(m)
    balanced = x.new_empty(m, n)
    for done in range(iters + 1):
        row_steps[done == iters, done % 2](x, column_scale, sums, balanced, row_scale)
        if done < iters:
            column_step(sums, column_scale)
    return balanced, row_scale, column_scale
