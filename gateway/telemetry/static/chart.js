// What the charts share: a frame with scales and axes, and a legend.

import { swatch } from "./colours.js";
import { h } from "./dom.js";
import { compact } from "./format.js";

const HEIGHT = 168;
const MARGIN = { top: 10, right: 12, bottom: 22, left: 34 };

export class Frame {
  /** `from` and `to` bound the x axis; the y axis runs from 0 to a round number above `peak`. */
  constructor(container, { from, to, peak }) {
    this.width = container.clientWidth;
    this.span = { from, to };
    this.step = roundStep(peak);
    this.ceiling = Math.max(2, Math.ceil(peak / this.step)) * this.step;
  }

  get #plotWidth() {
    return this.width - MARGIN.left - MARGIN.right;
  }

  x(value) {
    const { from, to } = this.span;
    return MARGIN.left + (this.#plotWidth * (value - from)) / (to - from);
  }

  y(value) {
    return MARGIN.top + (HEIGHT - MARGIN.top - MARGIN.bottom) * (1 - value / this.ceiling);
  }

  valueAt(x) {
    const { from, to } = this.span;
    return from + ((x - MARGIN.left) / this.#plotWidth) * (to - from);
  }

  /** An SVG path through `[x, y]` values. */
  path(points) {
    const corners = points.map(([x, y]) => `${this.x(x).toFixed(1)},${this.y(y).toFixed(1)}`);
    return `M${corners.join("L")}`;
  }

  rule(value) {
    const x = this.x(value);
    return h("line", { class: "rule", x1: x, x2: x, y1: this.y(this.ceiling), y2: this.y(0) });
  }

  /** The whole picture. `ticks` are `[value, label]` along the x axis. */
  draw(description, ticks, ...marks) {
    const levels = Array.from({ length: this.ceiling / this.step + 1 }, (_, i) => i * this.step);
    const grid = levels.map((level) => [
      h("path", { class: "grid", d: this.path([[this.span.from, level], [this.span.to, level]]) }),
      h("text", { class: "level", x: MARGIN.left - 8, y: this.y(level) }, compact(level)),
    ]);
    const labels = ticks.map(([at, label]) => h("text", { x: this.x(at), y: HEIGHT - 4 }, label));
    const picture = { width: this.width, height: HEIGHT, role: "img", "aria-label": description };
    return h("svg", picture, h("g", {}, grid, labels), marks);
  }
}

/** 1, 2 or 5 times a power of ten, such that at most five steps pass `peak`. */
function roundStep(peak) {
  const least = Math.max(1, peak / 5);
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((multiple) => power * multiple >= least);
}

export const legend = (items) =>
  h("ul", { class: "legend" }, items.map(({ style, name, figure }) =>
    h("li", {}, style && swatch(style), name, figure && h("b", {}, figure)),
  ));
