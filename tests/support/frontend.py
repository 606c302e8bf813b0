"""ComfyUI's frontend in a browser, used as a person would."""

import json
from contextlib import contextmanager

from needs import ROOT


class Frontend:
    def __init__(self, page):
        self.page = page

    def open(self, example, lora_name="sd15-a.safetensors"):
        """`lora_name` is chosen in a Load node for which the example names no file."""
        workflow = json.loads((ROOT / "example_workflows" / f"{example}.json").read_text("utf-8"))
        for node in workflow["nodes"]:
            if lora_name and node["type"] == "LoraSpectraLoad":
                node["widgets_values"] = node["widgets_values"] or [lora_name]
        self.page.evaluate(
            "([w, name]) => app.loadGraphData(w, true, true, name)", [workflow, example]
        )

    def on(self, kind, script, argument=None):
        """Evaluates a function of the first node of this kind."""
        find = f"app.graph.nodes.find((node) => node.type === 'LoraSpectra{kind}')"
        return self.page.evaluate(f"(argument) => ({script})({find}, argument)", argument)

    def widgets(self, kind):
        return self.on(kind, "(n) => Object.fromEntries(n.widgets.map((w) => [w.name, w.value]))")

    def set(self, kind, **values):
        self.on(
            kind,
            """(node, values) => Object.entries(values).forEach(([name, value]) => {
                const widget = node.widgets.find((w) => w.name === name);
                widget.value = value;
                widget.callback?.(value);
            })""",
            values,
        )

    def focus(self, kind, zoom=1):
        """Brings a node into view, and gives its panel."""
        self.on(
            kind,
            """(node, zoom) => {
                app.canvas.ds.scale = zoom;
                app.canvas.ds.offset = [420 / zoom - node.pos[0], 150 / zoom - node.pos[1]];
                app.canvas.setDirty(true, true);
                window.looks = (window.looks ?? 0) + 1;
                node.widgets.at(-1).element.id = `panel-${looks}`;
            }""",
            zoom,
        )
        self.page.wait_for_timeout(500)
        return self.page.locator(f"#panel-{self.page.evaluate('looks')}")

    def run(self):
        """Runs the graph, and waits until it has succeeded."""
        outcome = self.page.evaluate(
            """() => new Promise((resolve) => {
                for (const name of ["execution_success", "execution_error"]) {
                    const end = (event) => resolve([name, event.detail]);
                    app.api.addEventListener(name, end, { once: true });
                }
                setTimeout(() => resolve(["no answer", app.lastNodeErrors]), 120000);
                app.queuePrompt(0, 1);
            })"""
        )
        assert outcome[0] == "execution_success", outcome


@contextmanager
def frontend(browser, server, *, vue, **screen):
    """A new browser tab. On leaving, the pack's scripts must have logged no error."""
    settings = {"Comfy.TutorialCompleted": True, "Comfy.ColorPalette": "dark"}
    settings |= {"Comfy.VueNodes.Enabled": vue, "Comfy.Minimap.Visible": False}
    server.request("/settings", settings)
    page = browser.new_page(**{"viewport": {"width": 1400, "height": 950}} | screen)
    page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
    problems = []
    page.on("pageerror", lambda error: problems.append(f"{error.message} {error.stack}"))
    page.on("console", lambda m: m.type == "error" and problems.append(f"{m.text} {m.location}"))
    page.goto(server.url)
    page.wait_for_function(
        "window.app?.extensionManager?.workflow?.activeWorkflow"
        " && 'LoraSpectraLoad' in LiteGraph.registered_node_types",
        timeout=180_000,
    )
    page.wait_for_timeout(2000)
    try:
        yield Frontend(page)
    finally:
        page.close()
    assert not [problem for problem in problems if "spectra" in problem.lower()]
