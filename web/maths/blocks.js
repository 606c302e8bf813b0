// Between the text of Block Weights and a weight for each block. Only the server matches patterns,
// so what a pattern or a block vector gives is known from the last run alone.

/**
 * @typedef {object} Block
 * @property {string} name
 * @property {number} share
 * @property {number | null} weight null if its layers differ
 * @property {string[]} also the other blocks that its name matches, as blocks.0 does refiner.blocks.0
 */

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
    const named = blocks.find((block) => block.name === pattern);
    if (named) for (const name of [named.name, ...named.also]) weights.set(name, Number(weight));
    else if (pattern) for (const block of blocks) weights.set(block.name, pattern === "*" ? Number(weight) : block.weight);
  }
  return weights;
}

/**
 * The text with a last line for each chosen block, in place of any earlier one. A block that such a
 * line matches too gets a line after it, and so keeps its weight.
 * @type {(blocks: Block[], text: string, chosen: Block[], weight: number) => string}
 */
export function withWeight(blocks, text, chosen, weight) {
  const [before, lines] = [blockWeights(blocks, text), new Map(chosen.map(({ name }) => [name, weight]))];
  for (const other of chosen.flatMap((block) => block.also)) {
    if (!lines.has(other)) lines.set(other, before.get(other) ?? weight);
  }
  const kept = text.split("\n").filter((line) => line.trim() && (line.includes(",") || !lines.has(entriesOf(line)[0][0])));
  return [...kept, ...[...lines].map((line) => line.join("="))].join("\n");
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
