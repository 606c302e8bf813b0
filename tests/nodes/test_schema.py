"""Saved workflows hold node ids, and inputs and outputs by position. None of these may change."""

import subprocess
import sys
from pathlib import Path

import graphs
import pytest
import tiny_loras
from needs import ROOT

from lora_spectra import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

LIMIT = "limit value max_rank"
PROMISED = {
    "Load": ("lora_name", "lora"),
    "Analyse": ("lora", "report"),
    "Compare": ("lora_stack lora_1 lora_2", "report"),
    "Resize": (f"lora {LIMIT} dtype", "lora report"),
    "Align": ("lora reference", "aligned reference report"),
    "Merge": (f"weights method density {LIMIT} lora_stack lora_1 lora_2", "lora report"),
    "BlockWeights": ("lora strength_model strength_clip blocks", "lora"),
    "ExtractFiles": (f"base tuned {LIMIT}", "lora report"),
    "ExtractModels": (f"{LIMIT} base_model tuned_model base_clip tuned_clip", "lora report"),
    "DoraToLora": (f"lora model {LIMIT} clip", "lora report"),
    "Apply": ("model lora strength_model strength_clip clip", "model clip"),
    "Save": ("lora filename_prefix dtype dialect", "report"),
    "FromLoraModel": ("lora_model", "lora"),
    "ToLoraModel": ("lora", "lora_model"),
}


def inputs(node_class):
    return {name: x for group in node_class.INPUT_TYPES().values() for name, x in group.items()}


def test_ids_inputs_and_outputs_are_as_promised():
    assert {
        name: (" ".join(inputs(node_class)), " ".join(node_class.RETURN_NAMES))
        for name, node_class in NODE_CLASS_MAPPINGS.items()
    } == {f"LoraSpectra{name}": promise for name, promise in PROMISED.items()}


def test_a_workflow_saved_with_the_first_release_still_runs(run, loras, tmp_path):
    workflow = Path(__file__).with_name("workflow-0.1.0.json")
    prompt = graphs.from_workflow(workflow, lambda name: NODE_CLASS_MAPPINGS[name].INPUT_TYPES())
    outputs = {}
    for key, saved in sorted(prompt.items()):
        values = {
            name: outputs[x[0]][x[1]] if isinstance(x, list) else x
            for name, x in saved["inputs"].items()
        }
        kind = saved["class_type"].removeprefix("LoraSpectra")
        outputs[key] = list(vars(run(kind, **values)).values())
    got = tiny_loras.deltas(tmp_path / "output" / "loras" / "pinned_00001_.safetensors")
    parts = zip([loras / f"{name}.safetensors" for name in "abc"], [1, 0.5, -1], strict=True)
    assert 0.05 < tiny_loras.distance(got, tiny_loras.weighted_sum(*parts)) <= 0.1


@pytest.mark.parametrize("name", NODE_CLASS_MAPPINGS)
def test_every_node_explains_itself(name):
    node_class = NODE_CLASS_MAPPINGS[name]
    page = (ROOT / "web" / "docs" / f"{name}.md").read_text("utf-8")
    assert NODE_DISPLAY_NAME_MAPPINGS[name].startswith(page.splitlines()[0].removeprefix("# "))
    assert node_class.DESCRIPTION.endswith(".")
    assert all(node_class.OUTPUT_TOOLTIPS)
    for input_name, (_, options) in inputs(node_class).items():
        assert options["tooltip"]
        assert f"`{input_name}`" in page
    assert f"{name}.md" in (ROOT / "docs" / "nodes.md").read_text("utf-8")


def test_loading_the_pack_imports_neither_triton_nor_comfy(tmp_path):
    script = "import sys, lora_spectra; lora_spectra.NODE_CLASS_MAPPINGS; print(*sys.modules)"
    loaded = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, text=True
    ).split()
    assert "lora_spectra.nodes" in loaded
    assert not {name.partition(".")[0] for name in loaded} & {"triton", "comfy", "scipy"}
