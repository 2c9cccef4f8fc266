// Load and output over time, stacked by variant. Pointing at either chart reads both off.

import { Frame, legend } from "./chart.js";
import { NEUTRAL, distinctVariants, tint } from "./colours.js";
import { h } from "./dom.js";
import { clock, count, rate, sum } from "./format.js";
import { KEPT_SECONDS } from "./timeline.js";

// The shortest that holds all recent activity is used. Each is [seconds, seconds between ticks].
const WINDOWS = [[60, 15], [120, 30], [KEPT_SECONDS, 60]];

let pointerX = null;

/** The charts of load and of output. */
export function trendCharts(model, timeline) {
  const all = timeline.points;
  const now = all.at(-1).time;
  const firstBusy = all.find((point) => point.queued || sum([...point.running.values()]));
  const busySeconds = now - (firstBusy?.time ?? now);
  const [seconds, tick] = WINDOWS.find(([length]) => length > busySeconds) ?? WINDOWS.at(-1);
  const points = all.filter((point) => point.time >= now - seconds);
  const ticks = [[now, "now"]];
  for (let ago = tick; ago <= seconds; ago += tick) {
    ticks.push([now - ago, ago % 60 ? `−${ago}s` : `−${ago / 60}m`]);
  }

  const layers = (field) =>
    distinctVariants(model).map(({ name }) => ({
      name,
      style: tint(model, name),
      read: (point) => point[field].get(name) ?? 0,
    }));
  const queue = { name: "queued", style: NEUTRAL, read: (point) => point.queued };
  const view = { points, ticks, from: now - seconds, to: now };
  const chart = (id, description, layers, format) =>
    h("div", { id, class: "chart", onpointermove: track, onpointerleave: track },
      (container) => stack(container, description, layers, format, view),
    );
  return [
    chart("load", "Requests over time", [...layers("running"), queue], count),
    chart("output", "Tokens a second over time", layers("output"), rate),
  ];
}

function track({ type, clientX, currentTarget }) {
  pointerX = type === "pointermove" ? clientX - currentTarget.getBoundingClientRect().left : null;
}

function stack(container, description, layers, format, { points, ticks, from, to }) {
  const height = (point, depth) => sum(layers.slice(0, depth).map((layer) => layer.read(point)));
  const peak = Math.max(...points.map((point) => height(point, layers.length)));
  const frame = new Frame(container, { from, to, peak });

  const areas = layers.map(({ name, style, read }, depth) =>
    h("g", { style, "data-series": name }, activeRuns(points, read).map((run) => {
      const edge = (level) => run.map((point) => [point.time, height(point, level)]);
      const outline = [...edge(depth + 1), ...edge(depth).reverse()];
      return [
        h("path", { class: "area", d: `${frame.path(outline)}Z` }),
        h("path", { class: "line", d: frame.path(edge(depth + 1)) }),
      ];
    })),
  );

  const pointed = pointerX !== null && points.find(({ time }) => time >= frame.valueAt(pointerX));
  const shown = pointed || points.at(-1);
  const items = layers.map((layer) => ({ ...layer, figure: format(layer.read(shown)) }));
  return [
    frame.draw(description, ticks, areas, pointed ? frame.rule(pointed.time) : null),
    legend(pointed ? [...items, { name: `at ${clock(pointed.time)}` }] : items),
  ];
}

/** The stretches where a layer is above zero. Elsewhere its line would hide the layer below. */
function activeRuns(points, read) {
  const runs = [[]];
  points.forEach((point, i) => {
    const isActive = [points[i - 1], point, points[i + 1]].some((near) => near && read(near) > 0);
    if (isActive) runs.at(-1).push(point);
    else if (runs.at(-1).length) runs.push([]);
  });
  return runs.filter((run) => run.length);
}
