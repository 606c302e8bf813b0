"""The pack in a running ComfyUI, through its API."""

import json
from pathlib import Path
from urllib.parse import quote

import graphs
import pytest
import tiny_loras
from graphs import node
from host import RunError, wait_for
from needs import ROOT

from lora_spectra import NODE_CLASS_MAPPINGS


def title(entry, node_id):
    return entry["outputs"][node_id]["spectra"][0]["title"]


def test_the_example_merges_the_real_files_as_comfyui_would_stack_them(server, real_files, ask):
    types = server.get("/object_info")
    workflow = ROOT / "example_workflows" / "Align and merge LoRAs.json"
    chosen = json.loads(workflow.read_text("utf-8"))
    for saved, name in zip(chosen["nodes"], real_files, strict=False):  # its Load nodes come first
        saved["widgets_values"] = [name]
    workflow = server.base / "chosen.json"
    workflow.write_text(json.dumps(chosen))
    prompt = graphs.from_workflow(workflow, lambda name: types[name]["input"])
    ids = {saved["class_type"].removeprefix("LoraSpectra"): key for key, saved in prompt.items()}
    assert ids.keys() >= {"Load", "Analyse", "Align", "Merge", "Save"}
    assert prompt[ids["Merge"]]["inputs"]["weights"] == "0.7, 0.3"

    saved = title(server.run(prompt), ids["Save"]).removeprefix("Saved loras/")
    inputs = json.dumps(dict(zip(real_files, [0.7, 0.3], strict=True)))
    errors = ask("sd15_patches", name=saved, inputs=inputs)
    assert len(errors) == 128
    assert max(errors) < 1e-5
    assert "lora key not loaded" not in server.log()


def test_only_a_changed_file_is_worked_on_again(server):
    path = server.base / "models" / "loras" / "changing.safetensors"
    graph = {
        "load": node("Load", lora_name=tiny_loras.write(path, 1)),
        "stack": node("probe_stack", entries=json.dumps([[path.name, 1, 1]])),
        "merge": node("Merge", lora_stack=["stack", 0]),
        "resize": node("Resize", lora=["load", 0], value=2),
        "save": node("Save", lora=["resize", 0]),
    }
    first, again = server.run(graph), server.run(graph)
    assert set(again["events"]["execution_cached"]["nodes"]) == graph.keys()
    assert again["outputs"] == first["outputs"]
    tiny_loras.write(path, 2)
    changed = server.run(graph)
    assert changed["events"]["execution_cached"]["nodes"] == ["stack"]
    assert title(changed, "resize") != title(first, "resize")


@pytest.mark.parametrize("prefix", ["../x", "a/../../../x", "{base}/x", "..", "", "..\\x", "a/"])
def test_save_writes_only_in_its_folder(server, prefix):
    before = set(server.base.parent.rglob("*_.safetensors"))
    save = node("Save", lora=["load", 0], filename_prefix=prefix.format(base=server.base))
    try:
        server.run({"load": node("Load", lora_name="a.safetensors"), "save": save})
        expected = 1
    except RunError as refusal:
        assert "outside" in str(refusal)
        expected = 0
    new = set(server.base.parent.rglob("*_.safetensors")) - before
    assert [path.is_relative_to(server.base / "output" / "loras") for path in new] == [
        True
    ] * expected


def test_a_bad_file_stops_the_run_with_its_cause(server):
    (server.base / "models" / "loras" / "page.safetensors").write_text("<!DOCTYPE html><html>")
    graph = {"1": node("Load", lora_name="page.safetensors"), "2": node("Analyse", lora=["1", 0])}
    with pytest.raises(RunError, match=r"page\.safetensors: .*(HTML|web page)"):
        server.run(graph)


def test_long_work_can_be_cancelled(server):
    layers = {f"diffusion_model.blocks.{i}.proj": (512, 512) for i in range(300)}
    name = tiny_loras.write(server.base / "models" / "loras" / "long.safetensors", 0, layers)
    sockets = {f"lora_{i}": ["load", 0] for i in range(1, 25)}
    graph = {"load": node("Load", lora_name=name), "merge": node("Merge", method="tsv", **sockets)}
    prompt = server.queue(graph)
    wait_for(lambda: server.get("/queue")["queue_running"])
    # ComfyUI clears the request when a run starts, so it is repeated.
    wait_for(lambda: server.request("/interrupt", {}) or server.get(f"/history/{prompt}"))
    assert "execution_interrupted" in server.finished(prompt)["events"]


def test_help_pages_and_templates_are_served(server):
    for name in NODE_CLASS_MAPPINGS:
        assert server.request(f"/extensions/lora-spectra/docs/{name}.md").startswith(b"# ")
    examples = {path.stem for path in Path(ROOT, "example_workflows").glob("*.json")}
    assert len(examples) == 10
    assert set(server.get("/workflow_templates")["lora-spectra"]) == examples
    for example in examples:
        picture = server.request(f"/api/workflow_templates/lora-spectra/{quote(example)}.jpg")
        assert picture.startswith(b"\xff\xd8")
