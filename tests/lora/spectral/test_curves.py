from dataclasses import replace
from itertools import product

import numpy as np
import planted
import pytest
import torch

from lora_spectra.lora.spectral.budget import Budget
from lora_spectra.lora.spectral.rank_allocation import size_curve


@pytest.mark.parametrize("seed", range(4))
def test_no_choice_of_ranks_beats_a_point_of_the_size_curve(seed):
    """Against trying them all, with a DoRA, which cannot go, and a LoKr, which may stay one."""
    dora = replace(planted.layer(1, rank=4), magnitude=torch.ones(96, 1))
    lokr = planted.every_kind()[0].layers[planted.name(4)]
    lora = planted.of(planted.layer(0, rank=4), planted.layer(2, (20, 30), 4), dora, lokr)
    random = np.random.default_rng(seed)
    spectra = -np.sort(-random.lognormal(size=(4, 4))) * random.lognormal(0, 2, (4, 1))
    budget = Budget.of(lora, {}, lora.layers, spectra)
    plans = np.array([*product(range(5), range(5), range(1, 5), range(-1, 5))])
    sizes = budget.fixed_bytes + budget.bytes[range(4), plans].sum(1)
    errors = np.sqrt(budget.lost[range(4), plans].sum(1) / np.square(spectra).sum())
    curve = size_curve(budget)
    assert len(curve) > 5 and curve[-1]["error"] == 0
    for point in curve:
        assert point["error"] == pytest.approx(errors[sizes <= point["bytes"]].min(), abs=1e-12)
