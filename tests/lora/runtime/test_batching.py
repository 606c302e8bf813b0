import copy
import pickle

import numpy as np
import planted
import pytest
import torch
from planted import same_bits

from lora_spectra import resize
from lora_spectra.kernels.ragged import Ragged
from lora_spectra.lora.core.layers import LowRank
from lora_spectra.lora.runtime.batching import unpack


@pytest.mark.parametrize("odd", [(64, 4), (33, 4), (64, 3), (64, 0)])
def test_each_layer_is_its_own_part_of_the_buffers(odd):
    heights, widths = np.array([(32, 4), (96, 4)] * 6 + [odd] * 2 + [(64, 4)] * 12).T
    how = {"width": 4, "dtype": torch.float32, "device": torch.device("cpu")}
    up, down = (Ragged.empty(np.sort(heights), widths, transposed=t, **how) for t in (False, True))
    for side in (up, down):
        torch.arange(len(side.buffer), out=side.buffer)
    like = [LowRank(up.buffer, up.buffer, 2.0, (i,), torch.ones(1)) for i in range(len(up))]
    layers = list(unpack((up, down), like, how["device"]))
    for i, (got, old) in enumerate(zip(layers, like, strict=True)):
        shapes = [[int(n[i]) for n in side.stored_shape] for side in (up, down)]
        sides = [(torch.arange(m * n) + up.starts[i]).view(m, n).float() for m, n in shapes]
        assert type(got) is LowRank
        assert torch.equal(got.up, sides[0]) and torch.equal(got.down, sides[1])
        assert got.up.is_contiguous() and got.down.is_contiguous()
        assert (got.scale, got.kernel) == (1, old.kernel) and got.magnitude is old.magnitude


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_result_can_be_copied(clone):
    small, _ = resize(planted.lora(1, (6,) * 24, ((64, 32),)), rank=2)
    assert same_bits(clone(small), small)


def test_a_pickle_holds_each_value_once():
    small, _ = resize(planted.lora(1, (32,) * 24, ((640, 320),)), rank=16)
    values = sum(x.up.nbytes + x.down.nbytes for x in small.layers.values())
    assert values < len(pickle.dumps(small)) < 1.1 * values
