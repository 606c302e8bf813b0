"""Weighted sums of layers, for the two cases that a batch of float32 factors handles badly.

A sum may have more components than the layer has rows or columns. Its dense matrix is then smaller
than its factors. Or its terms may nearly cancel, as in the difference of two near copies. Float32
then keeps too few correct digits.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...kernels.runtime.precision import has_plain_float32, precise
from ..core.layers import Dense, Layer, LowRank, map_factors
from ..core.limits import Floats

# If a sum is below this share of the size of its terms, float32 may get its fourth digit wrong.
_CANCELLING = 1 / 64
# Below this share, a sum is only the rounding noise of float64, and counts as zero.
_NOISE = 1e-13


def cancels(norms: Floats | float, sizes: Floats | float) -> np.ndarray:
    """Whether sums of these norms, from terms of these sizes, need `sum_in_float64`."""
    return np.less(norms, _CANCELLING * sizes)


def for_exact_products(x: Tensor) -> Tensor:
    """x in float32, or in float64 where a switch such as TF32 may make products less exact."""
    return x.float() if has_plain_float32(x.device) else precise(x)


def sum_in_float64(layers: Sequence[Layer], weights: Sequence[float] = (1.0,)) -> LowRank:
    """The weighted sum, computed in float64, as factors on the CPU whose terms do not cancel.

    One factor is orthonormal and the other has a norm of 1, so the `scale` is the sum's norm.
    """
    plain = [map_factors(x, lambda t: t.cpu().double()).low_rank() for x in layers]
    whole = side_by_side(plain, weights)
    up, down, size = whole.up, whole.down, _size(whole)
    del whole  # The QR below can then free the factor that it replaces.
    if len(up) <= down.shape[1]:
        up, rest = torch.linalg.qr(up)
        down = other = rest @ down
    else:
        basis, rest = torch.linalg.qr(down.T)
        down, up = basis.T, (other := up @ rest.T)
    norm = float(other.norm())
    other *= 1 / norm if norm > _NOISE * size else 0
    up, down = (x.float().contiguous() for x in (up, down))
    return LowRank(up, down, norm, layers[0].kernel, layers[0].magnitude)


def compact_sum(layers: Sequence[Layer], weights: Sequence[float], device: torch.device) -> LowRank:
    """The weighted sum as float32 factors, with no more components than rows or columns."""
    device = device if device.type == "cuda" else torch.device("cpu")  # MPS has no float64.
    plain = [map_factors(x, lambda t: for_exact_products(t.to(device))).low_rank() for x in layers]
    # The largest weight stays in the scale, which is a Python float and does not overflow.
    scale = max(abs(x.scale * w) for x, w in zip(plain, weights, strict=True)) or 1.0
    whole = side_by_side(plain, [weight / scale for weight in weights])
    up, down = whole.up, whole.down
    if len(down) <= min(layers[0].shape):
        return LowRank(up.float(), down.float(), scale, layers[0].kernel)
    delta = up @ down
    if cancels(float(delta.norm()), _size(whole)):
        return sum_in_float64(layers, weights)
    return Dense(delta.float(), scale, layers[0].kernel).low_rank()


def side_by_side(layers: Sequence[LowRank], weights: Sequence[float]) -> LowRank:
    """The exact weighted sum, made by concatenating the factors. Its scale is 1."""
    up = torch.cat([x.up * (x.scale * w) for x, w in zip(layers, weights, strict=True)], 1)
    return LowRank(up, torch.cat([x.down for x in layers]), kernel=layers[0].kernel)


def _size(layer: LowRank) -> float:
    """The norm that the layer would have if its components did not cancel."""
    return float((layer.up.square().sum(0) @ layer.down.square().sum(1)).sqrt())
