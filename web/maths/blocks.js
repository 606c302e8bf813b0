// Between the text of Block Weights and a weight for each block. Only the server matches patterns,
// so what a pattern or a block vector gives is known from the last run alone.

/**
 * @typedef {object} Block
 * @property {string} name
 * @property {number} share
 * @property {number | null} weight null if its layers differ
 * @property {string[]} also the other blocks that its name matches, as blocks.0 does refiner.blocks.0
 * @property {string[]} within the patterns of the last run that match all of its layers
 * @property {string[]} partly those that match only some
 */

/** A pattern and its weight, or the numbers of a block vector, which has no pattern. */
const ENTRY = /lbw\s*=[^\n]*|[^,\n=]*=[^,\n]*|(?:[^,\n=]*(?:[,\n]|$))+/g;

/** @type {(text: string) => {text: string, pattern: string, weight: number}[]} */
function entriesOf(text) {
  const entries = (text.match(ENTRY) ?? []).map((entry) => entry.replace(/^[\s,]+|[\s,]+$/g, "")).filter(Boolean);
  return entries.map((entry) => {
    const [pattern, weight] = entry.split("=").map((side) => side.trim());
    return { text: entry, pattern: weight === undefined || pattern === "lbw" ? "" : pattern, weight: Number(weight) };
  });
}

/**
 * Whether a pattern sets every layer of this block.
 * @type {(blocks: Block[], pattern: string, block: Block) => boolean}
 */
function covers(blocks, pattern, { name, within }) {
  const isAlso = blocks.find((other) => other.name === pattern)?.also.includes(name);
  return ["", "*", name, ...within].includes(pattern) || name.startsWith(`${pattern}.`) || Boolean(isAlso);
}

/**
 * By block, under this text: its `weight`, and the weight that is `named` for the block as a whole.
 * @type {(blocks: Block[], text: string) => Map<string, {weight: number | null, named: number | null}>}
 */
export function blockWeights(blocks, text) {
  const entries = entriesOf(text);
  return new Map(
    blocks.map((block) => {
      const last = entries.findLastIndex(({ pattern }) => covers(blocks, pattern, block));
      const named = last < 0 ? 1 : entries[last].pattern ? entries[last].weight : block.weight;
      const isMixed = entries.slice(last + 1).some((x) => block.partly.includes(x.pattern) && x.weight !== named);
      return [block.name, { weight: isMixed ? null : named, named }];
    }),
  );
}

/**
 * The text with a line for each chosen block. The last match wins, so the line goes right after the
 * last one that sets the whole block: a pattern such as attn2=0 then still holds inside it. Another
 * block that the line matches too gets a line after it, and so keeps its weight.
 * @type {(blocks: Block[], text: string, chosen: Block[], weight: number) => string}
 */
export function withWeight(blocks, text, chosen, weight) {
  const [before, lines] = [blockWeights(blocks, text), new Map(chosen.map(({ name }) => [name, weight]))];
  for (const other of chosen.flatMap((block) => block.also)) {
    if (!lines.has(other)) lines.set(other, before.get(other)?.named ?? weight);
  }
  const entries = entriesOf(text);
  const last = entries.findLastIndex(({ pattern }) => chosen.some((block) => covers(blocks, pattern, block)));
  const kept = (/** @type {typeof entries} */ some) => some.filter((x) => !lines.has(x.pattern)).map((x) => x.text);
  const added = [...lines].map((line) => line.join("="));
  return [...kept(entries.slice(0, last + 1)), ...added, ...kept(entries.slice(last + 1))].join("\n");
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
