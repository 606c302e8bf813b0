"""With a MODEL, the nodes work for a model of no family: ComfyUI's own key map decides."""

import json
import time

import pytest
import tiny_loras
import torch
from graphs import node
from safetensors.torch import save_file

FLUX, BLOCK = ["flux", 0], "transformer.transformer_blocks.0"
# In diffusers' names, so that only the key map leads to the weights and their rows.
LAYERS = {f"{BLOCK}.attn.to_{x}": (128, 128) for x in "qkv"} | {f"{BLOCK}.ff.net.2": (128, 512)}
SAMPLING = {"positive": ["text", 0], "negative": ["text", 0], "latent_image": ["empty", 0]}
SAMPLING |= {"seed": 1, "steps": 2, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
SAMPLING |= {"denoise": 1.0}
GRAPH = {
    "flux": node("UNETLoader", unet_name="base.safetensors", weight_dtype="default"),
    "text": node("probe_prompt", seed=1),
    "empty": node("EmptySD3LatentImage", width=64, height=64, batch_size=1),
    "lora": node("Load", lora_name="unknown.safetensors"),
    "dora": node("Load", lora_name="unknown-dora.safetensors"),
}
APPLY = node("Apply", model=FLUX, lora=["made", 0])


def loader(name):
    return node("LoraLoaderModelOnly", model=FLUX, lora_name=name, strength_model=1.0)


@pytest.fixture(autouse=True)
def no_families(server, ask):
    tensors, folder = tiny_loras.tensors(3, LAYERS), server.base / "models" / "loras"
    magnitudes = {f"{stem}.dora_scale": torch.linspace(0.5, 1.5, 128)[:, None] for stem in LAYERS}
    save_file(tensors, folder / "unknown.safetensors")
    save_file(tensors | magnitudes, folder / "unknown-dora.safetensors")
    assert ask("families", forget=True, nonce=time.time()) == 0
    yield
    assert ask("families", forget=False, nonce=time.time()) > 0


@pytest.fixture
def same(ask):
    """Whether the node "model" of a graph samples as ComfyUI's loader does with this file."""

    def sample(graph):
        graph = GRAPH | graph | {"sampler": node("KSampler", model=["model", 0], **SAMPLING)}
        return torch.tensor(ask("latent", graph, samples=["sampler", 0]))

    def same(name, **graph):
        wanted, bare = sample({"model": loader(name)}), sample({"model": GRAPH["flux"]})
        return (sample(graph) - wanted).norm() < 1e-3 * (wanted - bare).norm()

    return same


def test_a_lora_is_applied_stacked_and_taken_back(same):
    name = "unknown.safetensors"
    assert same(name, made=GRAPH["lora"], model=APPLY)
    assert same(name, model=node("Stack", model=FLUX, rows=json.dumps([{"file": name}])))
    assert same(name, tuned=loader(name), made=node("FromPatches", model=["tuned", 0]), model=APPLY)
    found = node("ExtractModels", base_model=FLUX, tuned_model=["tuned", 0], value=24)
    assert same(name, tuned=loader(name), made=found, model=APPLY)


def test_a_dora_is_applied_and_made_plain(same):
    name = "unknown-dora.safetensors"
    assert same(name, made=GRAPH["dora"], model=APPLY)
    plain = node("DoraToLora", lora=["dora", 0], model=FLUX, limit="rank", value=128)
    assert same(name, made=plain, model=APPLY)


def test_a_checked_lora_is_merged_and_saved(server, same):
    graph = GRAPH | {
        "check": node("Check", lora=["lora", 0], loader="comfyui", model=FLUX),
        "merge": node("Merge", lora_1=["check", 0], lora_2=["check", 0], weights="0.25, 0.75"),
        "save": node("Save", lora=["merge", 0], filename_prefix="matched", loader="comfyui"),
    }
    (panel,) = server.run(graph)["outputs"]["check"]["spectra"]
    assert "unknown model" in panel["title"] and "loads completely" in panel["notes"][-1]
    assert same("unknown.safetensors", model=loader("matched_00001_.safetensors"))


def test_a_lora_is_calibrated_refitted_and_measured(server):
    graph = GRAPH | {
        "seen": node("Calibrate", model=FLUX, lora=["lora", 0], **SAMPLING),
        "small": node("Resize", lora=["seen", 0], limit="rank", value=1),
        "refit": node("Refit", model=FLUX, start=["small", 0], steps=5, lora_1=["seen", 0]),
        "vae": node("probe_first_channels"),
    }
    pair = {"lora": ["refit", 0], "reference": ["lora", 0], "vae": ["vae", 0]}
    graph["measure"] = node("Measure", model=FLUX, **pair, **SAMPLING)
    slots = {"seen": ["seen", 2], "measure": ["measure", 1]}
    texts = {f"{name} text": node("PreviewAny", source=slot) for name, slot in slots.items()}
    found = server.run(graph | texts)["outputs"]
    seen, measured = (json.loads(found[name]["text"][0]) for name in texts)
    assert seen["unseen"] == [] and measured["warnings"] == []
    assert 0 < measured["picture_error"] < 1
