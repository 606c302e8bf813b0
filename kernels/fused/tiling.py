"""The tilings of a Gram matrix and of the Jacobi sweeps that were fastest on an H100."""

from typing import Any

import torch

from .card import Card
from .launch import ceil_div, power_of_two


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
        elif size == 48:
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


def jacobi_tiling(size: int, dtype: torch.dtype, few: bool) -> dict[str, Any]:
    """The constants of `jacobi_kernel`. `few` matrices would leave most of the card idle."""
    padded = power_of_two(size)
    warps = max(1, padded * dtype.itemsize // 256)
    slots, lanes = 2 if size > 32 else 1, min(16, padded // 2)
    if dtype == torch.float32 and (padded == 128 or (few and padded == 64)):
        warps, slots, lanes = 4, padded // 64, 32  # two blocks hold all the columns
    return {
        "SIZE": size,
        "N": padded,
        "TILE": min(padded, 32),
        "WARPS": warps,
        "SLOTS": slots,
        "LANES": lanes,
        "num_warps": warps,
        "num_stages": 1,
    }
