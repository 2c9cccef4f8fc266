// One model: who is serving it and why, its replicas, and its last few minutes.

import { actionError, loadButton, showLog } from "./actions.js";
import { swatch, tint } from "./colours.js";
import {
  isComingUp, modelCondition, replicaCondition, replicaName, runningOf, servingOf, totalBytes,
  troubleOf,
} from "./conditions.js";
import { curvesChart } from "./curves.js";
import { deviceGauges } from "./devices.js";
import { h } from "./dom.js";
import { live, timelineOf } from "./feed.js";
import { bytes, count, duration, facts, rate, sentence, sum } from "./format.js";
import { libraryNews, pullButton, removeButton } from "./library.js";
import { linkTo } from "./routes.js";
import { trendCharts } from "./trends.js";
import { bar, card, empty, figures, message, stateLabel, table, tableRow } from "./widgets.js";

// Reasons that hold for all of a model's requests, unlike a pin or a cached conversation.
const OF_THE_MODEL = new Set(["fastest", "only", "loaded", "fallback"]);
const IDLE_SECONDS = 10;
const COLUMNS = { name: "Variant", condition: "State", load: "Load", actions: "Actions" };

export function modelView(name) {
  const model = live.models.get(name);
  const back = h("a", { href: linkTo("models") }, "All models");
  if (!model) return h("section", { class: "card" }, empty(`There is no model ${name}. `, back));
  const timeline = timelineOf(name);
  const [load, output] = trendCharts(model, timeline);
  const isOnly = live.models.size === 1;
  return [
    h("div", { class: "heading" },
      h("p", { class: "quiet" }, !isOnly && [back, " / "], description(model)),
      removeButton(model),
      isOnly && pullButton(),
      model.task === "chat" &&
        h("a", { class: "button primary", href: linkTo("playground", name) }, "Chat"),
    ),
    isOnly && libraryNews(),
    summary(model, timeline),
    card("list wide", "Variants", "",
      actionError(name),
      table({ id: "variants", "aria-label": "Variants" }, COLUMNS,
        model.variants.map((variant) => row(model, variant)),
      ),
    ),
    card("narrow", "Memory", "", deviceGauges(live.status.devices, [...live.models.values()])),
    card("third", "Load", "requests", load),
    card("third", "Output", "tokens/s", output),
    card("third", "Speed by load", "tokens/s by requests at once", curvesChart(model)),
    card("", "Decisions", "", live.decisions.list(live.models, name)),
  ];
}

const description = ({ task, context, features, aliases, presets, details }) =>
  facts(
    `${sentence(task)} model`,
    context && `${count(context)} context`,
    ...["tools", "vision"].filter((feature) => features.includes(feature)),
    details?.size_bytes && `${bytes(details.size_bytes)} of weights`,
    aliases.length + presets.length && `also ${[...aliases, ...presets].join(", ")}`,
  );

/** The waiting that routing has spared these models' users, if the scheduler has an estimate. */
export function savedFigure(models) {
  const estimated = models.filter((model) => typeof model.saved_seconds === "number");
  if (!estimated.length) return null;
  const seconds = sum(estimated.map((model) => model.saved_seconds));
  const rival = models.length === 1 ? `${models[0].best_single} alone` : "the best single engine";
  return {
    name: seconds < 0 ? "Waiting added" : "Waiting saved",
    value: `≈ ${duration(Math.abs(seconds))}`,
    note: `Estimate, against ${rival}`,
  };
}

function summary(model, timeline) {
  const [headline, reason] = whoServes(model, timeline);
  const waits = timeline.requests.flatMap((request) => request.first_token_seconds ?? []);
  const medianWait = waits.sort((a, b) => a - b)[Math.floor(waits.length / 2)];
  return h("section", { id: "summary", class: "card" },
    h("div", {},
      h("h1", { class: "headline" }, model.name, " ", headline),
      h("p", { class: "quiet" }, reason),
    ),
    figures(
      { name: "Running", value: count(runningOf(model)) },
      { name: "Queued", value: count(model.queued) },
      { name: "Tokens/s", value: rate(timeline.output) },
      { name: "First token", value: waits.length ? duration(medianWait) : "–", note: "Median" },
      savedFigure([model]),
    ),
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
    const isIdle = !runningOf(model) && !(last?.time > live.time - IDLE_SECONDS);
    const why = isIdle ? "waiting for requests" : last?.reason.text ?? serving.detail;
    return [[plain("is on "), named(serving)], sentence(why || "answering")];
  }
  const coming = model.variants.find(isComingUp);
  if (coming) return [[plain("is starting on "), named(coming)], sentence(detailOf(coming))];
  if (modelCondition(model).isBroken) {
    return [h("span", { class: "bad" }, "cannot be served"), "Each variant says why, below."];
  }
  return [plain("is not loaded"), "The next request starts it."];
}

const detailOf = ({ state, wanted, detail }) =>
  wanted && state === "stopped" ? "waiting for memory" : detail;

function row(model, variant) {
  const { name, state, chosen, running, slots, signals } = variant;
  const title = replicaName(model, variant);
  const memoryBytes = totalBytes(variant.memory_bytes) || totalBytes(variant.footprint_bytes);
  const kv = signals?.kv_usage;
  const cells = {
    name: [
      h("b", {}, swatch(), title),
      h("p", { class: "quiet small" }, facts(
        variant.engine,
        variant.role !== "auto" && variant.role,
        variant.devices.join(" + "),
        memoryBytes && bytes(memoryBytes),
        variant.context && `${count(variant.context)} context`,
      )),
    ],
    condition: stateLabel(replicaCondition(variant)),
    load: (state === "ready" || running > 0) && [
      h("p", { class: "small" },
        h("span", {}, h("b", {}, running), slots && ` of ${slots}`),
        typeof kv === "number" && h("span", {}, `KV ${Math.round(100 * kv)}%`),
      ),
      bar(running / (slots ?? 1)),
    ],
    actions: [
      h("button", { "aria-label": `Log of ${title}`, onclick: () => showLog(model, variant) },
        "Log",
      ),
      loadButton(model, variant),
    ],
  };
  const trouble = troubleOf(variant);
  const cautions = [
    variant.spilled_bytes && `${bytes(variant.spilled_bytes)} of weights in RAM`,
    ...variant.compromises,
  ].filter(Boolean);
  const notes = [
    trouble && h("p", { class: "bad" }, message(trouble)),
    !trouble && state !== "ready" && variant.detail &&
      h("p", { class: "quiet" }, sentence(detailOf(variant))),
    cautions.length > 0 && h("p", { class: "warn" }, sentence(cautions.join("; "))),
  ];
  const attributes = { key: title, class: chosen && "chosen", style: tint(model, name) };
  const note = notes.some(Boolean) && notes;
  return tableRow(COLUMNS, { ...attributes, "data-name": title, cells, note });
}
