"""The Library and History nodes in ComfyUI's own frontend."""

import tiny_loras
from browser import expect
from graphs import node
from safetensors.torch import save_file


def test_the_library_and_a_history_are_shown(ui, server, report):
    for name, strength in (("ink-1", 0.1), ("ink-2", 1)):
        tensors = tiny_loras.tensors(77).items()
        scaled = {key: x * strength if "_up" in key else x for key, x in tensors}
        save_file(scaled, server.base / "models" / "loras" / f"{name}.safetensors")
    library = node("Library", lora_name="ink-2.safetensors")
    graph = {"library": library, "look": node("Analyse", lora=["library", 0])}
    ui.build(graph | {"run": node("History", files="ink-")})
    ui.run()
    panel = ui.focus("Library")
    nearest = panel.get_by_label("Similar", exact=True).locator("tbody tr").first
    expect(nearest.locator("td")).to_have_text(["ink-1.safetensors", "1.000", "0.1×"])
    expect(nearest).to_be_visible()
    panel.get_by_role("button", name="Files").click()
    files = panel.get_by_label("Files", exact=True)
    assert files.locator("tbody tr").count() == len(report("Library")["files"])
    files.get_by_role("searchbox").fill("sd15-a")
    assert files.locator("tbody tr").count() == 1
    assert report("Analyse")["inputs"] == ["ink-2.safetensors"]
    assert "2 checkpoints" in ui.focus("History").text_content()
