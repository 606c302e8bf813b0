"""The spectral form of a calibrated LoRA, in which the components that matter most come first.

A calibration knows C: the covariance of a layer's inputs, times the model's sensitivity to that
layer. A change D to the layer moves the model's output by ‖D · C^½‖, which we call its effect. So
the best truncation comes from the SVD of ΔW · C^½. It keeps U·Uᵀ·ΔW for the first columns of that
SVD's U. Both the energy and the squared effect that it loses are then sums over the components.
"""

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
from ..core.notes import Note, first_few, note
from ..families.family import Slice, flat
from ..runtime.transfer import upload
from .forms import Factors, SpectralForm

# This share of C is the identity, so that inputs which the calibration never saw count a little.
PLAIN_SHARE = 0.001
_ROWS = 128  # This many sampled inputs of each layer are processed at a time.


def samples_by_layer(
    calibration: Calibration, layers: Mapping[str, Layer]
) -> dict[str, list[LayerSample]]:
    """Each layer's samples from all runs. The parts of a fused weight can use each other's."""
    samples: dict[str, list[LayerSample]] = {name: [] for name in layers}
    for run in calibration:
        by_weight: dict[str, list[LayerSample]] = {}
        for name, seen in run.layers.items():
            by_weight.setdefault(_weight_of(name), []).append(seen)
        for name, layer in layers.items():
            own = [run.layers[name]] if name in run.layers else by_weight.get(_weight_of(name), [])
            samples[name] += [x for x in own if x.rows.shape[1] == layer.shape[1]]
    return samples


def unseen_notes(names: list[str]) -> list[Note]:
    text = f"Calibration did not see {len(names):,} of the layers, so their weights are used"
    return [note("not_calibrated", f"{text}: {first_few(names)}.", names)] if names else []


def _weight_of(name: str) -> str:
    return flat(Slice.parse(name).weight)


@dataclass(frozen=True)
class Metric:
    """The C of each layer, scaled so that the identity stands for a layer of mean sensitivity."""

    # A layer's C is the sum over its samples here. If it has none, its C is the identity.
    seen: dict[str, list[LayerSample]]

    @classmethod
    def of(cls, calibration: Calibration, layers: Mapping[str, Layer]) -> "Metric | None":
        if not calibration:
            return None
        unit = fmean(
            [run.plain_sensitivity for run in calibration if run.plain_sensitivity] or [1.0]
        )
        samples = samples_by_layer(calibration, layers)
        for own in samples.values():
            own[:] = [LayerSample(x.rows, x.sensitivity / unit / len(own)) for x in own]
        return cls(samples)

    def notes(self) -> list[Note]:
        return unseen_notes([name for name, own in self.seen.items() if not own])

    def decompose(self, factors: Factors, names: list[str]) -> SpectralForm:
        """The form of these named layers. `s` is the norm of each component's change to ΔW."""
        backend, plain = factors.backend, factors.spectrum()
        root = plain.right_root.mT  # rootᵀ · root = downᵀ · down
        shares = [PLAIN_SHARE if self.seen[name] else 1 for name in names]
        plain_root = root * to_device(np.sqrt(shares, dtype=np.float32), root.device)[:, None, None]
        metric = torch.cat([*self._sampled(factors, names), plain_root], 1)
        form = replace(factors, metric=Ragged(list(metric), width=root.shape[2])).decompose()
        # Each column of V is ΔWᵀ·u / s, so its length is the component's norm over its effect.
        lengths = torch.linalg.vector_norm(backend.matmul(root, form.to_v), dim=1)
        to_v = form.to_v / lengths.masked_fill(lengths == 0, 1)[:, None, :]
        return replace(form, s=form.s * lengths, to_v=to_v, size=plain.size, effect=form.s)

    def _sampled(self, factors: Factors, names: list[str]) -> list[Tensor]:
        """Each layer's weighted sample times its `down`, in blocks of (batch, `_ROWS`, width)."""
        backend, down = factors.backend, factors.down
        identity = torch.eye(down.width, device=down.device).expand(len(down), -1, -1)
        # In a merge, `down` may be several inputs side by side. `cross` needs them as one matrix.
        down = backend.multiply(down, identity, down.widths)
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
            # A layer that has fewer samples than others gets an empty one.
            samples = [x or empty for x, empty in zip(row, nothing, strict=True)]
            inputs = Ragged([x.rows for x in samples], width=_ROWS, transposed=True)
            (rows,) = upload([inputs], down.device)
            gains = np.sqrt([(1 - PLAIN_SHARE) * x.sensitivity for x in samples]).astype(np.float32)
            blocks.append(backend.cross(rows, down) * to_device(gains, down.device)[:, None, None])
        return blocks
