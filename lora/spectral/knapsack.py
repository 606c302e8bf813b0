"""The multiple-choice knapsack problem, on two tables `goal` and `spent` of one shape.

It picks one column in each row, so that the total of `goal` is as small as possible while the total
of `spent` stays within a limit. For us, a row is a layer and a column is a rank. One table has the
errors and the other has the bytes.

The first step is a Lagrangian relaxation. At a given price, each row simply takes the column with
the least `goal + price · spent`, and we search for the lowest price that keeps the limit. This can
leave a part of the limit unused, which matters when there are few rows. So the second step tries
other columns for the rows whose choice was close, by dynamic programming.
"""

import math
from collections.abc import Callable

import numpy as np

from ..core.limits import Floats, Ints

_PRICE_RANGE = 1e-40, 1e150
_BISECTIONS = 44  # These find the price to ten digits.
_NEGLIGIBLE_GAIN = 1e-4  # The second step is skipped if it can gain only this share of the goal.
_MOST_ROWS = 32  # The second step reconsiders this many rows,
_MOST_STATES = 2048  # and follows this many combinations of their columns.


def solve(goal: Floats, spent: Floats, limit: float) -> Ints:
    """The column for each row. A column with an infinite `goal` is never chosen.

    `limit` must be at least `least_spent(goal, spent)`.
    """
    best_at, (low, high) = choices_by_price(goal, spent), _PRICE_RANGE
    for _ in range(_BISECTIONS):
        price = math.sqrt(low * high)
        low, high = (low, price) if total(spent, best_at(price)) <= limit else (price, high)
    choices = best_at(high)
    unused = limit - total(spent, choices)
    if high * unused < _NEGLIGIBLE_GAIN * total(goal, choices):
        return choices
    return _use_the_rest(goal, spent, choices, high, unused)


def choices_by_price(goal: Floats, spent: Floats) -> Callable[[float], Ints]:
    """A function from a price to each row's column with the least `goal + price · spent`."""
    # Each row gets a slightly different price, so that equal rows do not all switch at once.
    costs = spent * (1 + 1e-9 * np.arange(len(spent)))[:, None]
    return lambda price: (goal + price * costs).argmin(1)


def total(table: Floats, choices: Ints) -> float:
    """The sum of the chosen entries, one from each row."""
    return float(table[np.arange(len(table)), choices].sum())


def least_spent(goal: Floats, spent: Floats) -> float:
    """The smallest total of `spent` that is possible."""
    return float(np.where(np.isfinite(goal), spent, np.inf).min(1).sum())


def _use_the_rest(goal: Floats, spent: Floats, choices: Ints, price: float, unused: float) -> Ints:
    """Improves the choices that are best at this price, by spending up to `unused` more."""
    chosen = np.arange(len(goal)), choices
    goal, spent = goal - goal[chosen][:, None], spent - spent[chosen][:, None]
    # A column's regret is how much worse it is than the chosen one, at this price. The regrets of
    # any better solution add up to less than `most_regret`, which rules out nearly all columns.
    regret, most_regret = goal + price * spent, price * unused
    regret[chosen] = np.inf
    closest = regret.min(1)
    rows = np.argsort(closest, kind="stable")[:_MOST_ROWS]
    rows = rows[closest[rows] < most_regret]
    regret[chosen] = 0

    # A state is a column for each of the rows so far, with the changes that it makes to the totals.
    states, goals, spends = np.zeros((1, 0), np.int64), np.zeros(1), np.zeros(1)
    best, best_goal = states[0], 0.0
    for row in rows:
        columns = np.flatnonzero(regret[row] < most_regret)
        goals = np.add.outer(goals, goal[row, columns]).ravel()
        spends = np.add.outer(spends, spent[row, columns]).ravel()
        kept = _pareto_front(goals, spends, goals + price * spends, most_regret)
        earlier, column = np.divmod(kept, len(columns))
        states = np.column_stack([states[earlier], columns[column]])
        goals, spends = goals[kept], spends[kept]
        affordable = np.where(spends <= unused, goals, np.inf)
        if affordable.min() < best_goal:
            best, best_goal = states[affordable.argmin()], affordable.min()
    choices[rows[: len(best)]] = best
    return choices


def _pareto_front(goals: Floats, spends: Floats, regrets: Floats, most_regret: float) -> Ints:
    """The states that no other beats in both totals. Those with the least regret come first."""
    possible = np.flatnonzero(regrets < most_regret)
    order = possible[np.lexsort((goals[possible], spends[possible]))]
    lowest = np.minimum.accumulate(goals[order])
    front = order[np.r_[True, lowest[1:] < lowest[:-1]]]
    return front[np.argsort(regrets[front], kind="stable")[:_MOST_STATES]]
