"""Adding a change to a weight, and rounding the sum so that a small change is not lost."""

import torch
from torch import Tensor

from ..runtime.cards import card_of
from ..runtime.dispatch import triton_code
from . import reference
from .reference import Dither


def add_product(
    weight: Tensor, up: Tensor, down: Tensor, dtype: torch.dtype, dither: Dither, *, fused: bool
) -> tuple[Tensor, Tensor]:
    """weight + up @ down in `dtype`, and its `reference.sums`.

    The factors are float32. With `fused`, Triton does it in one pass, if the card has the dtypes.
    """
    if fused and (card_of(weight.device).fp8 or min(weight.itemsize, dtype.itemsize) > 1):
        return triton_code("bake.fused").add_product(weight, up, down, dtype, dither)
    return reference.add_product(weight, up, down, dtype, dither)
