"""In the browser: no setting changes by itself, and a node shows what matters at its own size."""

import tiny_loras
from browser import expect
from graphs import node
from safetensors.torch import save_file

LOAD = {"load": node("Load", lora_name="a.safetensors")}
LORA = ["load", 0]


def shown(ui, kind):
    """The names of the node's inputs that a user sees."""
    ui.focus(kind)
    names = ui.on(kind, "(n) => n.widgets.filter((w) => !w.hidden).map((w) => w.label ?? w.name)")
    if ui.page.evaluate("LiteGraph.vueNodesMode"):
        element = ui.page.locator(f".lg-node[data-node-id='{ui.on(kind, '(n) => n.id')}']")
        expect(element.locator(".lg-node-widget")).to_have_count(len(names))
    return names[:-1]


def test_a_value_stays_when_its_limit_comes_from_a_primitive_or_a_subgraph(ui, report):
    ui.build(LOAD | {"resize": node("Resize", lora=LORA)})
    ui.set("Resize", limit="max_error")
    assert ui.widgets("Resize")["value"] == 0.05
    ui.set("Resize", value=0.2)
    ui.set("Resize", limit="rank")
    ui.set("Resize", limit="max_error")
    assert shown(ui, "Resize")[1] == "value (0.1 is 10%)"
    ui.on(
        "Resize",
        """(resize) => {
            const primitive = app.graph.add(LiteGraph.createNode("PrimitiveNode"));
            primitive.connect(0, resize, resize.findInputSlot("limit"));
        }""",
    )
    ui.run()
    assert ui.widgets("Resize")["value"] == 0.2 and 0.1 < report("Resize")["error"] <= 0.2
    ui.on("Resize", "(node) => void app.graph.convertToSubgraph(new Set([node]))")
    ui.reopen()
    ui.run()
    assert 0.1 < report("Resize")["error"] <= 0.2


def test_bare_weights_stay_with_their_loras_through_mutes_and_a_reload(ui, report):
    loads = {
        f"lora_{i}": node("Load", lora_name=f"{x}.safetensors") for i, x in enumerate("abc", 1)
    }
    ui.build(loads | {"merge": node("Merge", **{key: [key, 0] for key in loads})})
    ui.on("lora_1", "(node) => (node.mode = 2)")
    ui.set("Merge", weights="0.2, 0.3")
    ui.on("lora_1", "(node) => (node.mode = 0)")
    ui.on("lora_2", "(node) => (node.mode = 2)")
    ui.reopen()
    ui.run()
    assert report("Merge")["weights"] == [1, 0.3]


def test_a_node_shows_only_the_inputs_that_act(ui):
    merge = node("Merge", lora_1=LORA, lora_2=LORA)
    ui.build(
        LOAD | {"merge": merge, "sweep": node("Sweep", lora=LORA), "save": node("Save", lora=LORA)}
    )
    usual = ["lora_1: a", "lora_2: a", "method", "limit", "max_rank", "match_strengths"]
    usual.append("partial")
    assert shown(ui, "Merge") == usual
    ui.set("Merge", method="ties", limit="rank")
    assert {*shown(ui, "Merge")} - {*usual} == {"density", "value"}
    assert shown(ui, "Sweep") == ["vary"]
    ui.set("Sweep", vary="rank")
    assert shown(ui, "Sweep") == ["vary", "first", "last", "steps"]
    ui.set("Save", dialect="kohya", loader="comfyui")
    assert "dialect" not in shown(ui, "Save")
    ui.run()
    expect(ui.focus("Sweep")).to_contain_text("rank 16")


def test_a_saved_file_is_named_for_its_steps_and_is_listed_at_once(ui, server, report):
    resize = node("Resize", lora=LORA, limit="rank", value=1)
    ui.build(LOAD | {"resize": resize, "save": node("Save", lora=["resize", 0])})
    ui.run()
    path = report("Save")["output"]
    name = path.rpartition("/")[2]
    assert name.startswith("a-rank1_0") and path.startswith(str(server.base / "output"))
    ui.wait_for("Load", f"(node) => node.widgets[0].options.values.includes('{name}')")
    expect(ui.focus("Resize").locator(".spectra-warning")).to_contain_text("Allow a larger size")
    for kind, text in (("Load", "for Flux"), ("Save", path)):
        panel = ui.focus(kind).locator(".spectra-panel")
        expect(panel).to_contain_text(text)
        fits = "(panel) => panel.scrollHeight <= panel.clientHeight + 1"
        ui.page.wait_for_function(fits, arg=panel.element_handle())


def test_a_branch_that_did_not_run_again_after_its_file_changed_is_marked(ui, server):
    name = tiny_loras.write(path := server.base / "models" / "loras" / "moving.safetensors", 0)
    graph = {"load": node("Load", lora_name=name), "weights": node("BlockWeights", lora=LORA)}
    ui.build(graph | {"look": node("Analyse", lora=LORA)})
    ui.run()
    expect(ui.focus("BlockWeights")).to_contain_text("2 blocks")  # with nothing after it
    save_file(tiny_loras.tensors(1, rank=2), path)
    ui.on("Analyse", "(node) => app.queuePrompt(0, 1, [String(node.id)])")
    expect(ui.focus("Analyse")).to_contain_text("rank 2,")
    expect(ui.focus("Analyse").locator(".spectra-stale")).to_have_text("")
    expect(ui.focus("BlockWeights").locator(".spectra-stale")).to_have_text(
        "Out of date: run again"
    )
    path.unlink()


def test_a_run_that_ends_after_a_reload_shows_its_own_file(ui, server):
    ui.build(LOAD | {"save": node("Save", lora=LORA, filename_prefix="before")})
    ui.run()
    gate = server.base / "reload-gate"
    gate.unlink(missing_ok=True)
    server.queue({"1": node("probe_wait", path=str(gate), nonce=str(id(ui)))})
    ui.set("Save", filename_prefix="after")
    ui.page.evaluate("app.queuePrompt(0, 1)")
    ui.reload("after")
    gate.touch()
    expect(ui.focus("Save")).to_contain_text("Saved loras/after_")
    expect(ui.focus("Save").locator(".spectra-stale")).to_have_text("")


def test_an_unexpected_error_stands_in_its_panel_and_its_traceback_in_the_log(ui, server):
    ui.build(LOAD | {"save": node("Save", lora=LORA, filename_prefix="../outside")})
    ui.run(fails=True)
    ui.page.keyboard.press("Escape")
    expect(ui.focus("Save").get_by_role("alert")).to_contain_text("An unexpected error")
    assert "in new_output_path" in server.log()
