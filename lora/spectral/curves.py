"""A file's error against its size: with one rank for all layers, and the best rank for each."""

import numpy as np

from ..core.limits import Floats, Ints, Limits
from ..core.reports import RankPoint, SizePoint
from . import knapsack
from .budgets import AS_IT_IS, Budget

_CURVE_POINTS = 200
_EACH_RANK = 256


def rank_curve(budget: Budget, cap: int | None = None) -> list[RankPoint]:
    """The result of each rank to `_EACH_RANK`, and of some beyond."""
    full = Limits(cap).ranks(budget.lost_by_rank)
    top = int(full.max(initial=1))
    beyond = np.geomspace(1, top, 64).round().astype(int).tolist() if top > _EACH_RANK else []
    ranks = sorted({*range(1, min(top, _EACH_RANK) + 1), *beyond})
    caps = np.array(ranks)[:, None]
    points = budget.points(budget.kinds.prefer(np.minimum(full, caps), caps))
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

    Each point is the best cut at one price: the energy that a byte must save to be spent.
    """
    guide = budget.by_effect()
    gains = -np.diff(guide.lost_by_rank) / np.diff(budget.bytes[:, :AS_IT_IS])
    if not gains.any():
        return []
    # Even steps in the number of components, and finer ones among the first.
    shares = np.linspace(0, 1, _CURVE_POINTS // 2)
    ordered = np.sort(gains[gains > 0])
    places = (1 - np.r_[shares, shares**3]) * (len(ordered) - 1)
    prices = np.interp(places, np.arange(len(ordered)), ordered) * (1 - 1e-4)
    plans = _best_at(np.unique(np.r_[prices.min() / 2, prices]), guide)
    by_size = {point["bytes"]: point for point in budget.points(plans[plans.any(1)])}
    return [by_size[size] for size in sorted(by_size)]


def _best_at(prices: Floats, budget: Budget) -> Ints:
    """(prices, layers): the choice with the least `lost + price · bytes`. The prices rise.

    A layer's components after the first cost the same, and each saves no more than the one before.
    So its best plain factors have those that save more than the price.
    """
    goal, costs = budget.lost + budget.barred(None), knapsack.untied(budget.bytes)
    plain_costs = costs[:, 1:AS_IT_IS]
    slopes = np.diff(budget.lost_by_rank[:, 1:]) / np.diff(plain_costs)  # negative, and rising
    ranks = 1 + np.stack([row.searchsorted(-prices) for row in slopes], 1)
    # A layer goes at the price at which none of its ranks pays, with its entries in the header.
    saved = budget.lost[:, :1] - goal[:, 1:AS_IT_IS]
    ranks[(prices[:, None] >= (saved / plain_costs).max(1)) & ~budget.required] = 0

    rows = np.flatnonzero(budget.kinds.within(None))
    so_far = goal[rows, ranks[:, rows]] + prices[:, None] * costs[rows, ranks[:, rows]]
    as_it_is = goal[rows, AS_IT_IS] + prices[:, None] * costs[rows, AS_IT_IS]
    ranks[:, rows] = np.where(as_it_is < so_far, AS_IT_IS, ranks[:, rows])
    return ranks
