"""Rounding a batch of factors to the dtype of a file, and what exactly that costs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.backend import Backend
from ...kernels.ragged import Ragged
from ..core.dtypes import narrow
from .forms import entry_sum


def round_sides(
    backend: Backend, sides: Sequence[Ragged], grams: Sequence[Tensor], dtype: torch.dtype
) -> tuple[tuple[Ragged, Ragged], Tensor]:
    """U and V in `dtype`, and ‖ΔW − rounded‖² of each U·Vᵀ, which is not finite if they overflow.

    `sides` are float32 results of `Backend.multiply`, and `grams` are their UᵀU and VᵀV.
    """
    rounded, products = [], []
    for side in sides:
        rounded.append(side.over(narrow(side.buffer, dtype)))
        slip = side.over(rounded[-1].buffer.float().sub_(side.buffer))
        products.append((backend.cross(slip, side), backend.cross(slip, slip)))
    # With U + E and V + F stored, the product changes by E·(V + F)ᵀ + U·Fᵀ.
    (uu, vv), ((eu, ee), (fv, ff)) = grams, products
    lost = ee * (vv + fv + fv.mT + ff) + uu * ff + 2 * eu * (fv.mT + ff)
    return (rounded[0], rounded[1]), entry_sum(backend, lost).clamp(min=0)
