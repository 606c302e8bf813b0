"""Batched products at full precision. Tiles follow from a matrix's shape alone, never from the
batch, so a result has the same bits in any batch."""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.cards import Card, card_of
from ..runtime.launch import Launch, ceil_div, power_of_two
from ..runtime.layout import Layout, followable
from ..runtime.tiles import Tiling, member, packed, product_tile, store_tile, zero_tile


@triton.jit(do_not_specialize=["m", "n", "depth", "a_batch", "a_stride", "b_batch", "b_stride"])
def matmul_kernel(
    a: tl.tensor,
    beside: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    depth: tl.tensor,
    a_batch: tl.tensor,
    a_stride: tl.tensor,
    b_batch: tl.tensor,
    b_stride: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    PARTS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    across = tl.cdiv(n, TILING.columns)
    tiles = tl.cdiv(m, TILING.rows) * across
    index, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    result = packed(out, index, m, n, A.align)
    i, j = tile // across * TILING.rows, tile % across * TILING.columns
    tile = zero_tile(TILING, out.dtype.element_ty)
    for part in range(PARTS):
        start = tl.where(part == 0, a, beside) if PARTS > 1 else a
        rows = b + part * depth * (b_stride // B.align * B.align)
        left = member(start, index, m, depth, a_batch, a_stride, A)
        right = member(rows, index, depth, n, b_batch, b_stride, B)
        tile = product_tile(left, right, i, j, None, tile, TILING)
    store_tile(result, i, j, tile)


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
    parts: int,
) -> Launch:
    batch, m, depth = shape
    precision = card.precision(dtype, scaled)
    taller = precision == "tf32x3" and (m % 128 == 0 or m > 512)
    rows, columns = power_of_two(m, 16, 128 if taller else 64), power_of_two(n, 16, 64)
    warps, stages = min(4, rows // 16), 3 if depth > 128 else 2
    align = min(a.STORAGE.align, b.STORAGE.align)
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
        A=a.STORAGE._replace(align=align),
        B=b.STORAGE._replace(align=align),
        PARTS=parts,
        TILING=Tiling(rows, columns, power_of_two(depth, 16, 32), precision, warps, stages),
    )


def matmul(a: Tensor, b: Tensor, scaled: bool = False, beside: Tensor | None = None) -> Tensor:
    """a @ b. `scaled` is for entries that suit float16, as `tiles.dot` says.

    With a matrix `beside` a, of the same shape, it is [a beside] @ b for a contiguous b.
    """
    if beside is not None:
        a, beside = a.contiguous(), beside.contiguous()
    (a, a_layout), (b, b_layout) = followable(a), followable(b)
    out, parts = a.new_empty(*a.shape[:2], b.shape[2]), 1 if beside is None else 2
    settings = a.dtype, a.device, card_of(a.device), scaled, parts
    launch = _launch(a.shape, b.shape[2], a_layout, b_layout, *settings)
    launch(a, a if beside is None else beside, b, out)
    return out
