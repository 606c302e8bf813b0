"""The example workflows in ComfyUI's own frontend, in both renderers."""

import re
from itertools import combinations
from statistics import median

import pytest
import tiny_loras
from browser import Section, expect
from needs import ROOT
from safetensors.torch import save_file

INSPECT, SHRINK = "Inspect a LoRA", "Shrink a LoRA"
KEY = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.processor.to_k_lora.up.weight"


def after_run(ui, example, kind, zoom=1):
    ui.open(example)
    ui.run()
    return ui.focus(kind, zoom)


def test_an_example_opens_on_a_file_of_the_users_and_says_what_to_do(ui, server):
    for example in (SHRINK, INSPECT):
        ui.open(example, files=())
        assert ui.widgets("Load")["lora_name"] == server.get("/models/loras")[0]
    assert "press Run" in ui.focus("Analyse").text_content()
    in_vue = 3 * ui.page.evaluate("!!LiteGraph.vueNodesMode")
    expect(ui.page.locator(".lg-node")).to_have_count(in_vue)


def test_inspect_draws_and_names_what_the_report_holds(ui, report):
    panel = after_run(ui, INSPECT, "Analyse")
    layers = report("Analyse")["layers"]
    top = max(layers, key=lambda layer: layer["singular_values"][0])
    spectrum, value = Section(panel, "Spectrum"), top["singular_values"][0]
    name, figures = spectrum.hover(1, value).split("\n")
    assert name == top["name"]
    assert float(figures.rpartition("component 1: ")[2]) == pytest.approx(value, rel=6e-3)
    middle = median(layer["singular_values"][1] for layer in layers)
    assert spectrum.pixel(2, middle) == [221, 221, 221, 255]  # the median, in the theme's ink

    blocks = Section(panel, "Map")
    cell = blocks.hover(2.5, 1.5).split("\n")[0]
    ui.page.mouse.click(*blocks.spot(2.5, 1.5))
    ui.page.mouse.move(0, 0)
    assert spectrum.root.is_visible()
    assert spectrum.text().split("\n")[0] == cell in {layer["name"] for layer in layers}


@pytest.mark.parametrize(("limit", "zoom"), [("max_error", 1), ("rank", 0.7), ("energy", 1.25)])
def test_the_next_run_gives_the_figures_of_the_dragged_cut(ui, report, limit, zoom):
    ui.open(SHRINK)
    ui.set("Resize", limit=limit)
    ui.run()
    panel, place = ui.focus("Resize", zoom), ui.on("Resize", "(node) => [...node.pos]")
    said = Section(panel, "Size").drag((2.5, 0.2), (1.6, 0.2))
    size, error = re.match(r"([\d.]+) MB, ([\d.]+%) error", said).groups()
    assert float(size) == pytest.approx(1.6, abs=0.1)
    assert said.endswith("Run to make this size.")
    assert ui.on("Resize", "(node) => [...node.pos]") == place
    assert ui.widgets("Resize")["limit"] == ("rank" if limit == "rank" else "size_mb")

    ui.run()
    assert panel.locator(".spectra-title").text_content().endswith(f"→ {size} MB, {error} error")
    assert Section(panel, "Size").text().split("\n")[0] == said.split("\n")[0]
    assert f"{report('Resize')['error']:.1%}" == error
    assert 0.98 * float(size) <= report("Save")["bytes"] / 1e6 <= float(size) + 0.005


def test_align_merge_and_compare_show_their_results(ui, report):
    panel = after_run(ui, "Align and merge LoRAs", "Align")
    block = report("Align")["blocks"][3]
    before, after = (f"{block[f'agreement_{when}']:.1%}" for when in ("before", "after"))
    bars = Section(panel, "Agreement")
    assert bars.hover(3.5, 0.5) == f"{block['name']}\nbefore {before} · after {after}"
    assert bars.pixel(3.7, 0.8 * block["agreement_after"])[3] == 255
    assert bars.pixel(3.7, block["agreement_after"] + 0.03)[3] < 255

    assert [Section(ui.focus("Compare"), "Matrix").text("advice")] == report("Compare")["advice"]
    spectra = Section(ui.focus("Merge"), "Spectra")
    assert spectra.root.locator(".spectra-key").count() == 3
    assert re.fullmatch(r"Component 8\nmerged [\d.e-]+ · \S+ 0 · \S+ 0", spectra.hover(8, 0.05))
    assert "Saved loras/sd15-a+sd15-b-sum_" in ui.focus("Save").text_content()


def test_extract_shows_its_error_by_block(ui, report):
    ui.open("Extract a LoRA")
    files = {name: f"diffusion_models/{name}.safetensors" for name in ("base", "tuned")}
    ui.set("ExtractFiles", **files, value=2)
    ui.run()
    block = report("ExtractFiles")["blocks"][0]
    said = Section(ui.focus("ExtractFiles"), "Error").hover(0.5, 0.01)
    assert said == f"{block['name']}\nerror {block['error']:.1%}"
    assert "to spare" not in Section(ui.focus("ExtractFiles"), "Spectrum").text("answer")


def test_merge_grows_a_socket_and_keeps_it(ui, report):
    def has_sockets(number):
        names = "node.inputs.map((input) => input.name).filter((x) => /^lora_\\d$/.test(x))"
        wanted = ",".join(f"lora_{i + 1}" for i in range(number))
        ui.wait_for("Merge", f"(node) => {names}.join() === '{wanted}'")

    ui.open("Align and merge LoRAs")
    has_sockets(3)
    ui.on("Merge", "(node) => app.graph.nodes[0].connect(0, node, node.findInputSlot('lora_3'))")
    ui.set("Merge", weights="1 2 3")
    has_sockets(4)
    ui.reopen()
    ui.run()
    assert report("Merge")["weights"] == [1, 2, 3]
    ui.on("Merge", "(node) => node.disconnectInput(node.findInputSlot('lora_3'))")
    has_sockets(3)


def test_a_result_survives_the_editor_and_stays_out_of_the_workflow(ui):
    def saved():
        nodes = ui.page.evaluate("JSON.parse(JSON.stringify(app.graph.serialize())).nodes")
        return {node["id"]: (node["properties"], node["widgets_values"]) for node in nodes}

    ui.open(INSPECT)
    unrun = saved()
    ui.run()
    assert saved() == unrun

    def canvas():
        return Section(ui.focus("Analyse"), "Spectrum").plot.locator("canvas").first

    width = canvas().evaluate("(canvas) => canvas.width")
    ui.on("Analyse", "(node) => node.setSize([node.size[0] + 100, node.size[1]])")
    expect(canvas()).to_have_js_property("width", width + 100)

    ui.page.evaluate("window.left = app.extensionManager.workflow.activeWorkflow; 0")
    ui.open(SHRINK)
    assert "press Run" in ui.focus("Resize").text_content()
    ui.page.locator(".workflow-tab", has_text=ui.page.evaluate("left.filename")).last.click()
    ui.page.wait_for_function("app.graph.nodes.some((n) => n.type === 'LoraSpectraAnalyse')")
    expect(canvas()).to_be_visible()

    ui.on("Analyse", "(node) => app.canvas.copyToClipboard([node])")
    ui.page.evaluate("app.canvas.pasteFromClipboard({connectInputs: true}); 0")
    ui.run()  # all of it is cached
    titles = "app.graph.nodes.map((n) => n.widgets.at(-1).element?.textContent ?? '')"
    ui.page.wait_for_function(f"{titles}.filter((x) => x.includes('128 layers')).length === 2")


def test_a_drag_can_be_undone(ui):
    panel = after_run(ui, SHRINK, "Resize")
    before = Section(panel, "Size").text()
    assert Section(panel, "Size").drag((2.5, 0.2), (1.0, 0.2)) != before
    ui.page.keyboard.press("Control+z")
    ui.page.wait_for_function("app.graph.getNodeById(2)?.widgets[0].value === 'max_error'")
    assert Section(ui.focus("Resize"), "Size").text() == before
    Section(ui.focus("Resize"), "Size").drag((2.5, 0.2), (2.0, 0.2))
    assert ui.widgets("Resize")["value"] == pytest.approx(2, abs=0.05)


def test_the_picture_follows_the_theme_and_the_zoom(ui):
    spectrum = Section(after_run(ui, INSPECT, "Analyse", zoom=1.3), "Spectrum")
    sharp = "(plot) => plot.firstChild.width >= plot.getBoundingClientRect().width"
    ui.page.wait_for_function(sharp, arg=spectrum.plot.element_handle())
    dark = spectrum.plot.evaluate("(plot) => plot.firstChild.toDataURL()")
    ui.page.evaluate("app.extensionManager.setting.set('Comfy.ColorPalette', 'light')")
    ui.page.wait_for_function("!document.querySelector('.spectra-dark')")
    assert spectrum.plot.evaluate("(plot) => plot.firstChild.toDataURL()") != dark
    ui.page.evaluate("app.extensionManager.setting.set('Comfy.ColorPalette', 'dark')")


def test_every_example_opens_clean_and_readable(ui):
    boxes = "app.graph.nodes.map((n) => [n.title, ...n.pos, n.size[0], n.size[1] + 30])"
    for path in (ROOT / "example_workflows").glob("*.json"):
        assert not re.search(r"\.(safetensors|bin)", path.read_text("utf-8"))
        ui.open(path.stem, files=())
        zoom, left, top = ui.page.evaluate("[app.canvas.ds.scale, ...app.canvas.ds.offset]")
        assert zoom > 0.6, "ComfyUI draws no text below that"
        for title, x, y, width, height in ui.page.evaluate(boxes):
            on_screen = (left + x + width) * zoom, (top + y + height - 30) * zoom
            assert on_screen[0] < 1600 and on_screen[1] < 950, f"{path.stem}: {title}"
        ui.focus({"Extract": "ExtractFiles", "Stack": "Stack"}.get(path.stem.split()[0], "Load"))
        assert not ui.page.evaluate("app.graph.nodes.some((node) => node.has_errors)"), path.stem
        for (a, x, y, w, h), (b, x2, y2, w2, h2) in combinations(ui.page.evaluate(boxes), 2):
            assert x + w <= x2 or x2 + w2 <= x or y + h <= y2 or y2 + h2 <= y, f"{a} covers {b}"


def test_the_merge_example_takes_loras_that_share_no_layer(ui, server, report):
    other = {"diffusion_model.single_blocks.0.linear1": (896, 128)}
    name = tiny_loras.write(server.base / "models" / "loras" / "apart.safetensors", 0, other)
    ui.open("Align and merge LoRAs", ["a.safetensors", name])
    ui.run()
    expect(ui.focus("Align")).to_contain_text("no layer in common")
    assert len(report("Merge")["layers"]) == 5


def test_one_setting_shrinks_both_files_of_a_pair(ui):
    ui.open("Shrink a Wan pair", ["a.safetensors", "b.safetensors"])
    ui.set("Error allowed in each (0.1 is 10%)", value=0.25)
    ui.run()
    for noise, name in (("high", "a"), ("low", "b")):
        title = ui.focus(f"Resize {noise} noise").locator(".spectra-title").text_content()
        assert title.startswith(name) and 20 < float(re.search(r"([\d.]+)% error", title)[1]) <= 25
        expect(ui.focus(f"Save {noise} noise")).to_contain_text(f"Saved loras/{name}-error25_")


def test_channels_are_all_listed_and_scroll(ui, server):
    layers = {f"diffusion_model.blocks.{i}.proj": (64, 64) for i in range(120)}
    tensors = tiny_loras.tensors(0, layers)
    for stem in layers:
        tensors[f"{stem}.lora_down.weight"][:, 3] = 100
    save_file(tensors, server.base / "models" / "loras" / "peaks.safetensors")
    ui.open(INSPECT, ["peaks.safetensors"])
    ui.run()
    table = Section(ui.focus("Analyse"), "Channels").root.locator(".spectra-table")
    assert table.locator("tr").count() > 120
    table.hover()
    ui.page.mouse.wheel(0, 300)
    ui.page.wait_for_function("(table) => table.scrollTop > 0", arg=table.element_handle())
    assert ui.page.evaluate("app.canvas.ds.scale") == 1


def test_the_properties_panel_leaves_the_width_and_the_filter_takes_the_files_keys(ui):
    panel = after_run(ui, INSPECT, "Analyse")
    width = panel.bounding_box()["width"]
    ui.on("Analyse", "(node) => app.canvas.selectItems([node])")
    ui.page.get_by_role("button", name="Toggle properties panel").first.click()
    expect(ui.page.get_by_test_id("properties-panel")).to_be_visible()
    assert ui.focus("Analyse").bounding_box()["width"] == width
    ui.page.get_by_role("button", name="Toggle properties panel").last.click()

    spectrum = Section(ui.focus("Analyse"), "Spectrum")
    spectrum.root.get_by_role("searchbox").fill(KEY)
    assert spectrum.text().startswith("1 layer. ")
