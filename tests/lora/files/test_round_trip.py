"""What we write, we read: whatever the inputs' dialects, ranks and names."""

import json
import random

import pytest
from layouts import error, only_delta, pair, peft_pair
from safetensors.torch import save_file

import lora_spectra as ls
from lora_spectra.lora.families import DIALECTS
from lora_spectra.lora.files import limits, safetensors
from lora_spectra.lora.files.loading import from_state_dict

PREFIXES = ["base_model.model.", "diffusion_model.", "transformer.", "unet.", "", "lora_unet_"]
NAMES = ["fc", "a+b", "a|b", "(x)", "x*", "a b", "[0]", "é", "a\\d", "^up$", "p.fc", "fc.fc", "a?"]
ENDINGS = [("lora_B", "lora_A"), ("lora_up", "lora_down")]


def random_lora(chance, seed):
    """Its tensors, and each layer's change by its path."""
    prefix, endings, tensors, changes = chance.choice(PREFIXES), chance.choice(ENDINGS), {}, {}
    alpha = chance.choice([None, None, 3])
    for n, name in enumerate(["fc", *chance.sample(NAMES[1:], 4)]):
        path = f"stack.{chance.randrange(2) if n else 0}.{name}"
        stem = prefix + (path.replace(".", "_") if prefix.endswith("_") else path)
        layer = pair(stem, (12, 8), chance.randint(1, 3), 10 * seed + n, alpha, endings)
        tensors |= layer
        changes[path.replace(".", "_")] = only_delta(layer)
    return from_state_dict(tensors), changes


@pytest.mark.parametrize("seed", range(60))
def test_a_saved_merge_opens_with_the_same_changes(seed, tmp_path):
    chance = random.Random(seed)
    loras, changes = zip(
        *(random_lora(chance, n) for n in range(chance.randint(1, 3))), strict=True
    )
    merged, _ = ls.merge(loras)
    flat = any("." not in key.stem for key in merged.spelling.keys.values())
    outputs = [("out.safetensors", x) for x in (None, *DIALECTS)] + [("folder", None)] * (not flat)
    for name, dialect in outputs:
        ls.save(merged, tmp_path / name, dialect=dialect, force=True)
        found = {k.replace(".", "_"): x for k, x in ls.load(tmp_path / name).layers.items()}
        assert found.keys() == {path for one in changes for path in one}
        for path, layer in found.items():
            assert error(layer.dense(), sum(one.get(path, 0) for one in changes)) < 1e-5
    if not flat:
        config = json.loads((tmp_path / "folder" / "adapter_config.json").read_text())
        assert config["r"] == max(layer.rank for layer in merged.layers.values())


def test_a_header_for_pefts_keys_says_nothing_of_other_keys(tmp_path):
    tensors = peft_pair("base_model.model.stack.0.fc", rank=4) | peft_pair(
        "diffusion_model.stack.1.fc"
    )
    ls.save(from_state_dict(tensors), tmp_path / "out.safetensors")
    assert [x.rank for x in ls.load(tmp_path / "out.safetensors").layers.values()] == [4, 2]


def folder(path, name="model.layers.10.self_attn.q_proj", **settings):
    save_file(peft_pair(f"base_model.model.{name}"), path / "adapter_model.safetensors")
    (path / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 2, **settings}))
    return path


@pytest.mark.parametrize(
    "pattern", ["(.|.)" * 27 + "!", ".?" * 40 + "!", ".*" * 9 + "!", "(.|.)*!", "(?x:(.|.) *)!"]
)
def test_a_pattern_that_could_take_hours_is_refused(pattern, tmp_path):
    with pytest.raises(ls.LoraError, match="too intricate"):
        ls.load(folder(tmp_path, alpha_pattern={pattern: 4}))


def test_many_slow_patterns_are_refused_together(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.01)
    with pytest.raises(ls.LoraError, match="too intricate"):
        ls.load(folder(tmp_path, alpha_pattern={"(.|.)" * 16 + f"!{n}": 4 for n in range(50)}))


def test_a_usual_pattern_is_followed(tmp_path):
    found = ls.load(folder(tmp_path, alpha_pattern={r".*layers\.[0-9]+\..*(q|k)_proj": 4}))
    assert [x.scale for x in found.layers.values()] == [2]


def test_loftq_is_flagged(tmp_path):
    assert "LoftQ" in ls.load(folder(tmp_path, init_lora_weights="loftq")).notes[0]


def test_a_rank_over_the_limit_is_refused_from_the_header(tmp_path, monkeypatch):
    save_file(pair("lora_unet_a", (1, 1), limits.RANK + 1), tmp_path / "a.safetensors")
    monkeypatch.delattr(safetensors.OpenedFile, "read")
    with pytest.raises(ls.LoraError, match="layer lora_unet_a: its rank is 8,193"):
        ls.load(tmp_path / "a.safetensors")
