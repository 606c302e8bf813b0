"""The few input and output channels that carry far more than their share of a layer's change.

A channel's strength is the inverse of its L2 Sinkhorn scale. Unlike a plain row or column norm,
that is not distorted by a strong channel on the other side. It takes several passes over the
factors, so the plain norms pick the layers that are worth them. Most layers are ruled out before
that, with a wide margin, by an estimate of those norms from a few random probes.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce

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


def dominant_channels(
    layers: Sequence[Layer], parts: Sequence[Factors], values: Sequence[ProductValues]
) -> dict[int, list[Channel]]:
    """By each suspect layer's place, strongest first.

    ΔW is the Kronecker product of `parts`, often of one. `values` has the `spectrum` of each.
    """
    suspects = list(range(len(layers)))
    for estimated, ratio in ((True, _SUSPECT / 2), (False, _SUSPECT)):
        plain = _product(
            [_plain_energies(*x, suspects, estimated) for x in zip(parts, values, strict=True)]
        )
        suspects = [
            i
            for i, sides in zip(suspects, plain, strict=True)
            if any(_stands_out(side, ratio) for side in sides)
        ]
        if not suspects:
            return {}
    found = {}
    exact = _product([_sinkhorn_energies(_some(part, suspects)) for part in parts])
    for i, (outputs, inputs) in zip(suspects, exact, strict=True):
        inputs = inputs.reshape(-1, math.prod(layers[i].kernel)).mean(1)
        channels = _named("output", outputs) + _named("input", inputs)
        found[i] = sorted(channels, key=lambda c: -c["gain"])[:_LISTED]
    return found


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


def _stands_out(energies: Floats, ratio: float) -> bool:
    """Whether the strongest is `ratio` times the `_typical`, by counting, which is faster."""
    near = np.count_nonzero(energies >= energies.max() / ratio**2)
    return bool(2 * near < np.count_nonzero(energies > 0))


def _named(side: str, energies: Floats) -> list[Channel]:
    gains = np.sqrt(energies / _typical(energies))
    strong = np.flatnonzero(gains > _DOMINANT).tolist()
    if len(strong) > max(2, _FEW * len(gains)):
        return []
    return [{"side": side, "index": i, "gain": float(gains[i])} for i in strong]


def _plain_energies(
    x: Factors, values: ProductValues, chosen: list[int], estimated: bool
) -> list[Energies]:
    """Squared row and column norms of ΔW: a factor's rows, times the root of the other factor."""
    sides, some = [], _some(x, chosen)
    roots = values.right_root * x.scale[:, :, None], values.left_root
    for near, root in zip((some.up, some.down), roots, strict=True):
        maps = root if some is x else root[chosen]
        if estimated and maps.shape[2] > _PROBES:
            maps = (maps @ to_device(_probes(maps.shape[2]), maps.device)).float()  # rough will do
        sides.append(_row_squares(x.backend, near, maps))
    return list(zip(*sides, strict=True))


def _row_squares(backend: Backend, x: Ragged, maps: Tensor) -> list[Floats]:
    """The squared length of each row of X[i] @ maps[i]."""
    if has_plain_float32(x.device):  # each product is used up while it is in the cache
        wide = x.tensors if x.transposed else (t.T for t in x.tensors)
        pairs = zip(maps.mT, wide, x.widths.tolist(), strict=True)
        products = (torch.mm(a[:, :width], b.float()).numpy() for a, b, width in pairs)
        return [np.einsum("ij,ij->j", product, product) for product in products]
    product, across = backend.multiply(x, maps), 1 if x.transposed else 2
    squares = torch.cat(
        [product.stacked(run).square().sum(across).ravel() for run in runs(product)]
    )
    return np.split(squares.cpu().numpy(), x.heights.cumsum()[:-1])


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
