"""What the tiny Flux of tests/comfyui cannot show: it has no convolution."""

import sys
from types import SimpleNamespace

import torch
from planted import randn


def test_a_convolutions_patches_keep_its_window(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy.lora", SimpleNamespace())
    key, up, down = "diffusion_model.stem.conv", randn(0, 6, 2, 1, 1), randn(1, 2, 4, 3, 3)
    adapter = SimpleNamespace(name="lora", weights=(up, down, 1.0, None, None, None))
    stem = torch.nn.ModuleDict({"conv": torch.nn.Conv2d(4, 6, 3)})
    model = SimpleNamespace(
        model=torch.nn.ModuleDict({"diffusion_model": torch.nn.ModuleDict({"stem": stem})}),
        patches={f"{key}.weight": [(x, adapter, 1.0, None, None) for x in (0.5, 0, 3)]},
        injections={},
        hook_patches={},
    )
    (layer,) = run("FromPatches", model=model).lora.layers.values()
    assert (layer.kernel, layer.rank) == ((3, 3), 4)
    torch.testing.assert_close(layer.dense(), 3.5 / 2 * up.flatten(1) @ down.flatten(1))
