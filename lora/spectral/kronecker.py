"""The spectral form of a LoKr layer: its components are the products of its two parts'."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.ragged import Ragged
from ..core.layers import Kronecker
from ..core.limits import Ints
from ..runtime.job import Job
from .forms import Factors, Spectral, expand


class KroneckerForm(NamedTuple):
    """Stands in for the `Spectral` of a batch of this one layer, forming only the columns kept."""

    job: Job
    outer: Spectral
    inner: Spectral
    s: Tensor
    order: Tensor  # the place of each value in the outer product of the parts' values

    def balanced(self, ranks: Ints, *, cap: int | None = None) -> tuple[Ragged, Ragged]:
        rank, width = int(ranks[0]), self.inner.s.shape[1]
        first, second = self.order[:rank] // width, self.order[:rank] % width
        outer, inner = (
            [side.tall()[0] for side in form.balanced(np.array([form.s.shape[1]]))]
            for form in (self.outer, self.inner)
        )
        up, down = (
            (a[:, None, first] * b[None, :, second]).flatten(0, 1)
            for a, b in zip(outer, inner, strict=True)
        )
        backend = self.job.backend(max(1, rank))
        sides = Ragged([up]), Ragged([down.T], transposed=True)
        up_side, down_side = (backend.join([side], backend.bucket(rank)) for side in sides)
        return up_side, down_side


def decompose(job: Job, layer: Kronecker, weight: float) -> KroneckerForm:
    outer, inner = (part.decompose() for part in load_parts(job, layer, weight))
    return KroneckerForm(job, outer, inner, *products(outer.s, inner.s, layer.rank))


def load_parts(job: Job, layer: Kronecker, weight: float = 1.0) -> tuple[Factors, Factors]:
    loaded = []
    for part in (layer.outer, layer.inner):
        backend = job.backend(part.rank)
        loaded.append(expand(job, [part], backend, backend.bucket(part.rank)))
    return loaded[0].weighted(layer.scale * weight), loaded[1]


def products(outer: Tensor, inner: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The layer's spectrum from its parts', and the place of each value in their outer product."""
    values, order = torch.outer(outer[0], inner[0]).flatten().sort(descending=True, stable=True)
    return values[None, :rank], order[:rank]
