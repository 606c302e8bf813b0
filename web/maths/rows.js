// The rows of a LoRA Stack, as the JSON text in its `rows` input. `nodes/stack.py` reads the same text.

/**
 * A row has a `file` or a `socket`. A setting that is left out has its default.
 * @typedef {Record<string, string | number | boolean>} Row
 */

/** @type {Row} */
export const DEFAULTS = { on: true, strength: 1, clip: "", blocks: "", start: 0, end: 1, fade: 0, audio: 1, video: 1, exempt: false };

/**
 * @param {string} text
 * @returns {Row[] | undefined} undefined if the text is not a list of rows
 */
export function readRows(text) {
  try {
    const rows = JSON.parse(text.trim() || "[]");
    return rows.every((/** @type {unknown} */ row) => row?.constructor === Object) ? rows : undefined;
  } catch {
    return undefined;
  }
}

/** @type {(rows: Row[]) => string} */
export const writeRows = (rows) =>
  JSON.stringify(rows.map((row) => Object.fromEntries(Object.entries(row).filter(([name, value]) => value !== DEFAULTS[name]))));

/**
 * The rows with one for each connected socket, and none for a socket that is no longer connected.
 * @type {(rows: Row[], sockets: string[]) => Row[]}
 */
export function withSockets(rows, sockets) {
  const kept = rows.filter((row) => !row.socket || sockets.includes(String(row.socket)));
  return [...kept, ...sockets.filter((socket) => !kept.some((row) => row.socket === socket)).map((socket) => ({ socket }))];
}

/**
 * A typed number, with a point or a comma. Other text stays text, so that the run refuses it.
 * @type {(text: string) => number | string}
 */
export function typedNumber(text) {
  const number = Number(text.trim().replace(",", "."));
  return text.trim() && Number.isFinite(number) ? number : text.trim();
}
