// A digest of all that a node's result depends on, to tell when that result is out of date.
// It reads the graph itself: making a prompt would run other packs' code, which may upload files.

import { sourceOf } from "./nodes.js";

/**
 * What a node and all before it are set to. A subgraph counts as a whole.
 * @type {(node: any, found: Map<any, unknown>) => void}
 */
function gather(node, found) {
  if (!node || found.has(node)) return;
  const widgets = (node.widgets ?? []).filter((/** @type {any} */ w) => w.serialize !== false);
  /** @type {unknown[]} */
  const own = [node.type, node.mode, widgets.map((/** @type {any} */ widget) => widget.value)];
  found.set(node, own);
  for (const input of node.inputs ?? []) {
    if (input.link == null) continue;
    const source = sourceOf(node, input);
    own.push(input.name, String(source.node?.id), source.slot);
    gather(source.node, found);
  }
  for (const inner of node.subgraph?.nodes ?? []) gather(inner, found);
}

/**
 * `node` is in the root graph.
 * @param {any} node
 */
export function settingsOf(node) {
  const found = new Map();
  gather(node, found);
  const text = JSON.stringify([...found.values()]);
  let hash = 0x811c9dc5; // FNV-1a
  for (let i = 0; i < text.length; i++) hash = Math.imul(hash ^ text.charCodeAt(i), 0x01000193);
  return hash;
}
