"""One real ComfyUI for these tests, with the pack, the probe nodes, and a tiny Flux."""

import host
import pytest
import tiny_loras
import torch
from graphs import node
from needs import ROOT
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("comfyui")
    packs, models = base / "custom_nodes", base / "models"
    packs.mkdir()
    (packs / "lora-spectra").symlink_to(ROOT)
    (packs / "probe_nodes.py").symlink_to(ROOT / "tests" / "support" / "probe_nodes.py")
    with host.serve(base) as running:
        for seed, name in enumerate("abc"):
            tiny_loras.write(models / "loras" / f"{name}.safetensors", seed)
        flux = models / "diffusion_models" / "base.safetensors"
        running.run({"1": node("probe_write_flux", path=str(flux))})
        tuned = load_file(flux)
        for stem, delta in tiny_loras.deltas(models / "loras" / "a.safetensors").items():
            key = f"{stem.removeprefix('diffusion_model.')}.weight"
            tuned[key] = (tuned[key] + delta).to(torch.float32)
        save_file(tuned, flux.with_name("tuned.safetensors"))
        yield running
        assert not host.COMPLAINT.findall(running.log())


@pytest.fixture(scope="session")
def real_files(server, data):
    names = ["sd15-a.safetensors", "sd15-b.bin"]
    for name in names:
        (server.base / "models" / "loras" / name).symlink_to(data / "real" / name)
    return names


@pytest.fixture
def ask(server):
    """What a probe node answers, after the other nodes of its graph."""

    def ask(probe, graph=(), **inputs):
        entry = server.run({**dict(graph), "probe": node(f"probe_{probe}", **inputs)})
        return entry["outputs"]["probe"]["answer"][0]

    return ask
