"""`Backend` for matrices of a few columns on a CPU, where a call costs more than its arithmetic.

Neighbours of one shape go to NumPy as one stack. It still takes them one at a time, so no result
depends on the batch.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from . import Ragged, runs
from .reference import TorchBackend
from .reference_roots import precise_roots

MOST_WIDTH = 8
_MOST_VALUES = 2**16  # of a stack, which should stay in the cache


class NarrowBackend(TorchBackend):
    @np.errstate(all="ignore")
    def cross(self, x: Ragged, y: Ragged) -> Tensor:
        out = np.zeros((len(x), x.width, y.width), np.float32)
        for run in runs(x, y, most=_MOST_VALUES):
            a, b = _tall(x, run), _tall(y, run)
            out[run, : a.shape[2], : b.shape[2]] = a.swapaxes(1, 2) @ b
        return torch.from_numpy(out)

    @np.errstate(all="ignore")
    def _multiply(self, x: Ragged, maps: Tensor, out: Ragged) -> None:
        for run in runs(x, out, most=_MOST_VALUES):
            a = _tall(x, run)
            b = maps[run, : a.shape[2], : out.widths[run.start]].contiguous().numpy()
            stored = b.swapaxes(1, 2) @ a.swapaxes(1, 2) if x.transposed else a @ b
            out.stacked(run).copy_(torch.from_numpy(stored))

    @np.errstate(all="ignore")
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        left, right = (x.float().contiguous().numpy() for x in (a, b))
        return torch.from_numpy(left @ right)

    def _ascending(self, batch: Tensor, count: int) -> Sequence[Tensor]:
        a = batch.contiguous().numpy().astype(np.float64)
        squares, v = np.linalg.eigh(a.swapaxes(1, 2) @ a)
        v = v[:, :, -count:]
        return [torch.from_numpy(x) for x in (a @ v, squares, v)]

    @np.errstate(all="ignore")
    def _roots(self, left: Ragged, right: Ragged) -> Sequence[Tensor]:
        return [torch.from_numpy(_cholesky(_grams(x))).float() for x in (left, right)]


def _tall(x: Ragged, run: slice) -> np.ndarray:
    """(matrices, height, width), in float32."""
    stack = torch.stack(x.tensors[run]).float().numpy()
    return stack.swapaxes(1, 2) if x.transposed else stack


def _grams(x: Ragged) -> np.ndarray:
    grams = np.zeros((len(x), x.width, x.width))
    for run in runs(x, most=_MOST_VALUES):
        a = _tall(x, run).astype(np.float64)
        grams[run, : a.shape[2], : a.shape[2]] = a.swapaxes(1, 2) @ a
    return grams


def _cholesky(grams: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.cholesky(grams)
    except np.linalg.LinAlgError:  # at least one is singular
        if len(grams) == 1:
            return precise_roots(torch.from_numpy(grams)).numpy()
        return np.concatenate([_cholesky(gram[None]) for gram in grams])
