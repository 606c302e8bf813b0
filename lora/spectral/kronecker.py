"""The spectral form of a LoKr layer: its components are the products of its two parts'."""

import numpy as np
import torch
from torch import Tensor

from ...kernels.ragged import Ragged
from ..core.layers import Kronecker
from ..core.limits import Ints
from ..runtime.engine import Job
from .forms import Factors


class KroneckerForm:
    """Stands in for the `Spectral` of a batch of this one layer, forming only the columns kept."""

    def __init__(self, job: Job, layer: Kronecker, weight: float = 1.0) -> None:
        self._job = job
        self._outer, self._inner = (part.decompose() for part in load_parts(job, layer, weight))
        self.s, self._order = products(self._outer.s, self._inner.s, layer.rank)

    def balanced(self, ranks: Ints, *, cap: int | None = None) -> tuple[Ragged, Ragged]:
        rank, width = int(ranks[0]), self._inner.s.shape[1]
        first, second = self._order[:rank] // width, self._order[:rank] % width
        outer, inner = (
            [side.tall()[0] for side in form.balanced(np.array([form.s.shape[1]]))]
            for form in (self._outer, self._inner)
        )
        up, down = (
            (a[:, None, first] * b[None, :, second]).flatten(0, 1)
            for a, b in zip(outer, inner, strict=True)
        )
        backend = self._job.backend(max(1, rank))
        sides = Ragged([up]), Ragged([down.T], transposed=True)
        up_side, down_side = (backend.join([side], backend.bucket(rank)) for side in sides)
        return up_side, down_side


def load_parts(job: Job, layer: Kronecker, weight: float = 1.0) -> tuple[Factors, Factors]:
    loaded = []
    for part in (layer.outer, layer.inner):
        backend = job.backend(part.rank)
        loaded.append(job.expand([part], backend, backend.bucket(part.rank)))
    return loaded[0].weighted(layer.scale * weight), loaded[1]


def products(outer: Tensor, inner: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The layer's spectrum from its parts', and the place of each value in their outer product."""
    values, order = torch.outer(outer[0], inner[0]).flatten().sort(descending=True, stable=True)
    return values[None, :rank], order[:rank]
