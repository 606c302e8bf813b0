// The results of each workflow's nodes. ComfyUI itself hands a result to the node of that id in
// whichever tab is open, and forgets it when the page is reloaded. But the server keeps the workflow
// of every run, which tells whose a result is and which settings gave it.

import { settingsUpTo } from "./settings.js";

/** @typedef {import("../panel.js").Payload} Payload */
/** @typedef {import("./settings.js").Workflow} Workflow */
/**
 * What a run made of one node. A run that was cancelled there leaves neither payload nor error.
 * @typedef {object} Result
 * @property {Run} run the last one that computed it, or found it in the cache
 * @property {number} made the number of the run that computed it
 * @property {boolean} [stopped] whether that run ended here
 * @property {Payload} [payload]
 */
/** @typedef {{id: string, number: number, workflow: Workflow, cached: Set<string>}} Run */

const STORED = "LoraSpectra.runs";
const OUT_OF_DATE = "Out of date: run again";
const NOT_REACHED = "Out of date: the last run did not get here";

export class Results {
  /** @type {Map<string, Map<string, Result>>} by the workflow's id, and then by the node's path */
  #results = new Map();
  /** @type {Map<string, Run | undefined>} by the prompt's id; undefined if it came with no workflow */
  #runs = new Map();
  /** @type {Promise<unknown>} Messages wait for the server, and must still be handled in order. */
  #handled = Promise.resolve();
  /** @type {any} */ #api;
  /** @type {(written: boolean) => void} */ #changed;

  /**
   * @param {any} api ComfyUI's
   * @param {(written: boolean) => void} changed is also told whether a node has just written a file
   */
  constructor(api, changed) {
    [this.#api, this.#changed] = [api, changed];
    for (const id of JSON.parse(sessionStorage.getItem(STORED) ?? "[]")) this.#inOrder(id, () => this.#replay(id));
    for (const name of ["execution_cached", "executed", "execution_error", "execution_interrupted"]) {
      api.addEventListener(name, (/** @type {CustomEvent} */ { detail }) => {
        if (name === "executed" && !detail.output?.spectra) return;
        this.#inOrder(detail.prompt_id, () => this.#handle(name, detail));
      });
    }
  }

  /** @param {string} id of a workflow */
  has(id) {
    return this.#results.has(id);
  }

  /**
   * The result of the node at this path of the open workflow, and why it is out of date, if it is.
   * @type {(workflow: Workflow, path: string) => {payload?: Payload, stale: string}}
   */
  of(workflow, path) {
    const all = this.#results.get(workflow.id) ?? new Map();
    const result = all.get(path);
    if (!result?.payload) return { stale: "" };
    if (!sameSettings(result.run.workflow, workflow, path)) return { payload: result.payload, stale: OUT_OF_DATE };
    const now = settingsUpTo(workflow, outermost(path));
    // A node before it has run again without it, as when a file has changed on the disk.
    const newer = [...all].filter(([other, { made }]) => now.has(outermost(other)) && made > result.run.number);
    let stale = newer.length ? OUT_OF_DATE : "";
    if (newer.some(([, other]) => other.stopped) || (result.stopped && !result.payload.error)) stale = NOT_REACHED;
    return { payload: result.payload, stale };
  }

  /** @type {(id: string, step: () => Promise<boolean | void>) => void} */
  #inOrder(id, step) {
    const finish = (/** @type {boolean | void} */ written) => {
      const all = [...this.#results.values()].flatMap((results) => [...results.values()]);
      const used = new Set([id, ...all.map((result) => result.run.id)]);
      for (const known of this.#runs.keys()) if (!used.has(known)) this.#runs.delete(known);
      sessionStorage.setItem(STORED, JSON.stringify([...this.#runs.keys()]));
      this.#changed(Boolean(written));
    };
    this.#handled = this.#handled.then(step).then(finish).catch(console.error);
  }

  /**
   * Gives whether the message is of a file that was just written.
   * @type {(name: string, detail: any) => Promise<boolean>}
   */
  async #handle(name, { prompt_id, nodes, node, display_node, node_id, output, ...error }) {
    const run = await this.#run(prompt_id);
    if (!run) return false;
    const all = this.#results.get(run.workflow.id) ?? new Map();
    if (name === "execution_cached") {
      // ComfyUI sends a cached result again only at the end of a run that succeeds.
      for (const path of nodes.map(String)) {
        run.cached.add(path);
        const result = all.get(path);
        if (result && sameSettings(result.run.workflow, run.workflow, path)) Object.assign(result, { run, stopped: false });
      }
      return false;
    }
    const path = String(display_node ?? node ?? node_id);
    const [before, cached] = [all.get(path), run.cached.has(path)];
    const payload = { executed: payloadOf(output), execution_error: failure(error) }[name] ?? before?.payload;
    all.set(path, { run, made: cached ? (before?.made ?? 0) : run.number, stopped: name !== "executed", payload });
    this.#results.set(run.workflow.id, all);
    return name === "executed" && !cached && Boolean(payload?.written);
  }

  /** @type {(id: string) => Promise<Run | undefined>} */
  async #run(id) {
    if (!this.#runs.has(id)) {
      const running = (await this.#get("/queue")).queue_running.find((/** @type {any[]} */ entry) => entry[1] === id);
      this.#add(id, running ?? (await this.#get(`/history/${id}`))[id]?.prompt);
    }
    return this.#runs.get(id);
  }

  /** @type {(id: string, entry?: any[]) => void} `entry` is the run as the server's queue has it. */
  #add(id, entry) {
    const workflow = entry?.[3]?.extra_pnginfo?.workflow;
    // The server's own numbers start again when it does, and go down for a run that jumps the queue.
    const number = 1 + Math.max(0, ...[...this.#runs.values()].map((run) => run?.number ?? 0));
    this.#runs.set(id, workflow && { id, number, workflow, cached: new Set() });
  }

  /**
   * Handles a run from before the page was loaded, if the server still has it. One that has not
   * ended yet is handled once it has.
   * @param {string} id
   */
  async #replay(id) {
    const entry = (await this.#get(`/history/${id}`))[id];
    if (!entry) {
      if (await this.#run(id)) this.#api.addEventListener("status", () => this.#inOrder(id, () => this.#replay(id)), { once: true });
      return;
    }
    if (!this.#runs.has(id)) this.#add(id, entry.prompt);
    const outputs = Object.entries(entry.outputs).filter(([, output]) => output.spectra);
    const messages = [...entry.status.messages, ...outputs.map(([node, output]) => ["executed", { prompt_id: id, node, output }])];
    for (const [name, detail] of messages) {
      if (name !== "execution_start" && name !== "execution_success") await this.#handle(name, detail);
    }
  }

  /** @type {(route: string) => Promise<any>} */
  async #get(route) {
    return (await this.#api.fetchApi(route)).json();
  }
}

/** @type {(path: string) => string} A node inside a subgraph has a path such as 12:3. */
const outermost = (path) => path.split(":")[0];

/** @type {(a: Workflow, b: Workflow, path: string) => boolean} */
function sameSettings(a, b, path) {
  const [first, second] = [a, b].map((workflow) => JSON.stringify([...settingsUpTo(workflow, outermost(path))]));
  return first === second;
}

/**
 * A node that ran over a list has a result for each item. The last is shown, and says so.
 * @type {(output?: {spectra?: Payload[]}) => Payload | undefined}
 */
function payloadOf(output) {
  const all = output?.spectra ?? [];
  const last = all.at(-1);
  return last && all.length > 1 ? { ...last, title: `Last of ${all.length}: ${last.title}` } : last;
}

/** @type {(error: {exception_type?: string, exception_message?: string}) => Payload} */
function failure({ exception_type = "", exception_message = "" }) {
  const [cause] = exception_message.trim().split("\n");
  const unexpected = `An unexpected error stopped this node: ${cause.replace(/\.$/, "")}. ComfyUI's log has the details.`;
  const error = exception_type.endsWith(".LoraError") ? exception_message.trim() : unexpected;
  return { title: "This node stopped the run", error, warnings: [], notes: [], layers: [], views: [] };
}
