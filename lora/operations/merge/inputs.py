"""What a merge method is given and gives back: for a batch of layers, or for one crowded layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.layers import Layer, LowRank
from ...runtime.job import Job
from ...spectral import Backend, Ragged, to_device
from ...spectral.forms import Factors, Spectral, expand
from ...spectral.sums import exact, narrow_sum


@dataclass(frozen=True)
class Inputs:
    """The inputs' factors for one batch of layers, and how they lie side by side."""

    backend: Backend
    parts: list[Factors]
    weights: list[float]
    width: int  # of all parts together
    density: float

    @property
    def device(self) -> torch.device:
        return self.parts[0].up.device

    def weighted(self) -> list[Factors]:
        return [part.weighted(w) for part, w in zip(self.parts, self.weights, strict=True)]

    def join(self, sides: Sequence[Sequence[Ragged]]) -> tuple[Ragged, Ragged]:
        """Each part's two sides, as wide as its factors, to two sides of all."""
        up, down = (self.backend.join(side, self.width) for side in zip(*sides, strict=True))
        return up, down

    def join_rows(self, values: Sequence[Tensor]) -> Tensor:
        """Each part's (batch, its width or 1, n), to (batch, width, n) in the order of `join`."""
        (batch, _, n), each = values[0].shape, self.parts[0].up.width
        rows = [value.expand(batch, each, n) for value in values]
        if min(part.up.widths.min() for part in self.parts) == each == self.width / len(rows):
            return torch.cat(rows, 1)  # there is no padding to close up
        return pad(torch.cat(rows, 1), (0, 0, 0, 1)).gather(1, self._source.expand(-1, -1, n))

    def join_columns(self, values: Sequence[Tensor]) -> Tensor:
        """One value for each column of each part, or for all of them, to (batch, width)."""
        return self.join_rows([value[:, :, None] for value in values])[:, :, 0]

    def owned_by(self, part: int) -> Tensor:
        """(batch, width, 1): whether a joined column comes from this part."""
        return self._source // self.parts[0].up.width == part

    def stacked(self) -> tuple[Ragged, Tensor, Ragged]:
        """U, s and V of the weighted parts, side by side."""
        forms = [part.decompose() for part in self.weighted()]
        u, v = self.join([form.bases() for form in forms])
        return u, self.join_columns([form.s for form in forms]), v

    @cached_property
    def _source(self) -> Tensor:
        """For each joined column, its place among the padded parts; past them for padding."""
        part_width = self.parts[0].up.width
        widths = np.stack([part.up.widths for part in self.parts], 1)
        ends = to_device(widths.cumsum(1), self.device)
        columns = torch.arange(self.width, device=self.device).repeat(len(ends), 1)
        owner = torch.searchsorted(ends, columns, right=True)
        source = owner * part_width + columns - pad(ends, (1, 0)).gather(1, owner)
        return source.clamp_(max=len(self.parts) * part_width)[:, :, None]


class Merged(NamedTuple):
    factors: Factors
    # Of a method that approximates the mean: ⟨ΔWᵢ, ΔWⱼ⟩ as (batch, parts, parts), and as
    # (batch, 2) the squared norms of what it misses and of the mean.
    inner: Tensor | None = None
    miss: Tensor | None = None


@dataclass(frozen=True)
class Crowd:
    """All inputs' layers for one weight."""

    job: Job
    layers: list[Layer]
    weights: list[float]
    density: float

    def decompose(self) -> Spectral:
        """The inputs as one batch, without their weights."""
        backend = self.job.backend(rank := max(layer.rank for layer in self.layers))
        form = expand(self.job, self.layers, backend, backend.bucket(rank)).decompose()
        if not form.s.isfinite().all():
            raise FloatingPointError
        return form

    def components(self) -> tuple[list[tuple[Tensor, Tensor, Tensor]], float]:
        """U, s and V of each weighted input that changes anything, and the unit of all `s`."""
        form = self.decompose()
        values = form.s.cpu().double() * torch.tensor(self.weights, dtype=torch.float64)[:, None]
        unit = float(values.max()) or 1.0
        values = (values / unit).to(form.s)
        counts = (values > 0).sum(1).tolist()
        ups, downs = (side.tall() for side in form.bases())
        found = zip(ups, values, downs, counts, strict=True)
        return [(exact(u[:, :k]), exact(s[:k]), exact(v[:, :k])) for u, s, v, k in found if k], unit

    def result(self, up: Tensor, down: Tensor, scale: float = 1.0) -> LowRank:
        """scale · up · downᵀ, as a layer like the inputs'."""
        layer = LowRank(up, down.T, scale, self.layers[0].kernel)
        return narrow_sum([layer], [1.0], self.job.device)

    def plain_sum(self) -> LowRank:
        return narrow_sum(self.layers, self.weights, self.job.device)


class MergedCrowd(NamedTuple):
    layer: LowRank
    # As in `Merged`, for a batch of one. `inner` is NaN for the pairs that were not compared.
    inner: Tensor | None = None
    miss: Tensor | None = None
