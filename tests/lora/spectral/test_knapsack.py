from itertools import product

import numpy as np
import pytest

from lora_spectra.lora.spectral import knapsack


@pytest.mark.parametrize("seed", range(40))
def test_small_tables_are_solved_exactly(seed):
    random = np.random.default_rng(seed)
    goal = np.sort(random.exponential(size=(5, 4)) ** 3, axis=1)[:, ::-1].copy()
    spent = random.integers(1, 200, size=(5, 4)).cumsum(1).astype(float)
    goal[random.integers(5), random.integers(4)] = np.inf
    limit = random.uniform(knapsack.least_spent(goal, spent), spent[:, -1].sum())
    everything = np.array(list(product(range(4), repeat=5)))
    goals, spends = (table[np.arange(5), everything].sum(1) for table in (goal, spent))
    choices = knapsack.solve(goal, spent, limit)
    assert knapsack.total(spent, choices) <= limit
    assert knapsack.total(goal, choices) == pytest.approx(goals[spends <= limit].min())


def test_rows_that_are_all_alike_still_fill_the_limit():
    spent = np.tile(np.arange(9.0), (300, 1))
    choices = knapsack.solve(8 - spent, spent, 1003.0)
    assert 996 <= knapsack.total(spent, choices) <= 1003
