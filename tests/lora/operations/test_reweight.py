import math
from dataclasses import replace

import layouts
import planted
import pytest
import tiny_loras
import torch

from lora_spectra.lora.core.errors import LoraError
from lora_spectra.lora.core.value import Lora
from lora_spectra.lora.families.blocks import place
from lora_spectra.lora.files.loading import from_state_dict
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


def halved(lora, blocks):
    """The names of the layers that these rules set to 0.5."""
    layers = reweight(lora, blocks=blocks).layers
    return {name for name, x in layers.items() if x.scale == 0.5 * lora.layers[name].scale}


@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [
        ("[20-37]", range(20, 38)),
        ("[0-12]", range(13)),
        ("blocks.[8-11]", range(8, 12)),
        ("*[20-22].mlp", range(20, 23)),
        ("blocks.1[0-4]", range(10, 15)),
        ("blocks.[0-13-4]", [0, 1, 3, 4]),
    ],
)
def test_a_range_means_its_numbers(pattern, numbers):
    lora = Lora(dict.fromkeys((f"blocks.{i}.mlp.2" for i in range(125)), LORA.layers[NAMES[0]]))
    assert halved(lora, {pattern: 0.5}) == {f"blocks.{i}.mlp.2" for i in numbers}


@pytest.mark.parametrize("layout", [name for name in layouts.NAMES if "dora" not in name])
def test_every_label_of_a_panel_is_a_pattern_and_so_is_attn(data, layout):
    lora = replace(from_state_dict(layouts.thinned(layouts.filled(data, layout))), carried={})
    labelled = {}
    for index, name in enumerate(lora.layers):
        for label in (*place(name), *[name] * (index % 20 == 0)):
            labelled.setdefault(label, set()).add(name)
    for label, names in labelled.items():
        assert halved(lora, {label: 0.5}) >= names, label
    assert all("att" in name.lower() for name in halved(lora, "attn=0.5"))


@pytest.mark.parametrize(
    ("layout", "length", "blocks"),
    [
        ("sd15-kohya", 17, {3: "input_blocks.4", 7: "middle_block", 8: "output_blocks.3"}),
        ("sd15-kohya", 26, {2: "input_blocks.1", 13: "middle_block", 25: "output_blocks.11"}),
        ("sdxl-kohya", 12, {1: "input_blocks.4", 5: "middle_block", 11: "output_blocks.5"}),
        ("sdxl-kohya", 20, {9: "input_blocks.8", 10: "middle_block", 11: "output_blocks.0"}),
        ("flux-diffusers", 57, {0: "double_blocks.0", 19: "single_blocks.0"}),
        ("flux-kohya-te1", 58, {1: "double_blocks.0", 57: "single_blocks.37"}),
        ("flux-kohya-te1", 61, {3: "double_blocks.0", 59: "single_blocks.37"}),
    ],
)
def test_a_shared_block_vector_sets_each_block(data, layout, length, blocks):
    lora = from_state_dict(layouts.filled(data, layout))

    def vector(index):
        return ",".join("0.5" if i == index else "1" for i in range(length))

    for index, block in blocks.items():
        assert {place(name)[0] for name in halved(lora, vector(index))} == {block}
    if length != 57:
        encoder = {name for name in lora.layers if name.startswith("text_encoders.")}
        assert halved(lora, f"PRESET:{vector(0)}".replace(",1,", ",\n1, ")) == encoder
    assert not halved(lora, f"{vector(index)}\n{block}=1")
    with pytest.raises(LoraError, match=f"{length}.* numbers, not 3"):
        reweight(lora, blocks="1,0,1")


@pytest.mark.parametrize(
    "form", ["{}", "lbw={}", "[{}]", "( {} )", "NAME: {}", "double_blocks.0=3\n{}", "{},\n"]
)
@pytest.mark.parametrize("between", [",", " ", ", ", ",\n"])
def test_a_block_vector_is_read_as_people_share_it(form, between):
    lora = from_state_dict(tiny_loras.tensors(0))
    vector = form.format(between.join(["0.25", *["1"] * 18, "-2", *["1"] * 37]))
    scaled = reweight(lora, blocks=f"{vector}\nimg_mlp=0")
    gains = {name: x.scale / lora.layers[name].scale for name, x in scaled.layers.items()}
    wanted = {x: 0.25 if "double" in x else -2 for x in lora.layers if "img_mlp" not in x}
    assert gains == wanted
