import sys
from types import SimpleNamespace

import pytest
import torch

from lora_spectra import LoraError
from lora_spectra.nodes.host import weights


def test_packed_weights_are_refused_and_not_read_as_numbers(monkeypatch):
    key = "diffusion_model.blocks.0.proj.weight"
    packed = weights._Source(key, torch.zeros(64, 32, dtype=torch.uint8), None, [])
    monkeypatch.setattr(weights, "_sources", lambda *_: [packed])
    monkeypatch.setitem(sys.modules, "comfy.lora", SimpleNamespace())
    with pytest.raises(LoraError, match=r"blocks\.0\.proj.*packed"):
        weights.PatchedWeights(model=object(), clip=None)[key]
