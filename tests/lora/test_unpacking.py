import copy
import pickle

import planted
import pytest
import torch
from planted import same_bits

from lora_spectra import resize
from lora_spectra.lora import unpacking


def test_the_views_are_made_once_and_only_when_read(monkeypatch):
    calls, unpacked = [], unpacking.unpacked
    monkeypatch.setattr(unpacking, "unpacked", lambda x: calls.append(len(x)) or unpacked(x))
    lora = planted.lora(1, (6,) * 8)
    small, _ = resize(lora, rank=2)
    assert not calls
    assert list(small.layers) == list(lora.layers)
    assert dict(small.layers) == dict(small.layers.items())
    assert calls == [8, 8]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_an_unread_result_can_be_copied(clone):
    first, second = (resize(planted.lora(1), rank=2)[0] for _ in range(2))
    assert same_bits(clone(first), second)


def test_a_result_of_inference_mode_can_be_read_outside_it():
    with torch.inference_mode():
        small, _ = resize(planted.lora(1), rank=2)
    assert same_bits(small, resize(planted.lora(1), rank=2)[0])
