"""The launches of `qr` for a batch of tall matrices, and their settings."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from ...runtime.launch import Launch, ceil_div, power_of_two
from ...runtime.tiles import Tiling
from . import qr, short, workspace
from .cholesky import PANEL, cholesky_warps, scratch_size
from .gram import gram_tiling, lower_tiles
from .square import Problem, Square

_LEAST_SPAN = 256  # rows of one part of a Gram matrix
_MOST_SPAN = 8192  # rows that one float32 sum may run over and stay accurate
_MOST_SUMMED = 1 << 15  # entries of a Gram matrix's parts, for one program to add them up
_QUICK, _PRECISE = qr.QUICK.value, qr.PRECISE.value


class Tall:
    """For matrices with more rows than columns. A `Square` finds R = P S Vᵀ for their factors R."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self._square = problem, Square(problem)
        n, dtype = problem.n, problem.dtype
        self._size = ceil_div(n, PANEL.value) * PANEL.value  # of a Gram matrix
        self._gram_dtype = torch.float64 if problem.card.fast_float64 else dtype
        # Without a wider dtype, A is scaled by its largest entry, to keep its squares in range.
        self.needs_peaks = self._gram_dtype == dtype
        self._takes_short = n <= qr.MOST_UNSCALED.value
        self._work_stride = self._square.entries
        if self._takes_short or problem.only_span:  # These need only R and a spare matrix.
            self._work_stride = (workspace.ROWS.value + 2 * self._square.size) * self._square.size

        # Y can lie where U will, if the last product reads whole rows before it writes them.
        within_u = problem.count and n <= 64 and not problem.layout.STORAGE.transposed
        y = 0 if within_u or problem.only_span else problem.m * n
        p, cholesky, grams = n * n, scratch_size(self._size), self._splits * self._size**2
        sizes = [x * dtype.itemsize for x in (y, p, self._work_stride)]
        sizes += [x * self._gram_dtype.itemsize for x in (cholesky, grams)]
        self._part_bytes = [ceil_div(problem.batch * x, 256) * 256 for x in sizes]
        self.scratch_bytes = sum(self._part_bytes)
        self._gram, self._factor = cache(self._new_gram), cache(self._new_factor)
        self._rewrite = cache(self._new_rewrite)

    def __call__(
        self, a: Tensor, u: Tensor, s: Tensor, vh: Tensor, peaks: Tensor, scratch: Tensor
    ) -> None:
        parts = scratch.split(self._part_bytes)
        y, p, works = (x.view(a.dtype) for x in parts[:3])
        scratches, grams = (x.view(self._gram_dtype) for x in parts[3:])
        y = y if len(y) else u
        shared = a, y, peaks, works, scratches

        self._gram(0)(*shared, grams)
        self._factor(0)(peaks, works, scratches, grams)
        if self._is_small:
            self._later_passes(*shared, grams)
        else:
            for step in range(1, self._rewrites + 1):
                self._rewrite(step)(*shared, y)
                if self.problem.only_span:
                    return
                self._gram(step)(*shared, grams)
                self._factor(step)(peaks, works, scratches, grams)

        if self._takes_short:  # It always writes Vh, for which the Gram matrices have room.
            r = works[workspace.ROWS.value * self._square.size :]
            self._short(r, p, s, vh if self.problem.count else grams.view(a.dtype))
        else:
            self._square.decompose(works, p, s, vh)
        if self.problem.count:
            self._map(p, s, works, scratches)
            for step in self._last_steps:
                self._rewrite(step)(*shared, u)

    @cached_property
    def _splits(self) -> int:
        """Into how many parts the rows go, for about seven programs on each processor."""
        problem = self.problem
        if problem.batch_invariant:
            return ceil_div(problem.m, 8 * _LEAST_SPAN)
        wanted = ceil_div(7 * problem.card.processors, problem.batch * self._gram_tiling[0])
        return max(ceil_div(problem.m, _MOST_SPAN), min(wanted, problem.m // _LEAST_SPAN))

    @cached_property
    def _summands(self) -> int:
        """The parts that the program which factors a Gram matrix adds up: all of the `_splits`, or
        one if they are so many that `add_parts_kernel` has done it."""
        return self._splits if (self._splits - 1) * self._size**2 <= _MOST_SUMMED else 1

    @cached_property
    def _is_small(self) -> bool:
        """Whether one program can make all passes after the first."""
        few_rows = self.problem.m * self._size <= 1 << 16
        return self._size <= 32 and few_rows and not self.problem.only_span

    @cached_property
    def _rewrites(self) -> int:
        """The most that any matrix needs, down to one of rank 1. Its noise gives that a condition
        of about 1 / eps, and a pass divides it by up to the root of `qr`'s MOST_GROWTH."""
        problem = self.problem
        usual = 1 if self._gram_dtype != problem.dtype else 5 if problem.dtype.itemsize == 4 else 7
        # With few more rows than columns, even the noise in a null space is badly conditioned.
        return usual + (problem.m < 2 * problem.n)

    @cached_property
    def _last_steps(self) -> tuple[int, ...]:
        """The ways to write U, of which each matrix takes one. Up to 16 columns, the product in
        float64 is as quick as the memory, so all take that."""
        if self._gram_dtype == self.problem.dtype:
            return (_QUICK,)
        return (_PRECISE, _QUICK) if self.problem.n > 16 else (_PRECISE,)

    @cached_property
    def _gram_tiling(self) -> tuple[int, Tiling]:
        problem, storage = self.problem, self.problem.layout.STORAGE
        size = self._size if problem.n > 8 else power_of_two(problem.n, 4)
        precision = problem.card.precision(self._gram_dtype, scaled=True)
        if size <= 32 and storage.align > 1:
            depth = min(8192 // size, 1024) // problem.dtype.itemsize
            tiling = Tiling(size, size, depth, precision, 1, 4)
        elif size <= 32:
            stages = 1 if self._gram_dtype == problem.dtype else 3
            tiling = Tiling(size, size, 512 // size, precision, 1, stages)
        elif precision == "fp16x3":
            tiling = Tiling(64, 64, 64, precision, 4, 3 if storage.align > 1 else 1)
        else:
            return gram_tiling(size, problem.dtype, storage, problem.card, self._gram_dtype)
        return lower_tiles(size, tiling)

    def _product_tiling(self, dtype: torch.dtype) -> Tiling:
        """Of the product that writes Y or U, in this dtype."""
        n, card = self.problem.n, self.problem.card
        precision = card.precision(dtype, scaled=True)
        aligned = self.problem.layout.STORAGE.align > 1
        tile = power_of_two(n, 4, 128 if precision == "fp16x3" else 64)
        rows = max(64, 1024 // tile) * 4 // self.problem.dtype.itemsize
        stages = 1 if tile == 128 or not aligned else 2 if tile == 64 else 3
        tiling = Tiling(rows, tile, 32, precision, 4, stages, n <= tile)
        if dtype != self.problem.dtype and tile >= 32:
            rows, warps = (2048 // tile, 2) if n <= tile else (rows, 4)
            tiling = tiling._replace(rows=rows, warps=warps, stages=3 if aligned else 1)
        if precision == "fp16x3" and n > tile:
            roomy = aligned and card.shared_kilobytes >= 160
            tiling = tiling._replace(rows=128, warps=8, stages=3 if roomy else 1)
        return tiling._replace(rows=min(tiling.rows, self.problem.block_m or tiling.rows))

    def _over_rows(self, kernel: Any, programs: int, **settings: Any) -> Launch:
        """A kernel that reads A or Y, with this many programs for each matrix."""
        problem = self.problem
        sizes = {"m": problem.m, "n": problem.n, "work_stride": self._work_stride}
        return Launch(
            kernel, problem.batch * programs, **sizes, **problem.layout._asdict(), **settings
        )

    def _new_gram(self, step: int) -> Launch:
        tiles, tiling = self._gram_tiling
        span = ceil_div(self.problem.m, self._splits * tiling.depth) * tiling.depth
        settings = {"step": step, "splits": self._splits, "span": span, "TILING": tiling}
        return self._over_rows(qr.gram_kernel, self._splits * tiles, **settings)

    def _new_factor(self, step: int) -> Callable[..., None]:
        problem, size = self.problem, self._size
        warps = cholesky_warps(size, self._gram_dtype)
        if size > 256 and problem.batch <= problem.card.processors and not problem.batch_invariant:
            warps *= 2  # Each matrix has a processor to itself.
        sizes = {"n": problem.n, "splits": self._splits}
        add_parts = Launch(qr.add_parts_kernel, problem.batch * size * size // 256, **sizes)
        sizes |= {"m": problem.m, "work_stride": self._work_stride, "summands": self._summands}
        shape = {"SIZE": size, "N": power_of_two(size), "WARPS": warps, "num_warps": warps}
        forced = int(problem.only_span)
        factor = Launch(qr.factor_kernel, problem.batch, step=step, forced=forced, **sizes, **shape)

        def launch(*tensors: Tensor) -> None:
            if self._summands < self._splits:
                add_parts(tensors[-1])
            factor(*tensors)

        return launch

    def _new_rewrite(self, step: int) -> Launch:
        problem, storage = self.problem, self.problem.layout.STORAGE
        tiling = self._product_tiling(problem.dtype if step == _QUICK else self._gram_dtype)
        share = problem.batch * problem.m // (4 * problem.card.processors)
        span = power_of_two(share, max(128, tiling.rows), 512)
        out = storage if step < _QUICK else storage._replace(transposed=False)
        settings = {"step": step, "span": span, "OUT": out, "TILING": tiling}
        return self._over_rows(qr.rewrite_kernel, ceil_div(problem.m, span), **settings)

    @cached_property
    def _later_passes(self) -> Launch:
        tiling = self._product_tiling(self._gram_dtype)
        warps = 2 if tiling.precision == "fp16x3" and self.problem.layout.STORAGE.align > 1 else 1
        rows = 512 * warps // tiling.columns
        tilings = {
            "GRAM_TILING": self._gram_tiling[1]._replace(depth=rows),
            "TILING": tiling._replace(rows=rows, warps=warps, stages=4),
        }
        return self._over_rows(qr.passes_kernel, 1, splits=self._splits, N=self._size, **tilings)

    @cached_property
    def _short(self) -> Launch:
        problem, strides = self.problem, (self._work_stride, self._square.size, 1)
        shape = torch.Size((problem.batch, problem.n, problem.n))
        return short.launch(shape, strides, problem.dtype, problem.device, of_r=True)

    @cached_property
    def _map(self) -> Launch:
        problem, tile = self.problem, min(self._size, 32) if self._size <= 128 else 64
        tiling = Tiling(tile, tile, 16, problem.card.precision(self._gram_dtype), tile // 16)
        settings = {"CHOOSES": len(self._last_steps) > 1, "TILING": tiling}
        programs = problem.batch * ceil_div(problem.n, tile) ** 2
        return Launch(
            qr.map_kernel, programs, n=problem.n, work_stride=self._work_stride, **settings
        )
