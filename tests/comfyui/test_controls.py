"""In the browser: sliders, sweeps, the matrix, publishing, and the ways to other packs."""

import json
from base64 import b64decode
from pathlib import Path

import pytest
import tiny_loras
from browser import Section, expect
from graphs import node
from needs import ROOT
from safetensors import safe_open

LOAD = {"load": node("Load", lora_name="a.safetensors")}
LORA = ["load", 0]


def test_a_slider_and_a_preset_set_a_blocks_weight(ui, report):
    weights = node("BlockWeights", lora=LORA, blocks="img_mlp=0.5")
    ui.build(LOAD | {"weights": weights, "look": node("Analyse", lora=["weights", 0])})
    ui.run()
    panel, norms = ui.focus("BlockWeights"), [x["norm"] for x in report("Analyse")["layers"]]
    deltas = tiny_loras.deltas(tiny_loras.tensors(0))
    energies = [float(delta.square().sum()) for delta in deltas.values()]
    expect(panel.locator(".spectra-share").last).to_have_text(f"{energies[3] / sum(energies):.1%}")
    expect(panel.locator(".spectra-weight")).to_have_text(["mixed", "1.00"])

    slider, place = (
        panel.get_by_label("single_blocks.0"),
        ui.on("BlockWeights", "(n) => [...n.pos]"),
    )
    box = slider.bounding_box()
    ui.page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    ui.page.mouse.down()
    ui.page.mouse.move(box["x"] + box["width"], box["y"] + box["height"] / 2, steps=4)
    ui.page.mouse.up()
    assert ui.widgets("BlockWeights")["blocks"] == "single_blocks.0=2\nimg_mlp=0.5"
    assert ui.on("BlockWeights", "(node) => [...node.pos]") == place
    ui.run()
    now = [layer["norm"] for layer in report("Analyse")["layers"]]
    assert now == pytest.approx([*norms[:3], 2 * norms[3]])

    panel.get_by_label("double_blocks.0").fill("0.9")
    ui.run()
    now = [
        layer["norm"] / norm for layer, norm in zip(report("Analyse")["layers"], norms, strict=True)
    ]
    assert sorted(now) == pytest.approx([0.9, 0.9, 1, 2]), "img_mlp is still at 0.5"

    panel.get_by_label("Preset").select_option("First third only")
    assert ui.widgets("BlockWeights")["blocks"] == "single_blocks.0=0"
    expect(panel.locator(".spectra-weight")).to_have_text(["1.00", "0.00"])
    ui.set("BlockWeights", blocks=",".join(["1", "0.25", *["1"] * 56]))
    ui.run()
    expect(panel.locator(".spectra-weight")).to_have_text(["0.25", "1.00"])


def test_a_slider_moves_no_block_whose_name_ends_in_its_own(ui, server, report):
    layers = {f"diffusion_model.{x}.proj": (8, 8) for x in ("blocks.0", "refiner.blocks.0")}
    name = tiny_loras.write(server.base / "models" / "loras" / "nested.safetensors", 0, layers)
    graph = {"load": node("Load", lora_name=name), "weights": node("BlockWeights", lora=LORA)}
    ui.build(graph | {"look": node("Analyse", lora=["weights", 0])})
    ui.run()
    panel = ui.focus("BlockWeights")
    panel.get_by_label("blocks.0", exact=True).fill("0")
    expect(panel.locator(".spectra-weight")).to_have_text(["0.00", "1.00"])
    ui.run()
    assert [block["name"] for block in report("Analyse")["blocks"]] == ["refiner.blocks.0"]
    ui.set("BlockWeights", blocks="blocks.0=0.5")  # typed, it is a pattern for both
    expect(panel.locator(".spectra-weight")).to_have_text(["0.50", "0.50"])


def test_a_sweep_lists_its_variants(ui):
    sweep = node("Sweep", lora=LORA, vary="each block alone")
    ui.build(LOAD | {"sweep": sweep, "look": node("Analyse", lora=["sweep", 0])})
    ui.run()
    rows = ["only double_blocks.0", "1", "only single_blocks.0", "2"]
    expect(ui.focus("Sweep").locator("td")).to_have_text(rows)
    expect(ui.focus("Analyse")).to_contain_text("Last of 2: a.safetensors: 1 layer,")


def test_compare_opens_on_a_matrix_and_advises_on_the_pair_that_is_clicked(ui, server):
    names = ["one/twin.safetensors", "two/twin.safetensors", "b.safetensors"]
    for name in names[:2]:
        path = server.base / "models" / "loras" / name
        path.parent.mkdir(exist_ok=True)
        tiny_loras.write(path, 0)
    loads = {f"lora_{i}": node("Load", lora_name=name) for i, name in enumerate(names, 1)}
    ui.build(loads | {"compare": node("Compare", **{key: [key, 0] for key in loads})})
    ui.run()
    panel = ui.focus("Compare")
    expect(panel.locator(".spectra-matrix button")).to_have_count(6)
    expect(panel.locator(".spectra-matrix")).to_be_visible()
    matrix = Section(panel, "Matrix")
    assert matrix.text("advice").startswith(f"{names[0]} and {names[1]} are near copies")
    matrix.root.locator("button").last.click()
    assert matrix.text("advice").startswith(f"{names[1]} and {names[2]} are unrelated")


def test_save_publishes_and_a_stack_takes_the_file(ui, server, report):
    fields = {"title": "Ink", "trigger_words": "ink,brush ", "strip_training": True}
    graph = {
        "load": node("Load", lora_name="sd15-a.safetensors"),
        "picture": node("EmptyImage", width=1024, height=512),
        "save": node(
            "Save", lora=LORA, filename_prefix="out/ink", preview=["picture", 0], **fields
        ),
        "stack": node("ToStack", report=["save", 0], strength_model=0.5, strength_clip=0.5),
        "merge": node("Merge", lora_stack=["stack", 0]),
        "words": node("TriggerWords", lora=["merge", 0]),
    }
    ui.build(graph)
    ui.run()
    expect(ui.focus("TriggerWords")).to_have_text("ink, brush")
    path, merged = Path(report("Save")["output"]), report("Merge")
    assert (merged["inputs"], merged["weights"]) == ([path.name], [0.5])
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert metadata["modelspec.title"] == "Ink"
    assert metadata["modelspec.trigger_phrase"] == "ink, brush"
    kind, picture = metadata["modelspec.thumbnail"].split(",")
    assert kind == "data:image/jpeg;base64"
    assert b"\x08\x01\x00\x02\x00" in b64decode(picture)  # the frame header: 256 × 512


def test_a_loaders_patches_come_in_and_hooks_go_out(ui, report):
    loader = node("LoraLoaderModelOnly", model=["flux", 0], lora_name="a.safetensors")
    graph = {"flux": node("UNETLoader", unet_name="base.safetensors"), "loader": loader}
    graph["patches"] = node("FromPatches", model=["loader", 0])
    graph["hooks"] = node("ToHooks", lora=["patches", 0])
    graph["text"] = node("PreviewAny", source=["hooks", 0])
    ui.build(graph | LOAD | {"compare": node("Compare", lora_1=LORA, lora_2=["patches", 0])})
    ui.run()
    expect(ui.focus("FromPatches")).to_contain_text("4 layers, exactly")
    assert report("Compare")["cosine"][0][1] == pytest.approx(1)


def test_a_workflow_of_the_first_release_opens_and_gives_what_it_gave(ui, server, report):
    workflow = json.loads((ROOT / "tests/promises/workflow-0.1.0.json").read_text("utf-8"))
    ui.load(workflow, "first release")
    ui.run()
    merged = report("Merge")
    assert merged["inputs"] == [f"{name}.safetensors" for name in "abc"]
    assert (merged["weights"], merged["method"]) == ([1, 1, -1], "sum")
    assert (ui.widgets("Merge")["ema"], ui.widgets("Merge")["match_strengths"]) == (1, False)
    files = [server.base / "models" / "loras" / f"{name}.safetensors" for name in "abc"]
    wanted = tiny_loras.weighted_sum(*zip(files, [1, 0.5, -1], strict=True))
    assert 0.05 < tiny_loras.distance(tiny_loras.deltas(report("Save")["output"]), wanted) <= 0.1


def test_a_workflow_of_the_second_release_opens_and_gives_what_it_gave(ui, server, report):
    workflow = json.loads((ROOT / "tests/promises/workflow-0.2.0.json").read_text("utf-8"))
    ui.load(workflow, "second release")
    ui.run()
    files = [server.base / "models" / "loras" / f"{name}.safetensors" for name in "ab"]
    saved = report("Save")["output"]
    mean = tiny_loras.weighted_sum(*zip(files, [0.25, 0.75], strict=True))
    assert tiny_loras.distance(tiny_loras.deltas(saved), mean) < 1e-5
    with safe_open(saved, "pt") as file:
        assert {"Pinned", "ink"} <= {*file.metadata().values()}
    assert report("Bake")["weights"] == [1, -0.5]


def test_a_workflow_of_the_third_release_opens_and_gives_what_it_gave(ui, server, report):
    workflow = json.loads((ROOT / "tests/promises/workflow-0.3.0.json").read_text("utf-8"))
    ui.load(workflow, "third release")
    ui.run()
    stack = ui.widgets("Stack")
    assert (stack["balance"], stack["mode"], stack["partial"]) == (True, "beside the weights", True)
    a, c = (tiny_loras.deltas(server.base / f"models/loras/{x}.safetensors") for x in "ac")
    wanted = {name: 0.5 * ("single_blocks" not in name) * a[name] - c[name] for name in a}
    assert tiny_loras.distance(tiny_loras.deltas(report("Save")["output"]), wanted) < 1e-5
    baked = report("Bake")
    assert baked["weights"] == [2]
    with safe_open(baked["output"], "pt") as file:
        assert file.get_slice("double_blocks.0.img_mlp.0.weight").get_dtype() == "I8"
