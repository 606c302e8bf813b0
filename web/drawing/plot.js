// A drawing surface: one canvas for the picture, and one above it for what follows the pointer.

import { box, element } from "./elements.js";

/**
 * @typedef {object} Pen
 * @property {CanvasRenderingContext2D} context in CSS pixels
 * @property {number} width
 * @property {number} height
 * @property {(name: string) => string} colour one of panel.css
 */
/** @typedef {[number, number]} Spot */

export class Plot {
  /** @type {import("./axes.js").Frame | undefined} where the picture put its axes */
  frame;
  #canvases = [element("canvas"), element("canvas")];
  #painters;
  #drawn = "";
  element = Object.assign(box("plot", ...this.#canvases), { plot: this });

  /**
   * @param {(pen: Pen) => import("./axes.js").Frame} picture
   * @param {(pen: Pen, frame: import("./axes.js").Frame) => void} marks
   */
  constructor(picture, marks = () => {}) {
    this.#painters = { picture, marks };
  }

  /** Draws again if the size, the zoom, the screen or the theme has changed. */
  refresh() {
    if (this.#look() !== this.#drawn) this.draw();
  }

  draw() {
    this.#drawn = this.#look();
    if (!this.element.clientWidth) return;
    this.frame = this.#painters.picture(this.#pen(0));
    this.drawMarks();
  }

  drawMarks() {
    if (this.frame) this.#painters.marks(this.#pen(1), this.frame);
  }

  /**
   * Where a pointer is, in the plot's own pixels, however the graph is zoomed.
   * @type {(event: MouseEvent) => Spot}
   */
  locate({ clientX, clientY }) {
    const { left, top, width } = this.element.getBoundingClientRect();
    const zoom = width / this.element.clientWidth;
    return [(clientX - left) / zoom, (clientY - top) / zoom];
  }

  /**
   * Calls `point` as the pointer moves or a finger taps, and with nothing when a mouse leaves; then
   * draws the marks.
   * @param {(spot?: Spot) => void} point
   */
  onHover(point) {
    const { element } = this;
    element.onpointerdown = element.onpointermove = element.onpointerleave = (event) => {
      const left = event.type === "pointerleave";
      if (left && event.pointerType === "touch") return; // what was tapped stays named
      if (this.frame) point(left ? undefined : this.locate(event));
      this.drawMarks();
    };
  }

  #density() {
    const zoom = this.element.getBoundingClientRect().width / this.element.clientWidth || 1;
    return Math.min(4, Math.ceil(2 * devicePixelRatio * Math.max(1, zoom - 0.01)) / 2);
  }

  #look() {
    const { clientWidth, clientHeight } = this.element;
    return [clientWidth, clientHeight, this.#density(), getComputedStyle(this.element).color].join();
  }

  /** @type {(layer: number) => Pen} */
  #pen(layer) {
    const { clientWidth: width, clientHeight: height } = this.element;
    const [canvas, density] = [this.#canvases[layer], this.#density()];
    const size = { width: Math.round(width * density), height: Math.round(height * density) };
    if (canvas.width !== size.width || canvas.height !== size.height) Object.assign(canvas, size);
    const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    context.reset();
    context.scale(density, density);
    const style = getComputedStyle(this.element);
    Object.assign(context, { font: `11px ${style.fontFamily}`, lineJoin: "round" });
    const colour = (/** @type {string} */ name) => style.getPropertyValue(`--spectra-${name}`);
    return { context, width, height, colour };
  }
}

/** @type {(pen: Pen, spots: Spot[], colour: string, width?: number, alpha?: number) => void} */
export function line({ context }, spots, colour, width = 1, alpha = 1) {
  Object.assign(context, { strokeStyle: colour, lineWidth: width, globalAlpha: alpha });
  context.beginPath();
  if (spots.length === 1) spots = [-6, 6].map((dx) => [spots[0][0] + dx, spots[0][1]]);
  for (const [x, y] of spots) context.lineTo(x, y);
  context.stroke();
  context.globalAlpha = 1;
}

/** @type {(pen: Pen, spot: Spot, colour: string, radius?: number) => void} */
export function dot(pen, [x, y], colour, radius = 4) {
  const { context } = pen;
  Object.assign(context, { fillStyle: colour, strokeStyle: pen.colour("paper"), lineWidth: 1.5 });
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.fill();
  context.stroke();
}

/** @type {(pen: Pen, words: string, spot: Spot, align?: CanvasTextAlign, alpha?: number) => void} */
export function label({ context, colour }, words, [x, y], align = "center", alpha = 0.8) {
  Object.assign(context, { fillStyle: colour("ink"), textAlign: align, textBaseline: "middle" });
  context.globalAlpha = alpha;
  context.fillText(words, x, y);
  context.globalAlpha = 1;
}

/**
 * The end of `words`, as much as fits: names differ at their ends.
 * @type {(pen: Pen, words: string, room: number) => string}
 */
export function fitted({ context }, words, room) {
  let text = words;
  for (let n = Math.min(words.length - 1, 80); n >= 0; n--) {
    if (context.measureText(text).width <= room) return text;
    text = `…${words.slice(words.length - n)}`;
  }
  return "";
}
