"""One real ComfyUI for these tests, with the pack, the probe nodes, and a tiny Flux."""

import json

import host
import pytest
import tiny_loras
import torch
from frontend import frontend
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
def quantised(server):
    """Writes the tiny Flux with its LoRAs' layers in one of ComfyUI's formats. Gives the name."""

    def quantised(kind, **settings):
        folder = server.base / "models" / "diffusion_models"
        weights = load_file(folder / "base.safetensors")
        stated = json.dumps({"format": kind, **settings})
        for name in tiny_loras.SHAPES:
            scaled = weights[f"{name}.weight"] * 400
            stored = scaled.round().char() if "int8" in kind else scaled.to(torch.float8_e4m3fn)
            weights |= {f"{name}.weight": stored, f"{name}.weight_scale": torch.tensor(1 / 400)}
            rows, columns = scaled.shape
            if kind == "mxfp8":  # Each block of 32 has the scale 2⁻⁹.
                weights[f"{name}.weight_scale"] = torch.full((rows, columns // 32), 118).byte()
            if kind == "nvfp4":  # Any bytes are pairs of 4-bit values.
                weights[f"{name}.weight"] = stored.view(torch.uint8)[:, ::2].contiguous()
                weights[f"{name}.weight_scale"] = torch.ones(rows, columns // 16).to(stored.dtype)
                weights[f"{name}.weight_scale_2"] = torch.tensor(0.02)
            weights[f"{name}.comfy_quant"] = torch.tensor([*stated.encode()]).byte()
        file = f"{'-'.join([kind, *settings])}.safetensors"
        save_file(weights, folder / file)
        return file

    return quantised


@pytest.fixture
def ask(server):
    """What a probe node answers, after the other nodes of its graph."""

    def ask(probe, graph=(), **inputs):
        entry = server.run({**dict(graph), "probe": node(f"probe_{probe}", **inputs)})
        return entry["outputs"]["probe"]["answer"][0]

    return ask


@pytest.fixture(scope="session", params=["classic", "vue"])
def shared_ui(request, browser, server, real_files):
    """One page for each renderer, which all browser tests share."""
    with frontend(browser, server, vue=request.param == "vue") as opened:
        yield opened


@pytest.fixture
def ui(shared_ui):
    shared_ui.close_tabs()
    return shared_ui


@pytest.fixture
def report(server, ui):
    """The JSON report of a node in the page's last run."""

    def report(kind):
        graph = server.finished(ui.last_run)["prompt"][2]
        key = next(k for k, saved in graph.items() if saved["class_type"] == f"LoraSpectra{kind}")
        slot = {"Analyse": 0, "Compare": 0, "Save": 0, "Bake": 0, "Align": 2}.get(kind, 1)
        entry = server.run(graph | {"text": node("PreviewAny", source=[key, slot])})
        return json.loads(entry["outputs"]["text"]["text"][0])

    return report
