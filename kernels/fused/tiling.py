"""The tilings of a Gram matrix that were fastest on an H100."""

from typing import Any

import torch

from .card import Card
from .launch import ceil_div


def widest_gram_tile(size: int) -> int:
    return 64 if size > 128 else 32


def gram_tiling(
    size: int, source: torch.dtype, transposed: bool, aligned: bool, card: Card, dtype: torch.dtype
) -> tuple[int, dict[str, Any]]:
    """How many tiles it takes, and the constants of `tiles.gram_tile`.

    A float64 sum runs down the rows in one order whatever the tiling. A float32 sum does not, so
    it has one tiling: its rounding must not depend on where a matrix lies.
    """
    tile, depth, warps, stages = min(size, 32), 32, 1, 3
    if dtype == torch.float64 and source == torch.float32:
        if size == 32:
            depth, warps = (64, 4) if aligned else (32, 2)
        elif size == 48 and aligned:
            tile = 16
        elif size > 32 and not aligned:
            depth = 16
    elif (
        source.itemsize == 2 and dtype == torch.float64 and aligned and widest_gram_tile(size) > 32
    ):
        tile, warps = widest_gram_tile(size), 2
        depth, stages = (16, 3) if transposed else (32, 1)
    side = ceil_div(size, tile)
    return side * (side + 1) // 2, {
        "TILE": tile,
        "DEPTH": depth,
        "ONE_TILE": side == 1,
        "PRECISION": card.precision(dtype),
        "num_warps": warps,
        "num_stages": stages,
    }
