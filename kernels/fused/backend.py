"""`Backend` on Triton."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ..backend import NULL, Backend, ProductSVD, ProductValues, chirp
from ..ragged import Ragged
from . import components, ragged
from .launch import compiled_together
from .leading import leading_svd
from .listing import SideBySide
from .roots import roots

# A narrower block converges too slowly, and a core under three blocks wide is quicker done whole.
_LEAST_BLOCK = 64


class _Fused(Backend):
    def side_by_side(self, parts: Sequence[Ragged], width: int) -> Ragged:
        return (SideBySide if SideBySide.takes(parts, width) else self.join)(parts, width)

    def product_svdvals(self, left: Ragged, right: Ragged, scale: Tensor) -> ProductValues:
        return compiled_together(partial(super().product_svdvals, left, right, scale))

    def product_svd(
        self, left: Ragged, right: Ragged, scale: Tensor, keep: int | None = None
    ) -> ProductSVD:
        return compiled_together(partial(super().product_svd, left, right, scale, keep))

    def _roots(self, left: Ragged, right: Ragged) -> Sequence[Tensor]:
        return roots([left, right]).unbind()

    def _first_components(self, core: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        block = max(_LEAST_BLOCK, 2 * count)
        return self.svd(core) if 3 * block > core.shape[2] else leading_svd(core, count, block)

    def _spectrum(self, s: Tensor, left_root: Tensor, right_root: Tensor, count: int) -> Tensor:
        return components.spectrum(s, left_root, right_root, count, NULL)

    def _normalise(self, found: ProductSVD, left: Ragged, scale: Tensor) -> None:
        components.normalise(*found, scale, ragged.project(chirp(left), left))


BACKEND: Backend = _Fused("triton", ragged)
