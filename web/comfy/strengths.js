// A strength for each LoRA of Merge or Bake, which stays with that LoRA. The widgets are a view of
// the text in `weights`: only that is saved, and it goes to the server with each number's socket named.

import { clamp } from "../maths/scales.js";
import { readWeights, writeWeights } from "../maths/weights.js";
import { chain, isLinked, setHidden, sourceOf, widgetOf } from "./nodes.js";
import { numberedSockets } from "./sockets.js";

const OPTIONS = { min: -100, max: 100, step: 0.5, step2: 0.05, precision: 2, serialize: false };
const [MUTED, BYPASSED] = [2, 4];

export class Strengths {
  /** @type {any} */ #node;
  /** @type {(message: string) => void} */ #warn;
  /** @type {any} */ #text;
  /** @type {string | undefined} the text when it was last read */ #read;
  /** @type {Map<string, number> | undefined} by socket; undefined if the text is unclear */ #weights;
  /** @type {Map<string, string>} each connected socket's source */ #sources = new Map();
  /** @type {Map<string, number>} by source, also those that are connected no more */ #past = new Map();
  /** @type {Map<string, any>} by socket */ #widgets = new Map();

  /**
   * @param {any} node
   * @param {(message: string) => void} warn
   */
  constructor(node, warn) {
    [this.#node, this.#warn, this.#text] = [node, warn, widgetOf(node, "weights")];
    // Bare numbers would go to other LoRAs once one is muted, so each is saved with its socket.
    const named = () => (this.#weights && !isLinked(node, "weights") ? writeWeights(this.#weights) : this.#text.value);
    this.#text.serializeValue = () => (this.update(), named());
    chain(this.#text, "callback", () => this.update());
    chain(node, "onConfigure", () => (this.#read = undefined));
    chain(node, "onSerialize", (saved) => {
      if (this.#read !== undefined) this.update(); // an undo step may be taken as a link is cut
      // ComfyUI leaves a hole for each widget that is not saved, and does not skip it when it loads.
      const kept = node.widgets.filter((/** @type {any} */ widget) => widget.serialize !== false);
      const isRead = (/** @type {any} */ widget) => widget === this.#text && this.#read !== undefined;
      saved.widgets_values = kept.map((/** @type {any} */ widget) => (isRead(widget) ? named() : widget.value));
      if (saved.widgets_values_named && isRead(this.#text)) saved.widgets_values_named.weights = named();
    });
  }

  /** Follows the text, the links, and the names of the files. */
  update() {
    const sockets = numberedSockets(this.#node).filter((input) => input.link != null);
    const sources = new Map(sockets.map((input) => [input.name, sourceOf(this.#node, input)]));
    const keys = new Map([...sources].map(([socket, { node, slot }]) => [socket, `${node?.id}:${slot}`]));
    const relinked = String([...keys]) !== String([...this.#sources]);
    if (this.#text.value !== this.#read || !this.#weights) {
      const live = [...sources].filter(([, { node }]) => ![MUTED, BYPASSED].includes(node?.mode));
      this.#read = String(this.#text.value);
      this.#weights = readWeights(this.#read, [...keys.keys()], live.map(([socket]) => socket));
    } else if (relinked) {
      this.#write(new Map([...keys].map(([socket, key]) => [socket, this.#weightOf(socket, key)])));
    }
    this.#sources = keys;
    for (const [socket, key] of keys) this.#past.set(key, this.#weights?.get(socket) ?? 1);
    this.#show(this.#weights && !isLinked(this.#node, "weights") ? sources : new Map());
    const isTyping = this.#text.value && Object(document.activeElement).value === this.#text.value && !this.#text.hidden;
    setHidden(this.#node, this.#text, this.#widgets.size > 0 && !isTyping);
  }

  /**
   * A LoRA that moves takes its weight along, and one that replaces another takes over that one's.
   * @type {(socket: string, source: string) => number}
   */
  #weightOf(socket, source) {
    const here = this.#weights?.get(socket) ?? 1;
    return this.#sources.get(socket) === source ? here : (this.#past.get(source) ?? here);
  }

  /** @param {Map<string, number>} weights */
  #write(weights) {
    this.#weights = weights;
    this.#text.value = this.#read = writeWeights(weights);
  }

  /** @param {Map<string, {node: any, slot?: number}>} sources by socket */
  #show(sources) {
    const node = this.#node;
    if (String([...sources.keys()]) !== String([...this.#widgets.keys()])) {
      for (const widget of this.#widgets.values()) node.removeWidget(widget);
      this.#widgets = new Map([...sources.keys()].map((socket) => [socket, this.#add(socket)]));
      // They were added last, and belong right under the sockets.
      node.widgets.unshift(...node.widgets.splice(node.widgets.length - sources.size));
      node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
    }
    for (const [socket, widget] of this.#widgets) {
      const [label, value] = [`${socket}: ${fileOf(sources.get(socket))}`, this.#weights?.get(socket) ?? 1];
      if (widget.label === label && widget.value === value) continue;
      Object.assign(widget, { label, value });
      node.setDirtyCanvas(true);
    }
  }

  /** @param {string} socket */
  #add(socket) {
    const changed = (/** @type {number} */ value) => {
      const field = window.event?.target;
      if (field instanceof HTMLInputElement && lostItsComma(field.value, value)) {
        this.#warn(`"${field.value}" can be read in two ways. Write a fraction with a point, as in 0.7.`);
      } else this.#write(new Map(this.#weights).set(socket, value));
      this.update();
    };
    const widget = this.#node.addWidget("number", socket.replace("lora", "strength"), 1, changed, { ...OPTIONS });
    return Object.assign(widget, { serialize: false, tooltip: `The weight of the LoRA at ${socket}.` });
  }
}

/**
 * Where its language writes 0.7, the Vue renderer takes a comma for a mark of thousands: 0,7 is 7.
 * @type {(typed: string, value: number) => boolean}
 */
function lostItsComma(typed, value) {
  const [without, asPoint] = ["", "."].map((mark) => clamp(Number(typed.replace(",", mark)), OPTIONS.min, OPTIONS.max));
  return value === without && value !== asPoint;
}

/**
 * The file that a node's LoRA comes from, or else the title of the node that made it.
 * A node's n-th LoRA output is made from its n-th LoRA input.
 * @type {(source?: {node: any, slot?: number}, steps?: number) => string}
 */
export function fileOf({ node, slot = 0 } = { node: undefined }, steps = 20) {
  const file = node && widgetOf(node, "lora_name")?.value;
  if (file) return String(file).replace(/\.\w+$/, "");
  const inputs = node?.inputs?.filter((/** @type {any} */ x) => ["lora", "reference", ""].includes(x.name));
  const before = steps && inputs?.[slot] && sourceOf(node, inputs[slot]);
  return before?.node ? fileOf(before, steps - 1) : (node?.title ?? "input");
}
