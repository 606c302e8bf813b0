"""`Backend` in plain torch for a GPU, where a call for each matrix would be most of the time.

Neighbours of one height are stacked, and each stack takes a few calls. Work that grows with the
height is in float32, since most cards run float64 at 1/64 of that speed. The GPU's libraries pick
their method by the size of a stack, so a result depends on its batch in its last digits.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ...runtime.precision import product_dtype
from ...svd.reference import Factors
from .. import Ragged, leading
from ..reference import TorchBackend
from . import cores
from .roots import orthonormalise, root
from .stacking import blocked_cross, blocks, gather, scatter, stacks, tall_view

# Few widths, so that a file of many ranks makes few batches.
_BUCKETS = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512)


class StackedBackend(TorchBackend):
    def _bucket(self, width: int) -> int:
        return next((size for size in _BUCKETS if size >= width), width)

    def cross(self, x: Ragged, y: Ragged) -> Tensor:
        out = torch.zeros(len(x), x.width, y.width, dtype=torch.float32, device=x.device)
        for run in stacks(x, y):
            a = blocks(x, run, min(x.width, y.width))
            b = a if y is x else blocks(y, run, min(x.width, y.width))
            out[run, : a.shape[3], : b.shape[3]] = blocked_cross(a, b)
        return out

    def _multiply(self, x: Ragged, maps: Tensor, out: Ragged) -> None:
        dtype = product_dtype(x.device)
        for run in stacks(x, out):
            a = gather(x, run).to(dtype)
            b = maps[run, : a.shape[2], : int(out.widths[run].max())].to(dtype)
            product = torch.bmm(b.mT, a.mT).mT if x.transposed else torch.bmm(a, b)
            scatter(product, out, run)

    def _join(self, parts: Sequence[Ragged], out: Ragged) -> None:
        if any(part.widths.min() < part.widths.max() for part in parts):
            super()._join(parts, out)  # quicker than the tables that uneven stacks take
            return
        first = 0
        for part in parts:
            width = int(part.widths[0])
            for run in stacks(part):
                tall_view(out, run).narrow(2, first, width).copy_(gather(part, run))
            first += width

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        dtype = product_dtype(a.device)
        return torch.bmm(a.to(dtype), b.to(dtype)).float()

    def _tall_svd(self, a: Tensor) -> Factors:
        return cores.svd(a)

    def _tall_svdvals(self, a: Tensor) -> Tensor:
        return cores.first_components(a, 0)[1]

    def _roots(self, left: Ragged, right: Ragged) -> Sequence[Tensor]:
        return root(left), root(right)

    def _first_components(self, core: Tensor, count: int) -> Factors:
        return leading.first_components(self.leading_steps(), core, count)

    def leading_steps(self) -> leading.Steps:
        lengths = partial(torch.linalg.vector_norm, dim=-1, dtype=torch.float64)
        return leading.Steps(self, cores.first_components, self.matmul, orthonormalise, lengths, 3)
