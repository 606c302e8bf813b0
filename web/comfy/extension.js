// Puts a panel in each node that has a result to show.

// @ts-expect-error ComfyUI serves this module
import { app } from "../../../scripts/app.js";
import { box, element } from "../drawing/elements.js";
import { Panel } from "../panel.js";
import { fitValueToLimit } from "./limit.js";
import { chain, inputsOf, locator, widgetOf } from "./nodes.js";
import { Results } from "./results.js";
import { RowEditor } from "./rows.js";
import { keepOneSocketFree } from "./sockets.js";
import { Strengths } from "./strengths.js";

const [CHART, LIST, TEXT] = [{ width: 480, height: 340 }, { width: 340, height: 160 }, { width: 340, height: 90 }];

/** @type {Record<string, [typeof CHART, string]>} each panel's least size, and its first words */
const PANELS = {
  Stack: [{ width: 480, height: 260 }, "Add LoRAs above and press Run to see each one's share of the change."],
  Analyse: [CHART, "Connect a LoRA and press Run to see how much of it is used, where it acts and how small it can get."],
  Resize: [CHART, "Connect a LoRA and press Run to see size against error. Then drag the cut and run again."],
  Align: [CHART, "Connect two LoRAs and press Run to see how well they agree before and after alignment."],
  Merge: [CHART, "Connect LoRAs and press Run to see their spectra beside the merged one."],
  Compare: [CHART, "Connect two or more LoRAs and press Run to see how alike they are, and how to merge them."],
  ExtractFiles: [CHART, "Choose two checkpoints, connect Save and press Run to see what the LoRA holds."],
  ExtractModels: [CHART, "Connect two models and Save, and press Run to see what the LoRA holds."],
  DoraToLora: [CHART, "Connect a DoRA, its base model and Save, and press Run to see the error."],
  Library: [CHART, "Choose a LoRA and press Run to list your library, its copies, and the nearest to that one."],
  History: [CHART, "Type part of the names of a run's checkpoints and press Run to see how it changed."],
  BlockWeights: [CHART, "Connect a LoRA, and what is to use it. Press Run, and each block gets a slider here."],
  Calibrate: [CHART, "Connect it as a KSampler, with a LoRA. Press Run to see which blocks matter to the picture."],
  Measure: [CHART, "Connect it as a KSampler, with two LoRAs. Press Run to see their pictures side by side."],
  Refit: [TEXT, "Connect a cut or a merge, and the calibrated LoRAs that it should draw like."],
  Sweep: [LIST, "Connect a LoRA, then LoRA Stack and a sampler. Press Run for one picture of each variant."],
  FromPatches: [TEXT, "Connect a MODEL or a CLIP that LoRA loaders have patched."],
  TriggerWords: [TEXT, "Connect a LoRA and press Run to see its trigger words."],
  Load: [TEXT, "After a run, this says which model the file is for, and whether it loads."],
  Check: [TEXT, "Connect a LoRA and press Run to see whether each loader applies it whole."],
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
  const slot = box("slot");
  slot.style.minHeight = `${height}px`;
  const options = { serialize: false, hideOnZoom: false, hideInPanel: true, getMinHeight: () => height + 20 };
  const widget = Object.assign(node.addDOMWidget("panel", "spectra", slot, options), { serialize: false });
  // The properties panel would give the widget its own width, and the node would keep that.
  Object.defineProperty(widget, "width", { get() {}, set() {} });
  node.setSize([width, node.computeSize()[1]]);

  const elements = () => [slot, editors.get(node)?.element ?? []].flat();
  chain(node, "onAdded", () => {
    panels.get(node)?.close();
    const panel = new Panel({ tabs: true, prompt, inputs: inputsOf(node) });
    panels.set(node, panel);
    slot.replaceChildren(panel.element);
    // Undo makes every node anew, but the Vue renderer goes on showing the old one's element.
    vacated.get(locator(node))?.forEach((old, i) => old.replaceWith(elements()[i]));
  });
  chain(node, "onRemoved", () => {
    panels.get(node)?.close();
    vacated.set(locator(node), elements());
  });
  chain(node, "onConfigure", () => fitValueToLimit(node, false));
  fitValueToLimit(node, false);
  for (const widget of node.widgets) {
    chain(widget, "callback", () => {
      fitValueToLimit(node, widget.name === "limit");
      panels.get(node)?.inputsChanged();
    });
  }
}

/** @param {string} detail */
function warn(detail) {
  app.extensionManager.toast.add({ severity: "warn", summary: "LoRA Spectra", detail, life: 8000 });
}

/** Brings every panel and strength in line with the graph. */
function update() {
  for (const { node, payload, stale } of results?.current() ?? []) {
    strengths.get(node)?.update();
    editors.get(node)?.update(stale ? [] : payload?.rows);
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
    results = new Results(app, (node) => panels.has(node), update);
    // No one event tells of every change, such as a mute or another pack's widget.
    setInterval(update, 250);
  },
  /** @param {any} node */
  nodeCreated(node) {
    const name = /^LoraSpectra(\w+)$/.exec(node.comfyClass)?.[1] ?? "";
    if (name === "Stack") editors.set(node, new RowEditor(node, app));
    if (name in PANELS) addPanel(node, ...PANELS[name]);
    if (name === "Merge" || name === "Bake") strengths.set(node, new Strengths(node, warn));
    if (["Merge", "Compare", "Refit", "Bake", "Stack"].includes(name)) {
      // Later, because ComfyUI is still working on the list of inputs when it tells of a change.
      chain(node, "onConnectionsChange", () => setTimeout(() => (keepOneSocketFree(node), update())));
    }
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
