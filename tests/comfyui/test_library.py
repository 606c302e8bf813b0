"""The Library and History nodes in ComfyUI's own frontend."""

import json

from graphs import node
from needs import ROOT


def test_the_library_and_a_history_are_shown(ui, report):
    library = node("Library", lora_name="sd15-a.safetensors")
    ui.build({"library": library, "run": node("History", files="sd15-")})
    ui.run()
    scanned = report("Library")
    assert scanned["matches"][0]["file"] == "sd15-b.bin"
    panel = ui.focus("Library")
    assert panel.get_by_role("cell", name="sd15-b.bin", exact=True).is_visible()
    panel.get_by_role("button", name="Files").click()
    files = panel.get_by_label("Files", exact=True)
    assert files.locator("tbody tr").count() == len(scanned["files"])
    files.get_by_role("searchbox").fill("sd15-a")
    assert files.locator("tbody tr").count() == 1
    assert "2 checkpoints" in ui.focus("History").text_content()


def test_a_merge_saved_before_its_later_inputs_keeps_its_links_and_values(ui, report):
    workflow = json.loads((ROOT / "tests/promises/workflow-0.1.0.json").read_text("utf-8"))
    ui.page.evaluate("(w) => app.loadGraphData(w, true, true, 'first release')", workflow)
    ui.run()
    merged = report("Merge")
    assert merged["inputs"] == [f"{name}.safetensors" for name in "abc"]
    assert (merged["weights"], merged["method"]) == ([1, 1, -1], "sum")
    assert (ui.widgets("Merge")["ema"], ui.widgets("Merge")["match_strengths"]) == (1, False)
