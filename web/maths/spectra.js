// Arithmetic on singular values.

/**
 * @typedef {object} PackedLayer
 * @property {string} name
 * @property {string} key how its file spells it, without the ending; may be empty
 * @property {string} block
 * @property {string} kind
 * @property {[number, number]} shape
 * @property {number} rank
 * @property {number} norm
 * @property {number} effective_rank
 * @property {number} rank_95
 * @property {number} [effect_share] of a calibrated LoRA's squared effect
 * @property {number} top the largest singular value
 * @property {string} drops base64 of uint16: how far each non-zero value lies under `top`
 * @property {number} [kept] the components left after a resize
 */
/** @typedef {PackedLayer & {values: number[]}} Layer */

const STEPS_PER_DECADE = 8000; // as in lora/presentation/panels/spectra.py

/** @type {(layer: PackedLayer) => Layer} */
export function unpack(layer) {
  const bytes = Uint8Array.from(atob(layer.drops), (letter) => letter.charCodeAt(0));
  const drops = new Uint16Array(bytes.buffer);
  return { ...layer, values: Array.from(drops, (d) => layer.top / 10 ** (d / STEPS_PER_DECADE)) };
}

/**
 * The share of Σs² in the first 1, 2, … components.
 * @param {number[]} values
 */
export function cumulativeEnergy(values) {
  let sum = 0;
  return values.map((value) => (sum += value * value)).map((part) => part / sum);
}

/**
 * For each component, the median over the lines that reach it.
 * @param {number[][]} lines
 */
export function median(lines) {
  return Array.from({ length: longest(lines) }, (_, i) => {
    const column = Float64Array.from(lines.filter((line) => i < line.length).map((l) => l[i]));
    const middle = (column.sort().length - 1) / 2;
    return (column[Math.floor(middle)] + column[Math.ceil(middle)]) / 2;
  });
}

/** @param {number[][]} lines */
export const longest = (lines) => lines.reduce((most, line) => Math.max(most, line.length), 0);

/**
 * A log axis that holds every value, with a margin.
 * @type {(lines: number[][]) => [number, number]}
 */
export function logDomain(lines) {
  let [low, high] = [Infinity, 0];
  for (const line of lines) {
    for (const value of line) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return high ? [low / 1.5, high * 1.5] : [0.1, 1];
}

/**
 * The layers whose name, key, block or kind holds every word of the query. A word may be a whole key.
 * @type {(layers: Layer[], query: string) => Layer[]}
 */
export function matching(layers, query) {
  const words = query.toLowerCase().split(/\s+/);
  return layers.filter(({ name, key, block, kind }) => {
    const text = `${name} ${key} ${block} ${kind}`.toLowerCase();
    return words.every((word) => text.includes(word) || (key && [".", "_lora"].some((end) => word.startsWith(key.toLowerCase() + end))));
  });
}
