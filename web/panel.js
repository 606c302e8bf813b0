// A result as people see it: a title, any warnings, and its views. Knows nothing of ComfyUI.

import { box, element, switches } from "./drawing/elements.js";
import { unpack } from "./maths/spectra.js";
import { bars } from "./views/bars.js";
import { map } from "./views/map.js";
import { matrix } from "./views/matrix.js";
import { overlay } from "./views/overlay.js";
import { pictures } from "./views/pictures.js";
import { sizes } from "./views/sizes.js";
import { sortable } from "./views/sortable.js";
import { sliders } from "./views/sliders.js";
import { spectra } from "./views/spectra.js";
import { steps } from "./views/steps.js";
import { table } from "./views/table.js";

/** @typedef {import("./maths/spectra.js").Layer} Layer */
/**
 * A node's widgets, by name. They cannot be read while a link supplies one of those asked for.
 * @typedef {{read: (...names: string[]) => any, write: (values: object) => void}} Inputs
 */
/**
 * @typedef {object} Payload as lora/presentation/panels makes it
 * @property {string} title
 * @property {string} [meaning] of the figure in the title
 * @property {string} [error] why the node stopped the run
 * @property {boolean} [written] whether the node has written a file
 * @property {string[]} warnings
 * @property {string[]} notes
 * @property {import("./maths/spectra.js").PackedLayer[]} layers
 * @property {import("./comfy/rows.js").Status[]} [rows] of a LoRA Stack
 * @property {{type: string, tab: string, answer: string}[]} views
 */
/** @typedef {{label: string, route: string, body: object}} Action a button that asks the server for something */
/**
 * @typedef {object} Surroundings
 * @property {Layer[]} layers
 * @property {(text: string) => void} say writes under the view
 * @property {(layer: Layer) => void} showLayer
 * @property {Inputs} [inputs]
 * @property {(action: Action) => Promise<string>} [act]
 */
/**
 * @typedef {object} View
 * @property {import("./drawing/plot.js").Plot} [plot]
 * @property {HTMLElement} [content] in place of a plot
 * @property {HTMLElement[]} [controls]
 * @property {(layer: Layer) => void} [showLayer]
 * @property {() => void} [inputsChanged]
 */
/**
 * @template [Data={}]
 * @typedef {(data: Data, surroundings: Surroundings) => View} Builder
 */

/** @type {Record<string, Builder<any>>} */
const BUILDERS = { bars, map, matrix, overlay, pictures, sizes, sliders, sortable, spectra, steps, table };

export class Panel {
  element = box("panel");
  /** @type {(View & {section: HTMLElement})[]} */
  #views = [];
  #options;
  /** @type {Payload | undefined} */ #shown;
  #stale = box("stale");
  #resizes = new ResizeObserver(() => this.refresh());
  #themes = new MutationObserver(() => this.refresh());

  /**
   * Without `tabs`, all views show at once. `prompt` stands there while there is no result.
   * @param {{tabs?: boolean, prompt?: string, resized?: () => void} & Pick<Surroundings, "inputs" | "act">} options
   */
  constructor(options = {}) {
    this.#options = options;
    this.#resizes.observe(this.element);
    this.#themes.observe(document.documentElement, { attributes: true });
    this.#prompt();
  }

  /**
   * Shows a result or none, unless it does already. `stale` says why it is out of date, if it is.
   * @type {(payload: Payload | undefined, stale: string) => void}
   */
  update(payload, stale) {
    const isNew = payload !== this.#shown;
    this.#shown = payload;
    if (isNew) payload ? this.show(payload) : this.#prompt();
    else this.#views.forEach(({ plot }) => plot?.drawMarks());
    if (this.#stale.textContent !== stale) this.#stale.textContent = stale;
  }

  #prompt() {
    this.#views = [];
    this.element.replaceChildren(box("prompt", this.#options.prompt ?? ""));
  }

  /** @param {Payload} payload */
  show({ title, meaning, error, warnings, notes, views, layers: packed }) {
    const layers = packed.map(unpack);
    const labels = views.map((view) => view.tab);
    const before = this.element.querySelector(".spectra-tabs [aria-pressed=true]")?.textContent;
    const tabs = switches(labels, (chosen) => {
      if (!this.#options.tabs) return this.#views[chosen].section.scrollIntoView();
      this.#views.forEach(({ section }, index) => (section.hidden = index !== chosen));
      this.refresh();
    });
    /** @param {number} index */
    const open = (index) => tabs.querySelectorAll("button")[index]?.click();
    /** @param {Layer} layer */
    const showLayer = (layer) => {
      const index = this.#views.findIndex((view) => view.showLayer);
      open(index);
      this.#views[index].showLayer?.(layer);
    };

    this.#views = views.map((data) => {
      const readout = box("readout");
      const say = (/** @type {string} */ text) => void (readout.textContent = text);
      const view = BUILDERS[data.type](data, { ...this.#options, layers, say, showLayer });
      const section = element("section", { ariaLabel: data.tab }, box("answer", data.answer));
      if (view.controls) section.append(box("controls", ...view.controls));
      if (view.plot) section.append(view.plot.element, readout);
      if (view.content) section.append(view.content);
      return { ...view, section };
    });
    this.element.replaceChildren(
      this.#stale,
      box("title", title),
      ...(error ? [Object.assign(box("error", error), { role: "alert" })] : []),
      ...(meaning ? [box("meaning", meaning)] : []),
      box("remarks", ...warnings.map((text) => box("warning", text))),
      ...(this.#options.tabs && views.length > 1 ? [box("tabs", tabs)] : []),
      ...this.#views.map((view) => view.section),
      box("remarks", ...notes.map((text) => box("note", text))),
    );
    if (this.#options.tabs) open(Math.max(0, labels.indexOf(before ?? "")));
    this.refresh();
  }

  /** Follows a change of the node's widgets. */
  inputsChanged() {
    for (const { plot, inputsChanged } of this.#views) {
      plot?.drawMarks();
      inputsChanged?.();
    }
  }

  close() {
    this.#resizes.disconnect();
    this.#themes.disconnect();
  }

  /** How much taller it must be to show its result without scrolling. */
  missingHeight() {
    return this.#shown ? this.element.scrollHeight - this.element.clientHeight : 0;
  }

  /** Follows a new size, zoom or theme. */
  refresh() {
    if (!this.element.clientWidth) return;
    const ink = getComputedStyle(this.element).color.match(/[\d.]+/g) ?? [];
    this.element.classList.toggle("spectra-dark", Number(ink[1]) > 127);
    for (const { plot } of this.#views) plot?.refresh();
    this.#options.resized?.();
  }
}
