import pytest
import tiny_loras
import torch
from safetensors.torch import save_file

from lora_spectra import NODE_CLASS_MAPPINGS, LoraError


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
