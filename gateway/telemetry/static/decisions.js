// What the gateway has done and why, newest first. Requests that went alike share a line.

import { NEUTRAL, swatch, tint } from "./colours.js";
import { h } from "./dom.js";
import { clock, plural, sentence } from "./format.js";

const KEPT_LINES = 400;
// After this long with no request like it, a request starts a line of its own.
const RUN_SECONDS = 30;
// The load in a reason such as "fastest for 8 requests at once".
const LOAD = /\d+(?= (?:requests )?at once)/;

const isOfMany = ({ type }) => ["request", "failover", "pause", "resume"].includes(type);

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
        h("span", {}, isOfMany(line.entry)
          ? `${plural(line.times, "request")} ${ofRequests(line)}`
          : ofOthers(line.entry, name),
        ),
      );
    });
    return h("ol", { id: "decisions", class: "scroll", tabindex: 0, "aria-label": "Decisions" },
      items.length ? items : h("li", { class: "empty" }, "Nothing yet."),
    );
  }
}

function ofOthers({ type, message }, model) {
  if (!(model && message.startsWith(`${model}: `))) return message;
  const text = message.slice(`${model}: `.length);
  return type === "shift" ? sentence(text) : text;
}

/** What became of them all. No one request's id or timing is given for the group. */
function ofRequests({ entry, loads: [least, most] }) {
  const { type, variant, source, outcome, cause, continued } = entry;
  const reason = entry.reason?.text.replace(LOAD, least < most ? `${least} to ${most}` : least);
  const why = reason ? `: ${reason}` : "";
  const where = variant && ` on ${variant}`;
  const remedy = continued ? "continued" : "sent again";
  if (type === "failover") return `${remedy} after ${variant} failed: ${cause}`;
  if (type === "pause") return `paused${where}${why}`;
  if (type === "resume" && source !== variant) return `moved from ${source} to ${variant}`;
  if (type === "resume") return `resumed${where}`;
  if (outcome === "ok") return `answered by ${variant}${why}`;
  if (outcome === "cancelled") return `cancelled${where}`;
  return `failed${where}: ${cause || outcome.replaceAll("_", " ")}`;
}
