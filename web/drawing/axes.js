// Axes, with their grid and labels.

import { figure, linearTicks, logTicks, scale } from "../maths/scales.js";
import { fitted, label, line } from "./plot.js";

/** @typedef {import("./plot.js").Pen} Pen */
/** @typedef {import("../maths/scales.js").Scale} Scale */
/** @typedef {{left: number, right: number, top: number, bottom: number}} Area */
/** @typedef {Area & {x: Scale, y: Scale}} Frame */
/**
 * @typedef {object} Axis
 * @property {string} title
 * @property {[number, number]} domain
 * @property {boolean} [log]
 * @property {number} [step] the least distance between ticks
 * @property {(value: number) => string} [format]
 */

/** @type {(pen: Pen, left?: number) => Area} */
export const area = ({ width, height }, left = 52) => ({
  left,
  right: width - 14,
  top: 8,
  bottom: height - 34,
});

/** @type {(pen: Pen, x: Axis, y: Axis) => Frame} */
export function axes(pen, x, y) {
  const inside = area(pen);
  return { ...inside, x: bottomAxis(pen, inside, x), y: leftAxis(pen, inside, y) };
}

/** @type {(count: number) => Axis} */
export const componentAxis = (count) => ({
  title: "component, strongest first",
  domain: count > 1 ? [1, count] : [0.5, 1.5],
  step: 1,
});

/** @type {(pen: Pen, inside: Area, axis: Axis) => Scale} */
function bottomAxis(pen, { left, right, top, bottom }, { title, domain, step, format = figure }) {
  const x = scale(domain, [left + 6, right - 6]);
  for (const tick of linearTicks(domain, (right - left) / 55, step)) {
    rule(pen, [x(tick), top], [x(tick), bottom]);
    label(pen, format(tick), [x(tick), bottom + 10]);
  }
  label(pen, title, [(left + right) / 2, bottom + 25]);
  return x;
}

/** @type {(pen: Pen, inside: Area, axis: Axis) => Scale} */
export function leftAxis(pen, { left, right, top, bottom }, axis) {
  const { title, domain, log, format = figure } = axis;
  const y = scale(domain, [bottom, top], log);
  for (const tick of (log ? logTicks : linearTicks)(domain, (bottom - top) / 30)) {
    rule(pen, [left, y(tick)], [right, y(tick)], tick === 0 ? 0.5 : undefined);
    label(pen, format(tick), [left - 5, y(tick)], "right");
  }
  pen.context.save();
  pen.context.rotate(-Math.PI / 2);
  label(pen, title, [-(top + bottom) / 2, 8]);
  pen.context.restore();
  return y;
}

/**
 * One slot for each block, from i to i + 1: its number, and under a run of them their shared name.
 * @type {(pen: Pen, inside: Area, blocks: string[]) => Scale}
 */
export function blockAxis(pen, { left, right, bottom }, blocks) {
  const x = scale([0, blocks.length], [left, right]);
  const parts = blocks.map((block) => /^(.*?)[._]?((?:\d+\.)*\d+)?$/s.exec(block) ?? []);
  const [number, name] = [labelRow(pen, bottom + 9), labelRow(pen, bottom + 26)];
  let start = 0;
  parts.forEach(([, family, digits = ""], i) => {
    number(digits, x(i + 0.5));
    if (parts[i + 1]?.[1] === family) return;
    const [from, to] = [x(start) + 2, x(i + 1) - 2];
    rule(pen, [from, bottom + 18], [to, bottom + 18], 0.5);
    const short = family.replace(/[._]?blocks?$/, "") || family;
    name(fitted(pen, short, Math.max(to - from, 50)), (from + to) / 2);
    start = i + 1;
  });
  return x;
}

/**
 * Writes labels from left to right, leaving out those that would touch the one before.
 * @type {(pen: Pen, y: number) => (words: string, middle: number) => void}
 */
function labelRow(pen, y) {
  let free = 0;
  return (words, middle) => {
    const half = pen.context.measureText(words).width / 2 + 3;
    if (middle - half < free) return;
    label(pen, words, [middle, y]);
    free = middle + half;
  };
}

/** @type {(pen: Pen, from: [number, number], to: [number, number], alpha?: number) => void} */
export function rule(pen, from, to, alpha = 0.12) {
  line(pen, [from, to], pen.colour("ink"), 1, alpha);
}
