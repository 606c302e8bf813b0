// A node's `weights`, between its text and a number for each socket. nodes/several.py reads the same.

const DECIMAL_COMMA = /^((-?0,\d*[1-9]\d*,?)+|-?\d+,([3-9]|\d\d+),?)$/;

/**
 * Bare numbers belong to the first list of sockets that is as long. Undefined if the text is unclear.
 * @type {(text: string, ...orders: string[][]) => Map<string, number> | undefined}
 */
export function readWeights(text, ...orders) {
  if (text.split(/\s+/).some((word) => DECIMAL_COMMA.test(word))) return undefined;
  const words = text.replace(/\s*=\s*/g, "=").split(/[\s,]+/).filter(Boolean);
  const entries = words.every((word) => /^lora_\d+=[^=]+$/.test(word))
    ? words.map((word) => word.split("="))
    : orders.find((order) => order.length === words.length)?.map((socket, i) => [socket, words[i]]);
  const weights = entries && new Map(entries.map(([socket, number]) => [socket, Number(number)]));
  return weights && [...weights.values()].every(Number.isFinite) ? weights : undefined;
}

/** @param {Map<string, number>} weights */
export function writeWeights(weights) {
  if ([...weights.values()].every((weight) => weight === 1)) return "";
  return [...weights].map(([socket, weight]) => `${socket}=${Number(weight.toPrecision(12))}`).join(", ");
}
