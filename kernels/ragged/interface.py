"""The ragged operations that LoRA work is built from, whichever back end runs them.

A result for one matrix does not depend on the others in its batch: not by a bit, or with plain
torch on CUDA only by rounding. Small matrices come and go as float32 tensors of shape
(batch, rows, columns) on the batch's device.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..svd.reference import Factors
from . import Ragged, Sizes

# A component under this share of its product's size is rounding noise of the float32 factors.
NULL = 5e-7


class ProductSVD(NamedTuple):
    """left · scale · rightᵀ = U · diag(s) · Vᵀ with U = left @ to_u and V = right @ to_v.

    Null components have s = 0 and zero columns. Column j of U and V is accurate to about
    1e-7 · s[0] / s[j], or to 1e-5 on a CPU and where only the first are sought. Signs follow from
    the product alone, not from how it was factored. With `keep`, all three are narrower.
    """

    s: Tensor  # (batch, width), descending; NaN for a product with a non-finite entry
    to_u: Tensor  # (batch, width, width)
    to_v: Tensor
    # (batch,): the norm that the product would have if its terms did not cancel. The errors of
    # float32 are a share of this, so a product that is much smaller has few true digits.
    size: Tensor


class ProductValues(NamedTuple):
    """The product is Q · left_rootᵀ · right_root · Pᵀ, for some orthonormal Q and P."""

    s: Tensor
    left_root: Tensor  # (batch, width, at least width), the scale included
    right_root: Tensor
    size: Tensor  # as in `ProductSVD`


@dataclass(frozen=True)
class Backend(ABC):
    """The operations, and the steps of them that each back end supplies."""

    name: str  # "triton" or "torch"
    pads_like: "Backend | None" = None  # Set where this back end takes over steps from another.

    def bucket(self, width: int) -> int:
        """The `Ragged.width` for a matrix this wide. Matrices of one bucket make one batch."""
        return (self.pads_like or self)._bucket(max(1, width))

    @abstractmethod
    def cross(self, x: Ragged, y: Ragged) -> Tensor:
        """X[i]ᵀ Y[i], as (batch, x.width, y.width)."""

    def rounding_crosses(self, x: Ragged, rounded: Ragged) -> tuple[Tensor, Tensor]:
        """EᵀX and EᵀE for E = rounded − X, where a float32 result X was rounded to the nearest."""
        errors = x.over(rounded.buffer.float().sub_(x.buffer))
        return self.cross(errors, x), self.cross(errors, errors)

    def multiply(
        self,
        x: Ragged,
        maps: Tensor,
        widths: Sequence[int] | Sizes | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> Ragged:
        """X[i] @ maps[i, :, :widths[i]], stored as `x` is, transposed or not."""
        kept = np.full(len(x), maps.shape[2]) if widths is None else np.asarray(widths, np.int64)
        out = x.like(kept, maps.shape[2], dtype)
        self._multiply(x, maps, out)
        return out

    def join(self, parts: Sequence[Ragged], width: int) -> Ragged:
        """[X[i] Y[i] …] side by side with no padding between. All are stored the same way."""
        dtypes = {part.dtype for part in parts}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        out = parts[0].like(np.sum([part.widths for part in parts], axis=0), width, dtype)
        self._join(parts, out)
        return out

    def side_by_side(self, parts: Sequence[Ragged], width: int) -> Ragged:
        """`join` for `product_svd` and `multiply` alone, which may then need no copy."""
        return self.join(parts, width)

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """a[i] @ b[i] in full float32, whatever the TF32 switch says. Any strides."""

    def svd(self, a: Tensor) -> Factors:
        """Thin (U, S, Vh) of small matrices; U and Vh are orthonormal whatever the rank."""
        if a.shape[1] < a.shape[2]:
            v, s, uh = self._tall_svd(a.mT)
            return uh.mT, s, v.mT
        return self._tall_svd(a)

    def svdvals(self, a: Tensor) -> Tensor:
        return self._tall_svdvals(a.mT if a.shape[1] < a.shape[2] else a)

    def product_svdvals(self, left: Ragged, right: Ragged, scale: Tensor) -> ProductValues:
        """The `s` of `product_svd`, in one pass over the factors."""
        core, left_root, right_root = self._core(left, right, scale)
        s, size = self._spectrum(self.svdvals(core), left_root, right_root, left.width)
        return ProductValues(s, left_root, right_root, size)

    def product_svd(
        self, left: Ragged, right: Ragged, scale: Tensor, keep: int | None = None
    ) -> ProductSVD:
        """The SVD of left[i] · diag(scale[i]) · right[i]ᵀ, which is never formed.

        `scale` is (batch, 1) or (batch, width), of either sign. With `keep`, the components stop
        at its bucket, and one more column of `s` is the norm of all the others.
        """
        core, left_root, right_root = self._core(left, right, scale)
        count = min(left.width, self.bucket(keep or left.width))
        p, s, qh = self._first_components(core, count)
        s, size = self._spectrum(s, left_root, right_root, count)
        # U = ΔW·V/s and V = ΔWᵀ·U/s, so neither root is ever inverted.
        to_u = self.matmul(right_root, qh[:, :count].mT)
        found = ProductSVD(s, to_u, self.matmul(left_root, p[:, :, :count]), size)
        self._normalise(found, left, scale)
        return found

    def _core(self, left: Ragged, right: Ragged, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        left_root, right_root = self._roots(left, right)
        left_root.mul_(scale[:, :, None])
        return self.matmul(left_root.mT, right_root), left_root, right_root

    @abstractmethod
    def _bucket(self, width: int) -> int: ...

    @abstractmethod
    def _multiply(self, x: Ragged, maps: Tensor, out: Ragged) -> None: ...

    @abstractmethod
    def _join(self, parts: Sequence[Ragged], out: Ragged) -> None: ...

    @abstractmethod
    def _tall_svd(self, a: Tensor) -> Factors: ...

    @abstractmethod
    def _tall_svdvals(self, a: Tensor) -> Tensor: ...

    @abstractmethod
    def _roots(self, left: Ragged, right: Ragged) -> Sequence[Tensor]:
        """For each side, F with F Fᵀ = XᵀX. So X = Q Fᵀ for an orthonormal Q, and F's rows are as
        long as X's columns."""

    @abstractmethod
    def _first_components(self, core: Tensor, count: int) -> Factors:
        """An SVD that is true for `count` components. The squares of `s` add up to the core's."""

    @abstractmethod
    def _spectrum(
        self, s: Tensor, left_root: Tensor, right_root: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """`count` values, 0 from the first null one on, then the norm of any others; and `size`."""

    @abstractmethod
    def _normalise(self, found: ProductSVD, left: Ragged, scale: Tensor) -> None:
        """Scale `to_u`, divide both maps by s, and point each column of U towards the `chirp`."""


def chirp(x: Ragged) -> Tensor:
    """A fixed vector, longer than any column, that resembles no direction a layer would learn."""
    return _chirp(8 << (int(x.heights.max()) // 8).bit_length(), x.dtype, x.device)


@lru_cache(maxsize=8)
def _chirp(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    squares = torch.arange(1, length + 1, dtype=torch.float64, device="cpu").square()
    return (64 * squares.sin()).round().to(dtype).to(device)  # exact in any dtype
