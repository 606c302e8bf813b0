"""`Backend` in plain torch: one matrix at a time, so that no result depends on the batch.

On a CPU, batching would gain little; CUDA has `stacked` instead. On any device the small matrices
are decomposed on the CPU, where that takes a fraction of the time.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..runtime.precision import has_plain_float32, precise, with_float64
from ..svd.reference import Factors
from . import Ragged
from .interface import NULL, Backend, ProductSVD, chirp
from .reference_roots import root

# A CPU multiplies by this many columns faster when they are padded to the next width.
_SLOW_WIDTHS = range(5, 16)


class TorchBackend(Backend):
    def _bucket(self, width: int) -> int:
        return width

    def cross(self, x: Ragged, y: Ragged) -> Tensor:
        product = _product_on(x.device)
        out = torch.zeros(len(x), x.width, y.width, dtype=torch.float32, device=x.device)
        for slot, a, b in zip(out, x.tall(), y.tall(), strict=True):
            slot[: a.shape[1], : b.shape[1]] = product(a.T, b)
        return out

    def rounding_crosses(self, x: Ragged, rounded: Ragged) -> tuple[Tensor, Tensor]:
        if not has_plain_float32(x.device):
            return super().rounding_crosses(x, rounded)
        # One matrix at a time stays in the cache, and reuses the memory of the one before.
        out = torch.zeros(2, len(x), x.width, x.width, dtype=torch.float32, device=x.device)
        for with_x, with_itself, a, b in zip(*out, x.tall(), rounded.tall(), strict=True):
            error, n = b.to(torch.float32, copy=True).sub_(a), a.shape[1]
            with_x[:n, :n] = _plain_product(error.T, a)
            with_itself[:n, :n] = torch.mm(error.T, error)
        return out[0], out[1]

    def _multiply(self, x: Ragged, maps: Tensor, out: Ragged) -> None:
        product = _product_on(x.device)
        direct = has_plain_float32(x.device) and out.dtype == torch.float32
        sizes = zip(x.widths.tolist(), out.widths.tolist(), strict=True)
        for a, right, slot, (depth, kept) in zip(x.tensors, maps, out.tensors, sizes, strict=True):
            b = right[:depth, :kept]
            if not x.transposed and kept in _SLOW_WIDTHS:
                slot.copy_(product(a, pad(b, (0, _SLOW_WIDTHS.stop - kept)))[:, :kept])
                continue
            a, b = (b.T.clone(), a) if x.transposed else (a, b)
            if direct:
                _plain_product(a, b, slot)
            else:
                slot.copy_(product(a, b))

    def _join(self, parts: Sequence[Ragged], out: Ragged) -> None:
        for slot, *pieces in zip(out.tensors, *(part.tensors for part in parts), strict=True):
            torch.cat([x.to(out.dtype) for x in pieces], 0 if out.transposed else 1, out=slot)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        product, pairs = _product_on(torch.device("cpu")), zip(a.cpu(), b.cpu(), strict=True)
        return torch.stack([product(x.clone(), y) for x, y in pairs]).to(a.device)

    def _tall_svd(self, a: Tensor) -> Factors:
        return self._first_components(a, a.shape[2])

    def _first_components(self, core: Tensor, count: int) -> Factors:
        matrices, poison = _tamed(core)
        u, squares, v = (x.flip(-1) for x in self._ascending(matrices, count))
        s = squares.clamp_min(0).sqrt()
        weak = s[:, count - 1] <= 1e-4 * s[:, 0]
        u /= s[:, None, :count].masked_fill(weak[:, None, None], 1)
        for i in weak.nonzero()[:, 0].tolist():  # QR mends short columns, and fills a null space
            q, r = torch.linalg.qr(u[i])
            u[i] = q * torch.where(r.diagonal() < 0, -1, 1)
        u, s, vh = (x.float().add_(poison).to(core.device) for x in (u, s[:, None], v.mT))
        return u, s[:, 0], vh

    def _ascending(self, batch: Tensor, count: int) -> Sequence[Tensor]:
        """A V, S² and V in float64, with the `count` strongest vectors, which come last."""
        found = []
        for a in _widened(batch):
            squares, v = torch.linalg.eigh(torch.mm(a.T, a))
            found.append((torch.mm(a, v[:, -count:]), squares, v[:, -count:]))
        return [torch.stack(part) for part in zip(*found, strict=True)]

    def _tall_svdvals(self, a: Tensor) -> Tensor:
        matrices, poison = _tamed(a)
        squares = torch.stack([torch.linalg.eigvalsh(torch.mm(x.T, x)) for x in _widened(matrices)])
        return squares.flip(1).clamp_min(0).sqrt().float().add_(poison[:, 0]).to(a.device)

    def _roots(self, left: Ragged, right: Ragged) -> Sequence[Tensor]:
        return root(left), root(right)

    def _spectrum(
        self, s: Tensor, left_root: Tensor, right_root: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        terms = _lengths(left_root) * _lengths(right_root)
        size = _lengths(terms).to(s)
        s = s.masked_fill(s <= NULL * size[:, None], 0)
        if count < s.shape[1]:
            s = torch.cat([s[:, :count], _lengths(s[:, None, count:]).to(s)], 1)
        return s, size

    def _normalise(self, found: ProductSVD, left: Ragged, scale: Tensor) -> None:
        s, to_u, to_v, _ = found
        probe = Ragged.prefixes(chirp(left), left.heights)
        signs = self.matmul(self.cross(probe, left), to_u.mul_(scale[:, :, None]))
        factors = s[:, None, : to_u.shape[2]].reciprocal().nan_to_num_(0, 0).copysign_(signs)
        to_u.mul_(factors)
        to_v.mul_(factors)


def _plain_product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    b = b.to(torch.float32, copy=True)  # a copy is aligned in any batch
    return torch.mm(a.float(), b, out=out)


def _guarded_product(a: Tensor, b: Tensor) -> Tensor:
    return (precise(a) @ precise(b)).float()


def _product_on(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    return _plain_product if has_plain_float32(device) else _guarded_product


def _tamed(batch: Tensor) -> tuple[Tensor, Tensor]:
    """The batch on the CPU and finite, and a term that turns the result of a matrix that was not
    finite into NaN."""
    batch = batch.cpu()
    return batch.nan_to_num(0, 0, 0), (0 * batch).sum((1, 2), keepdim=True)


def _widened(batch: Tensor) -> Iterator[Tensor]:
    """Each matrix in float64, in which its Gram matrix keeps float32's accuracy."""
    return (a.to(torch.float64, copy=True) for a in batch)


def _lengths(rows: Tensor) -> Tensor:
    # In float64: the order of summation varies with the batch, and is lost in rounding.
    return torch.linalg.vector_norm(with_float64(rows), dim=-1, dtype=torch.float64)
