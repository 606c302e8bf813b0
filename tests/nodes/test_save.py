import os

import pytest
import tiny_loras
import torch
from planted import gap
from safetensors.torch import load_file, save_file

import lora_spectra as ls


def test_save_numbers_its_files_and_load_finds_them(run, load, loras, deltas):
    prefixes = {"a": "墨/ink 1", "b": "墨/ink 1.safetensors"}
    titles = [run("Save", lora=load(x), filename_prefix=prefixes[x]).panel["title"] for x in "ab"]
    assert titles == [f"Saved loras/墨/ink 1_0000{n}_.safetensors" for n in (1, 2)]
    wanted = tiny_loras.deltas(loras / "a.safetensors")
    assert tiny_loras.distance(deltas(load(f"墨{os.sep}ink 1_00001_")), wanted) < 1e-6


def test_save_passes_on_what_reading_the_file_decided(run, load, loras):
    save_file(tiny_loras.tensors(0) | {"emb_params": torch.ones(1, 4)}, loras / "a.safetensors")
    assert "emb_params" in run("Save", lora=load("a")).panel["notes"][-1]


def test_save_converts_the_dialect_and_the_dtype(run, load, loras):
    report = run("Save", lora=load("a"), dialect="kohya", dtype="bf16").report
    saved = load_file(report["output"])
    assert saved["lora_unet_single_blocks_0_linear2.lora_up.weight"].dtype == torch.bfloat16
    wanted = {
        "lora_unet_" + stem.removeprefix("diffusion_model.").replace(".", "_"): delta
        for stem, delta in tiny_loras.deltas(loras / "a.safetensors").items()
    }
    error = tiny_loras.distance(tiny_loras.deltas(saved), wanted)
    assert report["error"] == pytest.approx(error, rel=0.01)


@pytest.mark.parametrize("strip", [False, True])
def test_a_preview_counts_in_a_size_limit(run, load, loras, strip):
    pytest.importorskip("PIL")
    small, _ = ls.resize(load("a"), size_mb=0.05)
    options = {"preview": torch.rand(1, 96, 96, 3), "strip_training": strip}
    report = run("Save", lora=small, **options).report
    saved = ls.load(report["output"])
    assert 0.047e6 < report["bytes"] <= 0.05e6 and "modelspec.thumbnail" in saved.metadata
    assert "further error" in report["notes"][0] and ("a.safetensors" in str(saved.recipe)) != strip
    # A file that was resized long ago is only converted.
    ls.save(small, loras / "small.safetensors")
    report = run("Save", lora=load("small"), **options).report
    assert gap(ls.load(report["output"]), small) < 1e-6
