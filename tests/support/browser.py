"""Headless Chromium, and a panel as a user handles it."""

import os
import shutil
from contextlib import contextmanager

from needs import missing

PATIENCE = 90_000  # ms. Tests wait for states, never for a time, so only a failure takes this long.
_FLAGS = [
    "--disable-gpu",  # an emulated one costs more than all else
    # No other host can be reached. Intercepting each request would be much slower.
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        missing("playwright")
    if not program:
        missing("chromium (on PATH, or CHROMIUM)")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


def expect(locator):
    """Playwright's assertions, which wait. It is imported late, as only some tests need it."""
    from playwright.sync_api import expect

    expect.set_options(timeout=PATIENCE)
    return expect(locator)


class Section:
    """One view of a panel."""

    def __init__(self, panel, tab):
        button = panel.locator(".spectra-tabs").get_by_role("button", name=tab, exact=True)
        if button.count():
            button.click()
        self.root = panel.locator(f"section[aria-label='{tab}']")
        self.plot, self.mouse = self.root.locator(".spectra-plot"), panel.page.mouse

    def text(self, part="readout"):
        return self.root.locator(f".spectra-{part}").text_content()

    def spot(self, x, y):
        """Where on the screen the axes put a point."""
        self.plot.scroll_into_view_if_needed()
        return self.plot.evaluate(
            """(element, [x, y]) => {
                const { left, top, width } = element.getBoundingClientRect();
                const [zoom, { frame }] = [width / element.clientWidth, element.plot];
                return [left + frame.x(x) * zoom, top + frame.y(y) * zoom];
            }""",
            [x, y],
        )

    def pixel(self, x, y):
        """The picture's RGBA at a point."""
        return self.plot.evaluate(
            """(element, [x, y]) => {
                const [canvas, { frame }] = [element.firstChild, element.plot];
                const density = canvas.width / element.clientWidth;
                const spot = [frame.x(x), frame.y(y)].map((value) => Math.floor(value * density));
                return [...canvas.getContext("2d").getImageData(...spot, 1, 1).data];
            }""",
            [x, y],
        )

    def hover(self, x, y):
        self.mouse.move(*self.spot(x, y))
        return self.text()

    def drag(self, start, end):
        self.mouse.move(*self.spot(*start))
        self.mouse.down()
        self.mouse.move(*self.spot(*end), steps=4)
        self.mouse.up()
        return self.text()
