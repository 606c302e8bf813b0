"""`Backend` on Triton."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ..backend import Backend, ProductSVD, ProductValues
from ..ragged import Ragged
from . import ragged
from .launch import compiled_together
from .leading import leading_svd
from .lengths import row_lengths
from .roots import roots

# A narrower block converges too slowly, and a core under three blocks wide is quicker done whole.
_LEAST_BLOCK = 64


class _Fused(Backend):
    def product_svdvals(self, left: Ragged, right: Ragged, scale: Tensor) -> ProductValues:
        return compiled_together(partial(super().product_svdvals, left, right, scale))

    def product_svd(
        self, left: Ragged, right: Ragged, scale: Tensor, keep: int | None = None
    ) -> ProductSVD:
        return compiled_together(partial(super().product_svd, left, right, scale, keep))

    def _roots(self, left: Ragged, right: Ragged) -> Sequence[Tensor]:
        return roots([left, right]).unbind()

    def _lengths(self, rows: Tensor) -> Tensor:
        return row_lengths(rows)

    def _first_components(
        self, core: Tensor, count: int, noise: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        block = max(_LEAST_BLOCK, 2 * count)
        if 3 * block > core.shape[2]:
            return self.svd(core)
        return leading_svd(core, count, block, noise)


BACKEND: Backend = _Fused("triton", ragged)
