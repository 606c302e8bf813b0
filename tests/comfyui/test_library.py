"""The Library and History nodes in ComfyUI's own frontend."""

import tiny_loras
from browser import Section, expect
from graphs import node
from safetensors.torch import save_file


def test_the_library_and_a_history_are_shown(ui, server, report):
    for name, strength in (("ink-1", 0.1), ("ink-2", 1)):
        tensors = tiny_loras.tensors(77).items()
        scaled = {key: x * strength if "_up" in key else x for key, x in tensors}
        save_file(scaled, server.base / "models" / "loras" / f"{name}.safetensors")
    damaged = server.base / "models" / "loras" / "ink-3.safetensors"
    damaged.write_bytes(damaged.with_stem("ink-2").read_bytes()[:900])
    library = node("Library", lora_name="ink-2.safetensors")
    graph = {"library": library, "look": node("Analyse", lora=["library", 0])}
    ui.build(graph | {"run": node("History", files="ink-")})
    ui.run()
    panel = ui.focus("Library")
    nearest = Section(panel, "Similar").root.locator("tbody tr")
    expect(nearest.locator("td")).to_have_text(["ink-1.safetensors", "1.000", "0.1×"])
    files = Section(panel, "Files").root
    assert files.locator("tbody tr").count() == len(report("Library")["files"])
    files.get_by_role("searchbox").fill("sd15-a.safetensors")
    assert files.locator("tbody tr").count() == 1
    assert report("Analyse")["inputs"] == ["ink-2.safetensors"]
    files.get_by_role("button", name="sd15-a.safetensors").click()
    ui.run()
    assert report("Analyse")["inputs"] == ["sd15-a.safetensors"]

    panel = ui.focus("History")
    assert "2 checkpoints" in panel.text_content() and "ink-3.safetensors" in panel.text_content()
    ui.page.mouse.click(*Section(panel, "Norm").spot(1.1, 0.1))
    expect(panel).to_contain_text("Out of date")
    ui.on("History", "(node) => void node.connect(1, app.graph.nodes[1], 0)")
    ui.run()
    assert report("Analyse")["inputs"] == ["ink-1.safetensors"]
    damaged.unlink()


def test_spare_copies_are_set_aside_and_restored_by_a_click(ui, server):
    folder = server.base / "models" / "loras"
    pair = [folder / tiny_loras.write(folder / f"twin-{i}.safetensors", 78) for i in (1, 2)]
    before = {path: path.read_bytes() for path in folder.rglob("*.safetensors")}
    damaged = folder / "cut.safetensors"
    damaged.write_bytes(pair[0].read_bytes()[:900])
    ui.build({"library": node("Library", lora_name="a.safetensors")})
    ui.run()
    copies = Section(ui.focus("Library"), "Copies").root
    copies.get_by_role("button", name="Set spare copies aside").click()
    expect(copies).to_contain_text("to .originals")
    assert sum(path.exists() for path in pair) == 1
    copies.get_by_role("button", name="Restore copies").click()
    expect(copies).to_contain_text("Restored")
    assert {path: path.read_bytes() for path in before} == before

    chosen = server.run({"1": node("Library", lora_name=damaged.name)})["outputs"]["1"]["spectra"]
    assert damaged.name in chosen[0]["warnings"][-1] and chosen[0]["views"]
    outside = {
        "copies": [{"files": ["../diffusion_models/base.safetensors"], "keep": pair[0].name}]
    }
    assert server.request("/lora_spectra/set_aside", outside).startswith(b"Moved 0 ")
    for path in (*pair, damaged):
        path.unlink()
