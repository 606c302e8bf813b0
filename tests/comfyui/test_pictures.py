"""Calibrate, Refit and Measure in a real server, through ComfyUI's own sampler."""

import json

import pytest
import torch
from graphs import node
from host import RunError, wait_for
from needs import missing
from safetensors import safe_open

import lora_spectra as ls
from lora_spectra.cli import main

SAMPLING = {"seed": 1, "steps": 3, "cfg": 2.0, "denoise": 1.0}
SAMPLING |= {"sampler_name": "euler", "scheduler": "simple"}
SAMPLING |= {"positive": ["text", 0], "negative": ["other", 0], "latent_image": ["empty", 0]}
FLUX = {
    "model": node("UNETLoader", unet_name="base.safetensors", weight_dtype="default"),
    "text": node("probe_prompt", seed=1),
    "other": node("probe_prompt", seed=2),
    "empty": node("EmptySD3LatentImage", width=32, height=32, batch_size=2),
    "a": node("Load", lora_name="a.safetensors"),
}


def sampling(kind, **inputs):
    return node(kind, **{"model": ["model", 0], **SAMPLING, **inputs})


def outputs(server, graph, **sources):
    """Runs the graph. Gives the reports at these outputs, and what any probes answer, by name."""
    texts = {f"{name} text": node("PreviewAny", source=slot) for name, slot in sources.items()}
    found = server.run(graph | texts)["outputs"]
    answers = {name: x["answer"][0] for name, x in found.items() if "answer" in x}
    return answers | {name: json.loads(found[f"{name} text"]["text"][0]) for name in sources}


@pytest.mark.parametrize("kind", ["plain", "float8_e4m3fn", "int8_tensorwise", "bypass"])
def test_calibrate_sees_every_layer_and_gives_ksamplers_latent(server, quantised, kind):
    graph = {**FLUX}
    if "8" in kind:
        graph["model"] = node("UNETLoader", unet_name=quantised(kind), weight_dtype="default")
    if kind == "bypass":
        options = {"model": ["base", 0], "lora_name": "b.safetensors", "strength_model": 0.5}
        graph |= {"base": FLUX["model"], "model": node("LoraLoaderBypassModelOnly", **options)}
    graph |= {
        "seen": sampling("Calibrate", lora=["a", 0]),
        "applied": node("Apply", model=["model", 0], lora=["a", 0]),
        "sampled": sampling("KSampler", model=["applied", 0]),
        "ours": node("probe_latent", samples=["seen", 1]),
        "theirs": node("probe_latent", samples=["sampled", 0]),
        "hooks": node("probe_hooks", model=["model", 0], nonce=["seen", 2]),
    }
    found = outputs(server, graph, report=["seen", 2])
    report = found["report"]
    assert found["ours"] == found["theirs"] and found["hooks"] == 0
    assert report["probes"] and not (report["unseen"] or report["warnings"])
    assert min(block["effect_share"] for block in report["blocks"]) > 0.01


@pytest.mark.parametrize("half", [False, True] if torch.cuda.is_available() else [False])
def test_concepts_are_packed_refitted_and_measured(server, half):
    other = {"lora": ["b", 0], "positive": ["other", 0], "steps": 5, "cfg": 1.0}
    graph = FLUX | {
        "empty": node("EmptySD3LatentImage", width=256, height=256, batch_size=2),
        "b": node("Load", lora_name="b.safetensors"),
        "seen a": sampling("Calibrate", lora=["a", 0], steps=5, cfg=1.0),
        "seen b": sampling("Calibrate", **other, seed=5),
        "vae": node("probe_first_channels"),
    }
    if half:  # ComfyUI then casts each weight on its way to the GPU
        path = server.base / "models" / "diffusion_models" / "base.safetensors"
        graph["model"] = node("probe_bf16_model", path=str(path))
    both = {"lora_1": ["seen a", 0], "lora_2": ["seen b", 0]}
    graph |= {method: node("Merge", method=method, **both) for method in ("sum", "fit")}
    graph |= {"refit": node("Refit", model=["model", 0], start=["fit", 0], steps=10, **both)}
    same = {"vae": ["vae", 0], "reference": ["a", 0], "seed": 2, "cfg": 1.0}
    names = "sum", "fit", "refit"
    graph |= {f"{x} measure": sampling("Measure", lora=[x, 0], **same) for x in names}
    found = outputs(server, graph, tuning=["refit", 1], **{x: [f"{x} measure", 1] for x in names})
    errors = [found[x]["picture_error"] for x in names]
    assert found["tuning"]["improved"] and errors[0] > errors[1] > errors[2]

    one_seed = {k: x for k, x in graph.items() if k != "refit" and "measure" not in k}
    found = outputs(server, one_seed | {"seen b": sampling("Calibrate", **other)}, fit=["fit", 1])
    assert "from the same noise" in found["fit"]["warnings"][0]
    with pytest.raises(RunError, match=r"b\.safetensors: fit needs a calibration.*Calibrate LoRA"):
        server.run(graph | {"fit": node("Merge", method="fit", **both | {"lora_2": ["b", 0]})})


@pytest.mark.parametrize("kind", ["EasyCache", "LazyCache", "LoraLoaderBypassModelOnly", "Stack"])
def test_the_model_may_be_anything_that_samples(server, kind):
    cache = {"reuse_threshold": 0.2, "start_percent": 0.15, "end_percent": 0.95, "verbose": False}
    options = {
        "LoraLoaderBypassModelOnly": {"lora_name": "b.safetensors", "strength_model": 0.5},
        "Stack": {"rows": '[{"file": "b.safetensors", "strength": 0.5}]'},
    }.get(kind, cache)
    graph = FLUX | {"base": FLUX["model"], "model": node(kind, model=["base", 0], **options)}
    graph |= {
        "seen": sampling("Calibrate", lora=["a", 0], steps=5),
        "small": node("Resize", lora=["seen", 0], limit="rank", value=1),
        "refit": node("Refit", model=["model", 0], start=["small", 0], lora_1=["seen", 0], steps=8),
        "vae": node("probe_first_channels"),
        "same": sampling("Measure", lora=["a", 0], reference=["seen", 0], vae=["vae", 0]),
    }
    found = outputs(server, graph, seen=["seen", 2], refit=["refit", 1], same=["same", 1])
    assert found["seen"]["probes"] and not found["seen"]["warnings"]
    assert found["refit"]["improved"] and found["same"]["picture_error"] < 1e-3


def test_another_packs_step_cache_is_named_before_sampling(server):
    graph = FLUX | {"base": FLUX["model"], "model": node("probe_tea_cache", model=["base", 0])}
    with pytest.raises(RunError, match="take the teacache node out"):
        server.run(graph | {"seen": sampling("Calibrate", lora=["a", 0], steps=9999)})


def test_a_kept_calibration_gives_the_same_resize_in_a_graph_and_by_a_command(server, tmp_path):
    def resized(source):
        return {"small": node("Resize", lora=source, limit="max_effect_error", value=0.4)}

    graph = FLUX | {"seen": sampling("Calibrate", lora=["a", 0], keep=True)} | resized(["seen", 0])
    fresh = outputs(server, graph, small=["small", 1])["small"]
    graph = {"a": node("Load", lora_name="a.safetensors", calibrated=True)} | resized(["a", 0])
    assert outputs(server, graph, small=["small", 1])["small"]["layers"] == fresh["layers"]
    source, out = server.base / "models" / "loras" / "a.safetensors", tmp_path / "x.safetensors"
    limit = ["--calibrated", "--max-effect-error", "0.4"]
    assert not main(["resize", str(source), "-o", str(out), *limit])
    ranks = {x["name"]: x["rank"] for x in fresh["layers"] if x["rank"]}
    assert {name: layer.rank for name, layer in ls.load(out).layers.items()} == ranks
    assert not [name for name in server.get("/models/loras") if "calibration" in name]


def test_a_sweep_goes_on_past_a_variant_that_changes_nothing(server):
    sweep = node("Sweep", lora=["a", 0], vary="strength", first=0, last=1, steps=2)
    for applied in (
        node("Stack", model=["model", 0], lora_1=["sweep", 0]),
        node("Apply", model=["model", 0], lora=["sweep", 0]),
    ):
        graph = FLUX | {"sweep": sweep, "applied": applied}
        graph["sampled"] = sampling("KSampler", model=["applied", 0], steps=1)
        graph["probe"] = node("probe_latent", samples=["sampled", 0])
        first, second = server.run(graph)["outputs"]["probe"]["answer"]
        assert first != second
    with pytest.raises(RunError, match=r"ranks from 1 up, not 0\.25 and 1"):
        server.run(FLUX | {"sweep": node("Sweep", lora=["a", 0], vary="rank")})


def test_a_cancelled_calibration_leaves_no_hook(server, ask):
    prompt = server.queue(FLUX | {"seen": sampling("Calibrate", lora=["a", 0], steps=9999)})
    wait_for(lambda: "/9999" in server.log())  # the sampler's own bar
    wait_for(lambda: server.request("/interrupt", {}) or server.get(f"/history/{prompt}"))
    assert "execution_interrupted" in server.finished(prompt)["events"]
    assert ask("hooks", FLUX, model=["model", 0], nonce="cancelled") == 0


def test_a_trained_lora_is_shrunk_by_its_pictures(server, data):
    try:
        from huggingface_hub import hf_hub_download

        path = hf_hub_download("google/ddpm-cifar10-32", "diffusion_pytorch_model.safetensors")
    except (ImportError, OSError):
        missing("google/ddpm-cifar10-32 from the Hugging Face hub")
    (server.base / "models" / "loras" / "poster.safetensors").symlink_to(
        data / "pictures" / "poster.safetensors"
    )
    settings = {"cfg": 1.0, "steps": 3, "denoise": 0.8, "negative": ["text", 0]}
    graph = {
        "model": node("probe_cifar", path=path),
        "text": node("probe_cifar_prompt"),
        "empty": node("probe_cifar_latent"),
        "vae": node("VAELoader", vae_name="pixel_space"),
        "lora": node("Load", lora_name="poster.safetensors"),
        "seen": sampling("Calibrate", lora=["lora", 0], **settings | {"steps": 2}),
    }
    settings |= {"vae": ["vae", 0], "reference": ["lora", 0], "seed": 2}
    for name in ("seen", "lora"):
        graph[f"{name} cut"] = node("Resize", lora=[name, 0], limit="size_mb", value=0.6)
        graph[f"{name} measure"] = sampling("Measure", lora=[f"{name} cut", 0], **settings)
    graph["save"] = node("Save", lora=["seen cut", 0], filename_prefix="poster")
    graph["pixels"] = node("probe_pixels", pictures=["seen measure", 0])
    found = outputs(
        server, graph, cut=["seen cut", 1], ours=["seen measure", 1], plain=["lora measure", 1]
    )

    bare, wanted, got = torch.tensor(found["pixels"]).split(32, 2)
    error = found["ours"]["picture_error"]
    assert error == pytest.approx(float((got - wanted).norm() / (bare - wanted).norm()), rel=1e-4)
    assert error < found["plain"]["picture_error"] / 2 and 0 < found["cut"]["effect_error"] < 0.2
    saved = server.base / "output" / "loras" / "poster_00001_.safetensors"
    with safe_open(saved, "pt") as file:
        assert all(".lora_" in key or key.endswith(".alpha") for key in file.keys())  # noqa: SIM118
    assert saved.stat().st_size <= 0.6e6
