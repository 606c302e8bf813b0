"""A trained head, or a `set_weight`, gets its weight in a merge or is refused."""

import json

import pytest
import torch
from layouts import error, pair, peft_pair, randn
from safetensors.torch import load_file, save_file

import lora_spectra as ls
from lora_spectra.cli import main
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.operations.save import to_state_dict

HEAD = "base_model.model.lm_head.weight"
BASE = {"model.q.weight": randn(0, 12, 8), "lm_head.weight": randn(1, 5, 8)}
HEADS = randn(2, 5, 8), randn(3, 5, 8)
CONTROL = pair("diffusion_model.blocks.0.q") | pair("diffusion_model.blocks.1.q")
CONTROL |= {"diffusion_model.blocks.1.norm.set_weight": randn(4, 8)}


@pytest.fixture(autouse=True)
def _adapters(tmp_path, monkeypatch):
    """`a` and `b` have a head, and `plain` has none."""
    monkeypatch.chdir(tmp_path)
    save_file(BASE, "base.safetensors")
    for seed, (name, head) in enumerate(zip(("a", "b", "plain"), (*HEADS, None), strict=True)):
        (folder := tmp_path / name).mkdir()
        tensors, config = (
            peft_pair("base_model.model.model.q", seed=seed),
            {"r": 2, "lora_alpha": 2},
        )
        if head is not None:
            tensors[HEAD], config["modules_to_save"] = head, ["lm_head"]
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))


def merged(line):
    """The result's head, if it has one, and the modules that its configuration lists."""
    assert main(f"{line} -o out".split()) == 0
    with open("out/adapter_config.json") as file:
        listed = json.load(file).get("modules_to_save")
    return load_file("out/adapter_model.safetensors").get(HEAD), listed


@pytest.mark.parametrize(
    ("line", "weights"),
    [
        ("merge plain a --weights 0.1 1", (1, 0)),
        ("merge a a", (1, 0)),
        ("merge a b --method mean --weights 1 3", (0.25, 0.75)),
        ("merge a plain --weights 0.1 1 --base base.safetensors", (0.1, 0)),
        ("merge plain a b --weights 1 2 -0.5 --base base.safetensors", (2, -0.5)),
        ("convert a --strength-model 0.5 --base base.safetensors", (0.5, 0)),
    ],
)
def test_a_head_gets_its_weight(line, weights):
    head, listed = merged(line)
    old = BASE["lm_head.weight"]
    wanted = old + sum(weight * (x - old) for weight, x in zip(weights, HEADS, strict=True))
    assert error(head, wanted) < 1e-6 and listed == ["lm_head"]


@pytest.mark.parametrize("line", ["merge a plain --weights 0.1 1", "merge a b"])
def test_without_the_base_it_is_refused_or_left_out(line, capsys):
    assert main(f"{line} -o out".split()) == 1
    assert "lm_head.weight: it replaces a weight" in capsys.readouterr().err
    assert merged(f"{line} --partial --json") == (None, None)
    report = json.loads(capsys.readouterr().out)
    assert report["left_out"] == [HEAD] and report["error"] > 0.01


def test_an_input_of_weight_0_gives_no_head():
    assert merged("merge a plain --weights 0 1") == (None, None)


def test_a_set_weight_follows_its_block():
    lora = from_state_dict(CONTROL)
    assert not ls.reweight(lora, blocks="blocks.1=0").carried
    assert ls.reweight(lora, blocks="blocks.0=0.5").carried == lora.carried
    with pytest.raises(ls.LoraError, match=r"blocks\.1\.norm\.set_weight: it replaces a weight"):
        ls.reweight(lora, blocks="blocks.1=0.5")
    base = {"blocks.1.norm.weight": torch.ones(8), "other.0.weight": torch.ones(8)}
    tensors = to_state_dict(ls.merge([lora], [0.5], base=base)[0])
    assert error(tensors["diffusion_model.blocks.1.norm.diff"], 0.5 * (randn(4, 8) - 1)) < 1e-6
    assert not any("set_weight" in key for key in tensors)
