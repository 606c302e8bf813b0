"""Choosing each layer's rank from a budget's tables, for one limit or for a curve of all limits.

A limit on the size or on the error is a knapsack problem: one choice from each row of the tables.
"""

import math
import sys
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..core.errors import LoraError
from ..core.limits import Floats, Ints, Limits
from ..core.reports import RankPoint, SizePoint
from . import knapsack
from .budget import UNCHANGED, Allocation, Budget

# An error is known only to float32 precision, so an allocation aims this much below its limit.
_MARGIN = 1e-5
_CURVE_POINTS = 200
_EACH_RANK = 256  # The curve by rank has a point for every rank up to this, and for some above.


def allocate(budget: Budget, limits: Limits) -> Allocation:
    """The best ranks under these limits."""
    if budget.effect is not None and limits.max_error is None:
        as_error = replace(limits, max_error=limits.max_effect_error, max_effect_error=None)
        allocation = allocate(budget.by_effect(), as_error)
        return budget.priced(allocation.ranks)._replace(feasible=allocation.feasible)
    if limits.size_mb is not None:
        size = math.floor(round(min(limits.size_mb * 1e6, sys.maxsize), 3))
        with suppress(LoraError):  # The size may leave no room for what loaders need.
            return _for_size(budget, size, limits.rank)
        return _for_size(replace(budget, least_ranks=budget.required), size, limits.rank)
    if limits.max_error is not None:
        return _for_error(budget, limits.max_error, limits.rank)
    return budget.priced(budget.kinds.unchanged_where_smaller(limits.ranks(budget.lost_by_rank)))


def _for_size(budget: Budget, size: int, cap: int | None) -> Allocation:
    """The least error within this many bytes."""
    goal, room = budget.lost + budget.barred(cap), size - budget.fixed_bytes
    # Where every layer may be dropped, the least is the smallest one alone.
    smallest = np.minimum(budget.bytes[:, 1], budget.bytes[:, UNCHANGED] + goal[:, UNCHANGED])
    least = knapsack.least(goal, budget.bytes) or min(smallest, default=0)
    if room < least:
        raise LoraError(
            f"cannot fit in {size / 1e6:g} MB: the least possible is "
            f"{math.ceil((budget.fixed_bytes + least) / 1e3) / 1e3:g} MB",
            file=budget.name,
        )
    return budget.priced(_not_empty(budget, knapsack.solve(goal, budget.bytes, room), room, goal))


def _for_error(budget: Budget, error: float, cap: int | None) -> Allocation:
    """The fewest bytes within this error, rounding included; or else the least error."""
    barred = budget.barred(cap)
    goal, allowed = budget.bytes + barred, (error * (1 - _MARGIN)) ** 2 * budget.energy
    spent = _lost_with(budget, budget.rounding.cautious())
    feasible = allowed >= knapsack.least(goal, spent)
    if feasible:
        ranks = knapsack.solve(goal, spent, allowed)
    else:  # A rounding that was never measured counts as zero here, so that it gets tried.
        ranks = (_lost_with(budget, budget.rounding.measured) + barred).argmin(1)
    return budget.priced(_not_empty(budget, ranks, math.inf, goal))._replace(feasible=feasible)


def _lost_with(budget: Budget, rounding: Floats) -> Floats:
    """The table `lost`, with one of `RoundingCosts` added wherever a layer is kept."""
    lost = budget.lost.copy()
    lost[:, 1:UNCHANGED] += rounding[:, :1]
    lost[:, UNCHANGED] += rounding[:, 1]
    return lost


def _not_empty(budget: Budget, ranks: Ints, room: float, goal: Floats) -> Ints:
    """A file needs a layer: if all were dropped, this keeps the best single one that fits."""
    if len(ranks) and not ranks.any():
        fits = np.isfinite(goal) & (budget.bytes <= room) & (budget.bytes > 0)
        gain = np.where(fits, budget.lost[:, :1] - budget.lost, -1)
        row, column = np.unravel_index(gain.argmax(), gain.shape)
        ranks[row] = column
    return ranks


def rank_curve(budget: Budget, cap: int | None = None) -> list[RankPoint]:
    """The size and the error when all layers get the same rank, for each such rank."""
    full = Limits(cap).ranks(budget.lost_by_rank)
    top = int(full.max(initial=1))
    beyond = np.geomspace(1, top, 64).round().astype(int).tolist() if top > _EACH_RANK else []
    ranks = sorted({*range(1, min(top, _EACH_RANK) + 1), *beyond})
    caps = np.array(ranks)[:, None]
    points = budget.points(budget.kinds.unchanged_where_smaller(np.minimum(full, caps)))
    return [{"rank": rank, **point} for rank, point in zip(ranks, points, strict=True)]


def uniform(budget: Budget, limits: Limits) -> RankPoint | None:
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
    # Even steps in the number of components, and finer ones among the first.
    shares = np.linspace(0, 1, _CURVE_POINTS // 2)
    ordered = np.sort(gains[gains > 0])
    places = (1 - np.r_[shares, shares**3]) * (len(ordered) - 1)
    prices = np.interp(places, np.arange(len(ordered)), ordered) * (1 - 1e-4)
    allocations = _best_at(np.unique(np.r_[prices.min() / 2, prices]), guide)
    by_size = {point["bytes"]: point for point in budget.points(allocations[allocations.any(1)])}
    return [by_size[size] for size in sorted(by_size)]


def _best_at(prices: Floats, budget: Budget) -> Ints:
    """(prices, layers): the choice with the least `lost + price · bytes`. The prices rise.

    A layer's components after the first cost the same, and each saves no more than the one before.
    So its best plain factors have those that save more than the price.
    """
    goal, costs = budget.lost + budget.barred(None), knapsack.untied(budget.bytes)
    plain_costs = costs[:, 1:UNCHANGED]
    slopes = np.diff(budget.lost_by_rank[:, 1:]) / np.diff(plain_costs)  # negative, and rising
    ranks = 1 + np.stack([row.searchsorted(-prices) for row in slopes], 1)
    # A layer is dropped, with its entries in the header, once none of its ranks is worth its price.
    saved = budget.lost[:, :1] - goal[:, 1:UNCHANGED]
    ranks[(prices[:, None] >= (saved / plain_costs).max(1)) & (budget.least_ranks == 0)] = 0
    ranks = np.maximum(ranks, budget.least_ranks)

    rows = np.flatnonzero(budget.kinds.may_stay(None))
    so_far = goal[rows, ranks[:, rows]] + prices[:, None] * costs[rows, ranks[:, rows]]
    as_it_is = goal[rows, UNCHANGED] + prices[:, None] * costs[rows, UNCHANGED]
    ranks[:, rows] = np.where(as_it_is < so_far, UNCHANGED, ranks[:, rows])
    return ranks
