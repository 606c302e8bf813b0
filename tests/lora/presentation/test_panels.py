import json

import pytest
import tiny_loras
import torch

from lora_spectra import inspect
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.presentation import panels
from lora_spectra.lora.presentation.panels.spectra import band


def test_a_thousand_layers_of_rank_128_are_under_a_megabyte():
    name = "diffusion_model.output_blocks.{}.1.transformer_blocks.{}.attn2.to_out.0"
    # The size of a panel depends on no value, so one layer's analysis serves for all.
    report = inspect(from_state_dict(tiny_loras.tensors(0), name="wide"))
    layer = report["layers"][0] | {"singular_values": torch.logspace(0, -3, 128).tolist()}
    report["layers"] = [layer | {"name": name.format(*divmod(i, 10))} for i in range(1000)]
    assert len(json.dumps(panels.inspected(report))) < 1e6


def test_a_band_holds_the_quartiles_of_the_layers_that_have_a_component():
    spectra = [[8, 2], [4, 0], [2], [0, 0], [6, 4, 1], [10]]
    report = {"rank": 4, "layers": [{"singular_values": values} for values in spectra]}
    assert band("a", report) == {
        "name": "a",
        "low": pytest.approx([4, 2.5, 1]),
        "median": pytest.approx([6, 3, 1]),
        "high": pytest.approx([8, 3.5, 1]),
    }
