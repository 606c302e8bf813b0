"""The nodes that read and write ComfyUI's folders."""

import pytest
import tiny_loras
import torch
from safetensors.torch import load_file, save_file

from lora_spectra import NODE_CLASS_MAPPINGS, LoraError


def test_load_notices_a_changed_file_or_peft_config(loras):
    changed = NODE_CLASS_MAPPINGS["LoraSpectraLoad"].IS_CHANGED
    seen = [changed("a.safetensors"), changed("a.safetensors")]
    tiny_loras.write(loras / "a.safetensors", 9)
    seen.append(changed("a.safetensors"))
    (loras / "adapter_config.json").write_text("{}")
    assert len({*seen, changed("a.safetensors")}) == 3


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


def test_extract_from_files_finds_a_planted_change(run, tmp_path, deltas):
    change = tiny_loras.deltas(tiny_loras.tensors(3))
    generator = torch.Generator().manual_seed(0)
    base = {f"{s}.weight": torch.randn(d.shape, generator=generator) for s, d in change.items()}
    tuned = {key: x + change[key.removesuffix(".weight")].float() for key, x in base.items()}
    for folder, weights in [("checkpoints", base), ("diffusion_models", tuned)]:
        (tmp_path / "models" / folder).mkdir(parents=True)
        save_file(weights, tmp_path / "models" / folder / "m.safetensors")
    node_class = NODE_CLASS_MAPPINGS["LoraSpectraExtractFiles"]
    base, tuned = node_class.INPUT_TYPES()["required"]["base"][0]
    out = run("ExtractFiles", base=base, tuned=tuned, limit="rank", value=8.0, max_rank=0)
    assert tiny_loras.distance(deltas(out.lora), change) < 1e-4
    assert [view["tab"] for view in out.panel["views"]] == ["Spectrum", "Map", "Error"]


@pytest.mark.parametrize("connected", [[], ["base_model"], ["base_model", "tuned_clip"]])
def test_extract_from_models_needs_whole_pairs(run, connected):
    with pytest.raises(LoraError, match="connect both"):
        run("ExtractModels", **dict.fromkeys(connected, object()))
