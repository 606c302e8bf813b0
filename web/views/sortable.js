// Many rows, to sort by any column and to filter by words. In a node, a row can be chosen.

import { box, element } from "../drawing/elements.js";

const MOST_SHOWN = 2000;
const collator = new Intl.Collator(undefined, { numeric: true });

/**
 * @typedef {object} Rows
 * @property {string[]} columns
 * @property {string[][]} rows
 * @property {string} [chooses] the node's widget that a click sets to the row's first cell
 * @property {import("../panel.js").Action[]} [actions] buttons above the rows
 */

/** @type {(a: string, b: string) => number} numbers by their value, all else as text */
function order(a, b) {
  const difference = Number(a.replace(/×$/, "")) - Number(b.replace(/×$/, ""));
  return Number.isNaN(difference) ? collator.compare(a, b) : difference;
}

/** @type {import("../panel.js").Builder<Rows>} */
export function sortable({ columns, rows, chooses = "", actions = [] }, { inputs, act }) {
  const [body, more, outcome] = [element("tbody"), box("note"), box("outcome")];
  const search = element("input", { type: "search", placeholder: "Filter", oninput: fill });
  const sorted = [...rows];

  function fill() {
    const words = search.value.toLowerCase().split(/\s+/);
    const matching = sorted.filter((row) => words.every((word) => row.join(" ").toLowerCase().includes(word)));
    const shown = matching.slice(0, MOST_SHOWN);
    const settings = chooses && inputs?.read(chooses);
    body.replaceChildren(...shown.map((row) => drawRow(row, settings)));
    more.textContent = matching.length > shown.length ? `${matching.length - shown.length} more: filter to see them.` : "";
  }

  /** @type {(row: string[], settings?: Record<string, string>) => HTMLElement} */
  function drawRow([name, ...cells], settings) {
    const onclick = () => inputs?.write({ [chooses]: name });
    const first = settings ? element("button", { type: "button", ariaPressed: String(settings[chooses] === name), onclick }, name) : name;
    return element("tr", {}, ...[first, ...cells].map((cell) => element("td", {}, cell)));
  }

  const heads = columns.map((name, column) => {
    const head = element("th", {}, element("button", { type: "button" }, name));
    head.onclick = () => {
      const sign = head.ariaSort === "ascending" ? -1 : 1;
      heads.forEach((other) => (other.ariaSort = null));
      head.ariaSort = sign > 0 ? "ascending" : "descending";
      sorted.sort((a, b) => sign * order(a[column], b[column]));
      fill();
    };
    return head;
  });
  const buttons = (act ? actions : []).map((action) => {
    const onclick = async () => (outcome.textContent = (await act?.(action)) ?? "");
    return element("button", { type: "button", onclick }, action.label);
  });
  fill();
  const grid = element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body);
  const controls = box("controls", ...buttons, ...(rows.length > 1 ? [search] : []));
  return { content: box("table", controls, outcome, grid, more), inputsChanged: fill };
}
