"""One choice from each row of a table, for the least total `goal` within a total of `spent`.

At a price p, each row's least goal + p · spent is the best choice for what it spends in all.
A search for the price comes to within a step of the limit; the rows nearest to changing their
choice are then tried in combination, which matters where one step is a large part of the whole.
"""

import numpy as np

from ..core.limits import Floats, Ints

_LEAST_PRICE = 1e-40
_MOST_TRIES = 100  # about ten are needed
_NEGLIGIBLE = 1e-4
_OPEN_ROWS = 32
_STATES = 2048


def total(table: Floats, choices: Ints) -> float:
    return float(table[np.arange(len(table)), choices].sum())


def least(goal: Floats, spent: Floats) -> float:
    """The least that any choice spends."""
    return float(np.where(np.isfinite(goal), spent, np.inf).min(1).sum())


def solve(goal: Floats, spent: Floats, limit: float) -> Ints:
    """Each row's column. An infinite `goal` rules a choice out.

    `limit` must be at least `least(goal, spent)`.
    """
    choices, price = _search(goal, spent, limit)
    room = limit - total(spent, choices)
    if price * room < _NEGLIGIBLE * total(goal, choices):  # no other choice can gain more
        return choices
    return _refine(choices, price, goal, spent, room)


def untied(spent: Floats) -> Floats:
    """Rows that are alike must not all change their choice at one price."""
    return spent * (1 + 1e-9 * np.arange(len(spent)))[:, None]


def _search(goal: Floats, spent: Floats, limit: float) -> tuple[Ints, float]:
    """The choices at the lowest price that keeps the limit, and that price.

    One set of choices is within the limit and one is over it. The best set at the price that makes
    those two equal replaces one of them, until there is none between them.
    """
    costs, price = untied(spent), _LEAST_PRICE
    within = np.where(np.isfinite(goal), spent, np.inf).argmin(1)
    over = (goal + price * costs).argmin(1)
    if total(spent, over) <= limit:
        return over, price
    for _ in range(_MOST_TRIES):
        rows = np.flatnonzero(within != over)  # the others are settled
        low, high = (rows, within[rows]), (rows, over[rows])
        price = float((goal[low] - goal[high]).sum() / (costs[high] - costs[low]).sum())
        found = (goal[rows] + price * costs[rows]).argmin(1)
        if (found == low[1]).all() or (found == high[1]).all():
            break
        tried = within.copy()
        tried[rows] = found
        within, over = (tried, over) if total(spent, tried) <= limit else (within, tried)
    return within, price


def _refine(choices: Ints, price: float, goal: Floats, spent: Floats, room: float) -> Ints:
    chosen = np.arange(len(goal)), choices
    goal, spent = goal - goal[chosen][:, None], spent - spent[chosen][:, None]
    # A better solution's regrets add up to less than the worth of the room that is left.
    regret, worth = goal + price * spent, price * room
    regret[chosen] = np.inf
    nearest = regret.min(1)
    rows = [row for row in np.argsort(nearest, kind="stable")[:_OPEN_ROWS] if nearest[row] < worth]
    regret[chosen] = 0

    goals, spends, paths = np.zeros(1), np.zeros(1), np.zeros((1, 0), np.int64)
    best, best_goal = paths[0], 0.0
    for row in rows:
        options = np.flatnonzero(regret[row] < worth)
        goals = np.add.outer(goals, goal[row, options]).ravel()
        spends = np.add.outer(spends, spent[row, options]).ravel()
        kept = _front(goals, spends, goals + price * spends, worth)
        earlier, option = np.divmod(kept, len(options))
        goals, spends = goals[kept], spends[kept]
        paths = np.column_stack([paths[earlier], options[option]])
        within = np.where(spends <= room, goals, np.inf)
        if within.min() < best_goal:
            best, best_goal = paths[within.argmin()], within.min()
    choices[rows[: len(best)]] = best
    return choices


def _front(goals: Floats, spends: Floats, regrets: Floats, worth: float) -> Ints:
    """The most promising states that no other beats in both goal and spending."""
    open_ = np.flatnonzero(regrets < worth)
    order = open_[np.lexsort((goals[open_], spends[open_]))]
    lowest = np.minimum.accumulate(goals[order])
    front = order[np.r_[True, lowest[1:] < lowest[:-1]]]
    return front[np.argsort(regrets[front], kind="stable")[:_STATES]]
