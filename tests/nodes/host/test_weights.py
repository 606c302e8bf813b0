import sys
from operator import attrgetter
from types import SimpleNamespace

import pytest
import torch

from lora_spectra import LoraError
from lora_spectra.lora.files.checkpoints import Weights
from lora_spectra.nodes.host import weights


def test_packed_weights_are_refused_and_not_read_as_numbers(monkeypatch):
    key = "diffusion_model.blocks.0.proj.weight"
    packed = weights._Source(key, torch.zeros(64, 32, dtype=torch.uint8), None, [])
    monkeypatch.setattr(weights, "_sources", lambda *_: [packed])
    monkeypatch.setitem(sys.modules, "comfy.lora", SimpleNamespace())
    with pytest.raises(LoraError, match=r"blocks\.0\.proj.*packed"):
        weights.PatchedWeights(model=object(), clip=None)[key]


def test_a_gguf_weight_is_unpacked_and_entries_that_are_no_weights_are_skipped(monkeypatch):
    gguf = pytest.importorskip("gguf")
    kind, values = gguf.GGMLQuantizationType.Q8_0, torch.linspace(-1, 1, 256).view(4, 64)
    packed = torch.from_numpy(gguf.quantize(values.numpy(), kind))
    packed.tensor_type, packed.tensor_shape = kind, values.shape
    layer = SimpleNamespace(weight=packed, comfy_attention=SimpleNamespace())
    keys = [f"diffusion_model.a.{x}" for x in ("weight", "temp.weight", "comfy_attention.config")]
    model = SimpleNamespace(
        model=SimpleNamespace(diffusion_model=SimpleNamespace(a=layer)),
        model_state_dict=lambda prefix: dict.fromkeys(keys),
        **{name: {} for name in ("injections", "backup", "hook_backup", "patches")},
    )
    comfy = SimpleNamespace(
        lora=SimpleNamespace(calculate_weight=lambda patches, weight, key: weight),
        model_patcher=SimpleNamespace(get_key_weight=lambda x, key: (attrgetter(key)(x), 0, None)),
        utils=SimpleNamespace(get_attr=lambda x, path: attrgetter(path)(x)),
    )
    for name, module in {
        "comfy": comfy,
        **{f"comfy.{k}": x for k, x in vars(comfy).items()},
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    (found,) = (mapping := weights.PatchedWeights(model, None)).values()
    steps = values.view(-1, 32).abs().amax(1).repeat_interleave(32).view(4, 64) / 127
    stated = Weights.open(mapping, "").steps("a.weight", torch.device("cpu"))
    torch.testing.assert_close(stated, steps, atol=0, rtol=1e-3)
    torch.testing.assert_close(found, values, atol=0.005, rtol=0)
