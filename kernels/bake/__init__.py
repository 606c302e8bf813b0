"""Adding a change to a weight, and rounding the sum so that a small change is not lost."""

from torch import Tensor

from ..runtime.cards import card_of
from ..runtime.dispatch import triton_code
from . import reference
from .reference import Dither


def add_product(
    weight: Tensor, up: Tensor, down: Tensor, out: Tensor, dither: Dither, *, fused: bool
) -> Tensor:
    """Rounds weight + up @ down into `out`, which may be the weight. Returns `reference.sums`.

    The factors are float32, and `out` is contiguous. With `fused`, Triton does it in one pass, if
    the card has the dtypes.
    """
    if fused and (card_of(weight.device).fp8 or min(weight.itemsize, out.itemsize) > 1):
        return triton_code("bake.fused").add_product(weight, up, down, out, dither)
    return reference.add(weight, reference.product_rows(up, down), out, dither)
