"""The pages of a scan and of a history, in a browser."""

from dataclasses import replace

import planted
import pytest
from browser import Section

import lora_spectra as ls
from lora_spectra.lora.presentation.page import render

MARKUP = "</script><img src=x onerror=alert(1)><!--"


@pytest.fixture
def show(browser, tmp_path):
    page, problems = browser.new_page(viewport={"width": 1000, "height": 1800}), []
    page.on("pageerror", problems.append)

    def show(report):
        (tmp_path / "page.html").write_text(render(report), "utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page.locator(".spectra-panel")

    yield show
    page.close()
    assert not problems


def test_a_scan_can_be_sorted_and_filtered(show, tmp_path):
    for name, rank in (("a", 9), ("b", 10), ("c", 2)):
        lora = planted.lora(rank, [rank], metadata={"modelspec.trigger_phrase": MARKUP + name})
        ls.save(lora, tmp_path / "lib" / f"{name}.safetensors")
    panel = show(ls.scan(tmp_path / "lib", index=tmp_path / "i.db"))
    files = panel.get_by_label("Files", exact=True)

    def column(n):
        return files.locator(f"td:nth-child({n})").all_text_contents()

    for ranks in (["2", "9", "10"], ["10", "9", "2"]):
        files.get_by_text("rank", exact=True).click()
        assert column(4) == ranks
    files.get_by_role("searchbox").fill("FP32 a.safe")
    assert column(9) == [MARKUP + "a"] and not panel.locator("img").count()
    totals = panel.get_by_label("Families").locator("tbody tr").last.locator("td")
    assert totals.all_text_contents()[:2] == ["all", "3"]
    panel.page.set_viewport_size({"width": 375, "height": 700})  # a phone's
    assert files.locator("td").first.bounding_box()["width"] > 100
    assert max(x.bounding_box()["x"] for x in files.locator("td").all()) < 375
    files.get_by_role("button", name="rank").press("Enter")
    assert files.locator("th[aria-sort]").text_content() == "rank"


def test_a_history_is_drawn_for_the_file_and_by_block(show):
    loras = [ls.reweight(planted.lora(1), strength_model=x) for x in (0.5, 0.99, 0.995, 1)]
    report = ls.history([replace(x, name=f"run-{n}") for n, x in enumerate(loras)])
    panel = show(report)
    assert "settled at run-1" in panel.locator(".spectra-title").text_content()
    norm, step = Section(panel, "Norm"), report["steps"][2]
    said = norm.hover(2, step["norm"])
    assert said.startswith("run-2\nnorm of the whole file")
    assert float(said.split()[-1]) == pytest.approx(step["norm"], rel=6e-3)
    norm.root.get_by_role("button", name="By block").click()
    assert all(x["name"] in norm.hover(2, x["norm"]) for x in step["blocks"])
