"""Rounding the sum of a weight and a LoRA's change to a quantised format, some rows at a time.

A stored value is level · unit + origin. A `Grid` has the possible levels, and each group of values
has its own unit and origin, which are its scales. New scales would round every value again, and
that noise would hide a small change. So a group keeps its scales unless its change is large.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .....kernels.bake.reference import Dither, Grid, as_float32, rounded, row_blocks, sums

Range = tuple[Tensor, Tensor]  # the least and the greatest value of each group

# From this mean size of a change in steps, rounding to nearest keeps over 99% of it.
_LARGE_CHANGE = 0.45


@dataclass
class Sum:
    """The weight plus the change. It is never in memory as a whole."""

    weight: Tensor  # a matrix, rotated as the format stores it
    change_of: Callable[[slice], Tensor]  # some rows of the change, in float32
    dither: Dither  # for the values
    second_dither: Dither  # for the scales
    # For each block of rows: the kernels' three `sums`, and the energy of the format's own noise.
    totals: list[Tensor] = field(default_factory=list)

    def rows(self, *shape: int) -> Iterator["Rows"]:
        """Each block of rows. With a `shape`, every row is split into pieces of that shape."""
        for index in row_blocks(self.weight):
            before, change = as_float32(self.weight[index]), self.change_of(index)
            if shape:
                before, change = (x.reshape(len(x), -1, *shape) for x in (before, change))
            yield Rows(self, index, before, change, before + change)

    def peaks(self) -> Tensor:
        """The largest absolute value in each row."""
        return torch.cat([rows.exact.abs_().amax(1) for rows in self.rows()])


@dataclass
class Rows:
    """Some rows of a `Sum`. The last axis of each tensor is a group that shares its scales."""

    total: Sum
    index: slice
    before: Tensor
    change: Tensor
    exact: Tensor  # before + change, until `widens` moves some values and `round` overwrites all

    def range(self) -> Range:
        return self.exact.amin(-1, keepdim=True), self.exact.amax(-1, keepdim=True)

    def is_large(self, step: Tensor, axes: tuple[int, ...] = (-1,)) -> Tensor:
        """Where the change hides the old grid, so that a new scale costs nothing."""
        size = self.change.abs().mean(axes, keepdim=True)
        return size > _LARGE_CHANGE * step.abs().mean(axes, keepdim=True)

    def widens(self, values: Range, old: Range, wider: Range, kept: Tensor) -> Tensor:
        """Which of the `kept` groups go from their `old` range to the `wider` one that they need.

        Clipping would lose a change that points outwards, and most groups have such a value. So a
        scale is rounded stochastically too: it grows with a probability equal to the fraction of
        the new room that is needed. If it does not grow, the values outside are clipped. If it
        does, they are moved further out, by as much as makes their expected value right.
        """
        sides = (old[0] - values[0], old[0] - wider[0]), (values[1] - old[1], wider[1] - old[1])
        need = torch.maximum(*((x / room).masked_fill_(room <= 0, 0) for x, room in sides))
        probability = need.masked_fill_(need > 0.5, 1).mul_(kept)
        dither = self.total.second_dither.part(self.index)
        random = dither._replace(columns=dither.columns[: probability[0].numel()]).random()
        grows = random.mul_(2.0**-32).add_(0.5).view_as(probability) < probability
        inside = self.exact.maximum(old[0])
        torch.minimum(inside, old[1], out=inside)
        self.exact = inside.lerp_(self.exact, probability.masked_fill_(~grows, 1).reciprocal_())
        return grows

    def round(
        self, grid: Grid, unit: Tensor, origin: Tensor | None = None, large: Tensor | None = None
    ) -> Tensor:
        """The levels to store. Rounding is stochastic, but to nearest where `large` is set."""
        divisor = unit.masked_fill(unit == 0, 1)  # Values that are all zero have a unit of 0.
        position = (self.exact if origin is None else self.exact.sub_(origin)).div_(divisor)
        levels = self.levels(position, divisor, grid, large)
        self.count(
            values_of(levels, unit, origin), grid.steps(levels) * unit if grid.epsilon else unit
        )
        return levels

    def levels(self, position: Tensor, unit: Tensor, grid: Grid, large: Tensor | None) -> Tensor:
        """Rounds positions on a grid, which are counted in this unit."""
        unit = unit if large is None else unit.masked_fill(large, 0)
        return rounded(position, self.change, grid, self.total.dither.part(self.index), unit)

    def count(self, after: Tensor, steps: Tensor) -> None:
        """Adds to the totals. Rounding to nearest has a variance of a twelfth of a step squared."""
        noise = steps.flatten().dot(steps.flatten()) * (after.numel() / steps.numel() / 12)
        self.total.totals.append(torch.cat([sums(self.before, after, self.change), noise[None]]))


def values_of(
    levels: Tensor, unit: Tensor, origin: Tensor | None, out: Tensor | None = None
) -> Tensor:
    """The values that these levels stand for."""
    values = torch.mul(levels, unit, out=out)
    return values if origin is None else values.add_(origin)


def range_of(grid: Grid, unit: Tensor, origin: Tensor | None = None) -> Range:
    """The values that each group can hold. A unit may be negative."""
    ends = [
        x * unit if origin is None else origin.add(unit, alpha=x)
        for x in (grid.lowest, grid.highest)
    ]
    return torch.minimum(*ends), torch.maximum(*ends)


def unit_for(values: Range, grid: Grid, is_negative: Tensor) -> Tensor:
    """The least absolute unit with which a grid around zero holds the values, given its sign."""
    least, most = values
    up, down = torch.where(is_negative, -least, most), torch.where(is_negative, most, -least)
    return torch.maximum(up / grid.highest, down / -grid.lowest)


def at_least(sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds up to the precision of this dtype. The result is float32, and may exceed its range."""
    step = Grid.of(dtype).steps(sizes)
    return (sizes / step).ceil_().mul_(step)


def quotient(a: Tensor, b: Tensor) -> Tensor:
    """a / b, or 0 where b is 0."""
    return (a / b).masked_fill_(b == 0, 0)
