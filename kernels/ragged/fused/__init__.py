"""`Backend` on Triton: each operation is one launch, or a few, for all the matrices of a batch."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ...matmul.fused import matmul
from ...runtime.launch import compiled_together
from ...svd.fused import batch_invariant_svd
from ...svd.reference import Factors
from .. import Ragged
from ..interface import Backend, ProductSVD, ProductValues
from . import components, products, roots
from .leading import leading_svd
from .table import SideBySide

# A narrower block converges too slowly, and a core under three blocks wide is quicker done whole.
_LEAST_BLOCK = 64


class TritonBackend(Backend):
    _bucket = staticmethod(products.bucket)
    cross = staticmethod(products.cross)
    matmul = staticmethod(matmul)
    _multiply = staticmethod(products.multiply)
    _join = staticmethod(products.join)
    _tall_svd = staticmethod(batch_invariant_svd)
    _roots = staticmethod(roots.roots)
    _spectrum = staticmethod(components.spectrum)
    _normalise = staticmethod(components.normalise)

    def rounding_crosses(self, x: Ragged, rounded: Ragged) -> tuple[Tensor, Tensor]:
        if rounded.dtype.itemsize == 2:
            return products.rounding_crosses(x, rounded.dtype)
        return super().rounding_crosses(x, rounded)

    def side_by_side(self, parts: Sequence[Ragged], width: int) -> Ragged:
        return (SideBySide if SideBySide.takes(parts, width) else self.join)(parts, width)

    def product_svdvals(self, left: Ragged, right: Ragged, scale: Tensor) -> ProductValues:
        return compiled_together(partial(super().product_svdvals, left, right, scale))

    def product_svd(
        self, left: Ragged, right: Ragged, scale: Tensor, keep: int | None = None
    ) -> ProductSVD:
        return compiled_together(partial(super().product_svd, left, right, scale, keep))

    def _tall_svdvals(self, a: Tensor) -> Tensor:
        return batch_invariant_svd(a, "values")[1]

    def _first_components(self, core: Tensor, count: int) -> Factors:
        block = max(_LEAST_BLOCK, 2 * count)
        return self.svd(core) if 3 * block > core.shape[2] else leading_svd(core, count, block)
