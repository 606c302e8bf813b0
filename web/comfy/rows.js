// The editor for the rows of a LoRA Stack. It is a view of the text in `rows`, and only that is saved.

import { box, element } from "../drawing/elements.js";
import { DEFAULTS, readRows, typedNumber, withSockets, writeRows } from "../maths/rows.js";
import { inputsOf, isLinked, setHidden, sourceOf, widgetOf } from "./nodes.js";
import { numberedSockets } from "./sockets.js";
import { fileOf } from "./strengths.js";

/** @typedef {import("../maths/rows.js").Row} Row */
/** @typedef {{place: number | null, complete: boolean, text: string, share: string}} Status */

const STEP = 0.05;
const HEIGHTS = { row: 44, settings: 92, rest: 44, most: 520 };

/** The settings behind a row's "more" button: the name, the label and the tooltip of each. */
const SETTINGS = [
  ["clip", "CLIP", "The strength on the text encoders. Empty is the row's strength."],
  ["audio", "audio", "For LTX-2: a further factor for the audio layers."],
  ["video", "video", "For LTX-2: a further factor for the video layers."],
  ["start", "start", "When the LoRA starts to act: 0 is the first step, and 0.5 is halfway."],
  ["end", "end", "When it stops: 1 is after the last step."],
  ["fade", "fade", "How long it takes to fade in after start, and out before end, in the same unit."],
  ["blocks", "blocks", "Block weights, such as single_blocks=0, double_blocks.[0-5]=0.5"],
];

let editors = 0;

export class RowEditor {
  element = box("rows");
  /** @type {any} */ #node;
  /** @type {any} */ #app;
  #files = element("datalist", { id: `spectra-files-${editors++}` });
  /** @type {Row[]} */ #rows = [];
  /** @type {Set<Row>} the rows whose further settings are shown */ #open = new Set();
  /** @type {HTMLElement[]} where each row's status goes */ #statuses = [];
  #text = "";
  #labels = "";

  /**
   * @param {any} node
   * @param {any} app
   */
  constructor(node, app) {
    [this.#node, this.#app] = [node, app];
    const height = () => this.#height();
    const options = { serialize: false, hideOnZoom: false, getMinHeight: height, getMaxHeight: height };
    node.addDOMWidget("row_editor", "spectra", this.element, options).serialize = false;
    this.element.classList.add("spectra-panel");
    this.update();
  }

  /**
   * Follows the text and the links.
   * @param {Status[]} statuses of the last run, if that is up to date
   */
  update(statuses = []) {
    const text = widgetOf(this.#node, "rows");
    const sockets = numberedSockets(this.#node).filter((input) => input.link != null);
    const labels = new Map(sockets.map((input) => [input.name, fileOf(sourceOf(this.#node, input))]));
    if (text.value !== this.#text || String([...labels]) !== this.#labels) {
      const rows = isLinked(this.#node, "rows") ? undefined : readRows(String(text.value));
      // Text that is not a list of rows stays in view, so that the user can fix it.
      setHidden(this.#node, text, Boolean(rows));
      [this.#rows, this.#text, this.#labels] = [withSockets(rows ?? [], [...labels.keys()]), text.value, String([...labels])];
      this.#open.clear();
      if (rows) this.#draw();
      else this.element.replaceChildren(box("note", "The rows come from the text or the link above."));
    }
    this.#statuses.forEach((place, index) => {
      const status = statuses.find((x) => x.place === index);
      const words = status ? `${status.text} · ${status.share} of the change` : "";
      if (place.textContent !== words) place.textContent = place.title = words;
      place.classList.toggle("spectra-warning", status?.complete === false);
    });
  }

  #height() {
    return Math.min(HEIGHTS.most, HEIGHTS.rest + HEIGHTS.row * this.#rows.length + HEIGHTS.settings * this.#open.size);
  }

  #save() {
    this.#text = writeRows(this.#rows);
    inputsOf(this.#node).write({ rows: this.#text });
  }

  /** @type {(label: string, title: string, change: () => void) => HTMLElement} */
  #button(label, title, change) {
    const onclick = () => {
      change();
      this.#save();
      this.#draw();
      this.#app.extensionManager.workflow.activeWorkflow?.changeTracker.checkState(); // for undo
    };
    return element("button", { type: "button", title, ariaLabel: title, onclick }, label);
  }

  #draw() {
    const before = parseFloat(this.element.style.minHeight) || 0;
    this.#statuses = this.#rows.map(() => box("status"));
    const add = this.#button("+ Add LoRA", "Add LoRA", () => this.#rows.push({ file: "" }));
    this.element.replaceChildren(...this.#rows.map((row, index) => this.#drawRow(row, index)), add, this.#files);
    this.element.style.minHeight = this.element.style.maxHeight = `${this.#height() - 16}px`;
    // The node grows with its rows. While it is being loaded, its saved size has room for them.
    const [width, height] = this.#node.size;
    const grown = before && this.element.isConnected ? this.#height() - 16 - before : 0;
    this.#node.setSize([width, Math.max(height + grown, this.#node.computeSize()[1])]);
  }

  /** @type {(row: Row, index: number) => HTMLElement} */
  #drawRow(row, index) {
    const rows = this.#rows;
    const move = (/** @type {number} */ by) => () => rows.splice(Math.max(0, index + by), 0, ...rows.splice(index, 1));
    const nudge = (/** @type {number} */ by) => () => {
      row.strength = Math.round(1000 * ((Number(row.strength ?? 1) || 0) + by)) / 1000;
    };
    const remove = () => {
      if (row.socket) this.#node.disconnectInput(row.socket);
      this.#open.delete(row);
      rows.splice(index, 1);
    };
    const more = this.#button("⋯", "More settings", () => this.#open.delete(row) || this.#open.add(row));
    more.ariaExpanded = String(this.#open.has(row));
    const changed = [...SETTINGS.map(([name]) => name), "exempt"].some((name) => (row[name] ?? DEFAULTS[name]) !== DEFAULTS[name]);
    more.classList.toggle("spectra-changed", changed);
    const line = box(
      "line",
      this.#switch(row, "on", "On"),
      row.socket ? this.#socketName(String(row.socket)) : this.#fileField(row),
      this.#button("‹", "Weaker", nudge(-STEP)),
      this.#field(row, "strength", "Strength"),
      this.#button("›", "Stronger", nudge(STEP)),
      more,
      this.#button("↑", "Move up", move(-1)),
      this.#button("↓", "Move down", move(1)),
      this.#button("✕", "Remove", remove),
    );
    if (!this.#open.has(row)) return box("row", line, this.#statuses[index]);
    const fields = SETTINGS.map(([name, label, title]) => element("label", { title, className: `spectra-${name}` }, label, this.#field(row, name, label)));
    const exempt = element("label", { title: "For a turbo LoRA: balance neither counts nor scales it." }, this.#switch(row, "exempt", "Exempt from balance"), "not balanced");
    return box("row", line, this.#statuses[index], box("settings", ...fields, exempt));
  }

  /** @type {(row: Row, name: string, label: string) => HTMLElement} */
  #switch(row, name, label) {
    const input = element("input", { type: "checkbox", ariaLabel: label, checked: Boolean(row[name] ?? DEFAULTS[name]) });
    input.onchange = () => {
      row[name] = input.checked;
      this.#save();
    };
    return input;
  }

  /** @type {(row: Row, name: string, label: string) => HTMLElement} */
  #field(row, name, label) {
    // A number field would silently drop the comma of 0,7 in some languages.
    const input = element("input", { type: "text", ariaLabel: label, value: String(row[name] ?? DEFAULTS[name]) });
    input.oninput = () => {
      row[name] = name === "blocks" ? input.value : typedNumber(input.value);
      this.#save();
    };
    return input;
  }

  /** @param {string} socket */
  #socketName(socket) {
    const input = this.#node.inputs.find((/** @type {any} */ x) => x.name === socket);
    return box("file", `${socket}: ${fileOf(sourceOf(this.#node, input))}`);
  }

  /**
   * Typing searches the loras folder. The field is empty meanwhile, so that the list shows every file.
   * @param {Row} row
   */
  #fileField(row) {
    const input = element("input", { className: "spectra-file", ariaLabel: "File", value: String(row.file ?? ""), placeholder: "Choose a LoRA" });
    input.setAttribute("list", this.#files.id);
    input.onfocus = async () => {
      [input.placeholder, input.value] = [input.value || input.placeholder, ""];
      /** @type {string[]} */
      const names = await (await this.#app.api.fetchApi("/models/loras")).json();
      this.#files.replaceChildren(...names.map((value) => element("option", { value })));
    };
    input.onchange = () => {
      row.file = input.value || row.file;
      this.#save();
      input.blur();
    };
    input.onblur = () => (input.value = input.title = String(row.file ?? ""));
    return input;
  }
}
