"""The HTML report in a browser. It runs the views and the arithmetic that the nodes run."""

import re

import pytest
import tiny_loras
import torch
from browser import Section

from lora_spectra import inspect, resize
from lora_spectra.cli import main
from lora_spectra.lora.core.notes import note
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.presentation.page import render

MARKUP = "</script><img src=x onerror=alert(1)><!--"
LORA = from_state_dict(tiny_loras.tensors(0), name="tiny")
DENSE = {
    stem.removeprefix("diffusion_model."): torch.linalg.svdvals(delta)[:8]
    for stem, delta in tiny_loras.deltas(tiny_loras.tensors(0)).items()
}


@pytest.fixture
def show(browser, tmp_path):
    page = browser.new_page(viewport={"width": 1000, "height": 1800}, device_scale_factor=2)
    problems, fetched = [], []
    page.on("pageerror", problems.append)
    page.on("console", lambda m: m.type == "error" and problems.append(m.text))
    page.on("request", lambda request: fetched.append(request.url))

    def show(lora):
        (tmp_path / "report.html").write_text(render(inspect(lora)), "utf-8")
        page.goto((tmp_path / "report.html").as_uri())
        return page.locator(".spectra-panel")

    yield show
    page.close()
    assert not problems
    assert all(url.startswith("data:") or url.endswith("/report.html") for url in fetched)


def last_figure(text):
    return float(text.rpartition(": ")[2].removesuffix("%"))


def test_each_line_passes_through_its_singular_values(show):
    spectrum = Section(show(LORA), "Spectrum")
    assert spectrum.plot.evaluate("(plot) => plot.firstChild.width / plot.clientWidth") == 2
    for name, values in DENSE.items():
        for component in (5, 8):
            value = float(values[component - 1])
            assert spectrum.pixel(component - 0.01, value)[3] > 60
            said = spectrum.hover(component, value)
            assert said.startswith(f"{name}\n")
            assert last_figure(said) == pytest.approx(value, rel=6e-3)


def test_the_filter_and_the_energy_switch(show):
    spectrum = Section(show(LORA), "Spectrum")
    spectrum.root.get_by_role("searchbox").fill("DOUBLE mlp")
    spectrum.root.get_by_role("button", name="Energy").click()
    said, energy = spectrum.hover(2, 0.1), DENSE["double_blocks.0.img_mlp.0"].square()
    assert said.startswith("double_blocks.0.img_mlp.0\n")
    assert last_figure(said) == pytest.approx(
        float(100 * energy[:2].sum() / energy.sum()), abs=0.06
    )
    spectrum.root.get_by_role("searchbox").fill("nothing like it")
    assert spectrum.hover(1, 0.5).startswith("0 layers")


def test_the_map_is_brightest_at_the_largest_norm(show):
    blocks, cells = Section(show(LORA), "Map"), {}
    for column, row in [(0, 0), (0, 1), (0, 2), (1, 3)]:
        name, figures = blocks.hover(column + 0.5, row + 0.5).split("\n")
        assert float(figures.split()[1]) == pytest.approx(float(DENSE[name].norm()), rel=6e-3)
        cells[name] = blocks.pixel(column + 0.5, row + 0.5)
    assert sorted(cells, key=lambda n: cells[n][1]) == sorted(DENSE, key=lambda n: DENSE[n].norm())
    assert max(cells.values(), key=lambda colour: colour[1]) == [0xFD, 0xE7, 0x25, 255]


def test_the_cut_reads_off_what_a_resize_gives(show):
    said = Section(show(LORA), "Size").drag((0.06, 0.1), (0.03, 0.1))
    size, error = map(float, re.match(r"([\d.]+) MB, ([\d.]+)% error", said).groups())
    assert size == 0.03
    low, high = (100 * resize(LORA, size_mb=mb)[1]["error"] for mb in (0.035, 0.025))
    assert low <= error <= high


def test_names_stay_text(show):
    layers = {f"diffusion_model.blocks.{i}.{MARKUP}": (64, 64) for i in range(2)}
    tensors = tiny_loras.tensors(0, layers)
    for key in tensors:
        if key.endswith("down.weight"):
            tensors[key][:, 3] *= 50
    panel = show(from_state_dict(tensors, name=MARKUP).with_notes(note("markup", MARKUP)))
    assert MARKUP in Section(panel, "Map").hover(0.5, 0.5)
    for part in ("title", "note", "table"):
        assert MARKUP in panel.locator(f".spectra-{part}").text_content()
    assert panel.page.title() == MARKUP
    assert panel.page.locator("img").count() == 0


def test_rank_one_and_zero_layers_are_drawn(show):
    tensors = tiny_loras.tensors(0, rank=1)
    tensors["diffusion_model.single_blocks.0.linear2.lora_up.weight"] *= 0
    spectrum = Section(show(from_state_dict(tensors, name="thin")), "Spectrum")
    assert spectrum.text("answer").endswith("1 layer had no effect at all.")
    value = float(tiny_loras.deltas(tensors)["diffusion_model.double_blocks.0.img_mlp.0"].norm())
    assert spectrum.pixel(1, value)[3] > 60
    assert spectrum.hover(1, value).startswith("double_blocks.0.img_mlp.0\n")


def test_the_size_axis_of_a_lokr_ends_near_its_own_size(show):
    lora = from_state_dict(tiny_loras.lokr(), name="lokr")
    report, size = inspect(lora), Section(show(lora), "Size")
    end = size.plot.evaluate("({ plot: { frame } }) => frame.x.invert(frame.right)")
    assert 1 < end * 1e6 / report["bytes"] < 1.3


def test_a_folders_index_leads_to_pages_that_work_by_touch_on_a_phone(browser, tmp_path):
    (tmp_path / "loras").mkdir()
    for name in ("index", "ink & #1"):
        tiny_loras.write(tmp_path / "loras" / f"{name}.safetensors", 0)
    (tmp_path / "loras" / "<b>cut.safetensors").write_bytes(b"cut off")
    assert main(["inspect", str(tmp_path / "loras"), "--html", str(tmp_path / "pages")])
    screen = {"width": 375, "height": 700}
    with browser.new_context(viewport=screen, has_touch=True, is_mobile=True) as phone:
        page = phone.new_page()
        page.goto((tmp_path / "pages" / "_index.html").as_uri())
        page.get_by_role("link", name="index.safetensors").tap()
        page.get_by_role("link", name="All files").tap()
        assert "<b>cut.safetensors" in page.locator("tr").last.text_content()
        page.get_by_role("link", name="ink & #1.safetensors").tap()
        panel = page.locator(".spectra-panel:has(section)")
        panel.wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") == 375

        def tap(section, x, y):
            page.touchscreen.tap(*section.spot(x, y))
            readout = section.root.locator(".spectra-readout")
            assert readout.evaluate(
                "(x) => x.scrollWidth <= x.clientWidth && x.scrollHeight <= x.clientHeight + 1"
            )
            return section.text()

        name, values = next(iter(DENSE.items()))
        assert tap(Section(panel, "Spectrum"), 8, float(values[7])).startswith(f"{name}\n")
        assert tap(Section(panel, "Size"), 0.03, 0.1).startswith("0.03 MB")
        assert tap(Section(panel, "Map"), 1.5, 3.5).startswith("single_blocks.0.linear2\n")
        Section(panel, "Spectrum").root.get_by_role("searchbox").fill("diffusion_model.single")
        assert Section(panel, "Spectrum").text().startswith("1 layer. ")
