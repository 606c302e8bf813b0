// Small tools for ComfyUI's nodes.

/**
 * Makes a method call `after` too, with the same arguments.
 * @type {(target: any, name: string, after: (...values: any[]) => void) => void}
 */
export function chain(target, name, after) {
  const before = target[name];
  target[name] = function (/** @type {any[]} */ ...values) {
    const result = before?.apply(this, values);
    after(...values);
    return result;
  };
}

/** @type {(node: any, name: string) => any} */
export const widgetOf = (node, name) => node.widgets?.find((/** @type {any} */ w) => w.name === name);

/**
 * Whether a link supplies this widget's value.
 * @type {(node: any, name: string) => boolean}
 */
export const isLinked = (node, name) =>
  node.inputs.some((/** @type {any} */ input) => input.name === name && input.link != null);

/**
 * Hides a widget or shows it again, in both renderers. Its value is still saved and sent.
 * @type {(node: any, widget: any, hidden: boolean) => void}
 */
export function setHidden(node, widget, hidden) {
  if (Boolean(widget.hidden) === hidden) return;
  widget.hidden = widget.options.hidden = hidden;
  node.widgets.push(...node.widgets.splice(0)); // The Vue renderer watches this list.
  node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
  node.setDirtyCanvas(true);
}

/**
 * A node's widgets as a panel reads them, and sets them as a user would.
 * @type {(node: any) => import("../panel.js").Inputs}
 */
export const inputsOf = (node) => ({
  read(...names) {
    if (names.some((name) => isLinked(node, name))) return undefined;
    return Object.fromEntries(names.map((name) => [name, widgetOf(node, name).value]));
  },
  write(values) {
    for (const [name, value] of Object.entries(values)) {
      const widget = widgetOf(node, name);
      if (widget.value === value) continue;
      widget.value = value;
      widget.callback?.(value);
    }
    node.setDirtyCanvas(true);
  },
});

/**
 * The node that feeds an input, if any, and the number of its output.
 * @type {(node: any, input: any) => {node: any, slot: number | undefined}}
 */
export function sourceOf({ graph }, input) {
  const link = input.link == null ? undefined : graph?.links.get(input.link);
  return { node: link && graph.getNodeById(link.origin_id), slot: link?.origin_slot };
}

/**
 * A node's id, after its subgraph's if it is in one.
 * @param {any} node
 */
export const locator = ({ graph, id }) => (graph?.isRootGraph === false ? `${graph.id}:${id}` : `${id}`);
