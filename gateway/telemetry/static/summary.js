// The top of the page: which model is shown, who is serving it and why, and four figures.

import { swatch, tint } from "./colours.js";
import { byId, h, render } from "./dom.js";
import { count, duration, rate, sentence, sum } from "./format.js";

const COMING_UP = new Set(["preparing", "starting", "waking"]);
// Reasons that hold for all of a model's requests, unlike a pin or a cached conversation.
const OF_THE_MODEL = new Set(["fastest", "only", "loaded", "fallback"]);
const IDLE_SECONDS = 10;

export const linkTo = (model) => `#${encodeURIComponent(model.name)}`;

const runningOf = (model) => sum(model.variants.map((variant) => variant.running));

function servingOf(model) {
  const ready = model.variants.filter((variant) => variant.state === "ready");
  return ready.find((v) => v.chosen) ?? ready.find((v) => v.running) ?? ready[0];
}

export function showModels(models, shown) {
  byId("models").hidden = models.length < 2;
  render(byId("models"), models.map((model) => {
    const style = tint(model, servingOf(model)?.name);
    const load = runningOf(model) + model.queued;
    const link = { href: linkTo(model), "aria-current": model === shown };
    return h("a", link, swatch(style), model.name, load > 0 && h("b", {}, load));
  }));
}

export function showSummary(model, timeline) {
  const [headline, reason] = whoServes(model, timeline);
  const waits = timeline.requests.flatMap((request) => request.first_token_seconds ?? []);
  const medianWait = waits.sort((a, b) => a - b)[Math.floor(waits.length / 2)];
  const figures = [
    ["Running", count(runningOf(model))],
    ["Queued", count(model.queued)],
    ["Tokens/s", rate(sum([...timeline.points.at(-1).output.values()]))],
    ["First token", waits.length ? duration(medianWait) : "–", "The median of recent requests"],
  ];
  render(
    byId("summary"),
    h("div", {},
      h("p", { class: "headline" }, model.name, " ", headline),
      h("p", { class: "quiet" }, reason),
    ),
    h("dl", {}, figures.map(([name, figure, title]) =>
      h("div", { title }, h("dt", {}, name), h("dd", {}, figure)),
    )),
  );
}

function whoServes(model, timeline) {
  const plain = (text) => h("span", { class: "quiet" }, text);
  const named = ({ name }) => h("span", { class: "gear", style: tint(model, name) }, name);
  if (!model.variants.length) return [plain("is being read"), "Looking at its weights."];

  const serving = servingOf(model);
  if (serving) {
    const last = timeline.requests.findLast(
      ({ variant, reason }) => variant === serving.name && OF_THE_MODEL.has(reason?.why),
    );
    const isIdle = !runningOf(model) && !(last?.time > timeline.points.at(-1).time - IDLE_SECONDS);
    const why = isIdle ? "waiting for requests" : last?.reason.text ?? serving.detail;
    return [[plain("is on "), named(serving)], sentence(why || "answering")];
  }
  const coming = model.variants.find((variant) => COMING_UP.has(variant.state));
  if (coming) return [[plain("is starting on "), named(coming)], sentence(coming.detail)];
  if (model.variants.every(({ state }) => state === "failed" || state === "unavailable")) {
    return [h("span", { class: "bad" }, "cannot be served"), "Each variant says why, below."];
  }
  return [plain("is not loaded"), "The next request starts it."];
}
