"""Estimating the covariance of a layer's inputs while the model runs.

The whole covariance matrix would be too large, so we keep a random sample of the input rows. A row
is one token, or one patch of an image. The LoRA reads only z = down · x of an input x, and the
covariance of z is small enough to add up exactly. At the end, the sample is corrected to match it.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..attachment.placement import CONVOLUTIONS, Term
from ..runtime.transfer import fetch
from ..spectral import to_device

_MOST_BYTES = 320e6  # All layers' samples together may take this much of the CPU's memory.
_MOST_ROWS = 512
_LEAST_ROWS = 64
_NULL = 1e-6  # An eigenvalue below this share of the largest counts as zero.


def sample_size(terms: Sequence[Term]) -> int:
    """How many rows each layer may keep."""
    row_bytes = 2 * sum(term.layer.shape[1] for term in terms)
    return int(np.clip(_MOST_BYTES / max(row_bytes, 1), _LEAST_ROWS, _MOST_ROWS))


class InputSampler:
    """Watches one layer. The attachment calls it with each input x, its z, and the outputs."""

    def __init__(self, term: Term, size: int, random: np.random.Generator) -> None:
        self.term, self.random = term, random
        self.count = 0  # of all rows so far
        self.sample = torch.empty(size, term.layer.shape[1], dtype=torch.bfloat16)
        # This is reservoir sampling: each row draws a random number, and the lowest numbers stay.
        self.draws = np.full(size, np.inf)
        # Copying from a GPU makes us wait, so new rows stay there for a while, with their slots.
        self._waiting: list[tuple[np.ndarray, Tensor]] = []
        self.gram: Tensor | float = 0.0  # Σ z zᵀ for z = down · x, unless that is too wide
        self.output_energy: Tensor | float = 0.0  # of the module that the layer changes

    def __call__(self, x: Tensor, z: Tensor, outputs: list[Tensor]) -> None:
        positions = (len(z), *z.shape[2:])
        z = z.movedim(1, -1).reshape(-1, z.shape[1])
        self.count += len(z)
        with torch.autocast(z.device.type, enabled=False):
            if z.shape[1] <= len(self.sample):
                self.gram = self.gram + (z := z.float()).T @ z
            for y in outputs:
                self.output_energy += _typical_energy(y)

        size, draws = len(self.draws), np.concatenate([self.draws, self.random.random(len(z))])
        stays = np.zeros(len(draws), bool)
        stays[np.argpartition(draws, size - 1)[:size]] = True
        slots, new = np.flatnonzero(~stays[:size]), np.flatnonzero(stays[size:])
        if len(new):
            self.draws[slots] = draws[size:][new]
            taken = _rows(self.term.module, x, np.unravel_index(new, positions))
            self._waiting.append((slots, taken.bfloat16()))
        if 2 * sum(len(slots) for slots, _ in self._waiting) >= size:
            self._fetch()

    def _fetch(self) -> None:
        for slots, taken in self._waiting:
            pieces = list(fetch(taken.reshape(-1)))
            values = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
            self.sample.index_copy_(0, torch.from_numpy(slots), values.view(taken.shape))
        self._waiting.clear()

    @property
    def mean_output_energy(self) -> float:
        return float(self.output_energy) / self.count

    def rows(self) -> Tensor:
        """The `rows` of a `LayerSample`, in float32 on the device of the inputs."""
        assert isinstance(self.output_energy, Tensor)
        self._fetch()
        sample = self.sample[np.isfinite(self.draws)].to(self.output_energy.device)
        sample = sample.float() / math.sqrt(len(sample))
        if len(sample) == self.count or not isinstance(self.gram, Tensor):
            return sample
        down = self.term.layer.low_rank().down.to(sample.device).float()
        return _matched(sample, down, self.gram / self.count)


def _typical_energy(y: Tensor) -> Tensor:
    """What ‖y‖² would be if every channel were as large as the median channel.

    In a transformer, a few channels are thousands of times larger than the rest. Compared with
    those, even an important change would look tiny.
    """
    channels = torch.linalg.vector_norm(y, dim=[0, *range(2, y.ndim)], dtype=torch.float32).square()
    median = channels.median()
    return torch.where(median > 0, median * len(channels), channels.sum())


def _rows(module: nn.Module, x: Tensor, positions: tuple[np.ndarray, ...]) -> Tensor:
    """The input rows for these positions of the output. For a convolution, they are patches."""
    index = tuple(to_device(np.stack(positions), x.device))
    if not isinstance(module, CONVOLUTIONS):
        return x.reshape(-1, x.shape[-1])[index]
    mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
    x = pad(x, module._reversed_padding_repeated_twice, mode)
    steps = zip(module.kernel_size, module.stride, module.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(steps, 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(1, len(index))[index].flatten(1)


def _matched(sample: Tensor, down: Tensor, covariance: Tensor) -> Tensor:
    """The rows nearest to `sample` for which z = down · x has exactly this covariance.

    Only their part in the row space of `down` changes.
    """
    gram, z, covariance = (x.cpu().double() for x in (down @ down.T, sample @ down.T, covariance))
    if not (z.isfinite().all() and covariance.isfinite().all()):
        return sample * math.nan
    # downᵀ · whiten is an orthonormal basis of that space, in which the rest is computed.
    lengths = gram.diagonal().sqrt().clamp(min=1e-30)
    values, vectors = torch.linalg.eigh(gram / lengths / lengths[:, None])
    live = values > _NULL * values[-1]
    whiten = vectors[:, live] / values[live].sqrt() / lengths[:, None]
    values, vectors = torch.linalg.eigh(whiten.T @ covariance @ whiten)
    root, z = vectors * values.clamp(min=0).sqrt(), z @ whiten
    # Q · rootᵀ has the covariance for any orthonormal Q. Procrustes gives the one nearest to z.
    left, _, right = torch.linalg.svd(z @ root, full_matrices=False)
    return sample.addmm(((left @ right @ root.T - z) @ whiten.T).to(sample), down)
