"""`Backend` on Triton: each operation is one launch, or a few, for all the matrices of a batch."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ...matmul.fused import matmul
from ...runtime.launch import compiled_together
from ...svd.fused import batch_invariant_svd, orthonormalise
from ...svd.reference import Factors
from .. import Ragged, leading
from ..interface import Backend, ProductSVD, ProductValues
from . import components, products, roots
from .lengths import row_lengths
from .table import SideBySide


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
        return batch_invariant_svd(a, 0)[1]

    def _first_components(self, core: Tensor, count: int) -> Factors:
        return leading.first_components(self.leading_steps(), core, count)

    def leading_steps(self) -> leading.Steps:
        quick = partial(matmul, scaled=True)
        return leading.Steps(self, batch_invariant_svd, quick, orthonormalise, row_lengths, 4)
