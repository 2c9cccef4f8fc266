// Each variant's speed by load, and where the lead passes from one to another.
// Along the x axis a position is the base-2 logarithm of the load.

import { Frame, legend } from "./chart.js";
import { distinctVariants, tint } from "./colours.js";
import { runningOf } from "./conditions.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { empty } from "./widgets.js";

const STEPS_PER_DOUBLING = 32;

export const curvesChart = (model) =>
  h("div", { id: "curves", class: "chart" }, (container) => draw(container, model));

function draw(container, model) {
  const curves = distinctVariants(model)
    .filter((variant) => variant.state !== "unavailable" && Object.keys(variant.speed).length)
    .map((variant) => ({
      ...variant,
      style: tint(model, variant.name),
      points: Object.entries(variant.speed).map(([load, speed]) => [Math.log2(load), speed]),
    }));
  if (!curves.length) return empty("Speeds appear once a variant has answered.");

  const all = curves.flatMap((curve) => curve.points);
  const to = Math.max(2, Math.ceil(Math.max(...all.map(([at]) => at))));
  const frame = new Frame(container, { from: 0, to, peak: Math.max(...all.map(([, y]) => y)) });
  const ticks = Array.from({ length: to + 1 }, (_, at) => [at, 2 ** at]);
  const lines = curves.map((curve) => {
    const d = frame.path([[0, speedAt(curve, 0)], ...curve.points, [to, speedAt(curve, to)]]);
    return h("path", { class: curve.samples ? "curve" : "curve assumed", style: curve.style, d });
  });
  const crossings = crossovers(curves.filter((curve) => curve.role === "auto"), to);
  const rings = crossings.map(({ at, winner }) =>
    h("circle", { class: "crossover", cx: frame.x(at), cy: frame.y(speedAt(winner, at)), r: 4.5 }),
  );
  const load = model.queued + runningOf(model);
  const loadAt = Math.min(Math.log2(load), to);
  const now = load > 0 && [
    frame.rule(loadAt),
    h("text", { class: "now", x: frame.x(loadAt), y: 5 }, "now"),
  ];

  return [
    frame.draw("Tokens a second by requests at once", ticks, now, lines, rings),
    legend(curves.map(({ name, style, samples }) => ({
      style,
      name: `${name} (${samples ? plural(samples, "answer") : "assumed"})`,
    }))),
    crossings.length > 0 && h("p", { class: "caption" }, `${crossings.map(explain).join("; ")}.`),
  ];
}

const explain = ({ at, loser, winner }) =>
  `${winner.name} overtakes ${loser.name} at ${Math.ceil(2 ** at)} requests at once`;

/** Straight between its points, and level beyond them: further requests only wait. */
function speedAt({ points }, at) {
  const right = points.findIndex(([x]) => x >= at);
  if (right <= 0) return points.at(right)[1];
  const [[x0, y0], [x1, y1]] = [points[right - 1], points[right]];
  return y0 + ((y1 - y0) * (at - x0)) / (x1 - x0);
}

function crossovers(curves, to) {
  const found = [];
  const fastest = (at, holder) =>
    curves.reduce((best, curve) => (speedAt(curve, at) > speedAt(best, at) ? curve : best), holder);
  let leader = fastest(0, curves[0]);
  for (let at = 0; at <= to; at += 1 / STEPS_PER_DOUBLING) {
    const winner = fastest(at, leader);
    if (winner !== leader) found.push({ at, loser: leader, winner });
    leader = winner;
  }
  return found;
}
