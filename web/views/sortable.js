// Many rows, to sort by any column and to filter by words.

import { box, element } from "../drawing/elements.js";

const MOST_SHOWN = 2000;
const collator = new Intl.Collator(undefined, { numeric: true });

/** @type {(a: string, b: string) => number} numbers by their value, all else as text */
function order(a, b) {
  const difference = Number(a.replace(/×$/, "")) - Number(b.replace(/×$/, ""));
  return Number.isNaN(difference) ? collator.compare(a, b) : difference;
}

/** @type {import("../panel.js").Builder<{columns: string[], rows: string[][]}>} */
export function sortable({ columns, rows }) {
  const [body, more] = [element("tbody"), box("note")];
  const search = element("input", { type: "search", placeholder: "Filter", oninput: fill });
  const sorted = [...rows];

  function fill() {
    const words = search.value.toLowerCase().split(/\s+/);
    const found = sorted.filter((row) => words.every((word) => row.join(" ").toLowerCase().includes(word)));
    const shown = found.slice(0, MOST_SHOWN);
    body.replaceChildren(...shown.map((row) => element("tr", {}, ...row.map((cell) => element("td", {}, cell)))));
    more.textContent = found.length > shown.length ? `${found.length - shown.length} more: filter to see them.` : "";
  }

  const heads = columns.map((name, column) => {
    const head = element("th", {}, name);
    head.onclick = () => {
      const sign = head.ariaSort === "ascending" ? -1 : 1;
      heads.forEach((other) => (other.ariaSort = null));
      head.ariaSort = sign > 0 ? "ascending" : "descending";
      sorted.sort((a, b) => sign * order(a[column], b[column]));
      fill();
    };
    return head;
  });
  fill();
  const grid = element("table", {}, element("thead", {}, element("tr", {}, ...heads)), body);
  return { content: box("table", ...(rows.length > 1 ? [box("controls", search)] : []), grid, more) };
}
