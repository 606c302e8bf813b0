"""Only a copy is called a copy, and in a group of relatives every pair is close."""

import math
import os
import shutil
from itertools import combinations
from pathlib import Path

import pytest
import tiny_loras
import torch
from needs import symlink
from planted import randn
from safetensors.torch import save_file

import lora_spectra as ls
from lora_spectra.lora.collection import library
from lora_spectra.lora.collection.scan import browse, set_aside
from lora_spectra.lora.runtime.job import Run

STEM = "diffusion_model.double_blocks.0.img_attn.proj"
UP = f"{STEM}.lora_up.weight"
EXTRAS = {f"{STEM}.diff_b": randn(1, 128), "emb_params": randn(2, 2, 8)}
MAGNITUDE = {f"{STEM}.dora_scale": 5 + randn(3, 128, 1).abs()}
BASE = tiny_loras.tensors(0) | EXTRAS


def write(name, tensors, metadata=None):
    save_file({key: x.contiguous() for key, x in tensors.items()}, f"lib/{name}.sft", metadata)


@pytest.mark.parametrize("dialect", ["comfy", "kohya", "diffusers"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_other_factors_keys_and_rounding_make_a_copy(dtype, dialect):
    write("z", BASE)
    refactored, _ = ls.resize(ls.load("lib/z.sft"), rank=8)
    ls.save(refactored, "lib/other.safetensors", dtype=dtype, dialect=dialect)
    assert ls.scan("lib")["copies"] == [{"files": ["other.safetensors", "z.sft"], "keep": "z.sft"}]


def one_changed(key, tensors):
    changed = tensors[key].clone()
    changed.view(-1)[0] *= 1.002
    return tensors | {key: changed}


DORA, TEXT = BASE | MAGNITUDE, tiny_loras.tensors(5, tiny_loras.TEXT_LAYER)
QUIET = BASE | {UP: BASE[UP] / 1000}
NO_COPIES = {
    "strength": (BASE, {k: 1.001 * x if "_up" in k else x for k, x in BASE.items()}),
    "a weak layer": (QUIET, QUIET | {UP: QUIET[UP].flip(0)}),
    "one more layer": (BASE, BASE | {k: x / 100 for k, x in TEXT.items()}),
    "bias": (BASE, one_changed(f"{STEM}.diff_b", BASE)),
    "no bias": (BASE, {k: x for k, x in BASE.items() if "diff_b" not in k}),
    "embedding": (BASE, one_changed("emb_params", BASE)),
    "magnitude": (DORA, one_changed(f"{STEM}.dora_scale", DORA)),
    "no magnitude": (DORA, BASE),
    "axis": (DORA, BASE | {k: x.T for k, x in MAGNITUDE.items()}),
    "fp8": (BASE, {k: x.to(torch.float8_e4m3fn) if "lora_" in k else x for k, x in BASE.items()}),
}


@pytest.mark.parametrize("difference", NO_COPIES)
def test_any_real_difference_makes_a_relative_and_no_copy(run, difference):
    for name, tensors in zip("ab", NO_COPIES[difference], strict=True):
        write(name, tensors)
    report = ls.scan("lib")
    assert report["duplicates"] == [["a.sft", "b.sft"]] and not report["copies"]
    assert "frees" not in run("scan lib")


def test_late_epochs_and_a_torch_file_with_more_in_it_are_no_copies():
    for epoch in "12":
        write(epoch, {k: x.bfloat16() for k, x in BASE.items()}, {"ss_epoch": epoch})
    torch.save({"state_dict": BASE, "ema": {"x": torch.ones(2)}}, "lib/more.pt")
    report = ls.scan("lib")
    assert len(report["duplicates"][0]) == 3 and not report["copies"]


def test_links_never_count_as_space_to_free():
    write("real", BASE)
    Path("elsewhere").mkdir()
    shutil.copy("lib/real.sft", "elsewhere/far.sft")
    symlink("lib/alias.sft", "real.sft")
    symlink("lib/linked", "../elsewhere")
    os.link("lib/real.sft", "lib/hard.sft")
    assert not ls.scan("lib")["copies"]
    paths = {path.name: path for path in Path("lib").glob("*.sft")}
    assert not browse(paths, "real.sft", Run())["copies"]
    os.remove("lib/hard.sft")
    shutil.copy("lib/real.sft", "lib/a.sft")  # The link needs the other one.
    assert ls.scan("lib")["copies"] == [{"files": ["a.sft", "real.sft"], "keep": "real.sft"}]


def test_a_copy_is_checked_again_before_it_is_set_aside():
    for name in "abc":
        write(name, BASE, {"note": name})
    copies = ls.scan("lib")["copies"]
    write("c", tiny_loras.tensors(1))
    report = set_aside(Path("lib"), copies)
    assert report["set_aside"] == ["b.sft"] and "no longer" in report["failed"][0]["message"]
    os.remove("lib/a.sft")
    assert not set_aside(Path("lib"), copies)["set_aside"] and Path("lib/c.sft").exists()


def write_family(ups):
    """Files of one layer with these up factors. Returns their dense changes by name."""
    down = randn(99, 8, 64)
    for n, up in enumerate(ups):
        write(f"{n:02}", {"lora_unet_x.lora_up.weight": up, "lora_unet_x.lora_down.weight": down})
    return {f"{n:02}.sft": (up.double() @ down.double()).flatten() for n, up in enumerate(ups)}


def turned(angle):
    return math.cos(angle) * randn(0, 64, 8) + math.sin(angle) * randn(1, 64, 8)


@pytest.mark.parametrize(
    ("ups", "largest"),
    [
        ([turned(n * math.pi / 12) for n in range(7)], range(2, 3)),  # A chain.
        ([turned(n / 50) for n in range(30)], range(12, 20)),  # The epochs of a run.
        ([randn(0, 64, 8) + 0.12 * randn(n, 64, 8) for n in range(1, 31)], range(30, 31)),
        ([randn(0, 64, 8) + 0.23 * randn(n, 64, 8) for n in range(1, 31)], range(2, 30)),
        ([randn(0, 64, 8) + 0.3 * randn(n, 64, 8) for n in range(1, 31)], range(1)),
    ],
    ids=["chain", "epochs", "close", "at the limit", "not close"],
)
def test_every_pair_of_relatives_is_close_and_few_pairs_are_read(monkeypatch, ups, largest):
    changes, compared, inner = write_family(ups), [], library.total_inner_product
    monkeypatch.setattr(library, "total_inner_product", lambda *x: compared.append(1) or inner(*x))
    report = ls.scan("lib")
    files = {x["file"]: x for x in report["files"]}
    for group in report["duplicates"]:
        for a, b in combinations(group, 2):
            cosine = float(torch.cosine_similarity(changes[a], changes[b], dim=0))
            assert cosine >= 0.95
            assert a != group[0] or files[b]["cosine"] == pytest.approx(cosine, abs=1e-5)
    assert max(map(len, report["duplicates"]), default=0) in largest
    assert len(compared) <= 4 * len(ups) and not report["copies"]
