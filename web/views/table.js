// Findings that read best as rows.

import { box, element } from "../drawing/elements.js";

/** @type {import("../panel.js").Builder<{columns: string[], rows: string[][]}>} */
export function table({ columns, rows }) {
  /** @type {(tag: "th" | "td", cells: string[]) => HTMLElement} */
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const grid = element("table", {}, row("th", columns), ...rows.map((cells) => row("td", cells)));
  return { content: rows.length ? box("table", grid) : box("table") };
}
