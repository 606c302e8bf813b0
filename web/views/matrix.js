// Every LoRA against every other. The advice is for one pair at a time.

import { box, element } from "../drawing/elements.js";
import { percent } from "../maths/scales.js";

/** @typedef {{names: string[], cosine: number[][], pairs: {inputs: number[], advice: string}[]}} Matrix */

/** @type {import("../panel.js").Builder<Matrix>} */
export function matrix({ names, cosine, pairs }) {
  const advice = box("advice");
  /** @type {Map<HTMLButtonElement, Matrix["pairs"][0]>} */
  const buttons = new Map();

  /** @param {Matrix["pairs"][0]} chosen */
  function choose(chosen) {
    advice.textContent = chosen.advice;
    for (const [button, pair] of buttons) button.ariaPressed = String(pair === chosen);
  }

  /** @type {(i: number, j: number) => HTMLElement} */
  function cell(i, j) {
    const pair = pairs.find(({ inputs }) => i !== j && inputs.includes(i) && inputs.includes(j));
    if (!pair) return element("td");
    const onclick = () => choose(pair);
    const button = element("button", { type: "button", title: `${names[i]} and ${names[j]}`, onclick }, percent(cosine[i][j]));
    const [colour, depth] = [cosine[i][j] < 0 ? 1 : 0, 60 * Math.sqrt(Math.abs(cosine[i][j]))];
    button.style.background = `color-mix(in srgb, var(--spectra-series-${colour}) ${depth.toFixed()}%, transparent)`;
    buttons.set(button, pair);
    return element("td", {}, button);
  }

  const head = element("tr", {}, element("th"), ...names.map((_, j) => element("th", {}, `${j + 1}`)));
  const rows = names.map((name, i) => element("tr", {}, element("th", {}, `${i + 1}. ${name}`), ...names.map((_, j) => cell(i, j))));
  const likeness = (/** @type {Matrix["pairs"][0]} */ { inputs: [i, j] }) => Math.abs(cosine[i][j]);
  choose(pairs.reduce((best, pair) => (likeness(pair) > likeness(best) ? pair : best)));
  return { content: box("matrix", box("table", element("table", {}, head, ...rows)), advice) };
}
