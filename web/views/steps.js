// One figure over the checkpoints of a training run: for the whole file, or a line for each block.

import { axes, rule } from "../drawing/axes.js";
import { switches } from "../drawing/elements.js";
import { dot, label, line, Plot } from "../drawing/plot.js";
import { figure, least } from "../maths/scales.js";

/**
 * @typedef {object} Steps
 * @property {string} title of the vertical axis
 * @property {string[]} files in training order
 * @property {string} axis what the `positions` count: steps, epochs or checkpoints
 * @property {number[]} positions
 * @property {number | null} settled the index of the file where the run settled
 * @property {number[]} whole
 * @property {[string, number[]][]} blocks
 */

/** @type {import("../panel.js").Builder<Steps>} */
export function steps({ title, files, axis, positions, settled, whole, blocks }, { say, inputs }) {
  /** @type {[string, number[]][][]} */
  const choices = [[["the whole file", whole]], blocks];
  let [lines] = choices;
  /** @type {[number, number] | undefined} */ let pointer;
  /** @type {(frame: import("../drawing/axes.js").Frame, values: number[]) => [number, number][]} */
  const spots = ({ x, y }, values) => values.map((value, index) => [x(positions[index]), y(value)]);

  const plot = new Plot(
    (pen) => {
      const highest = Math.max(...lines.map(([, values]) => Math.max(...values)), 0) || 1;
      const frame = axes(
        pen,
        { title: axis, domain: [positions[0], Math.max(...positions)], step: 1 },
        { title, domain: [0, 1.04 * highest] },
      );
      const [width, alpha] = lines.length > 1 ? [1, 0.5] : [2.5, 1];
      for (const [, values] of lines) line(pen, spots(frame, values), pen.colour("series-0"), width, alpha);
      if (settled !== null) {
        const x = frame.x(positions[settled]);
        rule(pen, [x, frame.top], [x, frame.bottom], 0.9);
        label(pen, "settled", [x + 5, frame.bottom - 10], "left");
      }
      return frame;
    },
    (pen, frame) => {
      if (!pointer) return say(`Point at a checkpoint for its figure.${inputs ? " Click to choose it." : ""}`);
      const [index, y] = [checkpointAt(pointer[0]), pointer[1]];
      const nearest = least(lines, ([, values]) => Math.abs(frame.y(values[index]) - y));
      if (!nearest) return;
      const [name, values] = nearest;
      line(pen, spots(frame, values), pen.colour("series-1"), 2.5);
      dot(pen, spots(frame, values)[index], pen.colour("series-1"));
      say(`${files[index]}\n${title} of ${name}: ${figure(values[index])}`);
    },
  );
  /** @param {number} x */
  const checkpointAt = (x) => least([...files.keys()], (i) => Math.abs((plot.frame?.x(positions[i]) ?? 0) - x)) ?? 0;
  plot.onHover((spot) => void (pointer = spot));
  plot.element.onclick = (event) => {
    if (inputs?.read("checkpoint")) inputs.write({ checkpoint: files[checkpointAt(plot.locate(event)[0])] });
  };
  const choose = switches(["Whole", "By block"], (index) => {
    lines = choices[index];
    plot.draw();
  });
  return { plot, controls: [choose] };
}
