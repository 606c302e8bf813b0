"""ComfyUI prompts, written short or read from a saved workflow, and one node of them run."""

import json
from types import SimpleNamespace

import torch

from lora_spectra import NODE_CLASS_MAPPINGS
from lora_spectra.nodes.schema import Deferred

_WIDGETS = "INT", "FLOAT", "STRING", "BOOLEAN", "COMBO", "COLOR"


def node(kind, **inputs):
    """A node in API form. Ours go by their short names, and their widgets by their defaults."""
    if (ours := f"LoraSpectra{kind}") not in NODE_CLASS_MAPPINGS:
        return {"class_type": kind, "inputs": inputs}
    return {"class_type": ours, "inputs": defaults(NODE_CLASS_MAPPINGS[ours]) | inputs}


def defaults(node_class):
    # Nodes that list files have no fixed `required`; their callers name every input.
    widgets = {
        name: kind[0] if isinstance(kind, list) else options.get("default")
        for name, (kind, options) in node_class.required.items()
    }
    return {name: value for name, value in widgets.items() if value is not None}


def run_node(kind, **inputs):
    """Runs one of ours as ComfyUI does. Gives its outputs by name, and its `panel`."""
    node_class = NODE_CLASS_MAPPINGS[f"LoraSpectra{kind}"]
    with torch.inference_mode():
        returned = node_class().execute(**node(kind, **inputs)["inputs"])
    values = returned["result"] if isinstance(returned, dict) else returned
    values = [x.lora if isinstance(x, Deferred) else x for x in values]
    outputs = dict(zip(node_class.RETURN_NAMES, values, strict=True))
    if "report" in outputs:
        outputs["report"] = json.loads(outputs["report"])
    if isinstance(returned, dict):
        # One NaN makes the browser drop the whole message.
        (outputs["panel"],) = json.loads(json.dumps(returned["ui"]["spectra"], allow_nan=False))
    return SimpleNamespace(**outputs)


def from_workflow(path, input_types):
    """The prompt that the frontend would send. `input_types(id)` gives a node's inputs."""
    workflow = json.loads(path.read_text("utf-8"))
    sent = [x for x in workflow["nodes"] if x["type"] not in ("MarkdownNote", "PrimitiveNode")]
    ids = {saved["id"] for saved in sent}
    sources = {link: [str(at), slot] for link, at, slot, *_ in workflow["links"] if at in ids}
    prompt = {}
    for saved in sent:
        widgets = []
        types = input_types(saved["type"])
        for name, (kind, *options) in (types["required"] | types.get("optional", {})).items():
            if isinstance(kind, list) or kind in _WIDGETS:
                has_control = options and options[0].get("control_after_generate")
                widgets += [name, None] if has_control else [name]
        # A template leaves its files to the user, and has no values for those nodes.
        values = saved.get("widgets_values") or []
        assert len(values) <= len(widgets)  # An older workflow lacks the inputs that came later.
        inputs = {name: x for name, x in zip(widgets, values, strict=False) if name}
        linked = (x for x in saved["inputs"] if x.get("link") in sources)
        inputs |= {x["name"]: sources[x["link"]] for x in linked}
        prompt[str(saved["id"])] = {"class_type": saved["type"], "inputs": inputs}
    return prompt
