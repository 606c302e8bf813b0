// Figures by block, such as the error of a resize or the agreement of two LoRAs.

import { area, blockAxis, leftAxis } from "../drawing/axes.js";
import { element, legend, seriesColour } from "../drawing/elements.js";
import { Plot } from "../drawing/plot.js";
import { percent, roundPercent } from "../maths/scales.js";

/**
 * @typedef {object} Bars
 * @property {string} title of the vertical axis
 * @property {number} reach the least height of that axis
 * @property {string[]} blocks
 * @property {string[]} series
 * @property {{name: string, values: (number | null)[][]}[]} choices values by series, then block
 */

/** @type {import("../panel.js").Builder<Bars>} */
export function bars({ title, reach, blocks, series, choices }, { say }) {
  let [{ values }, hovered] = [choices[0], -1];

  const plot = new Plot(
    (pen) => {
      const [inside, all] = [area(pen), values.flat().map(Number)];
      /** @type {[number, number]} */
      const domain = [Math.min(0, ...all), Math.max(reach, ...all)];
      const y = leftAxis(pen, inside, { title, domain, format: roundPercent });
      const x = blockAxis(pen, inside, blocks);
      const width = 0.8 / series.length;
      values.forEach((heights, index) => {
        pen.context.fillStyle = pen.colour(seriesColour(index));
        heights.forEach((value, block) => {
          const left = x(block + 0.1 + index * width);
          pen.context.fillRect(left, y(0), x(width) - x(0), y(value ?? 0) - y(0));
        });
      });
      return { ...inside, x, y };
    },
    ({ context, colour }, { x, top, bottom }) => {
      if (!(hovered in blocks)) return say("Point at a block for its figures.");
      Object.assign(context, { fillStyle: colour("ink"), globalAlpha: 0.12 });
      context.fillRect(x(hovered), top, x(1) - x(0), bottom - top);
      const figures = series.map((name, index) => {
        const value = values[index][hovered];
        return `${name} ${value === null ? "–" : percent(value)}`;
      });
      say(`${blocks[hovered]}\n${figures.join(" · ")}`);
    },
  );
  plot.onHover((spot) => {
    hovered = spot && plot.frame ? Math.floor(plot.frame.x.invert(spot[0])) : -1;
  });

  const choice = element("select", {}, ...choices.map(({ name }) => element("option", {}, name)));
  choice.onchange = () => {
    values = choices[choice.selectedIndex].values;
    plot.draw();
  };
  const keys = series.length > 1 ? legend(series.map((name, i) => [name, seriesColour(i)])) : [];
  return { plot, controls: choices.length > 1 ? [choice, ...keys] : keys };
}
