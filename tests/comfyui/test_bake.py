"""Baked models in a real server. ComfyUI's own modules say what their weights are."""

import json

import pytest
import tiny_loras
from graphs import node
from safetensors.torch import load_file

STRENGTH = 0.02  # a change of about one step of int8, and a fraction of one of fp8
# With half a step of each, as a share of the weights' size, which is 0.05.
FORMATS = {
    "fp32": (None, {}, 2**-21),  # and a few more for the modules' own arithmetic
    "fp8": ("float8_e4m3fn", {}, 2**-4),
    "int8": ("int8_tensorwise", {}, 0.5 / 400 / 0.05),
    "rotated int8": (
        "int8_tensorwise",
        {"convrot": True, "convrot_groupsize": 64},
        0.5 / 400 / 0.05,
    ),
}


@pytest.fixture
def matrices(ask, tmp_path_factory):
    def matrices(file, **more):
        path = tmp_path_factory.mktemp("matrices") / "all.safetensors"
        graph = {"file": node("UNETLoader", unet_name=file, weight_dtype="default"), **more}
        source = [[*graph][-1], 0]
        ask(
            "write_matrices", graph, model=source, names=" ".join(tiny_loras.SHAPES), path=str(path)
        )
        return {name: x.double() for name, x in load_file(path).items()}

    return matrices


def bake(server, base):
    """The baked file's name, and the report."""
    inputs = {"checkpoint": f"diffusion_models/{base}", "filename_prefix": "baked", "dtype": "keep"}
    graph = {
        "a": node("Load", lora_name="a.safetensors"),
        "bake": node("Bake", lora_1=["a", 0], weights=str(STRENGTH), **inputs),
        "text": node("PreviewAny", source=["bake", 0]),
    }
    outputs = server.run(graph)["outputs"]
    name = outputs["bake"]["spectra"][0]["title"].removeprefix("Saved diffusion_models/")
    return name, json.loads(outputs["text"]["text"][0])


def test_it_takes_the_joined_lora_of_a_stack_and_leads_with_what_survived(server, matrices):
    strengths = {"a.safetensors": 0.5, "b.safetensors": -1.5}
    rows = json.dumps([{"file": file, "strength": x} for file, x in strengths.items()])
    inputs = {"checkpoint": "diffusion_models/base.safetensors", "filename_prefix": "stack"}
    graph = {
        "file": node("UNETLoader", unet_name="base.safetensors", weight_dtype="default"),
        "stack": node("Stack", model=["file", 0], rows=rows, balance=False),
        "bake": node("Bake", lora_1=["stack", 2], weights="", dtype="int8", **inputs),
    }
    (panel,) = server.run(graph)["outputs"]["bake"]["spectra"]
    assert panel["meaning"].startswith("100.0% of the change survived") and not panel["warnings"]
    after = matrices(panel["title"].removeprefix("Saved diffusion_models/"))
    gained = {key: after[key] - x for key, x in matrices("base.safetensors").items()}
    folder = server.base / "models" / "loras"
    wanted = tiny_loras.weighted_sum(*((folder / file, x) for file, x in strengths.items()))
    assert tiny_loras.distance(gained, wanted) < 0.02


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_baked_model_is_the_base_with_the_lora_and_gives_it_back(
    server, quantised, matrices, format_name
):
    kind, settings, half_step = FORMATS[format_name]
    base = quantised(kind, **settings) if kind else "base.safetensors"
    name, report = bake(server, base)

    options = {"lora_name": "a.safetensors", "strength_model": STRENGTH}
    applied = matrices(
        "base.safetensors", lora=node("LoraLoaderModelOnly", model=["file", 0], **options)
    )
    wanted = {key: applied[key] - x for key, x in matrices("base.safetensors").items()}
    before, after = matrices(base), matrices(name)
    gained = {key: after[key] - x for key, x in before.items()}
    error = tiny_loras.distance(gained, wanted)
    assert error == pytest.approx(report["error"], rel=0.01, abs=1e-4)
    assert tiny_loras.distance(after, {x: before[x] + wanted[x] for x in before}) < half_step
    along = sum((gained[key] * x).sum() for key, x in wanted.items())
    assert float(along / sum(x.square().sum() for x in wanted.values())) == pytest.approx(
        1, abs=0.01
    )

    files = {"base": f"diffusion_models/{base}", "tuned": f"diffusion_models/{name}"}
    prefix = f"back from {format_name}"
    server.run(
        {
            "found": node("ExtractFiles", **files, limit="rank", value=8, max_rank=0),
            "save": node("Save", lora=["found", 0], filename_prefix=prefix, dtype="fp32"),
        }
    )
    found = tiny_loras.deltas(server.base / "output" / "loras" / f"{prefix}_00001_.safetensors")
    # A rank of 8 leaves most of the noise behind.
    assert tiny_loras.distance(found, wanted) < max(error / 2, 1e-4)
