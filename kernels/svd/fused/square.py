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
from .registers import warps_for

_ALIGNMENT = workspace.ALIGNMENT.value
# For each size of a corner that fits in registers, the fastest CHUNK, GROUPS and STAGE on an H100.
_IN_REGISTERS = {32: (16, 8, 16), 64: (16, 8, 16), 96: (32, 8, 32), 128: (32, 16, 32)}
_IN_REGISTERS |= dict.fromkeys((160, 192), (64, 16, 16))  # only in float32
_MOST_REFLECTED_IN_TURN = 64  # entries of a vector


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
    block_m: int | None  # the caller's limit on the rows of a tile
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
        # The levels of `divide` write two pairs of matrices in turn. This is the first of the pair
        # that is free at the end.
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
        if not self.problem.count:
            return
        self._vectors(works)
        if self.size <= _MOST_REFLECTED_IN_TURN:
            self._reflect_in_turn(works, u, vh)
        else:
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
        """Each goes down to the next power of two, or to the first corner that registers hold."""
        most = 192 if self.problem.dtype == torch.float32 else 128
        launches, corner = [], self.size
        while corner:
            stop = power_of_two(corner) // 2 if corner > _ALIGNMENT else 0
            if corner > most:
                stop = max(stop, most)
            launches.append((self._stream if corner > most else self._reduce)(corner, stop))
            corner = stop
        return launches

    def _reduce(self, corner: int, stop: int) -> Launch:
        chunk, groups, stage = _IN_REGISTERS[corner]
        steps = {"CORNER": corner, "STOP": stop, "STAGE": stage}
        shape = {"N": power_of_two(corner), "CHUNK": chunk, "GROUPS": groups}
        warps = warps_for(chunk, groups, self.problem.dtype)
        return self._launch(bidiagonal.reduce_kernel, **steps, **shape, num_warps=warps)

    def _stream(self, corner: int, stop: int) -> Launch:
        card, dtype, side = self.problem.card, self.problem.dtype, power_of_two(corner)
        # The rows of a large corner wait in shared memory, and those of a small one in registers.
        stages = 3 if side > 256 and card.shared_kilobytes >= 160 else 1
        chunk, rows = 512 // dtype.itemsize, max(8, 32768 // (side * dtype.itemsize))
        shape = {"stop": stop, "N": side, "CHUNK": chunk, "ROWS": rows}
        tiling = Tiling(chunk, 64, 16, card.precision(dtype), 8, stages)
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
    def _reflect_in_turn(self) -> Launch:
        groups, settings = 1024 // self.size, {"count": self.problem.count, "spare": self._spare}
        warps = warps_for(16, groups, self.problem.dtype)
        shape = {"N": self.size, "GROUPS": groups, "num_warps": warps}
        return self._launch(reflections.reflect_in_turn_kernel, 2, **settings, **shape)

    @cached_property
    def _triangles(self) -> Launch:
        """The T of each block of reflections."""
        settings = {"spare": self._spare, "PRECISION": self._precision, "num_warps": 1}
        return self._launch(reflections.triangle_kernel, 2 * self.size // _ALIGNMENT, **settings)

    @cached_property
    def _reflect(self) -> Launch:
        # The tile does not follow `count`: the first vectors have the same bits for any count.
        count, rows, stages = self.problem.count, 64, 2
        if self._precision == "fp16x3":
            rows, stages = (128, 2) if self._padded == 128 else (64, 3)
        tiling = Tiling(rows, _ALIGNMENT, _ALIGNMENT, self._precision, 4, stages)
        settings = {"count": count, "spare": self._spare, "TILING": tiling}
        return self._launch(reflections.reflect_kernel, 2 * ceil_div(count, rows), **settings)
