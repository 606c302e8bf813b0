// Puts a panel in each node that has a result to show.

// @ts-expect-error ComfyUI serves this module
import { app } from "../../../scripts/app.js";
import { box, element } from "../drawing/elements.js";
import { Panel } from "../panel.js";
import { fitValueToLimit, limitInputs } from "./limit.js";
import { keepOneSocketFree } from "./sockets.js";

const [CHART, TEXT] = [{ width: 480, height: 340 }, { width: 340, height: 90 }];

/** @type {Record<string, [typeof CHART, string]>} each panel's least size, and its first words */
const PANELS = {
  Analyse: [CHART, "Connect a LoRA and press Run to see how much of it is used, where it acts and how small it can get."],
  Resize: [CHART, "Connect a LoRA and press Run to see size against error. Then drag the cut and run again."],
  Align: [CHART, "Connect two LoRAs and press Run to see how well they agree before and after alignment."],
  Merge: [CHART, "Connect LoRAs and press Run to see their spectra beside the merged one."],
  Compare: [CHART, "Connect two or more LoRAs and press Run to see how alike they are, and how to merge them."],
  ExtractFiles: [CHART, "Choose two checkpoints, connect Save and press Run to see what the LoRA holds."],
  ExtractModels: [CHART, "Connect two models and Save, and press Run to see what the LoRA holds."],
  DoraToLora: [CHART, "Connect a DoRA, its base model and Save, and press Run to see the error."],
  Apply: [TEXT, "After a run, this says which layers were applied."],
  Save: [TEXT, "Press Run to save into output/loras."],
};

/** @type {Map<any, (output: any) => void>} by node */
const displays = new Map();

/** @type {Map<string, HTMLElement>} the slots of nodes that were just removed */
const vacated = new Map();

/**
 * A node's id, after its subgraph's if it is in one.
 * @param {any} node
 */
const locator = ({ graph, id }) => (graph?.isRootGraph === false ? `${graph.id}:${id}` : `${id}`);

/** @type {(target: any, name: string, after: (...values: any[]) => void) => void} */
function chain(target, name, after) {
  const before = target[name];
  target[name] = function (/** @type {any[]} */ ...values) {
    const result = before?.apply(this, values);
    after(...values);
    return result;
  };
}

/** @type {(node: any, size: typeof CHART, prompt: string) => void} */
function addPanel(node, { width, height }, prompt) {
  const slot = box("slot");
  slot.style.minHeight = `${height}px`;
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => height + 20 };
  // Results stay out of the workflow: ComfyUI keeps each tab's outputs, and resends cached ones.
  node.addDOMWidget("panel", "spectra", slot, options).serialize = false;
  node.setSize([width, node.computeSize()[1]]);

  /** @type {Panel | undefined} */ let panel;
  /** @type {unknown} */ let shown;
  /** @param {any} output */
  const display = (output) => {
    // A node that ran over a list has a result for each item; the last is shown.
    const payload = output?.spectra?.at(-1);
    if (payload && payload !== shown) panel?.show((shown = payload));
  };
  chain(node, "onAdded", () => {
    panel?.close();
    [panel, shown] = [new Panel({ tabs: true, inputs: limitInputs(node) }), undefined];
    panel.prompt(prompt);
    slot.replaceChildren(panel.element);
    displays.set(node, display);
    // Undo makes every node anew, but the Vue renderer goes on showing the old one's element.
    vacated.get(locator(node))?.replaceWith(slot);
  });
  chain(node, "onRemoved", () => {
    panel?.close();
    displays.delete(node);
    vacated.set(locator(node), slot);
  });
  chain(node, "onExecuted", display);
  chain(node, "onConfigure", () => fitValueToLimit(node, false));
  fitValueToLimit(node, false);
  for (const widget of node.widgets) {
    if (widget.name === "limit") chain(widget, "callback", () => fitValueToLimit(node, true));
    chain(widget, "callback", () => panel?.inputsChanged());
  }
}

/** @param {Record<string, unknown>} outputs by locator */
function restore(outputs) {
  for (const [node, display] of displays) display(outputs[locator(node)]);
}

app.registerExtension({
  name: "LoraSpectra",
  init() {
    const href = new URL("../panel.css", import.meta.url).href;
    document.head.append(element("link", { rel: "stylesheet", href }));
  },
  /** @param {any} node */
  nodeCreated(node) {
    const name = /^LoraSpectra(\w+)$/.exec(node.comfyClass)?.[1] ?? "";
    if (name in PANELS) addPanel(node, ...PANELS[name]);
    if (name === "Merge" || name === "Compare") {
      // Later, because ComfyUI is still working on the list of inputs when it tells of a change.
      chain(node, "onConnectionsChange", () => setTimeout(() => keepOneSocketFree(node)));
    }
  },
  onNodeOutputsUpdated: restore,
  afterConfigureGraph() {
    vacated.clear();
    restore(app.nodeOutputs);
  },
});
