"""The SVD of a batch of layers, ΔW = U · diag(s) · Vᵀ, computed from their factors.

We call it the spectral form. U and V are as large as the factors, and most jobs need only some of
their columns. So the form keeps the factors, with two small matrices that map them to U and V.

In this folder, `down` is always a tall matrix of shape (in, rank), so that ΔW = up · downᵀ.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.backend import Backend, ProductValues
from ...kernels.ragged import Ragged, to_device
from ..core.layers import Kronecker, Layer, LowRank, map_factors
from ..core.limits import Floats, Ints
from ..runtime.batching import Batch
from ..runtime.job import Job
from ..runtime.transfer import upload
from .range_finder import partial_svd, probes, vectors_needed
from .sums import cancels

Sides = tuple[Ragged, Ragged]  # A batch's matrices on the output side, and on the input side.


@dataclass(frozen=True)
class Factors:
    """A batch of layers, in which layer i is ΔW = up[i] · diag(scale[i]) · down[i]ᵀ."""

    backend: Backend
    up: Ragged
    down: Ragged
    scale: Tensor  # (batch, 1) or (batch, width)
    # For a calibrated LoRA, any M with MᵀM = downᵀ · C · down, where C is the covariance of the
    # layer's inputs. The SVD is then that of ΔW · C^½, as `effect.py` explains.
    metric: Ragged | None = None

    def weighted(self, weight: float) -> "Factors":
        return self if weight == 1 else replace(self, scale=self.scale * weight)

    def spectrum(self) -> ProductValues:
        """The singular values, which take less work than the whole spectral form."""
        return self.backend.product_svdvals(self.up, self.metric or self.down, self.scale)

    def decompose(self, keep: int | None = None) -> "SpectralForm":
        """The spectral form. With `keep`, it may hold only that many components."""
        svd = self.backend.product_svd(self.up, self.metric or self.down, self.scale, keep)
        return SpectralForm(self.backend, self.up, self.down, *svd)


@dataclass(frozen=True)
class SpectralForm:
    """The SVD of each layer of a batch, with U = up @ to_u and V = down @ to_v."""

    backend: Backend
    up: Ragged
    down: Ragged
    s: Tensor  # (batch, width). Where a value is 0, its columns of U and V are 0 too.
    to_u: Tensor
    to_v: Tensor
    size: Tensor  # (batch,): the norm that ΔW would have if its terms did not cancel
    # For a calibrated LoRA, each component's effect on the model's output. The components are then
    # sorted by this, so `s` need not descend, and the columns of V are not orthogonal.
    effect: Tensor | None = None

    def bases(self) -> Sides:
        """U and V."""
        return self._multiply(self.to_u, self.to_v, self.up.widths)

    def balanced(
        self, ranks: Ints, *, cap: int | None = None, rotation: Tensor | None = None
    ) -> Sides:
        """The balanced factors U√s and V√s, with `ranks[i]` columns for layer i.

        `cap` promises that no rank is higher, which saves padding. Both factors are multiplied by
        any `rotation`, which leaves their product as it is.
        """
        width = cap and self.backend.bucket(cap)
        root = self.s[:, None, :width].sqrt()
        to_u, to_v = self.to_u[:, :, :width] * root, self.to_v[:, :, :width] * root
        if rotation is not None:
            to_u, to_v = self.backend.matmul(to_u, rotation), self.backend.matmul(to_v, rotation)
        return self._multiply(to_u, to_v, ranks)

    def _multiply(self, to_u: Tensor, to_v: Tensor, widths: Ints) -> Sides:
        multiply = self.backend.multiply
        return multiply(self.up, to_u, widths), multiply(self.down, to_v, widths)


class KroneckerForm(NamedTuple):
    """The spectral form of one LoKr layer, whose rank is often in the thousands.

    Each component of A ⊗ B is the Kronecker product of a component of A and a component of B. So
    only the two small parts are decomposed, and only the components that are kept are built.
    """

    job: Job
    outer: SpectralForm
    inner: SpectralForm
    s: Tensor  # (1, rank)
    order: Tensor  # For each value in `s`, its index in the outer product of the parts' values.
    effect: None = None  # A calibrated LoKr layer gets a `SpectralForm`.

    @classmethod
    def of(cls, job: Job, layer: Kronecker, weight: float) -> "KroneckerForm":
        outer, inner = (part.decompose() for part in kronecker_parts(job, layer, weight))
        return cls(job, outer, inner, *kronecker_values(outer.s, inner.s, layer.rank))

    def balanced(self, ranks: Ints, *, cap: int | None = None) -> Sides:
        """As `SpectralForm.balanced`, for a batch of this one layer."""
        rank, width = int(ranks[0]), self.inner.s.shape[1]
        of_outer, of_inner = self.order[:rank] // width, self.order[:rank] % width
        outer, inner = (
            [side.tall()[0] for side in form.balanced(np.array([form.s.shape[1]]))]
            for form in (self.outer, self.inner)
        )
        up, down = (
            (a[:, None, of_outer] * b[None, :, of_inner]).flatten(0, 1)
            for a, b in zip(outer, inner, strict=True)
        )
        # Joining copies each side into a buffer of its own, as all other results have.
        backend = self.job.backend(max(1, rank))
        sides = Ragged([up]), Ragged([down.T], transposed=True)
        up_side, down_side = (backend.join([side], backend.bucket(rank)) for side in sides)
        return up_side, down_side


def kronecker_parts(job: Job, layer: Kronecker, weight: float = 1.0) -> list[Factors]:
    """The outer and the inner part of a LoKr layer. The outer one has the scale and the weight."""
    outer, inner = (factors_of(job, [part]) for part in (layer.outer, layer.inner))
    return [outer.weighted(layer.scale * weight), inner]


def kronecker_values(outer: Tensor, inner: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The `s` and the `order` of a `KroneckerForm`, from the singular values of its parts."""
    values, order = torch.outer(outer[0], inner[0]).flatten().sort(descending=True, stable=True)
    return values[None, :rank], order[:rank]


def leading_form(job: Job, layer: Layer, count: int) -> tuple[SpectralForm, float]:
    """The first `count` components of one layer, and the energy that they leave out.

    They are found in its dense matrix, as in an extraction.
    """
    dense = map_factors(replace(layer, scale=1.0), lambda x: x.to(job.device)).dense().float()
    # With entries of at most 1, no square overflows, and none that matters vanishes.
    peak = max(torch.stack(dense.aminmax()).abs().max().item(), torch.finfo(dense.dtype).tiny)
    backend, scale = job.backend(vectors_needed(count, layer.shape)), peak * layer.scale
    svd = partial_svd(dense.div_(peak)[None], count, backend, probes(0))
    form = factors_of(job, [LowRank(svd.up[0], svd.down[0], scale)]).decompose()
    return form, svd.rest.cpu().double().mul(scale).square().sum().item()


def load_factors(job: Job, batch: Batch) -> list[Factors]:
    """The batch's factors on the job's device, for each input that has these layers."""
    if not batch.plain:
        return [factors_of(job, layers, batch) for layers in batch.layers]
    loaded = []
    for column, layers in zip(batch.inputs, batch.layers, strict=True):
        sides = batch.table.columns[column].sides(batch.rows, layers, batch.part_width)
        up, down = upload(sides, job.device)
        loaded.append(Factors(batch.backend, up, down, _scales(job, layers)))
    return loaded


def factors_of(job: Job, layers: Sequence[Layer], batch: Batch | None = None) -> Factors:
    """Layers of any kind as float32 factors on the job's device, padded to suit any `batch`."""
    rank = max(layer.rank for layer in layers)
    backend = batch.backend if batch else job.backend(rank)
    width = batch.part_width if batch else backend.bucket(rank)
    # A LoHa or LoKr layer is smaller than its factors, so it is moved before they are built.
    plain = [map_factors(x, lambda t: t.to(job.device)).low_rank() for x in layers]
    up = Ragged([x.up.float() for x in plain], width=width)
    down = Ragged([x.down.float() for x in plain], width=width, transposed=True)
    return Factors(backend, up, down, _scales(job, plain))


def singular_values(batch: Batch, s: Tensor) -> Floats:
    """A batch's `s` on the CPU, which waits for the GPU. A NaN is an error that names its layer."""
    values = s.cpu().numpy().astype(np.float64)
    finite = np.isfinite(values[:, 0])
    if not finite.all():
        raise batch.table.not_finite(int(batch.rows[finite.argmin()]))
    # A layer has no more singular values than rows or columns. Any others are rounding noise.
    most = batch.table.shapes.min(1)[batch.rows]
    if most.min() < values.shape[1]:
        values[np.arange(values.shape[1]) >= most[:, None]] = 0
    return values


def cancelling_rows(batch: Batch, values: Floats, size: Tensor) -> list[int]:
    """The table's rows whose terms nearly cancel, so that float32 gave them unreliable `values`."""
    norms = np.sqrt(np.einsum("ij,ij->i", values, values))
    return batch.rows[cancels(norms, size.cpu().numpy())].tolist()


def crosses(backend: Backend, x: Sides, y: Sides) -> tuple[Tensor, Tensor]:
    """The products XᵀY on the output side and on the input side."""
    return backend.cross(x[0], y[0]), backend.cross(x[1], y[1])


def entry_sum(backend: Backend, a: Tensor) -> Tensor:
    """`a.sum((1, 2))`, but with the same rounding whatever the size of the batch."""
    batch, rows, columns = a.shape
    ones = a.new_ones(batch, max(rows, columns), 1)
    return backend.matmul(ones[:, :rows].mT, backend.matmul(a, ones[:, :columns]))[:, 0, 0]


def _scales(job: Job, layers: Sequence[Layer]) -> Tensor:
    with np.errstate(over="ignore"):  # `singular_values` will report the layer that overflows.
        return to_device(np.array([x.scale for x in layers], np.float32)[:, None], job.device)
