"""The spectral form ΔW = U · diag(s) · Vᵀ of a batch of layers, from their factors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...kernels.backend import Backend, ProductValues
from ...kernels.ragged import Ragged, to_device
from ..core.layers import Layer, map_factors
from ..core.limits import Floats, Ints
from ..runtime.batching import Batch
from ..runtime.job import Job
from ..runtime.transfer import upload
from .sums import cancels


class Overview(NamedTuple):
    """What takes less work than the spectral form. `s` and `size` are as in `Spectral`."""

    s: Tensor
    size: Tensor
    to_rows: Tensor  # the rows of up @ to_rows are as long as those of ΔW
    to_columns: Tensor  # the rows of down @ to_columns are as long as its columns


@dataclass(frozen=True)
class Factors:
    """ΔW[i] = up[i] · diag(scale[i]) · down[i]ᵀ."""

    backend: Backend
    up: Ragged
    down: Ragged
    scale: Tensor  # (batch, 1) or (batch, width)
    # Any M with MᵀM = downᵀ · C · down, where C is the covariance of the layer's inputs. The
    # components are then those of ΔW · C^½: the ones that matter most on such inputs come first.
    metric: Ragged | None = None

    def weighted(self, weight: float) -> "Factors":
        return self if weight == 1 else replace(self, scale=self.scale * weight)

    def spectrum(self) -> ProductValues:
        return self.backend.product_svdvals(self.up, self.metric or self.down, self.scale)

    def overview(self) -> Overview:
        s, left_root, right_root, size = self.spectrum()
        return Overview(s, size, right_root * self.scale[:, :, None], left_root)

    def decompose(self, keep: int | None = None) -> "Spectral":
        """With `keep`, only that many components are sure to be there: see `product_svd`."""
        svd = self.backend.product_svd(self.up, self.metric or self.down, self.scale, keep)
        return Spectral(self.backend, self.up, self.down, *svd)


@dataclass(frozen=True)
class Spectral:
    """U = up @ to_u and V = down @ to_v, formed only as far as they are needed."""

    backend: Backend
    up: Ragged
    down: Ragged
    s: Tensor  # (batch, width); null components have 0, and zero columns in U and V
    to_u: Tensor
    to_v: Tensor
    size: Tensor  # (batch,): the norm that ΔW would have if its terms did not cancel
    # Under a calibration, each component's effect. They are in its order, so `s` need not descend,
    # and the columns of V are not at right angles.
    effect: Tensor | None = None

    def bases(self) -> tuple[Ragged, Ragged]:
        """U and V."""
        return self._sides(self.to_u, self.to_v, self.up.widths)

    def balanced(
        self, ranks: Ints, *, cap: int | None = None, rotation: Tensor | None = None
    ) -> tuple[Ragged, Ragged]:
        """The first `ranks` columns of U√s and V√s, or of both times a rotation.

        No rank is above `cap`, so the result's padding need not be either.
        """
        width = cap and self.backend.bucket(cap)
        root = self.s[:, None, :width].sqrt()
        to_u, to_v = self.to_u[:, :, :width] * root, self.to_v[:, :, :width] * root
        if rotation is not None:
            to_u, to_v = self.backend.matmul(to_u, rotation), self.backend.matmul(to_v, rotation)
        return self._sides(to_u, to_v, ranks)

    def _sides(self, to_u: Tensor, to_v: Tensor, widths: Ints) -> tuple[Ragged, Ragged]:
        multiply = self.backend.multiply
        return multiply(self.up, to_u, widths), multiply(self.down, to_v, widths)


def load(job: Job, batch: Batch) -> list[Factors]:
    """The batch's factors on the job's device, for each input that has them."""
    if not batch.plain:
        return [expand(job, layers, batch.backend, batch.part_width) for layers in batch.layers]
    loaded = []
    for column, layers in zip(batch.inputs, batch.layers, strict=True):
        sides = batch.table.columns[column].sides(batch.rows, layers, batch.part_width)
        up, down = upload(sides, job.device)
        loaded.append(Factors(batch.backend, up, down, _scales(job, layers)))
    return loaded


def expand(job: Job, layers: Sequence[Layer], backend: Backend, width: int) -> Factors:
    """Layers of any kind as factors. They are smaller before that, so they are moved first."""
    plain = [map_factors(x, lambda t: t.to(job.device)).low_rank() for x in layers]
    up = Ragged([x.up.float() for x in plain], width=width)
    down = Ragged([x.down.float() for x in plain], width=width, transposed=True)
    return Factors(backend, up, down, _scales(job, plain))


def singular_values(batch: Batch, s: Tensor) -> Floats:
    """A form's `s` on the CPU, once it is known to be finite. This waits for the GPU."""
    values = s.cpu().numpy().astype(np.float64)
    finite = np.isfinite(values[:, 0])
    if not finite.all():
        raise batch.table.not_finite(int(batch.rows[finite.argmin()]))
    most = batch.table.shapes.min(1)[batch.rows]  # any values past a layer's size are noise
    if most.min() < values.shape[1]:
        values[np.arange(values.shape[1]) >= most[:, None]] = 0
    return values


def cancelling_rows(batch: Batch, values: Floats, size: Tensor) -> list[int]:
    """The rows whose terms cancel so far that float32 cannot tell their singular values."""
    norms = np.sqrt(np.einsum("ij,ij->i", values, values))
    return batch.rows[cancels(norms, size.cpu().numpy())].tolist()


def crosses(backend: Backend, x: Sequence[Ragged], y: Sequence[Ragged]) -> tuple[Tensor, Tensor]:
    """XᵀY on the output side and on the input side."""
    return backend.cross(x[0], y[0]), backend.cross(x[1], y[1])


def entry_sum(backend: Backend, a: Tensor) -> Tensor:
    """The sum of each matrix's entries, as (batch,), in an order that no batch size changes."""
    batch, rows, columns = a.shape
    ones = a.new_ones(batch, max(rows, columns), 1)
    return backend.matmul(ones[:, :rows].mT, backend.matmul(a, ones[:, :columns]))[:, 0, 0]


def _scales(job: Job, layers: Sequence[Layer]) -> Tensor:
    with np.errstate(over="ignore"):  # `singular_values` will name the layer
        return to_device(np.array([x.scale for x in layers], np.float32)[:, None], job.device)
