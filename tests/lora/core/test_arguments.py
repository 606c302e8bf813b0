import numpy as np
import planted
import pytest
import torch

import lora_spectra as ls

A, B = planted.lora(1), planted.lora(2)
CALLS = {
    "inspect": ls.inspect,
    "resize": lambda x: ls.resize(x, rank=1),
    "align": lambda x: ls.align(x, B),
    "align to": lambda x: ls.align(B, x),
    "merge": lambda x: ls.merge([B, x]),
    "compare": lambda x: ls.compare([B, x]),
    "reweight": ls.reweight,
    "convert": ls.convert,
    "dora_to_lora": lambda x: ls.dora_to_lora(x, {}),
    "save": lambda x: ls.save(x, "never.safetensors"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_what_is_no_lora_is_told_how_to_become_one(call, tmp_path):
    slips = [("a.sft", r"load\('a.sft'\)"), (tmp_path, "pass load"), ((A, {}), "lora, report =")]
    for value, advice in [*slips, ({}, "load")]:
        with pytest.raises(ls.LoraError, match=advice):
            call(value)


def test_what_is_no_file_or_checkpoint_is_told_what_to_pass():
    module = torch.nn.Linear(2, 2)
    for call, advice in [
        (lambda: ls.check((A, {})), "lora, report ="),
        (lambda: ls.load(A), "give a path"),
        (lambda: ls.check(A, model=module), r"state_dict\(\)"),
        (lambda: ls.extract(module, module, rank=1), r"state_dict\(\)"),
        (lambda: ls.convert(A, model=B), "a path or a dict of tensors, not a Lora"),
    ]:
        with pytest.raises(ls.LoraError, match=advice):
            call()


@pytest.mark.parametrize("function", [ls.merge, ls.compare])
def test_one_lora_is_no_list(function):
    with pytest.raises(ls.LoraError, match=r"\[a, b\]"):
        function(A)


@pytest.mark.parametrize(
    "weights", [{0: 0.7, 1: 0.3}, {"a": 1, "b": 2}, "12", 0.5, {1, 2}, [1, None]]
)
def test_weights_are_a_list(weights):
    with pytest.raises(ls.LoraError, match=r"such as \[1, 0.5\]"):
        ls.merge([A, B], weights)


@pytest.mark.parametrize("kind", [tuple, iter, np.array, torch.tensor])
def test_any_sequence_of_weights_will_do(kind):
    assert ls.merge([A, B], kind([2, 0.5]))[1]["weights"] == [2, 0.5]


def test_blocks_are_a_dict():
    with pytest.raises(ls.LoraError, match="must be a dict"):
        ls.reweight(A, blocks=["attn", 0.5])
