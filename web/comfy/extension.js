// Puts a panel in each node that has a result to show.

// @ts-expect-error ComfyUI serves this module
import { app } from "../../../scripts/app.js";
import { box, element } from "../drawing/elements.js";
import { Panel } from "../panel.js";
import { fitInputs, keepNumbersByKind } from "./inputs.js";
import { chain, inputsOf, locator, widgetOf } from "./nodes.js";
import { Results } from "./results.js";
import { RowEditor } from "./rows.js";
import { keepOneSocketFree } from "./sockets.js";
import { Strengths } from "./strengths.js";

const MOST_HEIGHT = 480; // up to which a panel grows by itself
const [CHART, SMALL_CHART] = [{ width: 480, height: 340 }, { width: 480, height: 260 }];
const [LIST, TEXT] = [{ width: 340, height: 160 }, { width: 340, height: 90 }];

/** @type {Record<string, [typeof CHART, string]>} each panel's least size, and its first words */
const PANELS = {
  Stack: [SMALL_CHART, "Add LoRAs above and press Run to see each one's share of the change."],
  Analyse: [CHART, "Connect a LoRA and press Run to see how much of it is used, where it acts and how small it can get."],
  Resize: [CHART, "Connect a LoRA and press Run to see size against error. Then drag the line and run again."],
  Align: [CHART, "Connect two LoRAs and press Run to see how well they agree before and after alignment."],
  Merge: [CHART, "Connect LoRAs and press Run to see their spectra beside the merged one."],
  Compare: [CHART, "Connect two or more LoRAs and press Run to see how alike they are, and how to merge them."],
  ExtractFiles: [CHART, "Choose two checkpoints and press Run to see what the LoRA holds."],
  ExtractModels: [CHART, "Connect two models and press Run to see what the LoRA holds."],
  DoraToLora: [CHART, "Connect a DoRA and its base model, and press Run to see the error."],
  Library: [CHART, "Choose a LoRA and press Run to list your library, its copies, and the nearest to that one."],
  History: [CHART, "Type part of the names of a run's checkpoints and press Run to see how it changed."],
  BlockWeights: [CHART, "Connect a LoRA and press Run. Then each block gets a slider here."],
  Calibrate: [SMALL_CHART, "Connect it as a KSampler, with a LoRA. Press Run to see which blocks matter to the image."],
  Measure: [SMALL_CHART, "Connect it as a KSampler, with two LoRAs. Press Run to see their images side by side."],
  Refit: [TEXT, "Connect a resized or merged LoRA to start, and the calibrated LoRAs that it was made from."],
  Sweep: [LIST, "Connect a LoRA, then LoRA Stack and a sampler. Press Run for one image of each variant."],
  FromPatches: [TEXT, "Connect a MODEL or a CLIP that LoRA loaders have patched."],
  TriggerWords: [TEXT, "Connect a LoRA and press Run to see its trigger words."],
  Load: [TEXT, "After a run, this says which model the file is for, and whether it loads."],
  Check: [TEXT, "Connect a LoRA and press Run to see whether each loader loads it completely."],
  Apply: [TEXT, "After a run, this says which layers were applied."],
  Save: [TEXT, "Press Run to save into output/loras."],
  Bake: [TEXT, "Choose a model, connect LoRAs and press Run to write a copy that has them in its weights."],
};

/** @type {WeakMap<any, Panel>} by node */
const panels = new WeakMap();
/** @type {WeakMap<any, Strengths>} by Merge or Bake node */
const strengths = new WeakMap();
/** @type {WeakMap<any, RowEditor>} by Stack node */
const editors = new WeakMap();
/** @type {Results | undefined} */
let results;

/** @type {Map<string, HTMLElement[]>} the elements of nodes that were just removed */
const vacated = new Map();

/** @type {(node: any, size: typeof CHART, prompt: string) => void} */
function addPanel(node, { width, height }, prompt) {
  // Only from the first panel on, so that a user of other packs alone pays nothing for ours.
  results ??= new Results(app.api, (written) => {
    update();
    if (written) app.reloadNodeDefs(); // Every loader's list then has the new file.
  });
  const slot = box("slot");
  // ComfyUI looks for changes when the mouse is released. A click sets a widget only after that.
  slot.onclick = slot.onchange = () => app.extensionManager.workflow.activeWorkflow?.changeTracker.checkState();
  slot.style.minHeight = `${height}px`;
  const options = { serialize: false, hideOnZoom: false, hideInPanel: true, getMinHeight: () => height + 20 };
  const widget = Object.assign(node.addDOMWidget("panel", "spectra", slot, options), { serialize: false });
  // The properties panel would give the widget its own width, and the node would keep that.
  Object.defineProperty(widget, "width", { get() {}, set() {} });
  node.setSize([width, node.computeSize()[1]]);

  const elements = () => [slot, editors.get(node)?.element ?? []].flat();
  chain(node, "onAdded", () => {
    panels.get(node)?.close();
    const panel = new Panel({ tabs: true, prompt, inputs: inputsOf(node), act, resized: () => makeRoom(node) });
    panels.set(node, panel);
    slot.replaceChildren(panel.element);
    // Undo makes every node anew, but the Vue renderer goes on showing the old one's element.
    vacated.get(locator(node))?.forEach((old, i) => old.replaceWith(elements()[i]));
  });
  chain(node, "onRemoved", () => {
    panels.get(node)?.close();
    vacated.set(locator(node), elements());
  });
  keepNumbersByKind(node);
  fitInputs(node);
  for (const widget of node.widgets) {
    chain(widget, "callback", () => {
      fitInputs(node);
      panels.get(node)?.inputsChanged();
    });
  }
}

/**
 * Makes a node taller if its panel cuts off the verdict or a warning.
 * @param {any} node
 */
function makeRoom(node) {
  const missing = panels.get(node)?.missingHeight() ?? 0;
  const slot = widgetOf(node, "panel").element;
  if (missing < 2 || slot.offsetHeight + missing > MOST_HEIGHT) return;
  slot.style.minHeight = `${slot.offsetHeight + missing}px`;
  if (!Object(window).LiteGraph.vueNodesMode) node.setSize([node.size[0], node.size[1] + missing]);
  node.setDirtyCanvas(true, true);
}

/**
 * Does what a panel's button stands for, and gives the server's answer.
 * @param {import("../panel.js").Action} action
 */
async function act({ route, body }) {
  const headers = { "Content-Type": "application/json" };
  const answer = await app.api.fetchApi(route, { method: "POST", headers, body: JSON.stringify(body) });
  await app.reloadNodeDefs();
  return answer.text();
}

/** @param {string} detail */
function warn(detail) {
  app.extensionManager.toast.add({ severity: "warn", summary: "LoRA Spectra", detail, life: 8000 });
}

/**
 * Every node of a graph and of its subgraphs, with the path that it has in a run.
 * @type {(graph: any, prefix?: string) => Generator<[string, any]>}
 */
function* nodesOf(graph, prefix = "") {
  for (const node of graph.nodes) {
    yield [`${prefix}${node.id}`, node];
    if (node.subgraph) yield* nodesOf(node.subgraph, `${prefix}${node.id}:`);
  }
}

/**
 * Brings a node's inputs in line with its settings and its links.
 * @type {(node: any, rows?: import("./rows.js").Status[]) => void}
 */
function follow(node, rows) {
  fitInputs(node);
  strengths.get(node)?.update();
  editors.get(node)?.update(rows);
}

/** Brings every panel in line with the graph and its results. */
function update() {
  const nodes = [...nodesOf(app.rootGraph)].filter(([, node]) => panels.has(node));
  const workflow = nodes.length && results?.has(app.rootGraph.id) && app.rootGraph.serialize();
  for (const [path, node] of nodes) {
    const { payload, stale = "" } = (workflow && results?.of(workflow, path)) || {};
    follow(node, stale ? [] : payload?.rows);
    panels.get(node)?.update(payload, stale);
  }
}

/**
 * Leaves the wheel to a part of a panel that can scroll. The Vue renderer would zoom instead.
 * @param {WheelEvent} event
 */
function keepWheel(event) {
  if (event.ctrlKey || !(event.target instanceof Element)) return;
  for (let part = event.target; part.closest(".spectra-panel"); part = part.parentElement ?? document.body) {
    const scrolls = getComputedStyle(part).overflowY === "auto" && part.scrollHeight > part.clientHeight + 1;
    if (scrolls) return event.stopPropagation();
  }
}

app.registerExtension({
  name: "LoraSpectra",
  init() {
    const href = new URL("../panel.css", import.meta.url).href;
    document.head.append(element("link", { rel: "stylesheet", href }));
    window.addEventListener("wheel", keepWheel, { capture: true, passive: true });
  },
  setup() {
    app.api.addEventListener("graphChanged", update);
    app.canvas.canvas.addEventListener("litegraph:set-graph", () => setTimeout(update)); // as for another tab
    // A plot is drawn again for a new zoom once that has come to rest, so that it stays sharp.
    let [zoom, timer] = [0, 0];
    chain(app.canvas, "onDrawForeground", () => {
      if (zoom === app.canvas.ds.scale) return;
      zoom = app.canvas.ds.scale;
      clearTimeout(timer);
      timer = setTimeout(() => [...nodesOf(app.rootGraph)].forEach(([, node]) => panels.get(node)?.refresh()), 300);
    });
  },
  /** @param {any} node */
  nodeCreated(node) {
    const name = /^LoraSpectra(\w+)$/.exec(node.comfyClass)?.[1] ?? "";
    if (name === "Stack") editors.set(node, new RowEditor(node, app));
    if (name in PANELS) addPanel(node, ...PANELS[name]);
    if (name === "Merge" || name === "Bake") strengths.set(node, new Strengths(node, warn));
    const growsSockets = ["Merge", "Compare", "Refit", "Bake", "Stack"].includes(name);
    // Later, because ComfyUI is still working on the list of inputs when it tells of a change.
    const relinked = () => setTimeout(() => (growsSockets && keepOneSocketFree(node), follow(node)));
    if (name in PANELS) chain(node, "onConnectionsChange", relinked);
    if (name === "Save" || name === "Bake") {
      // ComfyUI fills in %date:…% and %Node.widget% for its own savers alone.
      const [prefix, { utils }] = [widgetOf(node, "filename_prefix"), Object(window).comfyAPI];
      prefix.serializeValue = () => utils.applyTextReplacements(app, prefix.value);
    }
  },
  afterConfigureGraph() {
    vacated.clear();
    update();
  },
});
