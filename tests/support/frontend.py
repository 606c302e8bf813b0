"""ComfyUI's frontend in a browser, used as a person would."""

import json
from contextlib import contextmanager
from itertools import count

from browser import PATIENCE
from needs import ROOT

# Whether a panel lies where `focus` has put its node, and lay there in the frame before.
_IN_PLACE = """([name, zoom]) => {
    app.canvas.draw(true, true);
    const slot = document.getElementById(name);
    if (!slot?.offsetWidth) return false;
    const { left, top, width, height } = slot.getBoundingClientRect();
    const before = slot.seenAt;
    slot.seenAt = String([name, left, top, width, height]);
    const zoomed = Math.abs(width / slot.offsetWidth - zoom) < 0.01;
    const title = slot.closest(".lg-node")?.getBoundingClientRect().top ?? 150 - 30 * zoom;
    const placed = left >= 420 && left < 460 && Math.abs(title - (150 - 30 * zoom)) < 3;
    return before === slot.seenAt && zoomed && placed;
}"""
# Older frontends keep their drafts in localStorage, and newer ones in IndexedDB.
_HAS_DRAFT = """async (text) => {
    const done = (request) => new Promise((end) => (request.onsuccess = () => end(request.result)));
    const name = "comfy-workflow-drafts";
    for (let tries = 0; tries < 900; tries++) {
        const drafts = Object.values(localStorage);
        if ((await indexedDB.databases()).some((x) => x.name === name)) {
            const store = (await done(indexedDB.open(name))).transaction("payloads");
            const all = await done(store.objectStore("payloads").getAll());
            drafts.push(...all.map((x) => JSON.stringify(x)));
        }
        if (drafts.some((x) => x.includes(app.rootGraph.id) && x.includes(text))) return;
        await new Promise((end) => setTimeout(end, 100));
    }
    throw new Error("no draft was stored");
}"""
# Without a GPU, drawing takes most of the time, even on a page that is idle.
_FEWER_FRAMES = """
window.requestAnimationFrame = (draw) => setTimeout(() => draw(performance.now()), 50);
window.cancelAnimationFrame = (id) => clearTimeout(id);
const still = new CSSStyleSheet();
still.replaceSync("* { transition: none !important; filter: none !important; }");
document.adoptedStyleSheets = [still];
"""


class Frontend:
    def __init__(self, page):
        self.page, self._numbers = page, count(100)
        self.last_run = None  # the prompt's id

    def open(self, example, files=("sd15-a.safetensors", "sd15-b.bin")):
        """`files` are chosen in its Load nodes, in their order."""
        workflow = json.loads((ROOT / "example_workflows" / f"{example}.json").read_text("utf-8"))
        loads = (node for node in workflow["nodes"] if node["type"] == "LoraSpectraLoad")
        for node, name in zip(loads, files, strict=False):
            node["widgets_values"] = [name]
        self.load(workflow, example)

    def load(self, workflow, name):
        self.page.evaluate(
            "([w, name]) => app.loadGraphData(w, true, true, name)", [workflow, name]
        )

    def reopen(self):
        """The graph as it would be saved, in a new tab."""
        name = f"reopened {next(self._numbers)}"
        self.page.evaluate("(x) => app.loadGraphData(app.graph.serialize(), true, true, x)", name)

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

    def reload(self, text):
        """Reloads the page, once ComfyUI has stored a draft of this tab that has the text."""
        self.page.evaluate(_HAS_DRAFT, text)
        self.page.reload()
        self.wait_until_ready()

    def wait_until_ready(self):
        """Until ComfyUI has loaded its extensions and restored its tabs."""
        self.page.wait_for_function("window.app?.extensionManager?.spinner === false")

    def on(self, kind, script, argument=None):
        """Evaluates a function of the first node of this kind or title."""
        return self.page.evaluate(f"(argument) => ({script})({_find(kind)}, argument)", argument)

    def wait_for(self, kind, script):
        """Until a function of that node gives a true value."""
        self.page.wait_for_function(f"({script})({_find(kind)})")

    def widgets(self, kind):
        """The values of those that are saved with it."""
        saved = "n.widgets.filter((w) => w.serialize !== false)"
        return self.on(kind, f"(n) => Object.fromEntries({saved}.map((w) => [w.name, w.value]))")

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
        self.release_mouse()

    def release_mouse(self):
        """ComfyUI looks for changes of the graph only after a click or a key."""
        self.page.evaluate("void dispatchEvent(new MouseEvent('mouseup'))")

    def focus(self, kind, zoom=1):
        """Brings a node into view, and gives its panel."""
        name = self.on(
            kind,
            """(node, zoom) => {
                app.canvas.ds.scale = zoom;
                app.canvas.ds.offset = [420 / zoom - node.pos[0], 150 / zoom - node.pos[1]];
                return (node.widgets.at(-1).element.id = `panel-${(window.looks ??= 0, looks++)}`);
            }""",
            zoom,
        )
        self.page.wait_for_function(_IN_PLACE, arg=[name, zoom])
        return self.page.locator(f"#{name}")

    def run(self, *, fails=False):
        """Runs the graph, and waits until it has succeeded. With `fails`, gives the error."""
        outcome, detail = self.page.evaluate(
            """async (patience) => {
                const ended = new Promise((resolve) => {
                    for (const name of ["execution_success", "execution_error"]) {
                        const end = (event) => resolve([name, event.detail]);
                        app.api.addEventListener(name, end, { once: true });
                    }
                    setTimeout(() => resolve(["no answer", app.lastNodeErrors]), patience);
                });
                await app.queuePrompt(0, 1);  // the run may end before the server says its id
                return ended;
            }""",
            PATIENCE,
        )
        assert outcome == ("execution_error" if fails else "execution_success"), (outcome, detail)
        self.last_run = detail["prompt_id"]
        is_shown = "(id) => sessionStorage['LoraSpectra.runs']?.includes(id)"
        self.page.wait_for_function(is_shown, arg=self.last_run)
        return detail.get("exception_message")


def _find(kind):
    return f"app.graph.nodes.find((n) => n.type === 'LoraSpectra{kind}' || n.title === '{kind}')"


@contextmanager
def frontend(browser, server, *, vue):
    """A new browser tab. On leaving, the pack's scripts must have logged no error."""
    settings = {"Comfy.TutorialCompleted": True, "Comfy.ColorPalette": "dark"}
    settings |= {"Comfy.VueNodes.Enabled": vue, "Comfy.Minimap.Visible": False}
    settings |= {"LiteGraph.Canvas.MaximumFps": 10}
    server.request("/settings", settings)
    page = browser.new_page(viewport={"width": 1400, "height": 950}, reduced_motion="reduce")
    page.add_init_script(_FEWER_FRAMES)
    page.set_default_timeout(PATIENCE)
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
