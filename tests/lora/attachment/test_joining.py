import random

import torch
from planted import randn
from torch import nn

from lora_spectra.lora.attachment.branches import Branches
from lora_spectra.lora.attachment.placement import Term
from lora_spectra.lora.core.layers import Dense, LowRank, factors

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def term_with_change(module, seed, taken, placed):
    """With its change as a float64 matrix of the module's shape."""
    layer = LowRank(randn(seed, 24, 1 + seed).half(), randn(seed + 50, 1 + seed, 8).half(), 0.5)
    whole, change = 0.5 * layer.up.double() @ layer.down.double(), torch.zeros(24, 8).double()
    sources, targets = ([i for span in x for i in range(*span)] for x in (taken, placed))
    change[targets] = whole[sources]
    return Term(str(seed), layer, "", module, "weight", taken, placed), change


@torch.no_grad()
def test_a_changed_stack_takes_the_factors_that_it_shares_from_the_last_one():
    module, everything = nn.Linear(8, 24), [(0, 24)]
    layouts = [
        (everything, everything),
        (everything, everything),
        (everything, [(12, 24), (0, 12)]),
        ([(8, 16)], [(0, 8)]),
        ([(0, 4), (20, 24)], [(16, 24)]),
    ]
    changes = dict(term_with_change(module, i, *x) for i, x in enumerate(layouts))
    bias = Term("bias", Dense(randn(9, 24, 1).half()), "", module, "bias", everything, everything)
    x, earlier, chance = randn(7, 3, 8), Branches([]), random.Random(0)
    outputs = {term: x.double() @ change.T for term, change in changes.items()}
    outputs[bias] = bias.layer.delta.double().T.expand(3, -1)
    originals = {term: [x.clone() for x in factors(term.layer)] for term in outputs}
    for _ in range(40):
        terms = chance.sample([*outputs], chance.randint(1, 5))
        held = {term for branch in earlier.all for term in branch.terms}
        for term, values in originals.items():  # Reading a held factor again would give NaN.
            for factor, value in zip(factors(term.layer), values, strict=True):
                factor.copy_(value * torch.nan if term in held else value)
        gains, branches = {term: chance.uniform(-1, 1) for term in terms}, Branches(terms)
        branches.move_to(DEVICE, torch.float32, earlier)
        branches.set_gains(gains.get)
        got = branches.all[0](module, (x.to(DEVICE),), torch.zeros(3, 24, device=DEVICE))
        wanted = sum(gain * outputs[term] for term, gain in gains.items())
        torch.testing.assert_close(got.cpu(), wanted.float())
        assert not any(branch.joined for branch in earlier.all)
        earlier = branches
