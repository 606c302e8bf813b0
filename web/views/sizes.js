// How small the LoRA can get: file size against error, with a line to drag.

import { axes, rule } from "../drawing/axes.js";
import { legend } from "../drawing/elements.js";
import { dot, label, line, Plot } from "../drawing/plot.js";
import { limitAt, pointAt } from "../maths/limits.js";
import { figure, least, megabytes, percent, roundPercent } from "../maths/scales.js";

/** @typedef {import("../maths/limits.js").Point} Point */
/** @typedef {import("../maths/limits.js").Limit} Limit */
/** @typedef {import("../drawing/axes.js").Frame} Frame */
/**
 * `chosen` is the point that the limit `ran` gave, or a suggestion. The curves count on the
 * `rounding` of that run, so where it shows they are estimates.
 * @typedef {import("../maths/limits.js").Curves & {bytes: number, chosen: Point, ran?: Limit, rounding?: number}} Sizes
 */

/** @type {import("../panel.js").Builder<Sizes>} */
export function sizes(view, { say, inputs }) {
  const { size_curve, rank_curve: uniform, chosen, ran } = view;
  /** @type {Limit | undefined} */ let explored; // the limit, where there is no node to hold it
  const held = () => ran && inputs?.read(...Object.keys(ran));
  /** @type {(now: Limit) => boolean} */
  const hasRun = (now) => Object.entries(ran ?? {}).every(([name, x]) => Object(now)[name] === x);
  /** @type {(point: Point) => number} the effect error, if the LoRA is calibrated */
  const height = (point) => point.effect_error ?? point.error;
  /** @type {(frame: Frame, point: Point) => [number, number]} */
  const spot = ({ x, y }, point) => [x(point.bytes / 1e6), y(height(point))];

  function current() {
    const now = held();
    if (now ? hasRun(now) : !explored) return { point: chosen, exact: true };
    if (!now) return explored && pointAt(view, explored);
    // Sizes were counted in the dtype of the last run.
    const found = now.dtype === ran?.dtype ? pointAt(view, now) : undefined;
    return found && { ...found, exact: found.exact && (view.rounding ?? 0) < 0.005 };
  }

  const plot = new Plot(
    (pen) => {
      const points = [...size_curve, ...uniform, chosen];
      const widest = Math.max(...points.map((point) => point.bytes));
      const highest = Math.max(0.01, ...points.map(height));
      const frame = axes(
        pen,
        { title: "file size, MB at most", domain: [0, widest / 1e6] },
        { title: "effect_error" in chosen ? "effect error" : "error", domain: [0, highest * 1.04], format: roundPercent },
      );
      const ranks = uniform.map((point) => spot(frame, point));
      line(pen, ranks, pen.colour("series-1"), 1.5);
      if (ranks.length <= 32) ranks.forEach((at) => dot(pen, at, pen.colour("series-1"), 3.5));
      line(pen, size_curve.map((point) => spot(frame, point)), pen.colour("series-0"), 2.5);
      return frame;
    },
    (pen, frame) => {
      const found = current();
      if (!found) return say("Run to see what these settings give, or drag on the curve.");
      const { point, exact } = found;
      const [x, y] = spot(frame, point);
      const figures = `${megabytes(point.bytes)}, ${percent(height(point))} ${"effect_error" in point ? "effect error" : "error"}`;
      rule(pen, [x, frame.top], [x, frame.bottom], 0.9);
      rule(pen, [frame.left, y], [x, y], 0.35);
      dot(pen, [x, y], pen.colour("ink"), 7);
      const side = x > (frame.left + frame.right) / 2 ? -1 : 1;
      pen.context.font = `bold ${pen.context.font.replace("11px", "13px")}`;
      const text = `${exact ? "" : "≈ "}${figures}`;
      label(pen, text, [x + 12 * side, frame.top + 10], side > 0 ? "left" : "right", 1);
      const share = `${figure((100 * point.bytes) / view.bytes)}% of the size`;
      say(`${text}, ${share}.\n${advice()}`);
    },
  );

  function advice() {
    const now = held();
    if (!now) return `Drag the line to read off another size.${ran && inputs ? " A link sets the limit." : ""}`;
    return hasRun(now) ? "Drag the line to choose the size." : "Run to make this size.";
  }

  /** @param {PointerEvent} event */
  function drag(event) {
    if (!plot.frame || !plot.element.hasPointerCapture(event.pointerId)) return;
    const bytes = plot.frame.x.invert(plot.locate(event)[0]) * 1e6;
    const curve = held()?.limit === "rank" ? uniform : size_curve;
    explored = limitAt(least(curve, (point) => Math.abs(point.bytes - bytes)) ?? chosen);
    if (held()) inputs?.write(explored);
    plot.drawMarks();
  }

  plot.element.classList.add("spectra-draggable");
  plot.element.onpointermove = drag;
  plot.element.onpointerdown = (event) => {
    if (event.button) return;
    event.stopPropagation(); // or the node would move
    plot.element.setPointerCapture(event.pointerId);
    drag(event);
  };
  return {
    plot,
    controls: legend([
      ["best rank for each layer", "series-0"],
      ["one rank for all", "series-1"],
    ]),
  };
}
