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
 * Sets a widget as a user would.
 * @type {(widget: any, value: unknown) => void}
 */
export function setWidget(widget, value) {
  if (widget.value === value) return;
  widget.value = value;
  widget.callback?.(value);
}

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
