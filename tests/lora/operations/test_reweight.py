import math
from dataclasses import replace

import planted
import pytest
import torch

from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.core.value import Lora
from lora_spectra.lora.operations.reweight import parse_blocks, reweight

NAMES = (
    "blocks.1.attn.q",
    "blocks.1.mlp.fc",
    "blocks.12.attn.qkv:k",
    "text_encoders.clip_l.transformer.text_model.encoder.layers.3.mlp.fc1",
)
LORA = Lora(
    {name: planted.layer(i, scale=1.0) for i, name in enumerate(NAMES)},
    vectors={"blocks.1.attn.q.bias": torch.ones(96)},
)


def scales(**options):
    layers = reweight(LORA, **options).layers
    return [layers[name].scale if name in layers else None for name in NAMES]


@pytest.mark.parametrize(
    ("rules", "want"),
    [
        ("blocks.1=0.5", [0.5, 0.5, 1, 1]),
        ("attn=2", [2, 1, 2, 1]),
        ("blocks.1*=0.5, mlp=0", [0.5, None, 0.5, None]),
        ("blocks.[0-9] = -1\r\nk=3\n", [-1, -1, 3, 1]),
        ("attn=2, *=0.5, attn=3", [3, 0.5, 3, 0.5]),
        ("clip_l.3=0.25", [1, 1, 1, 0.25]),
    ],
)
def test_the_last_matching_pattern_sets_the_weight(rules, want):
    assert scales(blocks=parse_blocks(rules)) == want


def test_strengths_multiply_block_weights_and_reach_biases():
    assert scales(strength_model=2, strength_clip=0.5, blocks={"mlp": 3}) == [2, 6, 2, 1.5]
    assert reweight(LORA, strength_model=2, blocks={"q": 3}).vectors["blocks.1.attn.q.bias"][0] == 6
    assert not reweight(LORA, strength_model=0).vectors


def test_a_pattern_that_matches_nothing_lists_the_blocks():
    with pytest.raises(LoraError, match=r"'blocks\.2'.*blocks\.1, blocks\.12, clip_l\.3"):
        reweight(LORA, blocks={"blocks.2": 0.5})


@pytest.mark.parametrize("rules", ["attn", "attn=much", "attn=0,5", "a=b=1"])
def test_a_rule_that_cannot_be_read(rules):
    with pytest.raises(LoraError, match="pattern=weight"):
        parse_blocks(rules)


def test_weights_must_be_finite():
    with pytest.raises(LoraError, match=r"attn.*not finite"):
        reweight(LORA, blocks={"attn": math.nan})


def test_a_dora_layer_can_be_kept_or_left_out_but_not_scaled():
    dora = planted.changed(LORA, lambda x: replace(x, magnitude=torch.ones(96, 1)))
    assert len(reweight(dora, strength_clip=0).layers) == 3
    with pytest.raises(LoraError, match=r"DoRA.*base"):
        reweight(dora, strength_model=0.5)
