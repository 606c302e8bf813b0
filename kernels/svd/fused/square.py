"""The launches for the SVD of square matrices: `bidiagonal`, `divide`, and then `reflections`.

Every step is an orthogonal transformation, so the cost and the accuracy are the same at any
condition or rank. No setting depends on the batch, and so no bit of a result does.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...runtime.cards import Card
from ...runtime.launch import Launch, ceil_div, power_of_two
from ...runtime.layout import Layout
from ...runtime.tiles import Tiling
from . import bidiagonal, divide, reflections, workspace

_ALIGNMENT = workspace.ALIGNMENT.value
_MOST_IN_REGISTERS = 128  # rows


@dataclass(frozen=True)
class Problem:
    """All that the launches for a batch of m × n matrices depend on."""

    batch: int
    m: int
    n: int
    layout: Layout
    dtype: torch.dtype
    device: torch.device
    card: Card
    count: int  # the pairs of vectors that are wanted
    batch_invariant: bool  # Without it, the batch's size may change a result's last bits.
    block_m: int | None
    only_span: bool = False  # No SVD is wanted, but roughly orthonormal columns in place of A's.


class Square:
    """For the n × n matrices of a problem, or for the factors R of its tall ones."""

    needs_peaks = False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.size = ceil_div(problem.n, _ALIGNMENT) * _ALIGNMENT  # of a row in a workspace
        self._padded, self._levels = power_of_two(self.size), (problem.n - 1).bit_length()
        rows = workspace.ROWS.value + workspace.RECORDS.value * self.size
        self.entries = rows * self.size + (self._levels + 1) * divide.FIELDS.value * self._padded
        self.scratch_bytes = problem.batch * self.entries * problem.dtype.itemsize
        self._precision = problem.card.precision(problem.dtype, scaled=True)
        # The first of the two matrices that the last level of `divide` does not write.
        self._spare = workspace.VECTORS.value + 2 * (1 - self._levels % 2)

    def __call__(
        self, a: Tensor, u: Tensor, s: Tensor, vh: Tensor, peaks: Tensor, scratch: Tensor
    ) -> None:
        works = scratch.view(a.dtype)
        self._prepare(a, works)
        self.decompose(works, u, s, vh)

    def decompose(self, works: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> None:
        """From workspaces that hold the matrices."""
        for reduction in self._reductions:
            reduction(works)
        self._values(works, s)
        if self.problem.count:
            self._vectors(works)
            self._triangles(works)
            self._reflect(works, u, vh)

    def _launch(self, kernel: Any, programs: int = 1, **settings: Any) -> Launch:
        """With this many programs for each matrix."""
        sizes = {"work_stride": self.entries, "n": self.problem.n}
        return Launch(kernel, self.problem.batch * programs, **sizes, **settings)

    @cached_property
    def _prepare(self) -> Launch:
        layout = self.problem.layout._asdict()
        return self._launch(workspace.prepare_kernel, **layout, TILE=64, num_warps=4)

    @cached_property
    def _reductions(self) -> list[Launch]:
        corners = [self._padded >> k for k in range((self._padded // _ALIGNMENT).bit_length())]
        return [(self._reduce if x <= _MOST_IN_REGISTERS else self._stream)(x) for x in corners]

    def _reduce(self, corner: int) -> Launch:
        words, stop = self.problem.dtype.itemsize // 4, corner // 2 if corner > _ALIGNMENT else 0
        warps = corner // 32 * words
        shape = {"N": corner, "CHUNK": 32 // words, "GROUPS": 4 * warps, "num_warps": warps}
        return self._launch(bidiagonal.reduce_kernel, stop=stop, **shape)

    def _stream(self, corner: int) -> Launch:
        card, dtype = self.problem.card, self.problem.dtype
        # The rows of a large corner wait in shared memory, and those of a small one in registers.
        stages = 3 if corner > 256 and card.shared_kilobytes >= 160 else 1
        words, entries = dtype.itemsize // 4, 8192 if corner > 256 else 4096
        shape = {"N": corner, "CHUNK": 128 // words, "ROWS": max(8, entries // (corner * words))}
        tiling = Tiling(128 // words, 64, 16, card.precision(dtype), 8, stages)
        return self._launch(bidiagonal.stream_kernel, **shape, TILING=tiling)

    @cached_property
    def _values(self) -> Launch:
        block = min(self._padded, 512)
        shape = {"N": self._padded, "BLOCK": block, "num_warps": block // 32}
        return self._launch(divide.values_kernel, levels=self._levels, **shape)

    @cached_property
    def _vectors(self) -> Launch:
        tile = power_of_two(self._padded // 4, 16, 64 if self._precision == "fp16x3" else 32)
        tiling = Tiling(tile, tile, tile, self._precision, tile // 16, 1)
        shape = {"N": self._padded, "TILING": tiling}
        programs = 2 * ceil_div(self.size, tile)
        return self._launch(divide.vectors_kernel, programs, levels=self._levels, **shape)

    @cached_property
    def _triangles(self) -> Launch:
        settings = {"spare": self._spare, "PRECISION": self._precision, "num_warps": 1}
        return self._launch(reflections.triangle_kernel, 2 * self.size // _ALIGNMENT, **settings)

    @cached_property
    def _reflect(self) -> Launch:
        # The tile does not follow `count`: the first vectors have the same bits for any count.
        count, rows, stages = self.problem.count, min(self._padded, 64), 2
        if self._precision == "fp16x3" and self._padded >= 128:
            rows, stages = (128, 2) if self._padded == 128 else (64, 3)
        tiling = Tiling(rows, _ALIGNMENT, _ALIGNMENT, self._precision, min(rows // 16, 4), stages)
        settings = {"count": count, "spare": self._spare, "TILING": tiling}
        return self._launch(reflections.reflect_kernel, 2 * ceil_div(count, rows), **settings)
