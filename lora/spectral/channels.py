"""The few input and output channels that carry far more than their share of a layer's change.

A channel's strength is the inverse of its L2 Sinkhorn scale. Unlike a plain row or column norm,
that is not distorted by a strong channel on the other side. It takes several passes over the
factors, so the plain norms pick the layers that are worth them. Most layers are ruled out before
that, with a wide margin, by an estimate of those norms from a few random probes.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import compress, groupby

import numpy as np
import torch
from torch import Tensor

from ...kernels.backend import Backend
from ...kernels.ragged import Ragged, runs, to_device
from ...kernels.runtime.precision import has_plain_float32
from ..core.layers import Layer
from ..core.limits import Floats
from ..core.reports import Channel
from .forms import Factors, Overview

# Times the median channel. Random factors reach about 6, at rank 1.
_DOMINANT = 10.0
_SUSPECT = 7.0
_PROBES = 16
_ROUNDS = 3
# More than this share of the channels is a strong part of a fused layer, and no outlier.
_FEW = 0.05
_LISTED = 8

# The squared strengths of the output channels, and of the input channels. Either side has a
# matrix for each run of layers of one size, with a row for each layer.
Energies = list[list[Tensor]]


def dominant_channels(
    layers: Sequence[Layer], parts: Sequence[Factors], overviews: Sequence[Overview]
) -> dict[int, list[Channel]]:
    """By each suspect layer's place, strongest first.

    ΔW is the Kronecker product of `parts`, often of one. Each part has its overview.
    """
    suspects = list(range(len(layers)))
    for estimated, ratio in ((True, _SUSPECT / 2), (False, _SUSPECT)):
        plain = [
            _plain_energies(*x, suspects, estimated) for x in zip(parts, overviews, strict=True)
        ]
        outputs, inputs = (
            torch.cat([_stands_out(run, ratio) for run in side]) for side in _product(plain)
        )
        suspects = list(compress(suspects, (outputs | inputs).tolist()))
        if not suspects:
            return {}
    found = {}
    exact = _product([_sinkhorn_energies(_some(part, suspects)) for part in parts])
    for i, *sides in zip(suspects, *exact, strict=True):
        rows, columns = (side[0].cpu().numpy() for side in sides)
        columns = columns.reshape(-1, math.prod(layers[i].kernel)).mean(1)
        channels = _named("output", rows) + _named("input", columns)
        found[i] = sorted(channels, key=lambda c: -c["gain"])[:_LISTED]
    return found


def _product(parts: list[Energies]) -> Energies:
    """Of the Kronecker product of these parts. Two parts are those of a single layer."""
    return reduce(lambda a, b: [[*map(torch.kron, x, y)] for x, y in zip(a, b, strict=True)], parts)


def _typical(energies: Floats) -> float:
    live = energies[energies > 0]
    return float(np.partition(live, len(live) // 2)[len(live) // 2]) if len(live) else math.inf


def _stands_out(energies: Tensor, ratio: float) -> Tensor:
    """Whether a row's strongest is `ratio` times its `_typical`, by counting, which is faster."""
    near = (energies * ratio**2 >= energies.amax(1, keepdim=True)).count_nonzero(1)
    return 2 * near < energies.count_nonzero(1)


def _named(side: str, energies: Floats) -> list[Channel]:
    gains = np.sqrt(energies / _typical(energies))
    strong = np.flatnonzero(gains > _DOMINANT).tolist()
    if len(strong) > max(2, _FEW * len(gains)):
        return []
    return [{"side": side, "index": i, "gain": float(gains[i])} for i in strong]


def _plain_energies(x: Factors, overview: Overview, chosen: list[int], estimated: bool) -> Energies:
    """Squared row and column norms of ΔW."""
    sides, some = [], _some(x, chosen)
    for near, maps in ((some.up, overview.to_rows), (some.down, overview.to_columns)):
        maps = maps if some is x else maps[chosen]
        if estimated and maps.shape[2] > _PROBES:
            maps = (maps @ to_device(_probes(maps.shape[2]), maps.device)).float()  # rough will do
        sides.append(_row_squares(x.backend, near, maps))
    return sides


def _row_squares(backend: Backend, x: Ragged, maps: Tensor) -> list[Tensor]:
    """The squared length of each row of X[i] @ maps[i], as one side of `Energies`."""
    if x.device.type == "cpu" and has_plain_float32(x.device):
        # Each product is used up while it is in the cache.
        wide = x.tensors if x.transposed else (t.T for t in x.tensors)
        pairs = zip(maps.mT, wide, x.widths.tolist(), strict=True)
        products = (torch.mm(a[:, :width], b.float()).numpy() for a, b, width in pairs)
        squares = np.concatenate([np.einsum("ij,ij->j", each, each) for each in products])
        shapes = [(len(list(run)), height) for height, run in groupby(x.heights.tolist())]
        pieces = torch.from_numpy(squares).split(list(map(math.prod, shapes)))
        return list(map(Tensor.view, pieces, shapes))
    product, across = backend.multiply(x, maps), 1 if x.transposed else 2
    return [product.stacked(run).square().sum(across) for run in runs(product)]


@lru_cache(maxsize=256)
def _probes(width: int) -> np.ndarray:
    return np.random.RandomState(0).standard_normal((width, _PROBES)).astype(np.float32)


def _some(x: Factors, chosen: list[int]) -> Factors:
    if len(chosen) == len(x.up):
        return x
    up, down = (
        Ragged([side.tensors[i] for i in chosen], width=side.width, transposed=side.transposed)
        for side in (x.up, x.down)
    )
    return Factors(x.backend, up, down, x.scale[chosen])


def _sinkhorn_energies(x: Factors) -> Energies:
    """1 / scale² of the row and column scales that even out ΔW's norms, without forming it."""
    form = x.decompose()
    shape = form.s / form.s[:, :1].clamp(min=torch.finfo().tiny)
    result: Energies = [[], []]
    for u, v, s in zip(*(side.tall() for side in form.bases()), shape, strict=True):
        u = u * s[: u.shape[1]]
        columns = torch.ones_like(v[:, 0])
        for _ in range(_ROUNDS):
            rows = _row_energies(u, v, columns)
            columns = _row_energies(v, u, rows)
        result[0].append(rows[None])
        result[1].append(columns[None])
    return result


def _row_energies(near: Tensor, far: Tensor, far_energies: Tensor) -> Tensor:
    """The rows' mean squares in near · farᵀ, once each column is divided by its strength."""
    scaled = far * torch.where(far_energies > 0, far_energies.rsqrt(), 0)[:, None]
    return (near @ (scaled.T @ scaled) * near).sum(1) / len(far)
