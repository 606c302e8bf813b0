"""What a merge method is given: the inputs of a whole batch of layers, or of one single layer.

Most layers are merged in batches, with the inputs' factors joined side by side. The cost of that
grows with the cube of their summed rank, so a layer with a very high summed rank is merged singly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...core.layers import Layer, LowRank
from ...runtime.job import Job
from ...spectral import Backend, Ragged, to_device
from ...spectral.forms import Factors, SpectralForm, factors_of
from ...spectral.sums import compact_sum, for_exact_products

# Takes what `procrustes` measured on the way. `Distances.add` explains the two tensors.
Recorder = Callable[[Tensor, Tensor], None]


@dataclass(frozen=True)
class BatchInputs:
    """Every input's factors for the same batch of layers.

    Each input's factors are padded with zero columns to one common rank. Joining removes that
    padding: inputs of ranks 2 and 3, both padded to 4, are joined as `a a b b b`, and only then
    padded to `width`. The `join_…` methods put other values into that same order.
    """

    backend: Backend
    parts: list[Factors]  # one for each input
    weights: list[float]
    width: int  # the padded rank of all inputs together
    density: float  # the share of entries that `ties` keeps
    record: Recorder

    def weighted(self) -> list[Factors]:
        return [part.weighted(w) for part, w in zip(self.parts, self.weights, strict=True)]

    def joined_svds(self) -> tuple[Ragged, Tensor, Ragged]:
        """U, s and V of each weighted input, joined side by side."""
        forms = [part.decompose() for part in self.weighted()]
        u, v = self.join_factors([form.bases() for form in forms])
        return u, self.join_values([form.s for form in forms]), v

    def join_factors(self, sides: Sequence[Sequence[Ragged]]) -> tuple[Ragged, Ragged]:
        """Joins an (up, down) pair for each input into one pair."""
        up, down = (self.backend.join(side, self.width) for side in zip(*sides, strict=True))
        return up, down

    def join_values(self, values: Sequence[Tensor]) -> Tensor:
        """Joins each input's value for each component, or for all of them, into (batch, width)."""
        return self.join_rows([value[:, :, None] for value in values])[:, :, 0]

    def join_rows(self, matrices: Sequence[Tensor]) -> Tensor:
        """Joins each input's row of n values for each component into (batch, width, n)."""
        (batch, _, n), rank = matrices[0].shape, self.parts[0].up.width
        padded = torch.cat([matrix.expand(batch, rank, n) for matrix in matrices], 1)
        all_full = min(part.up.widths.min() for part in self.parts) == rank
        if all_full and padded.shape[1] == self.width:
            return padded
        with_zero_row = pad(padded, (0, 0, 0, 1))
        return with_zero_row.gather(1, self._padded_index.expand(-1, -1, n))

    def comes_from(self, part: int) -> Tensor:
        """Whether each joined component belongs to this input, as (batch, width, 1)."""
        return self._padded_index // self.parts[0].up.width == part

    @cached_property
    def _padded_index(self) -> Tensor:
        """For each joined component, its index if the padding had stayed, as (batch, width, 1).

        In the example above, that is 0 1 4 5 6. The final padding gets 8, one past the end.
        """
        rank, device = self.parts[0].up.width, self.parts[0].up.device
        ends = to_device(np.stack([part.up.widths for part in self.parts], 1).cumsum(1), device)
        joined = torch.arange(self.width, device=device).repeat(len(ends), 1)
        owner = torch.searchsorted(ends, joined, right=True)
        index = owner * rank + joined - pad(ends, (1, 0)).gather(1, owner)
        return index.clamp_(max=len(self.parts) * rank)[:, :, None]


@dataclass(frozen=True)
class LayerInputs:
    """Every input's version of one layer. The other fields are as in `BatchInputs`."""

    job: Job
    layers: list[Layer]
    weights: list[float]
    density: float
    record: Recorder

    def decompose(self) -> SpectralForm:
        """The unweighted inputs' spectral forms, as a batch with one entry for each input."""
        form = factors_of(self.job, self.layers).decompose()
        if not form.s.isfinite().all():
            raise FloatingPointError
        return form

    def svds(self) -> tuple[list[tuple[Tensor, ...]], float]:
        """(U, s, V) of each weighted input that is not all zero, and a scale for all of them.

        Every s is divided by that scale, so that large weights cannot overflow float32.
        """
        form = self.decompose()
        values = form.s.cpu().double() * torch.tensor(self.weights, dtype=torch.float64)[:, None]
        scale = float(values.max()) or 1.0
        values = (values / scale).to(form.s)
        ups, downs = (side.tall() for side in form.bases())
        inputs = zip(ups, values, downs, (values > 0).sum(1).tolist(), strict=True)
        svds = [(u[:, :rank], s[:rank], v[:, :rank]) for u, s, v, rank in inputs if rank]
        return [tuple(map(for_exact_products, svd)) for svd in svds], scale

    def as_layer(self, up: Tensor, down: Tensor, scale: float = 1.0) -> LowRank:
        """scale · up · downᵀ, as a layer with the inputs' convolution window."""
        layer = LowRank(up, down.T, scale, self.layers[0].kernel)
        return compact_sum([layer], [1.0], self.job.device)

    def weighted_sum(self) -> LowRank:
        return compact_sum(self.layers, self.weights, self.job.device)
