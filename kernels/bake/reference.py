"""Stochastic rounding of weight + change, in plain torch.

A weight lies on its format's grid, so rounding to nearest takes back any change under half a step.
Rounding up with a probability equal to the way gone keeps the change in the mean, at the price of
some noise (Gupta et al., arXiv 1502.02551).
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.precision import has_plain_float32, precise_matmul

# From a change of this many steps up, nearest is used, which has half the noise. At this bound its
# gains and losses all but cancel: changes of any normal distribution keep their size to 0.5%.
MANY_STEPS = 1.7
EXPONENT_BITS = 0x7F800000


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


class Dither(NamedTuple):
    """The random number of entry (i, j) is rows[i] · columns[j] modulo 2³², whatever the tiling."""

    rows: Tensor  # odd int32
    columns: Tensor
    # Of the thresholds, in steps. Less than 1 does for a weight that comes from a finer grid.
    spread: float = 1.0

    def part(self, rows: slice) -> "Dither":
        return self._replace(rows=self.rows[rows])


def row_blocks(matrix: Tensor) -> Iterator[slice]:
    """They follow from the shape and the device alone. On a CPU, one stays in the cache."""
    step = max(1, (2**17 if matrix.is_cpu else 2**22) // matrix.shape[1])
    return (slice(top, top + step) for top in range(0, len(matrix), step))


def rounded(exact: Tensor, change: Tensor, grid: Grid, dither: Dither) -> Tensor:
    """`exact`, of which `change` is a part, on the grid. Both are float32, as is the result."""
    power = (exact.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
    step = power.mul_(grid.epsilon).clamp_(min=grid.least_step)
    size = change.abs()
    threshold = (dither.rows[:, None] * dither.columns).float()
    threshold.mul_((size < MANY_STEPS * step) & (size > 0)).mul_(dither.spread * 2.0**-32).add_(0.5)
    steps = exact / step
    below = steps.floor()
    return below.add_(steps.sub_(below).gt_(threshold)).mul_(step).clamp_(grid.lowest, grid.highest)


def sums(before: Tensor, after: Tensor, change: Tensor) -> Tensor:
    """‖change‖², ⟨miss, change⟩ and ‖miss‖² in float64; the miss is after − before − change."""
    miss = (after - before).sub_(change)
    pairs = (change, change), (miss, change), (miss, miss)
    return torch.stack([(a * b).sum() for a, b in pairs]).cpu().double()


def add(
    weight: Tensor, change_of: Callable[[slice], Tensor], dtype: torch.dtype, dither: Dither
) -> tuple[Tensor, Tensor]:
    """The matrix plus a change that is given for some rows at a time, in `dtype`; and `sums`."""
    out, total = torch.empty_like(weight, dtype=dtype), torch.zeros(3, dtype=torch.float64)
    for rows in row_blocks(weight):
        before, change = weight[rows].float(), change_of(rows)
        out[rows] = after = rounded(before + change, change, Grid.of(dtype), dither.part(rows))
        total += sums(before, after, change)
    return out, total


def add_product(
    weight: Tensor, up: Tensor, down: Tensor, dtype: torch.dtype, dither: Dither
) -> tuple[Tensor, Tensor]:
    product = torch.mm if has_plain_float32(weight.device) else precise_matmul
    return add(weight, lambda rows: product(up[rows], down), dtype, dither)
