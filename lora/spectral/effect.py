"""The spectral form under a calibration: the components that matter most to the model come first.

It is that of ΔW · C^½, where C is the covariance of the layer's inputs times the sensitivity. A
cut keeps U·Uᵀ·ΔW for the first columns of its U, so both the weight and the effect that it loses
are sums over components.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ...kernels.ragged import Ragged, to_device
from ..core.calibration import Calibration, LayerSample
from ..core.layers import Layer
from ..core.limits import Floats
from ..core.notes import Note, first_few, note
from ..families.family import Slice, flat
from ..runtime.batching import Batch
from ..runtime.transfer import upload
from .forms import Factors, Spectral, singular_values

# This share of the metric is the weights' own, for the sake of prompts unlike those that were seen.
PLAIN_SHARE = 0.001
_ROWS = 128  # of each layer at a time


def samples_by_layer(
    calibration: Calibration, layers: Mapping[str, Layer]
) -> dict[str, list[LayerSample]]:
    """For each layer, what every run saw of it, or else of a fused weight that it is a part of."""
    found: dict[str, list[LayerSample]] = {name: [] for name in layers}
    for run in calibration:
        by_weight: dict[str, list[LayerSample]] = {}
        for name, seen in run.layers.items():
            by_weight.setdefault(_weight_of(name), []).append(seen)
        for name, layer in layers.items():
            own = [run.layers[name]] if name in run.layers else by_weight.get(_weight_of(name), [])
            found[name] += [x for x in own if x.rows.shape[1] == layer.shape[1]]
    return found


def unseen_notes(names: list[str]) -> list[Note]:
    text = f"Calibration did not see {len(names):,} of the layers, so those go by their weights"
    return [note("not_calibrated", f"{text}: {first_few(names)}.", names)] if names else []


def _weight_of(name: str) -> str:
    return flat(Slice.parse(name).weight)


@dataclass(frozen=True)
class Metric:
    """A calibration for some layers, in units in which the weights' own metric is 1."""

    # By layer. C is the sum over these samples. A layer with none is judged by its weights.
    seen: dict[str, list[LayerSample]]

    @classmethod
    def of(cls, calibration: Calibration, layers: Mapping[str, Layer]) -> "Metric | None":
        if not calibration:
            return None
        unit = fmean(
            [run.plain_sensitivity for run in calibration if run.plain_sensitivity] or [1.0]
        )
        found = samples_by_layer(calibration, layers).items()
        return cls(
            {
                k: [LayerSample(x.rows, x.sensitivity / unit / len(own)) for x in own]
                for k, own in found
            }
        )

    def notes(self) -> list[Note]:
        return unseen_notes([name for name, own in self.seen.items() if not own])

    def decompose(self, factors: Factors, names: list[str]) -> Spectral:
        """With the norm of each component's weights as `s`, and unit columns in V."""
        backend, plain = factors.backend, factors.spectrum()
        root = plain.right_root.mT  # rootᵀ · root = downᵀ · down
        metric = torch.cat([*self._blocks(factors, names), root * self._plain(names, root)], 1)
        form = replace(factors, metric=Ragged(list(metric), width=root.shape[2])).decompose()
        # Each column of V is ΔWᵀ·u / s, so its length is the component's weight over its effect.
        lengths = torch.linalg.vector_norm(backend.matmul(root, form.to_v), dim=1)
        to_v = form.to_v / lengths.masked_fill(lengths == 0, 1)[:, None, :]
        return replace(form, s=form.s * lengths, to_v=to_v, size=plain.size, effect=form.s)

    def _plain(self, names: list[str], like: Tensor) -> Tensor:
        shares = [PLAIN_SHARE if self.seen[name] else 1 for name in names]
        return to_device(np.sqrt(shares, dtype=np.float32), like.device)[:, None, None]

    def _blocks(self, factors: Factors, names: list[str]) -> list[Tensor]:
        """rows · down for all of the layers' rows, in blocks of (batch, `_ROWS`, width)."""
        backend, down = factors.backend, factors.down
        identity = torch.eye(down.width, device=down.device).expand(len(down), -1, -1)
        down = backend.multiply(down, identity, down.widths)  # `cross` takes no joined sides
        pieces = [
            [
                LayerSample(rows, x.sensitivity)
                for x in self.seen[name]
                for rows in x.rows.split(_ROWS)
            ]
            for name in names
        ]
        nothing = [LayerSample(torch.empty(0, n, dtype=torch.bfloat16), 0.0) for n in down.heights]
        blocks = []
        for row in zip_longest(*pieces):
            found = [x or blank for x, blank in zip(row, nothing, strict=True)]
            sampled = Ragged([x.rows for x in found], width=_ROWS, transposed=True)
            (rows,) = upload([sampled], down.device)
            gains = np.array(
                [math.sqrt((1 - PLAIN_SHARE) * x.sensitivity) for x in found], np.float32
            )
            blocks.append(backend.cross(rows, down) * to_device(gains, down.device)[:, None, None])
        return blocks


def effects(batch: Batch, form: object) -> Floats:
    """The `effect` of a form from `Metric.decompose`, on the CPU."""
    assert isinstance(form, Spectral) and form.effect is not None
    return singular_values(batch, form.effect)
