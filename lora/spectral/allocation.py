"""Choosing each layer's rank from a budget's tables, for one size or one error of a file."""

import math
import sys
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..core.errors import LoraError
from ..core.limits import Floats, Ints, Limits
from . import knapsack
from .budgets import AS_IT_IS, Budget, Plan

# The error of a plan is known to float32 precision, so it aims this much below its limit.
_MARGIN = 1e-5


def allocate(budget: Budget, limits: Limits) -> Plan:
    """The ranks under any limits. Given room, a layer is kept only with those it needs."""
    if budget.effect is not None and limits.max_error is None:
        as_error = replace(limits, max_error=limits.max_effect_error, max_effect_error=None)
        plan = allocate(budget.by_effect(), as_error)
        return budget.priced(plan.ranks)._replace(feasible=plan.feasible)
    if limits.size_mb is not None:
        size = min(limits.size_mb * 1e6, sys.maxsize)
        plan = _for_size(budget, math.floor(round(size, 3)), limits.rank)
    elif limits.max_error is not None:
        plan = _for_error(budget, limits.max_error, limits.rank)
    else:
        return budget.priced(budget.kinds.prefer(limits.ranks(budget.lost_by_rank), limits.rank))
    if len(missed := _dropped_companions(budget, plan.ranks)):
        required = budget.required.copy()
        required[missed] = True
        with suppress(LoraError):  # there is no room
            return allocate(replace(budget, required=required), limits)
    return plan


def _for_size(budget: Budget, size: int, cap: int | None) -> Plan:
    """The least error within this many bytes."""
    goal, room = budget.lost + budget.barred(cap), size - budget.fixed_bytes
    # Where every layer may be dropped, the least is the smallest one alone.
    smallest = np.minimum(budget.bytes[:, 1], budget.bytes[:, AS_IT_IS] + goal[:, AS_IT_IS])
    least = knapsack.least(goal, budget.bytes) or min(smallest, default=0)
    if room < least:
        raise LoraError(
            f"cannot fit in {size / 1e6:g} MB: the least possible is "
            f"{math.ceil((budget.fixed_bytes + least) / 1e3) / 1e3:g} MB",
            file=budget.name,
        )
    return budget.priced(_not_empty(budget, knapsack.solve(goal, budget.bytes, room), room, goal))


def _for_error(budget: Budget, error: float, cap: int | None) -> Plan:
    """The fewest bytes within this error, rounding included; or else the least error."""
    barred = budget.barred(cap)
    goal, allowed = budget.bytes + barred, (error * (1 - _MARGIN)) ** 2 * budget.energy
    spent = _lost_with(budget, budget.rounding.cautious())
    feasible = allowed >= knapsack.least(goal, spent)
    if feasible:
        ranks = knapsack.solve(goal, spent, allowed)
    else:  # a rounding that was never measured counts as none, so that it is tried
        ranks = (_lost_with(budget, budget.rounding.measured) + barred).argmin(1)
    return budget.priced(_not_empty(budget, ranks, math.inf, goal))._replace(feasible=feasible)


def _lost_with(budget: Budget, rounding: Floats) -> Floats:
    """The table `lost`, with one of `RoundingCosts` added wherever a layer is kept."""
    lost = budget.lost.copy()
    lost[:, 1:AS_IT_IS] += rounding[:, :1]
    lost[:, AS_IT_IS] += rounding[:, 1]
    return lost


def _not_empty(budget: Budget, ranks: Ints, room: float, goal: Floats) -> Ints:
    """A file needs a layer: where the plan has none, it gets the best single one that fits."""
    if len(ranks) and not ranks.any():
        fits = np.isfinite(goal) & (budget.bytes <= room) & (budget.bytes > 0)
        gain = np.where(fits, budget.lost[:, :1] - budget.lost, -1)
        row, column = np.unravel_index(gain.argmax(), gain.shape)
        ranks[row] = column
    return ranks


def _dropped_companions(budget: Budget, ranks: Ints) -> Ints:
    """The layers that a kept one needs, and that were dropped although they are not zero."""
    kept, needed = budget.companions.T
    missed = needed[(ranks[kept] != 0) & (ranks[needed] == 0)]
    return missed[~budget.required[missed] & (budget.lost[missed, 0] > 0)]
