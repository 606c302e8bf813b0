"""The panel of a LoRA with 1,000 layers of rank 128: its payload, and the time to redraw it.

    python benchmarks/widget.py

Needs playwright and Chromium. Times include layout and the canvas's rasterisation, in software.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

from lora_spectra import Lora, inspect, resize
from lora_spectra.lora.files.loading import from_state_dict
from lora_spectra.lora.presentation import panels
from lora_spectra.lora.presentation.page import render
from lora_spectra.lora.presentation.panels.resizing import resized

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from browser import Section, chromium

FRAME_MS = 1000 / 60
# Reading a pixel makes the browser finish its drawing.
TIMER = """() => {
    let start;
    window.times = [];
    addEventListener("pointermove", () => (start = performance.now()), true);
    addEventListener("pointermove", ({ target }) => {
        target.closest(".spectra-plot")?.lastChild.getContext("2d").getImageData(0, 0, 1, 1);
        document.body.offsetHeight;
        times.push(performance.now() - start);
    });
}"""
DRAW = """(element) => {
    const start = performance.now();
    element.plot.draw();
    element.firstChild.getContext("2d").getImageData(0, 0, 1, 1);
    return performance.now() - start;
}"""


def large_lora() -> Lora:
    torch.manual_seed(0)
    tensors = {}
    for index in range(1000):
        block, inner, kind = index // 80, index // 8 % 10, index % 8
        stem = f"diffusion_model.output_blocks.{block}.1.transformer_blocks.{inner}.attn{kind}.to_q"
        decay = torch.arange(1, 129) ** -(0.4 + torch.rand(()))
        tensors[f"{stem}.lora_up.weight"] = torch.randn(256, 128) * decay * torch.rand(()) / 16
        tensors[f"{stem}.lora_down.weight"] = torch.randn(128, 256) / 16
    return from_state_dict(tensors, name="large")


def main() -> None:
    lora = large_lora()
    report, (_, cut) = inspect(lora), resize(lora, size_mb=50)
    payloads = {
        "Analyse": panels.inspected(report),
        "Resize": resized(cut, lora, report, {}),
    }
    for name, payload in payloads.items():
        print(f"{name} payload: {len(json.dumps(payload)) / 1e6:.2f} MB")

    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        path = Path(folder, "report.html")
        path.write_text(render(report), "utf-8")
        page = browser.new_page(viewport={"width": 640, "height": 900}, device_scale_factor=2)
        page.goto(path.as_uri())
        size, spectrum = (Section(page.locator("body"), tab) for tab in ("Size", "Spectrum"))
        page.evaluate(TIMER)

        def sweep(name: str, view: Section, spots: list[tuple[float, float]]) -> None:
            page.evaluate("times.length = 0")
            said = {view.hover(*spot) for spot in spots}
            assert len(said) > len(spots) / 4, "the panel did not follow the pointer"
            times = sorted(page.evaluate("times"))
            print(
                f"{name}: {median(times):.1f} ms median, {times[len(times) * 95 // 100]:.1f} ms at "
                f"the 95th percentile; {median(times) / FRAME_MS:.2f} of a frame at 60 Hz"
            )

        size.hover(10, 0.2)
        page.mouse.down()
        sweep("drag the cut", size, [(megabytes, 0.2) for megabytes in range(20, 220)])
        page.mouse.up()
        sweep("point at the spectra", spectrum, [(component, 0.01) for component in range(1, 129)])
        print(f"draw all spectra: {median(spectrum.plot.evaluate(DRAW) for _ in range(3)):.0f} ms")


if __name__ == "__main__":
    main()
