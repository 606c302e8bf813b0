"""`reference.add_branch` in one pass over the outputs.

The pass is bound by memory, so what counts is to read little besides the outputs. A program keeps
its rows of `hidden` in registers, and walks along the outputs' columns with the next tiles already
on their way. Those rows are held as two tiles, since a tile's width must be a power of two and
joined ranks seldom are.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.cards import Card, card_of
from ..runtime.launch import Launch, ceil_div, power_of_two
from .reference import RANK_ALIGNMENT

ALIGNMENT = tl.constexpr(RANK_ALIGNMENT)
MOST_RANK = 256
_MANY_TILES = 64  # for one processor


class BranchTiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    programs_per_processor: int


@triton.jit
def _scaled_hidden(
    hidden: tl.tensor,
    gains: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    m: tl.tensor,
    rank: tl.tensor,
) -> tl.tensor:
    inside = (rows < m)[:, None] & (k < rank)[None, :]
    values = tl.load(hidden + rows[:, None] * rank + k[None, :], inside, other=0)
    return (values.to(tl.float32) * tl.load(gains + k, k < rank, other=0)[None, :]).to(values.dtype)


@triton.jit
def _up_tile(
    up: tl.tensor, columns: tl.tensor, k: tl.tensor, n: tl.tensor, rank: tl.tensor
) -> tl.tensor:
    inside = (k < rank)[:, None] & (columns < n)[None, :]
    return tl.load(up + columns[None, :] * rank + k[:, None], inside, other=0)


@triton.jit(do_not_specialize=["m", "n_eighth", "stride_eighth", "rank_eighth", "shares"])
def branch_kernel(
    outputs: tl.tensor,
    hidden: tl.tensor,
    gains: tl.tensor,
    up: tl.tensor,
    m: tl.tensor,
    n_eighth: tl.tensor,
    stride_eighth: tl.tensor,
    rank_eighth: tl.tensor,
    shares: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`shares` programs share the columns of each band of rows.

    Sizes come divided by eight, which tells the compiler that it can use loads of 16 bytes.
    """
    ROWS: tl.constexpr = TILING.rows
    COLUMNS: tl.constexpr = TILING.columns
    n, stride, rank = n_eighth * ALIGNMENT, stride_eighth * ALIGNMENT, rank_eighth * ALIGNMENT
    # The last rows come first: the layer has just written them, so they are still in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    top, share, tiles = program // shares * ROWS, program % shares, tl.cdiv(n, COLUMNS)
    rows = top + tl.arange(0, ROWS)
    outputs += top.to(tl.int64) * stride

    first = tl.arange(0, FIRST)
    first_hidden = _scaled_hidden(hidden, gains, rows, first, m, rank)
    if SECOND:
        second = FIRST + tl.arange(0, SECOND)
        second_hidden = _scaled_hidden(hidden, gains, rows, second, m, rank)
    for tile in tl.range(share, tiles, shares, num_stages=TILING.stages):
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)
        places = outputs + tl.arange(0, ROWS)[:, None] * stride + columns[None, :]
        inside = (rows < m)[:, None] & (columns < n)[None, :]
        before = tl.load(places, inside)
        change = tl.dot(first_hidden, _up_tile(up, columns, first, n, rank))
        if SECOND:
            change = tl.dot(second_hidden, _up_tile(up, columns, second, n, rank), change)
        tl.store(places, (before.to(tl.float32) + change).to(before.dtype), inside)


def takes(outputs: Tensor, up: Tensor) -> bool:
    """Whether the kernel can do this. For anything else, torch's own product is as fast."""
    sizes = outputs.shape[1], outputs.stride(0), outputs.storage_offset()
    aligned = not any(size % RANK_ALIGNMENT for size in sizes)
    in_half = outputs.dtype in (torch.float16, torch.bfloat16)
    return aligned and in_half and up.shape[1] <= MOST_RANK and card_of(up.device).tensor_cores


def add_branch(outputs: Tensor, hidden: Tensor, gains: Tensor, up: Tensor) -> None:
    sizes = *outputs.shape, outputs.stride(0), up.shape[1]
    _launch(*sizes, outputs.device, card_of(outputs.device))(outputs, hidden, gains, up)


def _tiling(rank: int, card: Card) -> BranchTiling:
    """The fastest on an H100 and an H200, of those that fit in the card's shared memory."""
    if card.shared_kilobytes < 200:
        return BranchTiling(64, 64, 4, 3 if rank <= 160 else 2, 4)
    return BranchTiling(128, 64, 8, 4 if rank <= 160 else 3, 2)


@lru_cache(maxsize=256)
def _launch(m: int, n: int, stride: int, rank: int, device: torch.device, card: Card) -> Launch:
    """A `Launch` is for one device, which is why that is a part of the cache's key."""
    tiling, first = _tiling(rank, card), max(16, power_of_two(rank + 1) // 2)
    second = power_of_two(rank - first, least=16) if rank > first else 0
    bands, tiles = ceil_div(m, tiling.rows), ceil_div(n, tiling.columns)
    # Each program first loads its rows of `hidden`, so a small output gets few programs.
    is_large = bands * tiles >= _MANY_TILES * card.processors
    programs = card.processors * (tiling.programs_per_processor if is_large else 1)
    shares = min(max(1, programs // bands), tiles)
    return Launch(
        branch_kernel,
        bands * shares,
        m=m,
        n_eighth=n // RANK_ALIGNMENT,
        stride_eighth=stride // RANK_ALIGNMENT,
        rank_eighth=rank // RANK_ALIGNMENT,
        shares=shares,
        FIRST=first,
        SECOND=second,
        TILING=tiling,
    )
