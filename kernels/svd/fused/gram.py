"""A Gram matrix by tiles of its lower triangle, in the tilings that were fastest on an H100."""

import torch
import triton
import triton.language as tl

from ...runtime.cards import Card
from ...runtime.launch import ceil_div
from ...runtime.tiles import (
    Matrix,
    Storage,
    Tiling,
    dot,
    load_tile,
    store_tile,
    transposed,
    zero_tile,
)


def widest_gram_tile(size: int) -> int:
    return 64 if size > 128 else 32


def gram_tiling(
    size: int, source: torch.dtype, storage: Storage, card: Card, dtype: torch.dtype
) -> tuple[int, Tiling]:
    """How many tiles a size × size Gram matrix of this dtype takes, and their tiling.

    A float64 sum runs down the rows in one order whatever the tiling. A float32 sum does not, so
    it has one depth: its rounding must not depend on where a matrix lies.
    """
    tile, depth, warps, stages = min(size, 32), 32, 1, 3
    aligned, widest, precision = storage.align > 1, widest_gram_tile(size), card.precision(dtype)
    if dtype == torch.float64 and source == torch.float32:
        if size == 32:
            depth, warps = (64, 4) if aligned else (32, 2)
        elif size == 48:
            tile = 16
        elif size > 32 and not aligned:
            depth = 16
    elif source.itemsize == 2 and dtype == torch.float64 and aligned and widest > 32:
        tile, warps = widest, 2
        depth, stages = (16, 3) if storage.transposed else (32, 1)
    elif source.itemsize == 2 and dtype == torch.float32 and card.tensor_cores:
        tile = min(size, widest)
        depth, warps, precision = 64, 4 if tile > 32 else 1, "halves"
    elif dtype == torch.float32 and size >= 32:
        depth = 16 if size == 48 else 32
        if not aligned:  # pipelining narrow loads costs more than it hides
            warps, stages = depth // 16, 1
    return lower_tiles(size, Tiling(tile, tile, depth, precision, warps, stages))


def lower_tiles(size: int, tiling: Tiling) -> tuple[int, Tiling]:
    side = ceil_div(size, tiling.rows)
    return side * (side + 1) // 2, tiling._replace(one_tile=side == 1)


@triton.jit
def _operand(
    tile: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    if PRECISION == "halves":  # which are never scaled
        return tile
    elif tile.dtype.primitive_bitwidth == 16 and DTYPE.is_fp64():
        # Triton cannot compile a float64 product that it can trace back to a 16-bit load. A sum
        # over an axis of one hides the trail.
        return tl.sum(tile.to(tl.float32)[:, :, None], 2).to(DTYPE) * scale
    else:
        return tile.to(DTYPE) * scale


@triton.jit
def lower_corner(index: tl.tensor, TILING: tl.constexpr) -> tl.tuple:
    """(top, left) of a tile of a lower triangle, counted row by row."""
    top, left = 0, 0
    if not TILING.one_tile:
        left = index * TILING.rows
        while left > top:
            top += TILING.rows
            left -= top
    return top, left


@triton.jit
def gram_tile(
    x: Matrix,
    other: tl.tensor,
    out: Matrix,
    corner: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    scale: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    """One tile of YᵀY and its mirror image, for Y = scale · x[first:last].

    The columns that make the tile's rows are read through the pointer `other`, often x's own.
    """
    DTYPE: tl.constexpr = out.pointer.dtype.element_ty
    PRECISION: tl.constexpr = TILING.precision
    top, left = corner
    total = zero_tile(TILING, DTYPE)
    for k in range(first, last, TILING.depth):
        b = _operand(load_tile(x, k, left, TILING.depth, TILING.columns), scale, DTYPE, PRECISION)
        if TILING.one_tile:
            a = tl.trans(b)
        else:
            columns = Matrix(other, x.columns, x.rows, x.column_stride, x.row_stride)
            a = load_tile(columns, top, k, TILING.rows, TILING.depth)
            a = _operand(a, scale, DTYPE, PRECISION)
        total = dot(a, b, total, PRECISION)
    store_tile(out, top, left, total)
    if not TILING.one_tile and top != left:
        store_tile(transposed(out), top, left, total)
