"""The batched SVD on Triton: which kernels to launch for a shape, and how."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Literal

import torch
import triton.language as tl
from torch import Tensor

from . import narrow, small
from . import svd_kernels as kernels
from .card import Card, card_of
from .cholesky import cholesky_constants, scratch_size
from .launch import Launch, ceil_div, compiled_together, power_of_two
from .layout import Layout, followable
from .svd_steps import PEAK, REFINE, REPAIR, SOLVE, workspace_size
from .tiling import gram_tiling, jacobi_tiling

_MOST_SCRATCH = 1 << 29  # elements of one workspace tensor; a larger batch goes in parts
_MOST_WHOLE = 32  # columns; past that, each step wants its own number of warps
_MOST_TILE_BYTES = 256  # of one column of a row tile, which must fit any card's shared memory
_LEAST_SPAN = 512  # rows
_MOST_SPAN = 8192  # rows that one float32 sum may run over and stay accurate

Wanted = Literal["everything", "values", "basis"]
_Job = Wanted | Literal["span"]


@dataclass(frozen=True)
class _Plan:
    """The launches for one shape."""

    batch: int
    m: int
    n: int
    layout: Layout
    dtype: torch.dtype
    device: torch.device
    card: Card
    wanted: _Job
    same_in_any_batch: bool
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
        return 1 if self.layout.ALIGN == 1 else 3

    @cached_property
    def gram_dtype(self) -> torch.dtype:
        return torch.float64 if self.card.fast_float64 else self.dtype

    @cached_property
    def steps(self) -> list[int]:
        if self.wanted == "span":
            return [REPAIR.value]
        refines = self.gram_dtype == self.dtype and self.wanted != "basis"
        repairs = (4 if refines else 2) if self.wanted == "everything" else 0
        return [
            SOLVE.value,
            *[REFINE.value] * refines,
            *range(REPAIR.value, REPAIR.value + repairs),
        ]

    @cached_property
    def splits(self) -> int:
        """Into how many parts the rows go, so that a few tall matrices still fill the card."""
        if self.same_in_any_batch:
            return ceil_div(self.m, 4 * _LEAST_SPAN)
        wanted = ceil_div(2 * self.card.processors, self.batch * ceil_div(self.n, 64) ** 2)
        return max(ceil_div(self.m, _MOST_SPAN), min(wanted, self.m // _LEAST_SPAN))

    @cached_property
    def summands(self) -> int:
        """The parts that one program adds up; where it would be slow at that, torch does."""
        return self.splits if self.splits * self.size**2 <= 1 << 16 else 1

    @cached_property
    def run(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        short = self.splits == 1 or self.m * self.size <= 1 << 16
        # With many rows to stream, steps that each have their own warps repay their launches.
        heavy = self.n > 16 and self.m > 128 and self.batch * self.m > 1 << 18
        staged = heavy and self.card.fast_float64 and not self.same_in_any_batch
        whole = self.n <= _MOST_WHOLE and short and not staged and self.wanted != "span"
        return self._whole() if whole else self._staged()

    def _whole(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        programs = min(self.batch, 16 * self.card.processors)
        warps, tile = self.size // 16, power_of_two(self.n, 4)
        launch = Launch(
            kernels.whole_kernel,
            programs,
            batch=self.batch,
            m=self.m,
            n=self.n,
            passes=self.steps[-1] + 1,
            **self.layout._asdict(),
            SIZE=self.size,
            WARPS=warps,
            ROWS=self.rows * self.size // tile,
            TILE=tile,
            GRAM=tl.float64 if self.gram_dtype == torch.float64 else tl.float32,
            GRAM_PRECISION=self.card.precision(self.gram_dtype),
            PRECISION=self.card.precision(self.dtype),
            num_warps=warps,
            num_stages=self.stages,
        )
        scratch = 5 * programs * workspace_size(self.size)
        return lambda a, u, s, vh: launch(a, u, s, vh, a.new_empty(scratch))

    def _staged(self) -> Callable[[Tensor, Tensor, Tensor, Tensor], None]:
        batch, size = self.batch, self.size
        passes = [
            (step, self._gram(step), self._cholesky(step), self._jacobi(step), self._rewrite(step))
            for step in self.steps
        ]

        def run(a: Tensor, u: Tensor, s: Tensor, vh: Tensor) -> None:
            works = a.new_empty(batch, workspace_size(size))
            parts = a.new_empty(batch, self.splits, size, size, dtype=self.gram_dtype)
            scratch = parts.new_empty(batch, scratch_size(size))
            if self.wanted == "span":
                works[:, REPAIR.value - 16] = 1
            elif self.gram_dtype == self.dtype:
                works[:, PEAK.value - 16] = torch.linalg.vector_norm(a, torch.inf, (1, 2))
            for step, gram, cholesky, jacobi, rewrite in passes:
                gram(a if step == SOLVE.value else u, parts, works)
                cholesky(parts if self.summands == self.splits else parts.sum(1), scratch, works)
                if step < REPAIR.value:
                    jacobi(works, s, vh)
                if step >= REPAIR.value or step != self.steps[-1]:
                    rewrite(a if step < REPAIR.value else u, u, works)

        return lambda *tensors: compiled_together(partial(run, *tensors))

    def _source(self, is_input: bool) -> dict[str, int]:
        of_u = Layout(self.m * self.n, self.n, False, self.layout.ALIGN)
        return {
            "m": self.m,
            "n": self.n,
            "SIZE": self.size,
            **(self.layout if is_input else of_u)._asdict(),
        }

    def _gram(self, step: int) -> Launch:
        *_, transposed, align = self.layout
        tiles, tiling = gram_tiling(
            self.size, self.dtype, transposed, align > 1, self.card, self.gram_dtype
        )
        depth = tiling["DEPTH"]
        return Launch(
            kernels.gram_kernel,
            self.batch * self.splits * tiles,
            **self._source(step == SOLVE.value),
            step=step,
            splits=self.splits,
            span=ceil_div(self.m, self.splits * depth) * depth,
            **tiling,
        )

    def _cholesky(self, step: int) -> Launch:
        sizes = {"n": self.n, "step": step, "splits": self.summands}
        return Launch(kernels.cholesky_kernel, self.batch, **sizes, **cholesky_constants(self.size))

    def _jacobi(self, step: int) -> Launch:
        few = self.batch <= 2 * self.card.processors and not self.same_in_any_batch
        return Launch(
            kernels.jacobi_kernel,
            self.batch,
            n=self.n,
            step=step,
            REFINES=self.gram_dtype == self.dtype,
            **jacobi_tiling(self.size, self.dtype, few),
        )

    def _rewrite(self, step: int) -> Launch:
        # Float16 products take half the room and time, but need the columns scaled as U's are.
        precision = self.card.precision(self.dtype, self.n <= 128 and self.wanted != "span")
        tile = power_of_two(self.n, 16, 128 if precision == "fp16x3" else 64)
        taller = precision == "fp16x3" and tile == 64 and self.layout.ALIGN > 1 and not self.block_m
        rows = 2 * self.rows if taller else self.rows
        share = self.batch * self.m // (4 * self.card.processors)
        span = power_of_two(share, 256, 1024) if self.n <= tile else 2 * rows
        return Launch(
            kernels.rewrite_kernel,
            self.batch * ceil_div(self.m, span),
            **self._source(step < REPAIR.value),
            step=step,
            span=span,
            ROWS=rows,
            TILE=tile,
            DEPTH=min(tile, 32),
            ONE_TILE=self.n <= tile,
            PRECISION=precision,
            num_warps=4,
            num_stages=1 if tile > 64 else self.stages,
        )


_plan = lru_cache(maxsize=256)(_Plan)


def _decompose(
    a: Tensor, wanted: _Job, block_m: int | None, same_in_any_batch: bool
) -> tuple[Tensor, Tensor, Tensor]:
    batch, m, n = a.shape
    a, layout = followable(a)

    def plan(count: int) -> _Plan:
        return _plan(
            count,
            m,
            n,
            layout,
            a.dtype,
            a.device,
            card_of(a.device),
            wanted,
            same_in_any_batch,
            block_m,
        )

    whole = plan(batch)
    if wanted == "span":
        u = s = vh = a
    else:
        s, vh = a.new_empty(batch, n), a.new_empty(batch, n, n)
        u = a.new_empty(batch, m, n) if len(whole.steps) > 1 else s  # a single pass needs no U
    most = _MOST_SCRATCH // workspace_size(whole.size)
    if batch <= most:
        whole.run(a, u, s, vh)
    else:
        for part in zip(a.split(most), u.split(most), s.split(most), vh.split(most), strict=True):
            plan(len(part[0])).run(*part)
    return u, s, vh


def svd(
    a: Tensor,
    block_m: int | None = None,
    sweeps: int = 6,
    *,
    wanted: Wanted = "everything",
    same_in_any_batch: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """(U, S, Vh) of a batch of tall matrices. `sweeps` bounds the work on 2 or 3 columns.

    With "values" wanted, U is meaningless. With "basis", so is S, and V, which takes one pass, only
    grades the columns of A V.
    """
    if narrow.fits(a, block_m):
        return narrow.svd(a, sweeps)
    return small.svd(a) if small.fits(a) else _decompose(a, wanted, block_m, same_in_any_batch)


def orthonormalise(a: Tensor) -> Tensor:
    """One pass of Cholesky QR over a contiguous batch, in place. It keeps the span of the first
    columns, and is exact only as far as they are independent."""
    return _decompose(a, "span", None, True)[0]


def svdvals(a: Tensor) -> Tensor:
    return svd(a, wanted="values")[1]
