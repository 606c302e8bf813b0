import pytest
import tiny_loras
import torch
from safetensors.torch import load_file, save_file


def test_save_numbers_its_files_and_load_finds_them(run, load, loras, deltas):
    prefixes = {"a": "墨/ink 1", "b": "墨/ink 1.safetensors"}
    titles = [run("Save", lora=load(x), filename_prefix=prefixes[x]).panel["title"] for x in "ab"]
    assert titles == [f"Saved loras/墨/ink 1_0000{n}_.safetensors" for n in (1, 2)]
    wanted = tiny_loras.deltas(loras / "a.safetensors")
    assert tiny_loras.distance(deltas(load("墨/ink 1_00001_")), wanted) < 1e-6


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
