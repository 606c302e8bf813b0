"""Finding dominant channels: the few inputs and outputs that are far stronger than a layer's rest.

Plain row and column norms can mislead, because one strong input channel makes every row look
strong. So we measure a channel by its L2 Sinkhorn scale: the factor that it must be divided by for
all rows and all columns to have the same norm. That is slow, so most layers are ruled out first:

1. by an estimate of the plain norms from a few random projections, which saves up to 45% of the
   time of `inspect`;
2. by the exact plain norms.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import compress, groupby

import numpy as np
import torch
from torch import Tensor

from ...kernels.backend import Backend, ProductValues
from ...kernels.ragged import Ragged, runs, to_device
from ...kernels.runtime.precision import has_plain_float32
from ..core.layers import Layer
from ..core.limits import Floats
from ..core.reports import Channel
from .forms import Factors

# A channel's gain is its strength over that of the median channel. Random factors reach about 6.
_DOMINANT_GAIN = 10.0
_SUSPECT_GAIN = 7.0
_PROJECTIONS = 16
_SINKHORN_ROUNDS = 3
# If more than this share of the channels is strong, they are a part of a fused layer, such as the
# q of a qkv, and no outliers.
_MOST_SHARE = 0.05
_MOST_LISTED = 8

# The squared strengths of the output channels, and those of the input channels. Each of the two is
# a list of matrices (layers, channels), one for each run of layers that have the same size.
Energies = list[list[Tensor]]


def dominant_channels(
    layers: Sequence[Layer], parts: Sequence[Factors], spectra: Sequence[ProductValues]
) -> dict[int, list[Channel]]:
    """The dominant channels of a batch, strongest first, by the index of their layer.

    `parts` has the batch's factors, or the two parts of one LoKr layer. `spectra` has the
    `spectrum()` of each part.
    """
    suspects = list(range(len(layers)))
    for estimate, gain in ((True, _SUSPECT_GAIN / 2), (False, _SUSPECT_GAIN)):
        norms = [_squared_norms(*x, suspects, estimate) for x in zip(parts, spectra, strict=True)]
        outputs, inputs = (
            torch.cat([_has_outlier(run, gain) for run in side]) for side in _kronecker(norms)
        )
        suspects = list(compress(suspects, (outputs | inputs).tolist()))
        if not suspects:
            return {}
    dominant = {}
    energies = _kronecker([_sinkhorn_energies(_select(part, suspects)) for part in parts])
    for i, *sides in zip(suspects, *energies, strict=True):
        rows, columns = (side[0].cpu().numpy() for side in sides)
        # A convolution has several columns for each input channel.
        columns = columns.reshape(-1, math.prod(layers[i].kernel)).mean(1)
        channels = _outliers("output", rows) + _outliers("input", columns)
        dominant[i] = sorted(channels, key=lambda channel: -channel["gain"])[:_MOST_LISTED]
    return dominant


def _kronecker(parts: list[Energies]) -> Energies:
    """The energies of a LoKr layer from those of its two parts. A single part stays as it is."""
    return reduce(lambda a, b: [[*map(torch.kron, x, y)] for x, y in zip(a, b, strict=True)], parts)


def _has_outlier(energies: Tensor, gain: float) -> Tensor:
    """Whether each layer has a channel of this gain. Counting is faster than taking a median."""
    near_the_top = (energies * gain**2 >= energies.amax(1, keepdim=True)).count_nonzero(1)
    return 2 * near_the_top < energies.count_nonzero(1)


def _outliers(side: str, energies: Floats) -> list[Channel]:
    nonzero = np.sort(energies[energies > 0])
    gains = np.sqrt(energies / (nonzero[len(nonzero) // 2] if len(nonzero) else math.inf))
    strong = np.flatnonzero(gains > _DOMINANT_GAIN).tolist()
    if len(strong) > max(2, _MOST_SHARE * len(gains)):
        return []
    return [{"side": side, "index": i, "gain": float(gains[i])} for i in strong]


def _squared_norms(
    factors: Factors, spectrum: ProductValues, chosen: list[int], estimate: bool
) -> Energies:
    """The squared row norms and column norms of ΔW, for the chosen layers."""
    some, sides = _select(factors, chosen), []
    # The rows of up @ to_rows have the norms of ΔW's rows. Likewise for `down` and ΔW's columns.
    to_rows, to_columns = spectrum.right_root * factors.scale[:, :, None], spectrum.left_root
    for side, maps in ((some.up, to_rows), (some.down, to_columns)):
        maps = maps if some is factors else maps[chosen]
        if estimate and maps.shape[2] > _PROJECTIONS:
            maps = (maps @ to_device(_projections(maps.shape[2]), maps.device)).float()
        sides.append(_squared_row_norms(factors.backend, side, maps))
    return sides


def _squared_row_norms(backend: Backend, x: Ragged, maps: Tensor) -> list[Tensor]:
    """The squared norm of each row of x[i] @ maps[i], as one side of `Energies`."""
    if x.device.type != "cpu" or not has_plain_float32(x.device):
        product, axis = backend.multiply(x, maps), 1 if x.transposed else 2
        return [product.stacked(run).square().sum(axis) for run in runs(product)]
    # A CPU sums each product while it is still in the cache. At low ranks, that saves a quarter of
    # the time of `inspect`.
    pairs = zip(maps.mT, x.tall(), x.widths.tolist(), strict=True)
    products = (torch.mm(a[:, :width], b.T.float()).numpy() for a, b, width in pairs)
    squares = (np.einsum("ij,ij->j", product, product) for product in products)
    return [torch.from_numpy(np.array([*run])) for _, run in groupby(squares, len)]


@lru_cache(maxsize=256)
def _projections(width: int) -> np.ndarray:
    return np.random.RandomState(0).standard_normal((width, _PROJECTIONS)).astype(np.float32)


def _select(factors: Factors, chosen: list[int]) -> Factors:
    if len(chosen) == len(factors.up):
        return factors
    up, down = (
        Ragged([side.tensors[i] for i in chosen], width=side.width, transposed=side.transposed)
        for side in (factors.up, factors.down)
    )
    return Factors(factors.backend, up, down, factors.scale[chosen])


def _sinkhorn_energies(factors: Factors) -> Energies:
    """The squared Sinkhorn scales of each layer's rows and columns, without building ΔW."""
    form = factors.decompose()
    relative_s = form.s / form.s[:, :1].clamp(min=torch.finfo().tiny)
    energies: Energies = [[], []]
    for u, v, s in zip(*(side.tall() for side in form.bases()), relative_s, strict=True):
        u = u * s[: u.shape[1]]
        columns = torch.ones_like(v[:, 0])
        for _ in range(_SINKHORN_ROUNDS):
            rows = _row_energies(u, v, columns)
            columns = _row_energies(v, u, rows)
        energies[0].append(rows[None])
        energies[1].append(columns[None])
    return energies


def _row_energies(a: Tensor, b: Tensor, column_energies: Tensor) -> Tensor:
    """The mean square of each row of a · bᵀ, after each column is divided by its strength."""
    b = b * torch.where(column_energies > 0, column_energies.rsqrt(), 0)[:, None]
    return (a @ (b.T @ b) * a).sum(1) / len(b)
