"""ComfyUI's frontend in a browser, used as a person would."""

import json
from contextlib import contextmanager
from itertools import count

from needs import ROOT


class Frontend:
    def __init__(self, page):
        self.page, self._numbers = page, count(100)

    def open(self, example, files=("sd15-a.safetensors", "sd15-b.bin")):
        """`files` are chosen in its Load nodes, in their order."""
        workflow = json.loads((ROOT / "example_workflows" / f"{example}.json").read_text("utf-8"))
        loads = (node for node in workflow["nodes"] if node["type"] == "LoraSpectraLoad")
        for node, name in zip(loads, files, strict=False):
            node["widgets_values"] = [name]
        self.page.evaluate(
            "([w, name]) => app.loadGraphData(w, true, true, name)", [workflow, example]
        )

    def build(self, graph):
        """Opens a new tab with these nodes, given in API form. Gives the tab's name."""
        name = f"built {next(self._numbers)}"
        self.page.evaluate(
            """async ([graph, name]) => {
                const empty = { nodes: [], links: [], last_node_id: 0, last_link_id: 0 };
                await app.loadGraphData({ ...empty, version: 0.4 }, true, true, name);
                const nodes = {};
                for (const [key, { class_type, inputs }] of Object.entries(graph)) {
                    const node = (nodes[key] = LiteGraph.createNode(class_type));
                    node.pos = [700 * Object.keys(nodes).length, 0];
                    node.title = key;
                    app.graph.add(node);
                    for (const [input, value] of Object.entries(inputs)) {
                        if (Array.isArray(value)) {
                            nodes[value[0]].connect(value[1], node, node.findInputSlot(input));
                            await new Promise((resolve) => setTimeout(resolve));
                        } else node.widgets.find((w) => w.name === input).value = value;
                    }
                }
                app.extensionManager.workflow.activeWorkflow.changeTracker.checkState();
            }""",
            [graph, name],
        )
        return name

    def switch_to(self, name):
        self.page.locator(".workflow-tab", has_text=name).last.click()
        active = "(name) => app.extensionManager.workflow.activeWorkflow.filename === name"
        self.page.wait_for_function(active, arg=name)

    def close_tabs(self):
        self.page.evaluate(
            """async () => {
                const store = app.extensionManager.workflow;
                for (const tab of [...store.openWorkflows]) {
                    if (tab.path !== store.activeWorkflow.path) await store.closeWorkflow(tab);
                }
            }"""
        )

    def wait_until_ready(self):
        self.page.wait_for_function(
            "window.app?.extensionManager?.workflow?.activeWorkflow"
            " && 'LoraSpectraLoad' in LiteGraph.registered_node_types",
            timeout=180_000,
        )
        self.page.wait_for_timeout(2000)

    def on(self, kind, script, argument=None):
        """Evaluates a function of the first node of this kind or title."""
        find = (
            f"app.graph.nodes.find((n) => n.type === 'LoraSpectra{kind}' || n.title === '{kind}')"
        )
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

    def run(self, *, fails=False):
        """Runs the graph, and waits until it has succeeded. With `fails`, gives the error."""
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
        assert outcome[0] == ("execution_error" if fails else "execution_success"), outcome
        return outcome[1].get("exception_message")


@contextmanager
def frontend(browser, server, *, vue, **screen):
    """A new browser tab. On leaving, the pack's scripts must have logged no error."""
    settings = {"Comfy.TutorialCompleted": True, "Comfy.ColorPalette": "dark"}
    settings |= {"Comfy.VueNodes.Enabled": vue, "Comfy.Minimap.Visible": False}
    settings |= {"LiteGraph.Canvas.MaximumFps": 10}  # without a GPU, drawing takes most of the time
    server.request("/settings", settings)
    page = browser.new_page(**{"viewport": {"width": 1400, "height": 950}} | screen)
    page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
    problems = []
    page.on("pageerror", lambda error: problems.append(f"{error.message} {error.stack}"))
    page.on("console", lambda m: m.type == "error" and problems.append(f"{m.text} {m.location}"))
    page.goto(server.url)
    opened = Frontend(page)
    opened.wait_until_ready()
    try:
        yield opened
    finally:
        page.close()
    assert not [problem for problem in problems if "spectra" in problem.lower()]
