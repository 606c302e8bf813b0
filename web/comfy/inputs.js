// Fits a node's inputs to its settings: it hides those that do nothing, and gives a number the range
// of what it stands for.

import { chain, isLinked, setHidden, widgetOf } from "./nodes.js";

/** @type {[input: string, setting: string, acts: (setting: string) => boolean][]} */
const CONDITIONS = [
  ["value", "limit", (limit) => limit !== "none"],
  ["density", "method", (method) => method === "ties"],
  ["ema", "method", (method) => method === "mean"],
  ["dialect", "loader", (loader) => loader === "keep"],
  ["first", "vary", (vary) => !vary.includes("block")],
  ["last", "vary", (vary) => !vary.includes("block")],
  ["steps", "vary", (vary) => !vary.includes("block")],
];

/**
 * By a setting and its choice: the numbers that depend on it, each with its usual value.
 * @type {Record<string, Record<string, {usual: Record<string, number>, step2: number, precision: number, unit?: string}>>}
 */
const NUMBERS = {
  limit: {
    rank: { usual: { value: 16 }, step2: 1, precision: 0 },
    size_mb: { usual: { value: 50 }, step2: 1, precision: 2, unit: "MB" },
    max_error: { usual: { value: 0.05 }, step2: 0.01, precision: 3, unit: "0.1 is 10%" },
    max_effect_error: { usual: { value: 0.05 }, step2: 0.01, precision: 3, unit: "0.1 is 10%" },
    energy: { usual: { value: 0.95 }, step2: 0.01, precision: 3, unit: "0.9 is 90%" },
  },
  vary: {
    strength: { usual: { first: 0.25, last: 1 }, step2: 0.05, precision: 2 },
    size_mb: { usual: { first: 10, last: 100 }, step2: 1, precision: 2, unit: "MB" },
    rank: { usual: { first: 4, last: 16 }, step2: 1, precision: 0 },
  },
};

/** Call this after any change of the node. It changes no value. @param {any} node */
export function fitInputs(node) {
  for (const [input, setting, acts] of CONDITIONS) {
    const [widget, chosen] = [widgetOf(node, input), widgetOf(node, setting)];
    if (widget && chosen) setHidden(node, widget, !(acts(chosen.value) || isLinked(node, setting) || isLinked(node, input)));
  }
  for (const [setting, kinds] of Object.entries(NUMBERS)) {
    const kind = kinds[widgetOf(node, setting)?.value];
    for (const name of Object.keys(kind?.usual ?? {})) {
      const widget = widgetOf(node, name);
      // A size that was dragged is exact to the byte, so it is neither rounded nor shown as if it were.
      const digits = String(Number(Number(widget.value).toFixed(6))).split(".")[1]?.length ?? 0;
      Object.assign(widget.options, { step2: kind.step2, precision: Math.max(kind.precision, digits), round: 0 });
      widget.label = kind.unit && !isLinked(node, setting) ? `${name} (${kind.unit})` : name;
    }
  }
}

/**
 * A rank makes no sense as an error. So when the user chooses another kind of limit on the node
 * itself, its numbers become those that this kind had last, or else the usual ones.
 * @param {any} node
 */
export function keepNumbersByKind(node) {
  for (const [setting, kinds] of Object.entries(NUMBERS)) {
    const choice = widgetOf(node, setting);
    if (!choice) continue;
    const names = Object.keys(Object.values(kinds)[0].usual);
    /** @type {Record<string, Record<string, number>>} */
    const last = {};
    let before = choice.value;
    chain(node, "onConfigure", () => (before = choice.value));
    chain(choice, "callback", () => {
      last[before] = Object.fromEntries(names.map((name) => [name, widgetOf(node, name).value]));
      before = choice.value;
      if (!(before in kinds) || [setting, ...names].some((name) => isLinked(node, name))) return;
      for (const name of names) widgetOf(node, name).value = (last[before] ?? kinds[before].usual)[name];
    });
  }
}
