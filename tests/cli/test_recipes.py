"""`inspect` prints the commands that make a saved file again."""

import shlex

import planted
import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_spectra as ls
from lora_spectra.lora.presentation.recipes import commands, file_name


def repeated(run, name):
    """Runs the commands that `inspect` prints for a file, and gives their result."""
    printed = run(f"inspect {name}").partition("To make it again:\n")[2].partition("\n\n")[0]
    lines = [line.strip() for line in printed.splitlines()]
    for line in lines:
        if not line.startswith("#"):
            run("", *shlex.split(line)[1:])
    return ls.load(name.replace(".", "-again.")), [line for line in lines if line.startswith("#")]


def test_a_chain_of_steps_in_memory_is_repeated_from_its_files(run, here):
    (here / "b.safetensors").rename("my b (1).safetensors")
    a, b = ls.load("a.safetensors"), ls.load("my b (1).safetensors")
    moved, fixed, _ = ls.align(ls.reweight(a, strength_model=0.5, blocks={"*.1": 2}), b)
    merged = ls.merge([fixed, moved, a], [1, 0.5, 0.25], method="ties", density=0.5)[0]
    result = ls.resize(merged, max_error=0.2, dtype=torch.float16)[0]
    ls.save(result, "made.safetensors")
    again, comments = repeated(run, "made.safetensors")
    assert planted.gap(again, result) < 2e-3 and again.dtype == torch.float16
    assert {line.split()[-1].strip(".") for line in comments} == {a.read_as.hash, b.read_as.hash}
    assert a.read_as.hash != b.read_as.hash == run("inspect --json", b.name)["hash"]
    assert file_name(result) == "my_b_1_+a+a-ties-error20"


def test_a_chain_of_saved_files_is_repeated_from_the_first_ones(run, here):
    run("convert a.safetensors -o half.safetensors --dtype fp16")
    run("resize b.safetensors -o small.safetensors --rank 2")
    run("merge half.safetensors small.safetensors -o both.safetensors --weights 1 0.5")
    run("resize both.safetensors -o chain.safetensors --rank 3")
    for name in ("half", "small", "both"):
        (here / f"{name}.safetensors").unlink()
    again, comments = repeated(run, "chain.safetensors")
    assert planted.gap(again, ls.load("chain.safetensors")) == 0
    assert [line.split()[1] for line in comments] == ["a.safetensors", "b.safetensors"]


def test_stripping_leaves_no_name_in_the_recipe_and_says_which_tags_stay(run, here):
    tags = {"ss_tag_frequency": '{"1_x": {"ink": 9, "cat": 2}}'}
    save_file(load_file("a.safetensors"), "private.safetensors", tags)
    report = run(
        "convert private.safetensors -o x.safetensors --json --dtype fp16", "--strip-training"
    )
    assert "trigger words: ink." in report["warnings"][0]
    assert b"private" not in (here / "x.safetensors").read_bytes()


def test_an_extraction_names_its_checkpoints_by_their_values(run, here):
    base = {f"{name}.weight": planted.randn(0, 32, 32) for name in ("blocks.0.q", "blocks.1.q")}
    save_file(base, "base.safetensors")
    save_file({key: x + 0.1 * x.T for key, x in base.items()}, "tuned.safetensors")
    run("extract base.safetensors tuned.safetensors --rank 4 -o x.safetensors")
    wanted = ls.load("x.safetensors")
    again, comments = repeated(run, "x.safetensors")
    assert planted.gap(again, wanted) == 0 and len({x.split()[-1] for x in comments}) == 2


def test_a_recipe_without_hashes_is_still_printed():
    steps = [{"command": "resize", "inputs": ["a.sft"], "rank": 2, "error": 0.3}]
    steps.append({"command": "reweight", "strength_model": 0.5, "strength_clip": 1, "blocks": {}})
    assert commands(steps, "b.sft") == [
        "lora-spectra resize a.sft --rank 2 -o step-1.safetensors --dtype fp32",
        "lora-spectra convert step-1.safetensors --strength-model 0.5 --strength-clip 1"
        " -o b-again.safetensors",
    ]


@pytest.mark.parametrize("name", ['$(id)"; `id` %PATH%\n&&', "--force", "a;b|c"])
def test_a_name_in_a_recipe_stays_one_plain_word(name):
    [line] = commands([{"command": "resize", "inputs": [name], "rank": 2}], "b.sft")
    words = shlex.split(line)
    assert len(words) == 7 and not words[2].startswith("-") and not {*"$`%\n"} & {*line}


@pytest.mark.parametrize("step", [{}, {"command": "merge", "weights": 3}, {"command": "align"}])
def test_a_damaged_recipe_is_called_that(step):
    assert commands([step | {"inputs": ["b.sft"]}], "a.sft") == ["# Its recipe is damaged."]
