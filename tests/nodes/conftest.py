"""The nodes with a stub in ComfyUI's place."""

import json
import sys
from types import SimpleNamespace

import graphs
import pytest
import stub_comfy
import tiny_loras
import torch

from lora_spectra import NODE_CLASS_MAPPINGS


@pytest.fixture(autouse=True)
def comfy(tmp_path, monkeypatch):
    modules = stub_comfy.modules(tmp_path)
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return modules["comfy"]


@pytest.fixture
def loras(tmp_path):
    """The loras folder, with three unrelated files."""
    folder = tmp_path / "models" / "loras"
    folder.mkdir(parents=True)
    for seed, name in enumerate("abc"):
        tiny_loras.write(folder / f"{name}.safetensors", seed)
    return folder


@pytest.fixture
def run():
    """Runs a node as ComfyUI does. Gives its outputs by name, and its `panel`."""

    def run(kind, **inputs):
        node_class = NODE_CLASS_MAPPINGS[f"LoraSpectra{kind}"]
        with torch.inference_mode():
            returned = node_class().run(**graphs.node(kind, **inputs)["inputs"])
        values = returned["result"] if isinstance(returned, dict) else returned
        outputs = dict(zip(node_class.RETURN_NAMES, values, strict=True))
        if "report" in outputs:
            outputs["report"] = json.loads(outputs["report"])
        if isinstance(returned, dict):
            # One NaN makes the browser drop the whole message.
            (outputs["panel"],) = json.loads(json.dumps(returned["ui"]["spectra"], allow_nan=False))
        return SimpleNamespace(**outputs)

    return run


@pytest.fixture
def load(run, loras):
    return lambda name: run("Load", lora_name=f"{name}.safetensors").lora


@pytest.fixture
def deltas(run):
    return lambda lora: tiny_loras.deltas(run("ToLoraModel", lora=lora).lora_model)
