// The spectra of several LoRAs: each one's median layer, in the band of its middle half.

import { axes, componentAxis, rule } from "../drawing/axes.js";
import { legend, seriesColour } from "../drawing/elements.js";
import { line, Plot } from "../drawing/plot.js";
import { clamp, figure } from "../maths/scales.js";
import { logDomain, longest } from "../maths/spectra.js";

/** @typedef {{name: string, low: number[], median: number[], high: number[]}} Band */

/** @type {import("../panel.js").Builder<{bands: Band[]}>} */
export function overlay({ bands }, { say }) {
  const count = longest(bands.map((band) => band.median));
  let component = 0;

  const plot = new Plot(
    (pen) => {
      const domain = logDomain(bands.flatMap((band) => [band.low, band.high]));
      const frame = axes(pen, componentAxis(count), { title: "singular value", domain, log: true });
      /** @type {(values: number[]) => [number, number][]} */
      const spots = (values) => values.map((value, i) => [frame.x(i + 1), frame.y(value)]);
      bands.forEach(({ low, high }, index) => {
        const { context } = pen;
        Object.assign(context, { fillStyle: pen.colour(seriesColour(index)), globalAlpha: 0.16 });
        context.beginPath();
        for (const spot of [...spots(high), ...spots(low).reverse()]) context.lineTo(...spot);
        context.fill();
      });
      bands.forEach(({ median }, index) => {
        // Dashes tell the lines apart without colour, and show one that lies on another.
        pen.context.setLineDash(index ? [12 / index, 4] : []);
        line(pen, spots(median), pen.colour(seriesColour(index)), 2.5);
      });
      return frame;
    },
    (pen, { x, top, bottom }) => {
      if (!component) return say("Lines are medians over the layers; bands hold the middle half.");
      rule(pen, [x(component), top], [x(component), bottom], 0.6);
      const values = bands.map(({ name, median }) => `${name} ${figure(median[component - 1] ?? 0)}`);
      say(`Component ${component}\n${values.join(" · ")}`);
    },
  );
  plot.onHover((spot) => {
    component = spot && plot.frame ? clamp(Math.round(plot.frame.x.invert(spot[0])), 1, count) : 0;
  });
  return { plot, controls: legend(bands.map(({ name }, index) => [name, seriesColour(index)])) };
}
