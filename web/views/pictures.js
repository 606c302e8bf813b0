// The same seeds under several LoRAs, side by side.

import { box, element } from "../drawing/elements.js";

/** @type {import("../panel.js").Builder<{columns: string[], rows: string[][]}>} each cell is a JPEG in base 64 */
export function pictures({ columns, rows }) {
  const cells = rows.flatMap((row) =>
    row.map((jpeg, column) => element("img", { src: `data:image/jpeg;base64,${jpeg}`, alt: columns[column] })),
  );
  return { content: box("table", box("pictures", ...columns.map((name) => box("caption", name)), ...cells)) };
}
