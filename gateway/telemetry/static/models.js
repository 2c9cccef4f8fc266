// Every model at a glance, beside the devices that they share.

import { actionError, hasAction, loadButton } from "./actions.js";
import { tint } from "./colours.js";
import { isUp, modelCondition, runningOf, totalBytes, troubleOf } from "./conditions.js";
import { deviceGauges } from "./devices.js";
import { h } from "./dom.js";
import { live, timelineOf } from "./feed.js";
import { bytes, count, facts, matches, rate, sentence, sum } from "./format.js";
import { libraryNews, pullButton, removeButton } from "./library.js";
import { modelView, savedFigure } from "./model.js";
import { linkTo } from "./routes.js";
import {
  bar, card, empty, figures, filters, message, searchBox, stateLabel, table, tableRow,
} from "./widgets.js";

const COLUMNS = {
  name: "Model",
  condition: "State",
  load: "Load",
  memory: "Memory",
  fit: "Fit",
  actions: "Actions",
};
const FILTERS = {
  All: () => true,
  Loaded: (model) => model.variants.some((variant) => isUp(variant) && !variant.failure),
  Problems: (model) => model.variants.some(troubleOf),
};

let query = "";
let filter = "All";
/** Each model keeps its place until the list is next opened, so no row moves under a finger. */
const ranks = new Map();

export const sortAgain = () => ranks.clear();

function rankOf(model) {
  if (!ranks.has(model.name) && model.variants.length) {
    const { isBroken } = modelCondition(model);
    ranks.set(model.name, isBroken ? 1 : FILTERS.Loaded(model) ? 0 : 2);
  }
  return ranks.get(model.name) ?? 2;
}

export function modelsView() {
  const models = [...live.models.values()];
  if (models.length === 1) return modelView(models[0].name);
  const loaded = models.filter(FILTERS.Loaded);
  return [
    h("div", { class: "heading" }, h("h1", {}, "Models"), pullButton("primary")),
    libraryNews(),
    models.length > 0 && h("section", { class: "card", "aria-label": "Now" }, figures(
      { name: "Loaded", value: [count(loaded.length), h("small", {}, ` of ${models.length}`)] },
      { name: "Running", value: count(sum(models.map(runningOf))) },
      { name: "Queued", value: count(sum(models.map((model) => model.queued))) },
      { name: "Tokens/s", value: rate(sum(loaded.map(({ name }) => timelineOf(name).output))) },
      savedFigure(models),
    )),
    h("section", { class: "card list most" }, models.length ? list(models) : noModels()),
    h("div", { class: "rest" },
      card("", "Memory", "", deviceGauges(live.status.devices, models)),
      card("", "Activity", "", live.decisions.list(live.models)),
    ),
  ];
}

const noModels = () =>
  empty(
    "There are no models yet. Pull one, or add a folder with ", h("code", {}, "--models-dir"), ".",
  );

function list(models) {
  const found = models.filter((model) => {
    const variants = model.variants.flatMap(({ name, engine }) => [name, engine]);
    return matches(query, model.name, model.task, ...model.aliases, ...model.presets, ...variants);
  });
  const shown = found.filter(FILTERS[filter]).sort((a, b) => rankOf(a) - rankOf(b));
  const choices = Object.entries(FILTERS).map(([name, test]) => ({
    name,
    total: found.filter(test).length,
    tone: name === "Problems" && "bad",
  }));
  return [
    h("div", { class: "toolbar" },
      searchBox("Search models", query, (text) => (query = text)),
      filters(choices, filter, (name) => (filter = name)),
    ),
    shown.length
      ? table({ id: "models", "aria-label": "Models" }, COLUMNS, shown.map(keptRow))
      : empty("No model matches."),
  ];
}

/** A model that has not changed is the same object, so hundreds of rows cost little to draw. */
const rows = new WeakMap();

function keptRow(model) {
  if (hasAction(model.name)) return row(model);
  if (!rows.has(model)) rows.set(model, row(model));
  return rows.get(model);
}

function row(model) {
  const { name, task, queued, variants, details } = model;
  const condition = modelCondition(model);
  const { telling, troubled, isBroken } = condition;
  const heldBytes = sum(variants.map((variant) => totalBytes(variant.memory_bytes)));
  const neededBytes = totalBytes(telling?.footprint_bytes);
  const slots = sum(variants.filter((v) => v.state === "ready").map((v) => v.slots ?? 0));
  const running = runningOf(model);
  const engines = [...new Set(variants.map((variant) => variant.engine))];
  const error = actionError(name);
  const cells = {
    name: [
      h("a", { href: linkTo("models", name) }, name),
      h("p", { class: "quiet small" }, facts(
        task !== "chat" && task,
        engines.join(", "),
        ...new Set(details?.forms.map((form) => form.precision)),
        details?.size_bytes && `${bytes(details.size_bytes)} of weights`,
      )),
    ],
    condition: stateLabel(condition),
    load: (slots > 0 || queued > 0) && [
      h("p", { class: "small" },
        slots > 0 && h("span", {}, h("b", {}, running), ` of ${slots}`),
        queued > 0 && h("span", { class: "busy" }, `+${queued} queued`),
      ),
      bar(running / (slots || 1), tint(model, telling?.name)),
    ],
    memory: heldBytes
      ? h("b", {}, bytes(heldBytes))
      : neededBytes > 0 && h("span", { class: "quiet", title: "When loaded" }, bytes(neededBytes)),
    fit: fitOf(model),
    actions: [
      task === "chat" && !isBroken && variants.length > 0 &&
        h("a", {
          class: "button",
          href: linkTo("playground", name),
          "aria-label": `Chat with ${name}`,
        }, "Chat"),
      loadButton(model),
      removeButton(model),
    ],
  };
  const cause = troubled.length > 0 && h("p", { class: `cause ${isBroken ? "bad" : "warn"}` },
    variants.length > 1 && `${troubled[0].name}: `,
    message(troubleOf(troubled[0])),
  );
  const note = (cause || error) && [cause, error];
  const attributes = { key: name, "data-name": name, class: isBroken && "broken" };
  return tableRow(COLUMNS, { ...attributes, cells, note });
}

/** By its best variant, with the devices to itself. */
function fitOf({ variants }) {
  const usable = variants.filter(({ state }) => state !== "unavailable");
  const fitting = usable.filter((variant) => variant.footprint_bytes);
  if (!usable.length) return null;
  if (!fitting.length) return h("span", { class: "bad" }, "Does not fit");
  const { compromises } = fitting.find((variant) => !variant.compromises.length) ?? fitting[0];
  if (!compromises.length) return h("span", { class: "quiet" }, "Fits");
  return h("span", { class: "warn", title: sentence(compromises.join("; ")) }, "Tight fit");
}
