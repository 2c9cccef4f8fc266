// What the gateway has done and why, newest first. Requests that went alike share a line.

import { swatch, tint } from "./colours.js";
import { byId, h, render } from "./dom.js";
import { clock, plural, sentence } from "./format.js";

const KEPT_LINES = 200;
// After this long with no request like it, a request starts a line of its own.
const RUN_SECONDS = 30;

export class Decisions {
  #lines = [];
  #runs = new Map();

  note(entry) {
    const isOfMany = entry.type === "request" || entry.type === "failover";
    const likeness = JSON.stringify([entry.model, entry.variant, entry.outcome, entry.reason?.why]);
    const run = isOfMany && this.#runs.get(likeness);
    if (run && entry.time - run.entry.time < RUN_SECONDS) {
      Object.assign(run, { entry, times: run.times + 1 });
      return;
    }
    const line = { entry, times: 1 };
    if (isOfMany) this.#runs.set(likeness, line);
    else this.#runs.clear();
    this.#lines = [line, ...this.#lines.slice(0, KEPT_LINES - 1)];
  }

  show(model) {
    const lines = this.#lines
      .filter(({ entry }) => !entry.model || entry.model === model.name)
      .sort((a, b) => b.entry.time - a.entry.time);
    const items = lines.map((line) => {
      const { time, type, level, target, variant } = line.entry;
      return h("li", { class: `${type} ${level}` },
        h("time", {}, clock(time)),
        swatch(tint(model, target ?? variant)),
        h("span", {}, inWords(line)),
      );
    });
    render(byId("decisions"), items.length ? items : h("li", { class: "empty" }, "Nothing yet."));
  }
}

function inWords({ entry, times }) {
  if (entry.type !== "request") {
    const text = entry.model ? entry.message.slice(`${entry.model}: `.length) : entry.message;
    if (entry.type === "shift") return sentence(text);
    return times > 1 ? `${text} (and ${times - 1} more)` : text;
  }
  const requests = plural(times, "request");
  const where = entry.variant && ` on ${entry.variant}`;
  const outcome = entry.outcome.replaceAll("_", " ");
  if (outcome === "cancelled") return `${requests} cancelled${where}`;
  if (outcome !== "ok") return `${requests} failed${where}: ${outcome}`;
  return `${requests} answered by ${entry.variant}${entry.reason ? `: ${entry.reason.text}` : ""}`;
}
