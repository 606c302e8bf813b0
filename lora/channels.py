"""The few input and output channels that carry far more than their share of a layer's change.

A channel's strength is the inverse of its L2 Sinkhorn scale. Unlike a plain row or column norm,
that is not distorted by a strong channel on the other side. It takes several passes over the
factors, so a cheap estimate of the plain norms first picks the layers that are worth them.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np
import torch
from torch import Tensor

from ..kernels.ragged import Ragged, small
from .layers import Layer
from .limits import Floats
from .reports import Channel
from .spectral import Factors

# Times the median channel. Random factors reach about 6, at rank 1.
_DOMINANT = 10.0
_SUSPECT = 7.0
_PROBES = 16
_ROUNDS = 3
# More than this share of the channels is a strong part of a fused layer, and no outlier.
_FEW = 0.05
_LISTED = 8

# The squared strengths of one layer's output channels and input channels.
Energies = tuple[Floats, Floats]


def dominant_channels(layers: Sequence[Layer], parts: Sequence[Factors]) -> list[list[Channel]]:
    """For each layer, strongest first. ΔW is the Kronecker product of `parts`, often of one."""
    estimates = _product([_plain_energies(part) for part in parts])
    suspects = [i for i, sides in enumerate(estimates) if any(map(_is_suspect, sides))]
    found: list[list[Channel]] = [[] for _ in layers]
    if suspects:
        exact = _product([_sinkhorn_energies(_some(part, suspects)) for part in parts])
        for i, (outputs, inputs) in zip(suspects, exact, strict=True):
            inputs = inputs.reshape(-1, math.prod(layers[i].kernel)).mean(1)
            found[i] = _named("output", outputs) + _named("input", inputs)
    return [sorted(channels, key=lambda c: -c["gain"])[:_LISTED] for channels in found]


def _product(parts: list[list[Energies]]) -> list[Energies]:
    return reduce(
        lambda a, b: [
            (np.kron(x[0], y[0]), np.kron(x[1], y[1])) for x, y in zip(a, b, strict=True)
        ],
        parts,
    )


def _typical(energies: Floats) -> float:
    live = energies[energies > 0]
    return float(np.partition(live, len(live) // 2)[len(live) // 2]) if len(live) else math.inf


def _is_suspect(energies: Floats) -> bool:
    """Whether the strongest is far above `_typical`. Counting is faster than finding that."""
    live = energies > 0
    far_below = np.count_nonzero(live & (_SUSPECT**2 * energies < energies.max()))
    return bool(far_below > np.count_nonzero(live) // 2)


def _named(side: str, energies: Floats) -> list[Channel]:
    gains = np.sqrt(energies / _typical(energies))
    strong = np.flatnonzero(gains > _DOMINANT).tolist()
    if len(strong) > max(2, _FEW * len(gains)):
        return []
    return [{"side": side, "index": i, "gain": float(gains[i])} for i in strong]


def _plain_energies(x: Factors) -> list[Energies]:
    """Squared row and column norms of ΔW, estimated from its effect on a few random vectors."""
    sides = []
    for near, far in ((x.up, x.down), (x.down, x.up)):
        heights = far.heights.tolist()
        by_height = {height: small(_probes(height), far.device) for height in set(heights)}
        probes = Ragged([by_height[height] for height in heights])
        effect = x.backend.multiply(near, x.backend.cross(far, probes) * x.scale[:, :, None])
        energies = torch.cat([t.square().sum(1) for t in effect.tall()]).cpu().numpy()
        sides.append(np.split(energies, near.heights.cumsum()[:-1]))
    return list(zip(*sides, strict=True))


@lru_cache(maxsize=64)
def _probes(height: int) -> np.ndarray:
    return np.random.RandomState(0).standard_normal((height, _PROBES)).astype(np.float32)


def _some(x: Factors, chosen: list[int]) -> Factors:
    up, down = (
        Ragged([side.tensors[i] for i in chosen], width=side.width, transposed=side.transposed)
        for side in (x.up, x.down)
    )
    return Factors(x.backend, up, down, x.scale[chosen])


def _sinkhorn_energies(x: Factors) -> list[Energies]:
    """1 / scale² of the row and column scales that even out ΔW's norms, without forming it."""
    form = x.decompose()
    shape = form.s / form.s[:, :1].clamp(min=torch.finfo().tiny)
    result = []
    for u, v, s in zip(*(side.tall() for side in form.bases()), shape, strict=True):
        u = u * s[: u.shape[1]]
        columns = torch.ones_like(v[:, 0])
        for _ in range(_ROUNDS):
            rows = _row_energies(u, v, columns)
            columns = _row_energies(v, u, rows)
        result.append((rows, columns))
    return [(rows.cpu().numpy(), columns.cpu().numpy()) for rows, columns in result]


def _row_energies(near: Tensor, far: Tensor, far_energies: Tensor) -> Tensor:
    """The rows' mean squares in near · farᵀ, once each column is divided by its strength."""
    scaled = far * torch.where(far_energies > 0, far_energies.rsqrt(), 0)[:, None]
    return (near @ (scaled.T @ scaled) * near).sum(1) / len(far)
