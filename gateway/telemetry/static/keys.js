// What each API key has used, and how much of its budget is left.

import { h } from "./dom.js";
import { live } from "./feed.js";
import { compact, count, duration, sum } from "./format.js";
import { bar, empty, table, tableRow } from "./widgets.js";

const COLUMNS = {
  name: "Key",
  budget: "Budget",
  "number running": "Running",
  "number requests": "Requests",
  "number failed": "Failed",
  "number prompt": "Tokens in",
  "number cached": "Cached",
  "number output": "Tokens out",
};
const NEARLY_SPENT = 0.9;

export function keysView() {
  const { keys } = live.status;
  return [
    h("div", { class: "heading" }, h("h1", {}, "Keys")),
    h("section", { class: "card list" },
      keys.length
        ? table({ id: "keys", "aria-label": "Use by key" }, COLUMNS, keys.map(row))
        : empty(
          "This gateway has no keys. Give each person or program one in ",
          h("code", {}, "server.api_keys"), ", and their use appears here.",
        ),
    ),
    keys.length > 0 && h("p", { class: "quiet small" }, "The totals carry on across restarts."),
  ];
}

function row(key) {
  const { ok = 0, cancelled = 0 } = key.requests;
  const total = sum(Object.values(key.requests));
  const failures = Object.entries(key.requests)
    .filter(([outcome]) => outcome !== "ok" && outcome !== "cancelled")
    .map(([outcome, times]) => `${count(times)} ${outcome.replaceAll("_", " ")}`);
  const cells = {
    name: h("b", {}, key.name),
    budget: key.quotas.length ? key.quotas.map(budget) : h("span", { class: "quiet" }, "No limit"),
    "number running": count(key.running),
    "number requests": count(total),
    "number failed": h("span", { title: failures.join(", ") }, count(total - ok - cancelled)),
    "number prompt": count(key.prompt_tokens),
    "number cached": count(key.cached_tokens),
    "number output": count(key.output_tokens),
  };
  const isSpent = key.quotas.some((quota) => quota.used_tokens >= quota.tokens);
  const attributes = { key: key.name, "data-name": key.name, class: isSpent && "broken" };
  return tableRow(COLUMNS, { ...attributes, cells });
}

function budget({ tokens, period, used_tokens: used, renews_at: renewsAt }) {
  const share = used / tokens;
  const colour = share >= 1 ? "bad" : share >= NEARLY_SPENT ? "busy" : "series-0";
  return [
    h("p", { class: "small" },
      h("span", {}, h("b", {}, compact(used)), ` of ${compact(tokens)}/${period}`),
      renewsAt && h("span", { class: share >= 1 && "bad" },
        share >= 1 ? "Spent; renews in " : "Renews in ",
        duration(Math.max(1, renewsAt - live.time)),
      ),
    ),
    bar(share, `--colour: var(--${colour})`),
  ];
}
