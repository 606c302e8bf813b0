// Where the LoRA acts: blocks against kinds of layer.

import { area, blockAxis } from "../drawing/axes.js";
import { box, switches } from "../drawing/elements.js";
import { fitted, label, Plot } from "../drawing/plot.js";
import { clamp, figure, least, percent, scale } from "../maths/scales.js";

/** @typedef {import("../maths/spectra.js").Layer} Layer */
/** @typedef {{column: number, row: number, layers: Layer[]}} Cell */

// Stops of viridis, which keeps its order under colour blindness and in grey.
const RAMP = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];

/** @type {Record<string, (cell: Cell) => number>} */
const MEASURES = {
  Effect: ({ layers }) => Math.sqrt(layers.reduce((sum, layer) => sum + (layer.effect_share ?? 0), 0)),
  Norm: ({ layers }) => Math.hypot(...layers.map((layer) => layer.norm)),
  "Effective rank": ({ layers }) => layers.reduce((sum, layer) => sum + layer.effective_rank, 0) / layers.length,
};

/** @param {number} share */
function shade(share) {
  const place = share * (RAMP.length - 1);
  const stop = Math.min(Math.floor(place), RAMP.length - 2);
  return `color-mix(in srgb, ${RAMP[stop]}, ${RAMP[stop + 1]} ${(100 * (place - stop)).toFixed()}%)`;
}

/** @type {import("../panel.js").Builder<{blocks: string[]}>} */
export function map({ blocks }, { layers, say, showLayer }) {
  const kinds = [...new Set(layers.map((layer) => layer.kind))];
  /** @type {Map<string, Cell>} */
  const cells = new Map();
  for (const layer of layers) {
    const [column, row] = [blocks.indexOf(layer.block), kinds.indexOf(layer.kind)];
    const cell = cells.get(`${column} ${row}`) ?? { column, row, layers: [] };
    cells.set(`${column} ${row}`, cell);
    cell.layers.push(layer);
  }
  const calibrated = layers.some((layer) => "effect_share" in layer);
  const measures = Object.keys(MEASURES).slice(calibrated ? 0 : 1);
  let measure = MEASURES[measures[0]];
  /** @type {Cell | undefined} */ let hovered;
  const [ramp, highest] = [box("ramp"), box("end")];
  ramp.style.background = `linear-gradient(to right, ${RAMP})`;

  /** @type {(frame: import("../drawing/axes.js").Frame, cell: Cell) => [number, number, number, number]} */
  const bounds = ({ x, y }, { column, row }) => {
    const [width, height] = [x(1) - x(0), y(1) - y(0)];
    const gap = Math.min(width, height) > 4 ? 1 : 0;
    return [x(column), y(row), width - gap, height - gap];
  };

  const plot = new Plot(
    (pen) => {
      const widest = Math.max(...kinds.map((kind) => pen.context.measureText(kind).width));
      const inside = area(pen, Math.min(widest, pen.width * 0.3) + 10);
      const y = scale([0, kinds.length], [inside.top, inside.bottom]);
      const frame = { ...inside, x: blockAxis(pen, inside, blocks), y };
      const most = Math.max(...[...cells.values()].map(measure));
      highest.textContent = figure(most);
      for (const cell of cells.values()) {
        pen.context.fillStyle = shade(measure(cell) / most || 0);
        pen.context.fillRect(...bounds(frame, cell));
      }
      const size = clamp(y(1) - y(0), 8, 11);
      const stride = Math.ceil(size / (y(1) - y(0)));
      pen.context.font = pen.context.font.replace("11px", `${size}px`);
      kinds.forEach((kind, row) => {
        if (row % stride) return;
        label(pen, fitted(pen, kind, inside.left - 9), [inside.left - 5, y(row + 0.5)], "right");
      });
      return frame;
    },
    (pen, frame) => {
      say(hovered ? describe(hovered) : "Brighter is more. Click a cell to see its spectrum.");
      Object.assign(pen.context, { strokeStyle: pen.colour("ink"), lineWidth: 2 });
      if (hovered) pen.context.strokeRect(...bounds(frame, hovered));
    },
  );

  /** @param {Cell} cell */
  function describe(cell) {
    const [[first, ...rest], [effect, norm, rank]] = [cell.layers, Object.values(MEASURES).map((of) => of(cell))];
    const name = rest.length ? `${first.block}, ${rest.length + 1} × ${first.kind}` : first.name;
    const share = calibrated ? `${percent(effect ** 2)} of the effect · ` : "";
    return `${name}\n${share}norm ${figure(norm)} · effective rank ${rank.toFixed(1)}`;
  }

  plot.onHover((spot) => {
    const { x, y } = /** @type {import("../drawing/axes.js").Frame} */ (plot.frame);
    hovered = spot && cells.get(`${Math.floor(x.invert(spot[0]))} ${Math.floor(y.invert(spot[1]))}`);
  });
  plot.element.onclick = () => {
    const strongest = least(hovered?.layers ?? [], (layer) => -layer.norm);
    if (strongest) showLayer(strongest);
  };
  const choice = switches(measures, (index) => {
    measure = MEASURES[measures[index]];
    plot.draw();
  });
  return { plot, controls: [choice, box("scale", "0", ramp, highest)] };
}
