"""Which kernels make the passes of `steps` for a shape, and with what settings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Literal, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...runtime.cards import Card
from ...runtime.launch import Launch, ceil_div, compiled_together, power_of_two
from ...runtime.layout import Layout
from ...runtime.replay import Replayed
from ...runtime.tiles import Storage, Tiling
from . import direct, kernels
from .cholesky import Solver, cholesky_solver, scratch_size
from .gram import gram_tiling
from .jacobi import jacobi_solver
from .steps import PEAK, REFINE, REPAIR, SOLVE, workspace_size

_MOST_SCRATCH = 1 << 29  # elements of one workspace tensor; a larger batch goes in parts
_MOST_WHOLE = 32  # columns; past that, each step wants its own number of warps
_DIRECT_WIDTHS = range(17, 129)
_MOST_TILE_BYTES = 256  # of one column of a row tile, which must fit any card's shared memory
_LEAST_SPAN = 512  # rows
_MOST_SPAN = 8192  # rows that one float32 sum may run over and stay accurate

# With "values", U is meaningless. With "span", U takes the place of A, and spans its columns.
Wanted = Literal["everything", "values", "span"]
Run = Callable[[Tensor, Tensor, Tensor, Tensor], None]  # given A, it writes U, S and Vh


class _Pass(NamedTuple):
    step: int
    gram: Launch
    cholesky: Launch
    jacobi: Launch
    rewrite: Launch


@dataclass(frozen=True)
class Plan:
    """The launches for one shape."""

    batch: int
    m: int
    n: int
    layout: Layout
    dtype: torch.dtype
    device: torch.device
    card: Card
    wanted: Wanted
    batch_invariant: bool
    block_m: int | None

    @cached_property
    def size(self) -> int:
        return ceil_div(self.n, 16) * 16

    @cached_property
    def rows(self) -> int:
        most = _MOST_TILE_BYTES // self.dtype.itemsize
        return min(self.block_m or most, most)

    @cached_property
    def stages(self) -> int:
        """Of the loops that write U. Pipelining narrow loads costs more than it hides."""
        return 1 if self.layout.STORAGE.align == 1 else 3

    @cached_property
    def gram_dtype(self) -> torch.dtype:
        return torch.float64 if self.card.fast_float64 else self.dtype

    @cached_property
    def steps(self) -> list[int]:
        if self.wanted == "span":
            return [REPAIR.value]
        refines = self.gram_dtype == self.dtype
        repairs = (4 if refines else 2) if self.wanted == "everything" else 0
        return [
            SOLVE.value,
            *[REFINE.value] * refines,
            *range(REPAIR.value, REPAIR.value + repairs),
        ]

    @cached_property
    def splits(self) -> int:
        """Into how many parts the rows go, so that a few tall matrices still fill the card."""
        if self.batch_invariant:
            return ceil_div(self.m, 4 * _LEAST_SPAN)
        wanted = ceil_div(2 * self.card.processors, self.batch * ceil_div(self.n, 64) ** 2)
        return max(ceil_div(self.m, _MOST_SPAN), min(wanted, self.m // _LEAST_SPAN))

    @cached_property
    def summands(self) -> int:
        """The parts that one program adds up; where it would be slow at that, torch does."""
        return self.splits if self.splits * self.size**2 <= 1 << 16 else 1

    @cached_property
    def tries_direct(self) -> bool:
        """Where it may pay: a matrix that is nearly square is seldom well conditioned."""
        fits = self.n in _DIRECT_WIDTHS and self.m >= 3 * self.n and self.dtype == torch.float32
        return fits and self.wanted != "span" and not self.batch_invariant

    @cached_property
    def run(self) -> Run:
        if self.batch > (most := _MOST_SCRATCH // workspace_size(self.size)):
            return self._in_parts(most)
        short = self.splits == 1 or self.m * self.size <= 1 << 16
        # With many rows to stream, steps that each have their own warps repay their launches.
        heavy = self.n > 16 and self.m > 128 and self.batch * self.m > 1 << 18
        staged = heavy and self.card.tensor_cores and not self.batch_invariant
        whole = self.n <= _MOST_WHOLE and short and not staged and self.wanted != "span"
        return self._whole() if whole else self._staged()

    def _in_parts(self, most: int) -> Run:
        plans = {count: replace(self, batch=count) for count in (most, self.batch % most)}

        def run(*tensors: Tensor) -> None:
            for part in zip(*(x.split(most) for x in tensors), strict=True):
                plans[len(part[0])].run(*part)

        return run

    def _whole(self) -> Run:
        programs = min(self.batch, 16 * self.card.processors)
        warps, tile = self.size // 16, power_of_two(self.n, 4)
        rows, precision = self.rows * self.size // tile, self.card.precision
        launch = Launch(
            kernels.whole_kernel,
            programs,
            batch=self.batch,
            m=self.m,
            n=self.n,
            passes=self.steps[-1] + 1,
            **self.layout._asdict(),
            SOLVER=Solver(self.size, self.size, warps, slots=1, lanes=self.size // 2),
            GRAM=tl.float64 if self.gram_dtype == torch.float64 else tl.float32,
            GRAM_TILING=Tiling(tile, tile, rows, precision(self.gram_dtype), one_tile=True),
            TILING=Tiling(rows, tile, tile, precision(self.dtype), warps, self.stages, True),
        )
        scratch = 5 * programs * workspace_size(self.size)
        return lambda a, u, s, vh: launch(a, u, s, vh, a.new_empty(scratch))

    def _staged(self) -> Run:
        batch, size = self.batch, self.size
        makers = (self._gram, self._cholesky, self._jacobi, self._rewrite)
        passes = [_Pass(step, *(make(step) for make in makers)) for step in self.steps]
        shortcut = self._direct() if self.tries_direct else None

        def launches(a: Tensor, u: Tensor, s: Tensor, vh: Tensor, *own: Tensor) -> None:
            works, parts, scratch = own
            for step, gram, cholesky, jacobi, rewrite in passes:
                gram(a if step == SOLVE.value else u, parts, works)
                summed = parts if self.summands == self.splits else parts.sum(1)
                if shortcut and step == SOLVE.value:
                    shortcut(summed, works, s, vh)
                cholesky(summed, scratch, works)
                if step < REPAIR.value:
                    jacobi(works, s, vh)
                if step >= REPAIR.value or step != self.steps[-1]:
                    rewrite(a if step < REPAIR.value else u, u, works)

        def launch_all(*tensors: Tensor) -> None:
            compiled_together(partial(launches, *tensors))

        # A LoRA's cores are seldom in the same place twice, and torch's sum takes memory.
        repeats = not self.batch_invariant and self.summands == self.splits
        start = Replayed(launch_all) if repeats else launch_all

        def run(a: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> None:
            works = a.new_empty(batch, workspace_size(size))
            parts = a.new_empty(batch, self.splits, size, size, dtype=self.gram_dtype)
            scratch = parts.new_empty(batch, scratch_size(size))
            if self.wanted == "span":
                works[:, REPAIR.value - 16] = 1
            elif self.gram_dtype == self.dtype:
                torch.linalg.vector_norm(a, torch.inf, (1, 2), out=works[:, PEAK.value - 16])
            start(a, u, s, vh, works, parts, scratch)

        return run

    def _source(self, is_input: bool) -> dict[str, object]:
        """The arguments that say where a kernel reads: in A, or in U."""
        of_u = Layout(self.m * self.n, self.n, Storage(False, self.layout.STORAGE.align))
        layout = self.layout if is_input else of_u
        return {"m": self.m, "n": self.n, "SIZE": self.size, **layout._asdict()}

    def _gram(self, step: int) -> Launch:
        storage = self.layout.STORAGE
        tiles, tiling = gram_tiling(self.size, self.dtype, storage, self.card, self.gram_dtype)
        return Launch(
            kernels.gram_kernel,
            self.batch * self.splits * tiles,
            **self._source(step == SOLVE.value),
            step=step,
            splits=self.splits,
            span=ceil_div(self.m, self.splits * tiling.depth) * tiling.depth,
            TILING=tiling,
        )

    def _direct(self) -> Run:
        """Given the Gram matrices and the workspaces, it writes S and Vh where it can."""
        batch, padded, sizes = self.batch, power_of_two(self.size), {"n": self.n, "SIZE": self.size}
        warps = max(1, padded**2 // 2048)  # so that a thread has 64 entries
        settings = {"splits": self.summands, "N": padded, "WARPS": warps, "num_warps": warps}
        reduce = Launch(direct.reduce_kernel, batch, **sizes, **settings)
        programs = batch * ceil_div(self.n, 32)
        vectors = Launch(direct.vectors_kernel, programs, **sizes, N=padded, num_warps=1)
        tiling = Tiling(32, padded, 32, self.card.precision(self.dtype), max(2, padded // 32), 1)
        polish = Launch(direct.polish_kernel, batch, **sizes, TILING=tiling)

        def run(grams: Tensor, works: Tensor, s: Tensor, vh: Tensor) -> None:
            reduce(grams, works)
            vectors(works)
            polish(works, s, vh)

        return run

    def _tried(self, step: int) -> int:
        return int(self.tries_direct and step == SOLVE.value)

    def _cholesky(self, step: int) -> Launch:
        solver, sizes = cholesky_solver(self.size), {"n": self.n, "splits": self.summands}
        settings = {
            "step": step,
            "tried": self._tried(step),
            "SOLVER": solver,
            "num_warps": solver.warps,
        }
        return Launch(kernels.cholesky_kernel, self.batch, **sizes, **settings)

    def _jacobi(self, step: int) -> Launch:
        few = self.batch <= 2 * self.card.processors and not self.batch_invariant
        solver = jacobi_solver(self.size, self.dtype, few)
        return Launch(
            kernels.jacobi_kernel,
            self.batch,
            n=self.n,
            step=step,
            tried=self._tried(step),
            REFINES=self.gram_dtype == self.dtype,
            SOLVER=solver,
            num_warps=solver.warps,
            num_stages=1,
        )

    def _rewrite(self, step: int) -> Launch:
        # Float16 products take half the room and time, but need the columns scaled as U's are.
        precision = self.card.precision(self.dtype, self.n <= 128 and self.wanted != "span")
        tile = power_of_two(self.n, 16, 128 if precision == "fp16x3" else 64)
        aligned, stages = self.layout.STORAGE.align > 1, 1 if tile > 64 else self.stages
        roomy = self.card.shared_kilobytes >= 128 and not self.block_m
        taller = precision == "fp16x3" and tile == 64 and aligned and roomy
        rows = 2 * self.rows if taller else self.rows
        share = self.batch * self.m // (4 * self.card.processors)
        span = power_of_two(share, 256, 1024) if self.n <= tile else 2 * rows
        return Launch(
            kernels.rewrite_kernel,
            self.batch * ceil_div(self.m, span),
            **self._source(step < REPAIR.value),
            step=step,
            span=span,
            TILING=Tiling(rows, tile, min(tile, 32), precision, 4, stages, one_tile=self.n <= tile),
        )


cached_plan = lru_cache(maxsize=256)(Plan)
