"""The spectral form ΔW = U · diag(s) · Vᵀ of a batch of layers, from their factors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ...kernels.backend import Backend, ProductValues
from ...kernels.ragged import Ragged
from ..core.limits import Ints


@dataclass(frozen=True)
class Factors:
    """ΔW[i] = up[i] · diag(scale[i]) · down[i]ᵀ."""

    backend: Backend
    up: Ragged
    down: Ragged
    scale: Tensor  # (batch, 1) or (batch, width)

    def weighted(self, weight: float) -> "Factors":
        return self if weight == 1 else replace(self, scale=self.scale * weight)

    def spectrum(self) -> ProductValues:
        return self.backend.product_svdvals(self.up, self.down, self.scale)

    def decompose(self, keep: int | None = None) -> "Spectral":
        """With `keep`, only that many components are sure to be there: see `product_svd`."""
        svd = self.backend.product_svd(self.up, self.down, self.scale, keep)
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

    def bases(self) -> tuple[Ragged, Ragged]:
        """U and V."""
        return self._sides(self.to_u, self.to_v, self.up.widths)

    def balanced(
        self, ranks: Ints, *, cap: int | None = None, turn: Tensor | None = None
    ) -> tuple[Ragged, Ragged]:
        """The first columns of U√s and V√s, or of both times the rotation `turn`.

        No rank is above `cap`, so the result's padding need not be either.
        """
        width = cap and self.backend.bucket(cap)
        root = self.s[:, None, :width].sqrt()
        to_u, to_v = self.to_u[:, :, :width] * root, self.to_v[:, :, :width] * root
        if turn is not None:
            to_u, to_v = self.backend.matmul(to_u, turn), self.backend.matmul(to_v, turn)
        return self._sides(to_u, to_v, ranks)

    def _sides(self, to_u: Tensor, to_v: Tensor, widths: Ints) -> tuple[Ragged, Ragged]:
        multiply = self.backend.multiply
        return multiply(self.up, to_u, widths), multiply(self.down, to_v, widths)


def crosses(backend: Backend, x: Sequence[Ragged], y: Sequence[Ragged]) -> tuple[Tensor, Tensor]:
    """XᵀY on the output side and on the input side."""
    return backend.cross(x[0], y[0]), backend.cross(x[1], y[1])


def entry_sum(backend: Backend, a: Tensor) -> Tensor:
    """The sum of each matrix's entries, as (batch,), in an order that no batch size changes."""
    batch, rows, columns = a.shape
    ones = a.new_ones(batch, max(rows, columns), 1)
    return backend.matmul(ones[:, :rows].mT, backend.matmul(a, ones[:, :columns]))[:, 0, 0]
