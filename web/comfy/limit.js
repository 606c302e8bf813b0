// Fits a node's `value` widget to its `limit`.

import { widgetOf } from "./nodes.js";

/** @type {Record<string, {usual: number, step2: number, precision: number}>} */
const KINDS = {
  rank: { usual: 16, step2: 1, precision: 0 },
  size_mb: { usual: 50, step2: 1, precision: 2 },
  max_error: { usual: 0.05, step2: 0.01, precision: 3 },
  max_effect_error: { usual: 0.05, step2: 0.01, precision: 3 },
  energy: { usual: 0.95, step2: 0.01, precision: 3 },
};

/**
 * Gives `value` the step and the digits of the kind of limit. A rank makes no sense as an energy,
 * so a kind that was just chosen starts from its usual value.
 * @type {(node: any, chosen: boolean) => void}
 */
export function fitValueToLimit(node, chosen) {
  const [kind, value] = [KINDS[widgetOf(node, "limit")?.value], widgetOf(node, "value")];
  if (!kind) return;
  if (chosen) value.value = kind.usual;
  // A dragged cut is a size to the byte, so it is neither rounded nor shown as if it were.
  const digits = String(Number(Number(value.value).toFixed(6))).split(".")[1]?.length ?? 0;
  Object.assign(value.options, { step2: kind.step2, precision: Math.max(kind.precision, digits), round: 0 });
}
