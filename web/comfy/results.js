// Each workflow tab's results, with the settings that gave them. ComfyUI itself hands a result to
// the node of that id in whichever tab is open, and forgets it when the page is reloaded.

import { locator } from "./nodes.js";
import { settingsOf } from "./settings.js";

/**
 * @typedef {object} Result
 * @property {string} run the prompt's id
 * @property {string} path the node's id in that prompt
 * @property {number} settings
 * @property {boolean} [failed] whether a later run broke off before it came to this node
 * @property {string} [confirmed] the last run that found it in the cache
 * @property {import("../panel.js").Payload} [payload]
 */
/** @typedef {{graph: string, results: Map<string, Result>}} Tab results are by `locator` */
/**
 * A queued prompt, with those of its nodes that have not yet answered, by their paths.
 * @typedef {{tab: Tab, waiting: Map<string, {place: string, settings: number}>}} Run
 */

const STORED = "LoraSpectra.results.";

export class Results {
  /** @type {WeakMap<object, Map<string, Tab>>} by workflow and graph id */ #tabs = new WeakMap();
  /** @type {Map<string, Run>} */ #runs = new Map();
  /** @type {Record<string, string>} what was stored before the page was loaded */ #earlier = { ...sessionStorage };
  /** @type {Promise<unknown>} a run's first news may come before its id does */
  #queued = Promise.resolve();
  #app;
  #hasPanel;
  #changed;

  /**
   * @param {any} app
   * @param {(node: any) => boolean} hasPanel
   * @param {() => void} changed
   */
  constructor(app, hasPanel, changed) {
    [this.#app, this.#hasPanel, this.#changed] = [app, hasPanel, changed];
    const queuePrompt = app.api.queuePrompt.bind(app.api);
    app.api.queuePrompt = (/** @type {any[]} */ ...values) => this.#follow(queuePrompt(...values));

    this.#on("executed", (run, { prompt_id, node, display_node, output }) => {
      const path = String(display_node ?? node);
      const waiting = run.waiting.get(path);
      const payload = payloadOf(output);
      if (!waiting || !payload) return;
      run.tab.results.set(waiting.place, { run: prompt_id, path, settings: waiting.settings, payload });
    });
    for (const name of ["execution_success", "execution_error", "execution_interrupted"]) {
      this.#on(name, (run, { prompt_id }) => {
        this.#runs.delete(prompt_id);
        if (name !== "execution_success") fail(run, [...run.waiting.keys()], prompt_id);
      });
    }
    // ComfyUI sends a cached result again only at the end of a run that succeeds.
    this.#on("execution_cached", (run, { prompt_id, nodes }) => {
      for (const path of nodes) {
        const waiting = run.waiting.get(String(path));
        const result = waiting && run.tab.results.get(waiting.place);
        if (result && result.settings === waiting.settings) result.confirmed = prompt_id;
      }
    });
  }

  /**
   * For each node with a panel in the open tab: its result, and why that is out of date, if it is.
   * @returns {Generator<{node: any, payload?: import("../panel.js").Payload, stale: string}>}
   */
  *current() {
    const { results } = this.#tab();
    for (const { node, outermost } of this.#panelNodes()) {
      const result = results.get(locator(node));
      let stale = result?.failed ? "Out of date: the last run did not get here" : "";
      if (result && result.settings !== settingsOf(outermost)) stale = "Out of date: run again";
      yield { node, payload: result?.payload, stale };
    }
  }

  /** @returns {Generator<{node: any, path: string, outermost: any}>} */
  *#panelNodes(graph = this.#app.rootGraph, prefix = "", /** @type {any} */ outer = undefined) {
    for (const node of graph.nodes) {
      const [path, outermost] = [`${prefix}${node.id}`, outer ?? node];
      if (this.#hasPanel(node)) yield { node, path, outermost };
      if (node.subgraph) yield* this.#panelNodes(node.subgraph, `${path}:`, outermost);
    }
  }

  /** @returns {Tab} */
  #tab() {
    const [workflow, graph] = [this.#app.extensionManager.workflow.activeWorkflow, this.#app.rootGraph.id];
    // Two tabs may have one graph id. And while tabs are switched, a workflow has another's graph.
    const graphs = this.#tabs.get(workflow ?? this) ?? new Map();
    this.#tabs.set(workflow ?? this, graphs);
    if (!graphs.has(graph)) {
      graphs.set(graph, { graph, results: new Map() });
      if (STORED + graph in this.#earlier) this.#restore(graphs.get(graph));
    }
    return graphs.get(graph);
  }

  /** @param {Promise<any>} answer the server's, to the open tab's prompt */
  #follow(answer) {
    /** @type {Run} */
    const run = { tab: this.#tab(), waiting: new Map() };
    for (const { node, path, outermost } of this.#panelNodes()) {
      run.waiting.set(path, { place: locator(node), settings: settingsOf(outermost) });
    }
    const noted = answer.then(
      ({ prompt_id, node_errors }) => {
        this.#runs.set(prompt_id, run);
        // ComfyUI runs the outputs that are valid, and leaves out the others.
        fail(run, Object.values(node_errors ?? {}).flatMap((error) => error.dependent_outputs));
      },
      () => fail(run, [...run.waiting.keys()]),
    );
    this.#queued = Promise.allSettled([this.#queued, noted]).then(this.#changed);
    return answer;
  }

  /** @type {(name: string, handle: (run: Run, detail: any) => void) => void} */
  #on(name, handle) {
    this.#app.api.addEventListener(name, async (/** @type {CustomEvent} */ { detail }) => {
      await this.#queued;
      const run = this.#runs.get(detail.prompt_id);
      if (!run) return;
      handle(run, detail);
      this.#changed();
      const stored = [...run.tab.results].map(([place, result]) => [place, { ...result, payload: undefined }]);
      if (stored.length) sessionStorage.setItem(STORED + run.tab.graph, JSON.stringify(stored));
    });
  }

  /**
   * Fetches what the tab showed before the page was reloaded, where the server still has it.
   * @param {Tab} tab
   */
  async #restore({ graph, results }) {
    /** @type {[string, Result][]} */
    const stored = JSON.parse(this.#earlier[STORED + graph]);
    for (const run of new Set(stored.map(([, result]) => result.run))) {
      const history = await (await this.#app.api.fetchApi(`/history/${run}`)).json();
      for (const [place, result] of stored) {
        const payload = payloadOf(history[result.run]?.outputs[result.path]);
        if (payload && !results.has(place)) results.set(place, { ...result, payload });
      }
    }
    this.#changed();
  }
}

/**
 * A node that ran over a list has a result for each item. The last is shown, and says so.
 * @type {(output?: {spectra?: import("../panel.js").Payload[]}) => import("../panel.js").Payload | undefined}
 */
function payloadOf(output) {
  const all = output?.spectra ?? [];
  const last = all.at(-1);
  return last && all.length > 1 ? { ...last, title: `Last of ${all.length}: ${last.title}` } : last;
}

/**
 * Marks these nodes' results, but for those that the run `id` made or found in the cache.
 * @type {(run: Run, paths: string[], id?: string) => void}
 */
function fail({ tab, waiting }, paths, id) {
  for (const path of paths) {
    const result = tab.results.get(waiting.get(String(path))?.place ?? "");
    if (result) result.failed = !id || (result.run !== id && result.confirmed !== id);
  }
}
