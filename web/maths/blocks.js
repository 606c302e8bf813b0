// Between the text of Block Weights and a weight for each block. Only the server matches patterns,
// so what a pattern or a block vector gives is known from the last run alone.

/** @typedef {{name: string, share: number, weight: number | null}} Block null if its layers differ */

/** @param {string} text */
const entriesOf = (text) => text.split(/[,\n]/).map((entry) => entry.split("=").map((side) => side.trim()));

/**
 * By block, under this text.
 * @type {(blocks: Block[], text: string) => Map<string, number | null>}
 */
export function blockWeights(blocks, text) {
  /** @type {Map<string, number | null>} */
  const weights = new Map(blocks.map(({ name }) => [name, 1]));
  for (const [pattern, weight] of entriesOf(text)) {
    if (weights.has(pattern)) weights.set(pattern, Number(weight));
    else if (pattern) for (const block of blocks) weights.set(block.name, pattern === "*" ? Number(weight) : block.weight);
  }
  return weights;
}

/**
 * The text with a last line for this block, in place of any earlier one.
 * @type {(text: string, block: string, weight: number) => string}
 */
export function withWeight(text, block, weight) {
  const others = text.split("\n").filter((line) => line.trim() && (line.includes(",") || entriesOf(line)[0][0] !== block));
  return [...others, `${block}=${weight}`].join("\n");
}

/** @type {(blocks: Block[], third: number) => Block[]} */
const outside = (blocks, third) => blocks.filter((_, i) => Math.floor((3 * i) / blocks.length) !== third);

/** @type {Record<string, (blocks: Block[]) => Block[]>} which of the model's blocks each turns off */
export const PRESETS = {
  "All blocks": () => [],
  "First third only": (blocks) => outside(blocks, 0),
  "Middle third only": (blocks) => outside(blocks, 1),
  "Last third only": (blocks) => outside(blocks, 2),
  "Stronger half only": (blocks) => blocks.toSorted((a, b) => b.share - a.share).slice(Math.ceil(blocks.length / 2)),
};
