import json

import pytest
import tiny_loras
from safetensors.torch import save_file

import lora_spectra as ls


@pytest.mark.parametrize("through_files", [True, False])
def test_rounds_of_merging_related_loras_keep_the_recipe_small(tmp_path, through_files):
    path, again = tmp_path / "a.safetensors", tmp_path / "again.safetensors"
    tiny_loras.write(path, 0, {"diffusion_model.blocks.0.fc": (64, 64)})
    lora, first, steps = ls.load(path), path.stat().st_size, 0
    for _ in range(16):
        lora, _ = ls.merge([lora, ls.resize(lora, rank=4)[0]], [0.5, 0.5], rank=8)
        steps = 2 * steps + 2
        if through_files:
            ls.save(lora, path, force=True)
            lora = ls.load(path)
    assert len(lora.recipe) < 300 and len(lora.name) < 300
    assert ls.save(lora, again)["bytes"] < first + 20_000
    omitted, *kept = ls.load(again).recipe
    assert omitted == {"command": "omitted", "steps": steps - len(kept)}
    assert [step["command"] for step in kept[-2:]] == ["resize", "merge"]


def test_a_long_recipe_of_format_1_opens_whole(tmp_path):
    steps = [{"command": "align", "inputs": [f"{n}", "b"]} for n in range(5000)]
    metadata = {"lora_spectra_recipe": json.dumps({"format": 1, "steps": steps})}
    save_file(tiny_loras.tensors(0), tmp_path / "a.safetensors", metadata)
    assert list(ls.load(tmp_path / "a.safetensors").recipe) == steps
