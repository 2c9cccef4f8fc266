// What an admin can do to a model, and the error if that is refused.
//
// A command returns at once, and its progress shows in the status. So none holds a connection.

import { isUp, replicaName } from "./conditions.js";
import { h, redraw } from "./dom.js";
import { live, refresh } from "./feed.js";
import { listed, plural } from "./format.js";
import { request, requestJson } from "./gateway.js";
import { announce, confirm, iconButton, message, openDialog } from "./widgets.js";

const LOG_LINES = 500;
const LOG_REFRESH_MS = 2000;

const pending = new Set();
const errors = new Map();

export const forgetErrors = () => errors.clear();

/** True if a command for the whole model is under way, or if any has left an error. */
export const hasAction = (model) => errors.has(model) || pending.has(JSON.stringify({ model }));

/** An error is about the situation in which it arose, and goes when that does. */
const situation = (name) =>
  JSON.stringify([live.connectedAt, live.models.get(name)?.variants.map((v) => v.state)]);

export function actionError(name) {
  if (errors.get(name)?.situation !== situation(name)) errors.delete(name);
  return errors.has(name) && h("p", { class: "problem", role: "alert" },
    h("span", {}, message(errors.get(name).text)),
    iconButton("close", "Dismiss", () => errors.delete(name)),
  );
}

/** `target` has `model`, and may have `variant` and `replica`. */
export async function perform(verb, target, work) {
  const id = JSON.stringify(target);
  if (pending.has(id)) return;
  pending.add(id);
  errors.delete(target.model);
  try {
    await work();
    await refresh();
  } catch (error) {
    const text = `Could not ${verb} ${target.variant ?? target.model}. ${error.message}`;
    errors.set(target.model, { text, situation: situation(target.model) });
  }
  pending.delete(id);
}

/** Load or Unload, for one replica or else for the whole model. */
export function loadButton(model, variant) {
  const replicas = variant ? [variant] : model.variants;
  const target = { model: model.name, variant: variant?.name, replica: variant?.replica };
  const name = variant ? replicaName(model, variant) : model.name;
  const button = (label, verb, work, key) =>
    h("button", {
      key,
      class: "command",
      "aria-label": `${label} ${name}`,
      "aria-disabled": pending.has(JSON.stringify(target)),
      onclick: () => perform(verb, target, () => work(target)),
    }, label);
  // With one key, the focus stays on the button as it changes.
  if (replicas.some(isUp)) return [button("Unload", "unload", unload, "main")];
  const canStart = replicas.some(({ state }) => state !== "unavailable");
  const label = replicas.every(({ failure }) => failure) ? "Retry" : "Load";
  return [
    variant?.state === "asleep" && button("Unload", "unload", unload),
    canStart && button(label, "load", load, "main"),
  ];
}

/** The plan is made again after the reader has agreed, in case it has changed meanwhile. */
async function load(target) {
  const agreed = new Set();
  for (;;) {
    const { evicts, ...chosen } = await requestJson("admin/plan", { query: target });
    const names = evicts.map(evictedName);
    if (names.every((name) => agreed.has(name))) {
      await request("admin/load", { body: { ...chosen, wait: false } });
      return announce(`Loading ${target.model}`);
    }
    if (!(await confirmEvictions(chosen, evicts))) return;
    for (const name of names) agreed.add(name);
  }
}

async function unload(target) {
  await request("admin/unload", { body: { ...target, wait: false } });
  announce(`Unloading ${target.model}`);
}

/** A model's only replica goes by the model's name. */
export function evictedName({ model: name, variant, replica }) {
  const model = live.models.get(name);
  if (model?.variants.length === 1) return name;
  return `${name} (${replicaName(model, { name: variant, replica })})`;
}

function confirmEvictions(chosen, evicts) {
  const busy = evicts.filter(({ running }) => running).map((each) =>
    h("p", {}, `${evictedName(each)} has ${plural(each.running, "request")} under way.`),
  );
  const content = [
    h("p", {},
      "There is no room for it beside what is loaded. Loading it stops ",
      h("b", {}, listed(evicts.map(evictedName))), ".",
    ),
    busy,
    h("p", { class: "quiet" }, "A stopped model starts again when a request needs it."),
  ];
  return confirm(`Load ${evictedName(chosen)}?`, content, "Stop and load");
}

/** The end of a replica's log, kept fresh while its dialog is open. */
export async function showLog(model, variant) {
  const query = { model: model.name, variant: variant.name, replica: variant.replica };
  let text = "";
  let problem = "";
  let isOpen = true;
  const view = () => [
    problem && h("p", { class: "problem", role: "alert" }, problem),
    h("pre", { id: "log-text", tabindex: 0, follow: true }, text),
  ];
  const title = `Log of ${replicaName(model, variant)}, for ${model.name}`;
  openDialog(title, view, "large").then(() => (isOpen = false));
  while (isOpen) {
    try {
      const response = await request("admin/log", { query: { ...query, lines: LOG_LINES } });
      text = (await response.text()) || "This engine has written nothing.";
      problem = "";
    } catch (error) {
      problem = `Could not read the log. ${error.message}`;
    }
    redraw();
    await new Promise((resume) => setTimeout(resume, LOG_REFRESH_MS));
  }
}
