"""The tiles that were fastest on an H100, among those that fit any card's shared memory."""

from typing import Any

import torch

from .card import Card
from .launch import ceil_div


def gram_tiling(size: int, card: Card, dtype: torch.dtype) -> tuple[int, dict[str, Any]]:
    """How many tiles a Gram matrix of this dtype takes, and the constants of `tiles.gram_tile`."""
    tile = min(size, 32)
    side = ceil_div(size, tile)
    return side * (side + 1) // 2, {
        "TILE": tile,
        "DEPTH": 32,
        "ONE_TILE": side == 1,
        "PRECISION": card.precision(dtype),
        "num_warps": 1,
        "num_stages": 3,
    }
