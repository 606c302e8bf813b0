// What a node's result depends on, read from a saved workflow. A result is out of date once that
// differs between the workflow that was run and the one that is open.

/**
 * A workflow as ComfyUI saves it, or one of its subgraphs.
 * @typedef {{id: string, nodes: any[], links?: any[], definitions?: {subgraphs?: Workflow[]}}} Workflow
 */

/**
 * The settings of a node of the root graph and of all nodes before it, by their ids. A subgraph
 * counts as a whole.
 * @type {(workflow: Workflow, id: string) => Map<string, unknown>}
 */
export function settingsUpTo(workflow, id) {
  const [settings, nodes] = [new Map(), settingsByNode(workflow, workflow)];
  for (const waiting = [id]; waiting.length; ) {
    const next = String(waiting.pop());
    const node = nodes.get(next);
    if (!node || settings.has(next)) continue;
    settings.set(next, node);
    waiting.push(...node.sources.map(([, source]) => source));
  }
  return settings;
}

/** @typedef {Map<string, {values: unknown[], sources: [input: string, node: string, output: number][]}>} Settings */
/** @type {WeakMap<Workflow, Settings>} */
const known = new WeakMap();

/** @type {(graph: Workflow, root: Workflow) => Settings} */
function settingsByNode(graph, root) {
  /** @type {Settings} */
  const settings = known.get(graph) ?? new Map();
  if (known.has(graph)) return settings;
  known.set(graph, settings);
  // The root graph saves a link as a list, and a subgraph saves it as an object.
  const links = (graph.links ?? []).map((x) => (Array.isArray(x) ? x : [x.id, x.origin_id, x.origin_slot]));
  const origins = new Map(links.map(([id, node, output]) => [id, [String(node), output]]));
  for (const { id, type, mode, inputs = [], widgets_values } of graph.nodes) {
    const inner = root.definitions?.subgraphs?.find((subgraph) => subgraph.id === type);
    const linked = inputs.filter((/** @type {any} */ input) => origins.has(input.link));
    settings.set(String(id), {
      values: [type, mode, widgets_values, inner && [...settingsByNode(inner, root)]],
      sources: linked.map((/** @type {any} */ input) => [input.name, ...(origins.get(input.link) ?? [])]),
    });
  }
  return settings;
}
