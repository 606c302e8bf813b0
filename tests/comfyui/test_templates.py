"""Every template in a running ComfyUI, on its device, with the tiny Flux for a checkpoint."""

import json

import pytest
import torch
from graphs import from_workflow, node
from needs import ROOT

from lora_spectra import NODE_CLASS_MAPPINGS

TEMPLATES = sorted((ROOT / "example_workflows").glob("*.json"))
SAVED = {"filename_prefix": "{name}", "dtype": "keep"}


def filled_in(prompt):
    """What a user would choose, and stand-ins for a checkpoint's text encoder and VAE."""
    loras = iter(["a.safetensors", "b.safetensors"])
    models = {name: f"diffusion_models/{name}.safetensors" for name in ("base", "tuned")}
    limits = {"limit": "rank", "value": 4, "max_rank": 0}
    stand_ins = {
        "LoraSpectraLoad": lambda _: node("Load", lora_name=next(loras)),
        "LoraSpectraExtractFiles": lambda _: node("ExtractFiles", **models, **limits),
        "CheckpointLoaderSimple": lambda _: node(
            "UNETLoader", unet_name="base.safetensors", weight_dtype="default"
        ),
        "LoraSpectraBake": lambda _: node(
            "Bake", checkpoint=models["base"], weights="", lora_1=["1", 0], **SAVED
        ),
        "CLIPTextEncode": lambda key: node("probe_prompt", seed=int(key)),
        "EmptyLatentImage": lambda _: node(
            "EmptySD3LatentImage", width=32, height=32, batch_size=2
        ),
    }
    for key, saved in prompt.items():
        if "vae" in saved["inputs"]:
            saved["inputs"]["vae"] = ["vae", 0]
        if "steps" in saved["inputs"]:
            saved["inputs"]["steps"] = 2
        if saved["inputs"].get("rows", "[]") != "[]":
            saved["inputs"]["rows"] = json.dumps([{"file": name} for name in loras])
        if saved["class_type"] == "LoraSpectraStack":
            del saved["inputs"]["clip"]
        if make := stand_ins.get(saved["class_type"]):
            prompt[key] = make(key)
    return prompt | {"vae": node("probe_first_channels")}


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_a_template_runs_and_each_node_reports(server, template):
    types = server.get("/object_info")
    prompt = filled_in(from_workflow(template, lambda name: types[name]["input"]))
    texts = {
        f"text {key}": node("PreviewAny", source=[key, ours.RETURN_NAMES.index("report")])
        for key, saved in prompt.items()
        if (ours := NODE_CLASS_MAPPINGS.get(saved["class_type"])) and "report" in ours.RETURN_NAMES
    }
    outputs = server.run(prompt | texts)["outputs"]
    reports = [json.loads(outputs[key]["text"][0]) for key in texts]
    images = [image for output in outputs.values() for image in output.get("images", [])]
    assert reports or len(images) == (1 if "grid" in template.stem else 2)
    assert not any("Plain torch did" in str(x["notes"]) for x in reports)
    for report in reports:
        assert 0 <= report.get("error", 0) < 1
        if report["command"] == "save":
            assert [*server.base.glob(f"**/{report['output'].rpartition('/')[2]}")]
    device = server.get("/system_stats")["devices"][0]["type"]
    assert device == ("cuda" if torch.cuda.is_available() else "cpu")
