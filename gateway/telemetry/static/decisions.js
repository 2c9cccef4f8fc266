// What the gateway has done and why, newest first. Requests that went alike share a line.

import { NEUTRAL, swatch, tint } from "./colours.js";
import { h } from "./dom.js";
import { clock, plural, sentence } from "./format.js";

const KEPT_LINES = 400;
// After this long with no request like it, a request starts a line of its own.
const RUN_SECONDS = 30;
// The load in a reason such as "fastest for 8 requests at once".
const LOAD = /\d+(?= (?:requests )?at once)/;

const isOfMany = ({ id }) => id !== undefined; // It is about one request.

/** Entries are alike only if one line is true of them all. It gives the range of their loads. */
const likeness = ({ type, variant, source, outcome, reason, cause, continued }) =>
  [type, variant, source, outcome, reason?.text.replace(LOAD, ""), cause, continued].join("\n");

export class Decisions {
  #lines = [];
  /** By model, then by likeness: the lines that may still grow. */
  #runs = new Map();

  note(entry) {
    const load = Number(entry.reason?.text.match(LOAD));
    const runs = (isOfMany(entry) && this.#runs.get(entry.model)) || new Map();
    this.#runs.set(entry.model, runs);
    const run = runs.get(likeness(entry));
    if (run && entry.time - run.entry.time < RUN_SECONDS) {
      const loads = [Math.min(run.loads[0], load), Math.max(run.loads[1], load)];
      Object.assign(run, { entry, loads, times: run.times + 1 });
      return;
    }
    const line = { key: entry.serial, entry, times: 1, loads: [load, load] };
    if (isOfMany(entry)) runs.set(likeness(entry), line);
    this.#lines = [line, ...this.#lines.slice(0, KEPT_LINES - 1)];
  }

  /** One model's lines, or without `name` those of all `models` that are not about requests. */
  list(models, name) {
    const lines = this.#lines
      .filter(({ entry }) => (name ? (entry.model ?? name) === name : !isOfMany(entry)))
      .sort((a, b) => b.entry.time - a.entry.time);
    const items = lines.map((line) => {
      const { time, type, level, model, target, variant } = line.entry;
      return h("li", { key: line.key, class: `${type} ${level}` },
        h("time", {}, clock(time)),
        swatch(models.has(model) ? tint(models.get(model), target ?? variant) : NEUTRAL),
        h("span", {}, type === "request" ? ofRequests(line) : ofOthers(line, name)),
      );
    });
    return h("ol", { id: "decisions", class: "scroll", tabindex: 0, "aria-label": "Decisions" },
      items.length ? items : h("li", { class: "empty" }, "Nothing yet."),
    );
  }
}

function ofOthers({ entry, times }, model) {
  const isPrefixed = model && entry.message.startsWith(`${model}: `);
  const text = isPrefixed ? entry.message.slice(`${model}: `.length) : entry.message;
  if (isPrefixed && entry.type === "shift") return sentence(text);
  return times > 1 ? `${text} (and ${times - 1} more)` : text;
}

function ofRequests({ entry, times, loads: [least, most] }) {
  const requests = plural(times, "request");
  const where = entry.variant && ` on ${entry.variant}`;
  const outcome = entry.outcome.replaceAll("_", " ");
  if (outcome === "cancelled") return `${requests} cancelled${where}`;
  if (outcome !== "ok") return `${requests} failed${where}: ${entry.cause || outcome}`;
  const reason = entry.reason?.text.replace(LOAD, least < most ? `${least} to ${most}` : least);
  return `${requests} answered by ${entry.variant}${reason ? `: ${reason}` : ""}`;
}
