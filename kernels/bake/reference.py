"""Stochastic rounding of weight + change, in plain torch.

A weight lies on its format's grid, so rounding to nearest takes back any change under half a step.
Rounding up with a probability equal to the fractional part keeps the change in the mean, at the
price of some noise (Gupta et al., arXiv 1502.02551).
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runtime.precision import precise_matmul, precision_is_lowered
from .threads import map_on_cores

# From a change of this many steps up, nearest is used, which has half the noise. At this bound its
# gains and losses all but cancel: changes of any normal distribution keep their size to 0.5%.
MANY_STEPS = 1.7
EXPONENT_BITS = 0x7F800000
# The values in a block. On a CPU it stays in the cache. On a GPU, a smaller one would wait for the
# launches, of which a quantised format has about two hundred for each block.
_CPU_BLOCK, _GPU_BLOCK = 2**18, 3 * 2**23


class Grid(NamedTuple):
    """The values of a number format."""

    epsilon: float  # the step over the power of two below a value; 0 for integers
    least_step: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Grid":
        if not dtype.is_floating_point:
            return cls.integers(-torch.iinfo(dtype).max, torch.iinfo(dtype).max)
        kind = torch.finfo(dtype)
        return cls(kind.eps, max(kind.eps * kind.tiny, 2.0**-126), kind.min, kind.max)

    @classmethod
    def integers(cls, lowest: int, highest: int) -> "Grid":
        return cls(0.0, 1.0, lowest, highest)

    def steps(self, values: Tensor) -> Tensor:
        """The step at each of these float32 values, in a shape that broadcasts to them."""
        if not self.epsilon:
            return values.new_ones(())
        power = (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
        return power.mul_(self.epsilon).clamp_(min=self.least_step)


class Dither(NamedTuple):
    """The random number of entry (i, j) is rows[i] · columns[j] modulo 2³², whatever the tiling."""

    rows: Tensor  # odd int32
    columns: Tensor
    # Of the thresholds, in steps. Less than 1 does for a weight that comes from a finer grid.
    spread: float = 1.0

    def part(self, rows: slice) -> "Dither":
        return self._replace(rows=self.rows[rows])

    def random(self) -> Tensor:
        """A matrix of floats that are uniform between −2³¹ and 2³¹."""
        return (self.rows[:, None] * self.columns).float()


def row_blocks(matrix: Tensor) -> Iterator[slice]:
    """Blocks of rows, which follow from the matrix's shape and its device alone."""
    step = max(1, (_CPU_BLOCK if matrix.is_cpu else _GPU_BLOCK) // matrix.shape[1])
    return (slice(top, top + step) for top in range(0, len(matrix), step))


def empty_matrix(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """On the device of `like`. NumPy asks for huge pages, which are much faster to fill."""
    if not like.is_cpu or 0 in shape:
        return like.new_empty(shape, dtype=dtype)
    return torch.from_numpy(np.empty((shape[0], shape[1] * dtype.itemsize), np.uint8)).view(dtype)


def as_float32(values: Tensor) -> Tensor:
    """`values.float()`. On a CPU, torch takes ten times as long for fp8 as moving its bits does."""
    if values.dtype != torch.float8_e4m3fn or not values.is_cpu or not values.numel():
        return values.float()
    bits = values.view(torch.int8)
    if (bits & 0x7F).max() == 0x7F:  # NaN
        return values.float()
    # In fp16's places, the bits mean a 256th of their value. The sign must be there only once.
    halves = bits.short().mul_(2**7).bitwise_and_(~0x4000).view(torch.float16)
    return halves.float().mul_(2**8)


def rounded(
    exact: Tensor, change: Tensor, grid: Grid, dither: Dither, unit: Tensor | float = 1.0
) -> Tensor:
    """Puts `exact` on the grid, in place. It contains `change / unit`. Both are float32.

    Rounding is stochastic where the change is small, but to nearest wherever the unit is 0.
    """
    step = grid.steps(exact) if grid.epsilon else None
    if step is not None:
        exact.div_(step)
    if dither.spread:
        size = change / (unit * MANY_STEPS)
        # This is 1 for a small change, and 0 for a large one or none. Masks of bool are slower.
        is_small = (size if step is None else size.div_(step)).abs_().ceil_().eq_(1)
        exact.addcmul_(dither.random().view_as(exact), is_small, value=dither.spread * 2.0**-32)
    exact.round_()
    return (exact if step is None else exact.mul_(step)).clamp_(grid.lowest, grid.highest)


def sums(before: Tensor, after: Tensor, change: Tensor) -> Tensor:
    """‖change‖², ⟨miss, change⟩ and ‖miss‖², where the miss is after − before − change."""
    miss, change = (after - before).sub_(change).flatten(), change.flatten()
    return torch.stack([change.dot(change), miss.dot(change), miss.dot(miss)])


def total_of(parts: list[Tensor]) -> Tensor:
    """The `sums` of some blocks together, in float64. Only this waits for a GPU."""
    return torch.stack(parts).cpu().double().sum(0)


def product(a: Tensor, b: Tensor) -> Tensor:
    """In full float32, whatever torch's settings allow."""
    is_exact = (a.is_cpu or a.is_cuda) and not precision_is_lowered(a.device)
    return torch.mm(a, b) if is_exact else precise_matmul(a, b)


def product_rows(up: Tensor, down: Tensor) -> Callable[[slice], Tensor]:
    """A function that gives some rows of up @ down."""
    return lambda rows: product(up[rows], down)


def add(
    weight: Tensor, change_of: Callable[[slice], Tensor], out: Tensor, dither: Dither
) -> Tensor:
    """Like `add_product`, for a change that is given for some rows at a time."""
    grid = Grid.of(out.dtype)

    def add_rows(rows: slice) -> Tensor:
        before, change = as_float32(weight[rows]), change_of(rows)
        after = rounded(before + change, change, grid, dither.part(rows))
        totals = sums(before, after, change)
        out[rows] = after
        return totals

    return total_of([*(map_on_cores if weight.is_cpu else map)(add_rows, row_blocks(weight))])
