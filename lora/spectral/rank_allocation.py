"""Choosing each layer's rank from a budget's tables, for one limit or for a curve of all limits.

A limit on the size or on the error is a knapsack problem: one choice from each row of the tables.
"""

import math
import sys
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..core.errors import LoraError
from ..core.limits import Floats, Ints, Limits
from ..core.reports import RankPoint, SizePoint
from . import knapsack
from .budget import UNCHANGED, Budget

# An error is known only to float32 precision, so an allocation aims this much below its limit.
_MARGIN = 1e-5
# A second attempt keeps other components, whose rounding may cost this many times as much energy.
_ROUNDING_MARGIN = 1.04
_CURVE_POINTS = 200
_EACH_RANK = 256  # The curve by rank has a point for every rank up to this, and for some above.


class Allocation(NamedTuple):
    ranks: Ints  # for each layer; 0 drops it
    feasible: bool = True  # False if `max_error` seems out of reach. The ranks then come nearest.


def allocate(budget: Budget, limits: Limits) -> Allocation:
    """The best ranks under these limits."""
    if budget.effect is not None and limits.max_error is None:
        as_error = replace(limits, max_error=limits.max_effect_error, max_effect_error=None)
        return allocate(budget.by_effect(), as_error)
    if limits.size_mb is not None:
        size = math.floor(round(min(limits.size_mb * 1e6, sys.maxsize), 3))
        with suppress(LoraError):  # The size may leave no room for what loaders need.
            return _for_size(budget, size, limits.rank)
        return _for_size(replace(budget, least_ranks=budget.required), size, limits.rank)
    if limits.max_error is not None:
        return _for_error(budget, limits.max_error, limits.rank)
    return Allocation(budget.unchanged_where_smaller(limits.ranks(budget.lost_by_rank)))


def _for_size(budget: Budget, size: int, cap: int | None) -> Allocation:
    """The least error within this many bytes."""
    goal, room = budget.lost + budget.penalties(cap), size - budget.fixed_bytes
    # If every layer may be dropped, the smallest possible file has only the smallest layer.
    smallest = np.minimum(budget.bytes[:, 1], budget.bytes[:, UNCHANGED] + goal[:, UNCHANGED])
    least = knapsack.least_spent(goal, budget.bytes) or min(smallest, default=0)
    if room < least:
        raise LoraError(
            f"cannot fit in {size / 1e6:g} MB: the least possible is "
            f"{math.ceil((budget.fixed_bytes + least) / 1e3) / 1e3:g} MB",
            file=budget.name,
        )
    return Allocation(_as_ranks(budget, knapsack.solve(goal, budget.bytes, room), room, goal))


def _for_error(budget: Budget, error: float, cap: int | None) -> Allocation:
    """The fewest bytes within this error, rounding included. If there are none, the least error."""
    penalties, measured = budget.penalties(cap), budget.measured_rounding
    goal, allowed = budget.bytes + penalties, (error * (1 - _MARGIN)) ** 2 * budget.energy
    spent = _lost_with(budget, np.maximum(budget.expected_rounding, _ROUNDING_MARGIN * measured))
    feasible = allowed >= knapsack.least_spent(goal, spent)
    if feasible:
        columns = knapsack.solve(goal, spent, allowed)
    else:  # A rounding that was never measured counts as zero here, so that it gets tried.
        columns = (_lost_with(budget, measured) + penalties).argmin(1)
    return Allocation(_as_ranks(budget, columns, math.inf, goal), feasible)


def _lost_with(budget: Budget, rounding: Floats) -> Floats:
    """The table `lost`, with these costs of rounding added wherever a layer is kept."""
    lost = budget.lost.copy()
    lost[:, 1:UNCHANGED] += rounding[:, :1]
    lost[:, UNCHANGED] += rounding[:, 1]
    return lost


def _as_ranks(budget: Budget, columns: Ints, room: float, goal: Floats) -> Ints:
    """The ranks of these columns. If they drop all layers, the best one that fits is kept."""
    if len(columns) and not columns.any():
        fits = np.isfinite(goal) & (budget.bytes <= room) & (budget.bytes > 0)
        gain = np.where(fits, budget.lost[:, :1] - budget.lost, -1)
        row, column = np.unravel_index(gain.argmax(), gain.shape)
        columns[row] = column
    return np.where(columns == budget.lost.shape[1] - 1, UNCHANGED, columns)


def rank_curve(budget: Budget, cap: int | None = None) -> list[RankPoint]:
    """The size and the error when all layers get the same rank, for each such rank."""
    full = Limits(cap).ranks(budget.lost_by_rank)
    top = int(full.max(initial=1))
    beyond = np.geomspace(1, top, 64).round().astype(int).tolist() if top > _EACH_RANK else []
    ranks = sorted({*range(1, min(top, _EACH_RANK) + 1), *beyond})
    caps = np.array(ranks)[:, None]
    points = budget.points(budget.unchanged_where_smaller(np.minimum(full, caps)))
    return [{"rank": rank, **point} for rank, point in zip(ranks, points, strict=True)]


def uniform_rank(budget: Budget, limits: Limits) -> RankPoint | None:
    """What one rank for all layers does under this limit on the size or on an error."""
    points = rank_curve(budget, limits.rank)
    if limits.size_mb is not None:
        return next((p for p in points[::-1] if p["bytes"] <= limits.size_mb * 1e6), None)
    if (most := limits.max_effect_error) is not None:
        return next((p for p in points if p["effect_error"] <= most), None)
    return next((p for p in points if p["error"] <= (limits.max_error or 0)), None)


def size_curve(budget: Budget) -> list[SizePoint]:
    """Sizes from the least to the lossless, each with the least error that it allows.

    Each point is the best allocation at one price, which is the energy that a byte must save.
    """
    guide = budget.by_effect()
    gains = -np.diff(guide.lost_by_rank) / np.diff(budget.bytes[:, :UNCHANGED])
    if not gains.any():
        return []
    # The prices are quantiles of the gains, and lie closer together among the strongest components.
    shares = np.linspace(0, 1, _CURVE_POINTS // 2)
    ordered = np.sort(gains[gains > 0])
    places = (1 - np.r_[shares, shares**3]) * (len(ordered) - 1)
    prices = np.interp(places, np.arange(len(ordered)), ordered) * (1 - 1e-4)
    best_at = knapsack.choices_by_price(guide.lost + guide.penalties(None), guide.bytes)
    allocations = np.array([best_at(price) for price in np.unique([prices.min() / 2, *prices])])
    by_size = {point["bytes"]: point for point in budget.points(allocations[allocations.any(1)])}
    return [by_size[size] for size in sorted(by_size)]
