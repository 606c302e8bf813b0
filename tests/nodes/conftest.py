"""The nodes with a stub in ComfyUI's place."""

import graphs
import pytest
import stub_comfy
import tiny_loras


@pytest.fixture(autouse=True)
def comfy(tmp_path, monkeypatch):
    return stub_comfy.install(tmp_path, monkeypatch)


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
    return graphs.run_node


@pytest.fixture
def load(run, loras):
    return lambda name: run("Load", lora_name=f"{name}.safetensors").lora


@pytest.fixture
def deltas(run):
    return lambda lora: tiny_loras.deltas(run("ToLoraModel", lora=lora).lora_model)
