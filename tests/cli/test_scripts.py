"""What scripts need: an object for every failure, and `check` and `convert` on folders."""

from pathlib import Path

import pytest
from layouts import pair, peft_pair
from safetensors.torch import load_file, save_file

import lora_spectra as ls

GOOD = pair("diffusion_model.blocks.0.self_attn.q", (1536, 1536), 8)
BAD = peft_pair("transformer.blocks.0.attn1.to_q", (1536, 1536), 8)


@pytest.fixture
def folder(here):
    Path("lib/sub").mkdir(parents=True)
    save_file(GOOD, "lib/good.safetensors")
    save_file(BAD, "lib/sub/bad.sft")
    Path("lib/sub/bad.txt").write_text("ink")
    Path("lib/cut.safetensors").write_bytes(b"12")
    return contents("lib")


def contents(name):
    return {x.relative_to(name): x.read_bytes() for x in Path(name).rglob("*") if x.is_file()}


def loads(path):
    return ls.check(path, "comfyui")["loaders"]["comfyui"]["loads"]


@pytest.mark.parametrize(
    ("command", "status", "code"),
    [
        ("inspect none.safetensors", 1, None),
        ("convert lib/good.safetensors -o lib/cut.safetensors", 1, "exists"),
        ("resize lib/good.safetensors -o out.safetensors", 2, "wrong_call"),
        ("resize --rank x", 2, "wrong_call"),
    ],
)
def test_a_failure_is_an_object_too(run, folder, command, status, code):
    report = run(command, "--json", status=status)
    (failure,) = report["failed"]
    assert report["command"] == command.split()[0] and failure["code"] == code
    assert failure["message"] in run(command, status=status)


def test_check_takes_a_folder(run, folder):
    report = run("check lib --for comfyui --json", status=1)
    found = {Path(x["inputs"][0]): x["loaders"]["comfyui"]["loads"] for x in report["files"]}
    assert found == {Path("lib/good.safetensors"): True, Path("lib/sub/bad.sft"): False}
    assert [Path(x["file"]).name for x in report["failed"]] == ["cut.safetensors"]


def test_convert_to_another_folder_replaces_nothing_for_good(run, folder):
    command = "convert lib -o out --for comfyui --json"
    assert len(run(command, status=1)["files"]) == 2 and contents("lib") == folder
    assert loads("out/sub/bad.safetensors") and Path("out/sub/bad.txt").read_text() == "ink"
    save_file(BAD, "out/good.safetensors")
    assert run(command, status=1)["files"] == []
    assert run(command, "--force", status=1)["originals_bytes"] and loads("out/good.safetensors")
    run("restore out")
    assert load_file("out/good.safetensors").keys() == BAD.keys()


def test_convert_in_place_can_be_undone(run, folder):
    assert "--force" in run("convert lib -o lib --for comfyui", status=1)
    report = run("convert lib -o lib --for comfyui --force --json", status=1)
    assert [Path(x["output"]) for x in report["files"]] == [Path("lib/sub/bad.sft")]
    assert loads("lib/sub/bad.sft") and "good.safetensors" in report["notes"][0]
    run("restore lib")
    assert contents("lib") == folder


def test_a_resize_in_place_keeps_an_earlier_conversion(run, folder):
    run("convert lib -o lib --title Ink --force", status=1)
    run("resize lib -o lib --rank 2 --force", status=1)
    lora = ls.load("lib/good.safetensors")
    assert lora.metadata["modelspec.title"] == "Ink"
    assert {layer.rank for layer in lora.layers.values()} == {2}
    run("restore lib")
    assert contents("lib") == folder


def test_convert_writes_a_peft_folder_for_each_file(run, folder):
    run("convert lib -o out --for peft", status=1)
    assert ls.check("out/sub/bad", "peft")["loaders"]["peft"]["loads"]


def test_python_takes_and_gives_state_dicts():
    assert all(x.equal(GOOD[key]) for key, x in ls.to_state_dict(ls.load(GOOD)).items())
    assert ls.to_state_dict(ls.convert(ls.load(GOOD), loader="peft")).keys() == {
        key.replace("transformer.", "base_model.model.") for key in BAD
    }
    for wrong in ({}, {"a": 1}):
        with pytest.raises(ls.LoraError):
            ls.load(wrong)
