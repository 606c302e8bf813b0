// How much of the LoRA is used: every layer's singular values.

import { axes, componentAxis } from "../drawing/axes.js";
import { element, legend, switches } from "../drawing/elements.js";
import { dot, label, line, Plot } from "../drawing/plot.js";
import { clamp, figure, least, percent, roundPercent } from "../maths/scales.js";
import { cumulativeEnergy, logDomain, longest, matching, median } from "../maths/spectra.js";

/** @typedef {import("../maths/spectra.js").Layer} Layer */
/** @typedef {import("../drawing/axes.js").Frame} Frame */

/** @type {import("../panel.js").Builder} */
export function spectra(_, { layers, say }) {
  let [shown, energy, component] = [layers, false, -1];
  /** @type {Layer | undefined} */ let hovered;
  /** @type {Layer | undefined} */ let pinned;
  const shares = new Map(layers.map((layer) => [layer, cumulativeEnergy(layer.values)]));
  /** @param {Layer} layer */
  const heights = (layer) => (energy && shares.get(layer)) || layer.values;
  /** @type {(frame: Frame, values: number[]) => [number, number][]} */
  const spots = ({ x, y }, values) => values.map((value, i) => [x(i + 1), y(value)]);

  const plot = new Plot(
    (pen) => {
      const lines = shown.map(heights);
      const frame = axes(
        pen,
        componentAxis(longest(lines)),
        energy
          ? { title: "energy so far", domain: [0, 1], format: roundPercent }
          : { title: "singular value", domain: logDomain(lines), log: true },
      );
      // Lines of one screen pixel are drawn several times faster than wider ones.
      const width = shown.length > 200 ? 1 / pen.context.getTransform().a : 1;
      const alpha = clamp(4 / width / Math.sqrt(shown.length), 0.1, 0.9);
      const [kept, removed] = [pen.colour("series-0"), pen.colour("series-1")];
      for (const layer of shown) {
        const path = spots(frame, heights(layer));
        const end = layer.kept ?? path.length;
        if (end) line(pen, path.slice(0, end), kept, width, alpha);
        if (end < path.length) line(pen, path.slice(Math.max(0, end - 1)), removed, width, alpha);
      }
      line(pen, spots(frame, median(lines)), pen.colour("ink"), 2.5);
      if (!shown.length) label(pen, "No layer matches the filter.", [pen.width / 2, 40]);
      return frame;
    },
    (pen, frame) => {
      const layer = hovered ?? pinned;
      say(layer ? describe(layer) : `${shown.length} layer${shown.length === 1 ? "" : "s"}. Point at a line to name it.`);
      if (!layer) return;
      const path = spots(frame, heights(layer));
      line(pen, path, pen.colour("paper"), 5);
      line(pen, path, pen.colour("series-3"), 2.5);
      if (hovered) dot(pen, path[component], pen.colour("series-3"));
    },
  );

  /** @param {Layer} layer */
  function describe(layer) {
    const figures = [
      `rank ${layer.rank}${layer.kept === undefined ? "" : ` → ${layer.kept}`}`,
      `effective ${layer.effective_rank.toFixed(1)}`,
      `95% in ${layer.rank_95}`,
      `norm ${figure(layer.norm)}`,
    ];
    if (hovered) {
      const value = (energy ? percent : figure)(heights(layer)[component]);
      figures.push(`component ${component + 1}: ${value}`);
    }
    return `${layer.name}\n${layer.shape.join("×")} · ${figures.join(" · ")}`;
  }

  plot.onHover((spot) => {
    const { x, y } = /** @type {Frame} */ (plot.frame);
    component = spot ? clamp(Math.round(x.invert(spot[0])), 1, longest(shown.map(heights))) - 1 : -1;
    hovered = spot && least(shown, (layer) => Math.abs(y(heights(layer)[component]) - spot[1]));
  });
  plot.element.onclick = () => (pinned = hovered === pinned ? undefined : hovered);

  const filter = element("input", { type: "search", placeholder: "Filter by name, key or block" });
  filter.ariaLabel = filter.placeholder;
  filter.oninput = () => {
    [shown, pinned, hovered] = [matching(layers, filter.value), undefined, undefined];
    plot.draw();
  };
  const measure = switches(["Values", "Energy"], (index) => {
    energy = index === 1;
    plot.draw();
  });
  /** @type {[string, string][]} */
  const keys = layers.some((layer) => layer.kept !== undefined)
    ? [["kept", "series-0"], ["removed", "series-1"]]
    : [["layers", "series-0"]];

  return {
    plot,
    controls: [filter, measure, ...legend([...keys, ["median", "ink"]])],
    showLayer(layer) {
      [filter.value, shown, pinned, hovered] = ["", layers, layer, undefined];
      plot.draw();
    },
  };
}
