"""Batched products at full precision. Tiles follow from a matrix's shape alone, never from the
batch, so a result has the same bits in any batch."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from .card import Card, card_of
from .launch import Launch, ceil_div, power_of_two
from .layout import Layout, followable
from .tiles import member, product_tile, store_tile


@triton.jit(do_not_specialize=["m", "n", "depth", "a_batch", "a_stride", "b_batch", "b_stride"])
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    depth: tl.tensor,
    a_batch: tl.tensor,
    a_stride: tl.tensor,
    b_batch: tl.tensor,
    b_stride: tl.tensor,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    across = tl.cdiv(n, COLUMNS)
    tiles = tl.cdiv(m, ROWS) * across
    index, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    left = member(a, index, m, depth, a_batch, a_stride, A_TRANSPOSED, ALIGN)
    right = member(b, index, depth, n, b_batch, b_stride, B_TRANSPOSED, ALIGN)
    result = member(out, index, m, n, m.to(tl.int64) * n, n, False, ALIGN)
    i, j = tile // across * ROWS, tile % across * COLUMNS
    tile = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    store_tile(result, i, j, product_tile(left, right, i, j, None, tile, DEPTH, PRECISION))


@lru_cache(maxsize=256)
def _launch(
    shape: torch.Size,
    n: int,
    a: Layout,
    b: Layout,
    dtype: torch.dtype,
    device: torch.device,
    card: Card,
    scaled: bool,
) -> Launch:
    batch, m, depth = shape
    precision = card.precision(dtype, scaled)
    taller = precision == "tf32x3" and (m % 128 == 0 or m > 512)
    rows, columns = power_of_two(m, 16, 128 if taller else 64), power_of_two(n, 16, 64)
    return Launch(
        matmul_kernel,
        batch * ceil_div(m, rows) * ceil_div(n, columns),
        m=m,
        n=n,
        depth=depth,
        a_batch=a.batch_stride,
        a_stride=a.stride,
        b_batch=b.batch_stride,
        b_stride=b.stride,
        A_TRANSPOSED=a.TRANSPOSED,
        B_TRANSPOSED=b.TRANSPOSED,
        ALIGN=min(a.ALIGN, b.ALIGN),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=power_of_two(depth, 16, 32),
        PRECISION=precision,
        num_warps=min(4, rows // 16),
        num_stages=3 if depth > 128 else 2,
    )


def matmul(a: Tensor, b: Tensor, scaled: bool = False) -> Tensor:
    """`scaled` is for entries that suit float16, as `tiles.dot` says."""
    (a, a_layout), (b, b_layout) = followable(a), followable(b)
    out = a.new_empty(*a.shape[:2], b.shape[2])
    card = card_of(a.device)
    _launch(a.shape, b.shape[2], a_layout, b_layout, a.dtype, a.device, card, scaled)(a, b, out)
    return out
