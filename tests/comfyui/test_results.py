"""In the browser, no weight, panel or saved name says anything but what happened."""

import re
from pathlib import Path

import pytest
import tiny_loras
from browser import Section, expect
from graphs import node


def loaded(name, **others):
    return {"load": node("Load", lora_name=f"{name}.safetensors"), **others}


def four_to_merge(ui, weights):
    loads = {
        f"load {x}": node("Load", lora_name=f"{x[0]}.safetensors") for x in ("a", "b", "c", "a2")
    }
    sockets = {f"lora_{i}": [key, 0] for i, key in enumerate(loads, 1)}
    ui.build(loads | {"merge": node("Merge", **sockets, weights=weights)})
    ui.reopen()


def merged(ui, report):
    ui.run()
    found = report("Merge")
    return [
        (name[0], weight) for name, weight in zip(found["inputs"], found["weights"], strict=True)
    ]


def test_a_weight_stays_with_its_lora(ui, report):
    four_to_merge(ui, "0.1, 0.2, 0.3, 0.4")
    others = [("a", 0.1), ("c", 0.3), ("a", 0.4)]
    for mode in (2, 4):  # muted, bypassed
        ui.on("load b", "(node, mode) => (node.mode = mode)", mode)
        assert merged(ui, report) == others
    ui.on("load b", "(node) => (node.mode = 0)")
    ui.on("Merge", "(node) => node.disconnectInput('lora_2')")
    ui.on("load b", "(node) => void node.connect(0, app.graph.nodes.at(-1), 'lora_5')")
    assert merged(ui, report) == [*others, ("b", 0.2)]
    ui.on("load b", "(node) => app.graph.remove(node)")
    assert merged(ui, report) == others

    ui.page.evaluate(
        """() => {
            const [merge, load] = [app.graph.nodes.at(-1), LiteGraph.createNode("LoraSpectraLoad")];
            app.graph.add(load);
            load.widgets[0].value = "b.safetensors";
            load.connect(0, merge, "lora_3");
        }"""
    )
    assert merged(ui, report) == [("a", 0.1), ("b", 0.3), ("a", 0.4)]


def test_each_strength_is_named_for_its_file_and_is_saved(ui, report):
    four_to_merge(ui, "")
    ui.set("Merge", strength_2=-0.5)
    ui.set("load c", lora_name="b.safetensors")
    saved = ui.on("Merge", "(node) => node.serialize().widgets_values")
    assert saved == ["lora_2=-0.5", "sum", 0.2, "none", 16, 0, 1, False, False]
    ui.reopen()
    ui.focus("Merge")
    shown = ui.on("Merge", "(node) => node.widgets.slice(0, 4).map((w) => [w.label, w.value])")
    assert shown == [["lora_1: a", 1], ["lora_2: b", -0.5], ["lora_3: b", 1], ["lora_4: a", 1]]
    if ui.page.evaluate("LiteGraph.vueNodesMode"):
        expect(ui.page.get_by_text("lora_3: b")).to_be_visible()
    assert merged(ui, report)[1] == ("b", -0.5)


def test_a_decimal_comma_gets_a_message(ui):
    inputs = {"lora_1": ["load", 0], "lora_2": ["load", 0], "weights": "0,7"}
    ui.build(loaded("a", merge=node("Merge", **inputs)))
    assert "'0,7' can be read in two ways" in ui.run(fails=True)
    ui.page.keyboard.press("Escape")

    ui.set("Merge", weights="0.5, 1")
    ui.focus("Merge")
    if ui.page.evaluate("LiteGraph.vueNodesMode"):  # the classic one takes no number with a comma
        field = ui.page.locator(".lg-node").last.get_by_role("spinbutton").first
        field.fill("0,7")
        field.press("Enter")
        expect(ui.page.get_by_text('"0,7" can be read in two ways').last).to_be_visible()
        field.blur()
        expect(field).to_have_value("0.50")
        sent = ui.on("Merge", "(n) => n.widgets.find((w) => w.name === 'weights').serializeValue()")
        assert sent == "lora_1=0.5, lora_2=1"
        ui.page.evaluate("app.extensionManager.toast.removeAll?.()")


def test_a_range_of_blocks_means_its_numbers(ui, server, report):
    layers = {f"diffusion_model.blocks.{i}.proj": (8, 8) for i in range(40)}
    tiny_loras.write(server.base / "models" / "loras" / "forty.safetensors", 0, layers)
    weights = node("BlockWeights", lora=["load", 0], blocks="[20-37]=0")
    ui.build(loaded("forty", weights=weights, look=node("Analyse", lora=["weights", 0])))
    ui.run()
    left = [block["name"] for block in report("Analyse")["blocks"]]
    assert left == [f"blocks.{i}" for i in (*range(20), 38, 39)]


def test_a_result_goes_to_its_own_tab(ui, server):
    other = ui.build(loaded("b", look=node("Analyse", lora=["load", 0])))
    own = ui.build(loaded("a", look=node("Analyse", lora=["load", 0])))
    gate = server.base / "gate"
    gate.unlink(missing_ok=True)
    server.queue({"1": node("probe_wait", path=str(gate), nonce=own + str(id(ui)))})
    ui.page.evaluate(
        """async () => {
            window.ended = new Promise((end) => app.api.addEventListener("execution_success", end));
            await app.queuePrompt(0, 1);
        }"""
    )
    ui.switch_to(other)
    gate.touch()
    ui.page.evaluate("ended.then(() => 0)")
    assert "press Run" in ui.focus("Analyse").text_content()
    ui.switch_to(own)
    expect(ui.focus("Analyse").locator(".spectra-title")).to_contain_text("a.safetensors: 4 layers")


def test_an_old_result_is_marked_after_a_change_an_undo_and_a_failure(ui, server):
    path = server.base / "models" / "loras" / "brittle.safetensors"
    tiny_loras.write(path, 0)
    ui.build(loaded("a", look=node("Analyse", lora=["load", 0])))
    ui.run()
    mark = ui.focus("Analyse").locator(".spectra-stale")
    expect(mark).to_have_text("")
    ui.set("Load", lora_name=path.name)
    expect(mark).to_have_text("Out of date: run again")
    expect(mark).to_be_visible()
    ui.run()
    expect(mark).to_be_hidden()

    tracker = "app.extensionManager.workflow.activeWorkflow.changeTracker"
    ui.page.evaluate(f"{tracker}.undo()")
    assert ui.widgets("Load")["lora_name"] == "a.safetensors"
    expect(ui.focus("Analyse").locator(".spectra-stale")).to_have_text("Out of date: run again")
    ui.page.evaluate(f"{tracker}.redo()")
    mark = ui.focus("Analyse").locator(".spectra-stale")
    expect(mark).to_have_text("")

    path.write_text("no LoRA")
    message = ui.run(fails=True)
    ui.page.keyboard.press("Escape")
    expect(ui.focus("Load").get_by_role("alert")).to_have_text(message)
    mark = ui.focus("Analyse").locator(".spectra-stale")
    expect(mark).to_have_text("Out of date: the last run did not get here")


def test_a_result_reaches_a_cleared_graph_and_the_inside_of_a_subgraph(ui):
    ui.page.evaluate(
        """() => {
            app.graph.clear();
            const make = (kind) => LiteGraph.createNode(`LoraSpectra${kind}`);
            const [load, look] = [make("Load"), make("Analyse")];
            [load, look].forEach((node) => app.graph.add(node));
            load.widgets[0].value = "b.safetensors";
            load.connect(0, look, 0);
        }"""
    )
    ui.run()
    expect(ui.focus("Analyse")).to_contain_text("b.safetensors: 4 layers")
    ui.on("Analyse", "(node) => void app.graph.convertToSubgraph(new Set([node]))")
    ui.set("Load", lora_name="c.safetensors")
    ui.run()
    inner = "app.graph.nodes.find((node) => node.subgraph).subgraph.nodes[0].widgets.at(-1).element"
    ui.page.wait_for_function(f"{inner}.textContent.startsWith('c.safetensors: 4 layers')")
    ui.set("Load", lora_name="a.safetensors")
    ui.page.wait_for_function(f"{inner}.textContent.startsWith('Out of date')")


def test_a_panel_comes_back_after_a_reload(ui):
    ui.build(loaded("c", look=node("Analyse", lora=["load", 0])))
    ui.run()
    ui.reload("c.safetensors")
    panel = ui.focus("Analyse")
    expect(panel.locator(".spectra-title")).to_contain_text("c.safetensors: 4 layers")
    expect(panel.locator(".spectra-stale")).to_have_text("")


def test_save_takes_a_date_and_a_free_name_and_writes_a_deleted_file_again(ui, server):
    folder = ui.page.evaluate("LiteGraph.vueNodesMode ? 'vue' : 'classic'")
    stem = f"{folder}/{ui.page.evaluate('new Date().getFullYear()')}-a"
    (server.base / "models" / "loras" / folder).mkdir()
    tiny_loras.write(server.base / "models" / "loras" / f"{stem}_00001_.safetensors", 1)
    prefix = f"{folder}/%date:yyyy%-a"
    kept = node("Save", lora=["load", 0], filename_prefix=f"{folder}/kept")
    ui.build(loaded("a", save=node("Save", lora=["load", 0], filename_prefix=prefix), kept=kept))
    ui.run()
    expect(ui.focus("Save")).to_contain_text(f"Saved loras/{stem}_00002_.safetensors")
    written = set((server.base / "output" / "loras" / folder).iterdir())
    (server.base / "output" / "loras" / f"{stem}_00002_.safetensors").unlink()
    ui.run()
    assert set((server.base / "output" / "loras" / folder).iterdir()) == written
    assert len(written) == 2


@pytest.mark.parametrize("dtype", ["keep", "fp8"])
def test_a_dragged_value_is_shown_whole_and_an_estimate_is_marked(ui, report, dtype):
    resize = node("Resize", lora=["load", 0], limit="size_mb", value=0.02, dtype=dtype)
    ui.build(loaded("a", resize=resize, save=node("Save", lora=["resize", 0])))
    ui.run()
    said = Section(ui.focus("Resize"), "Size").drag((0.012, 0.1), (0.015, 0.1))
    assert said.startswith("≈") == (dtype == "fp8")
    value, shown = ui.on(
        "Resize", "({widgets: [, w]}) => [w.value, w.value.toFixed(w.options.precision)]"
    )
    if ui.page.evaluate("LiteGraph.vueNodesMode"):
        field = ui.page.locator(".lg-node-widget", has_text="value (MB)").locator("input")
        field.focus()
        field.blur()  # which writes back what it shows
        shown = field.input_value()
    assert float(shown) == value == ui.widgets("Resize")["value"]
    ui.run()
    assert report("Resize")["bytes"] == round(1e6 * value)
    assert Path(report("Save")["output"]).stat().st_size <= 1e6 * value
    if dtype == "keep":
        assert re.search(r"[\d.]+%", said)[0] == f"{report('Resize')['error']:.1%}"
