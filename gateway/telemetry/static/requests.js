// The latest requests, newest first. The gateway keeps no prompt, so there is none to show.

import { NEUTRAL, swatch, tint } from "./colours.js";
import { h } from "./dom.js";
import { live } from "./feed.js";
import { clock, count, duration, matches, rate, sentence, sum } from "./format.js";
import { savedFigure } from "./model.js";
import { linkTo } from "./routes.js";
import { empty, figures, filters, message, searchBox, table, tableRow } from "./widgets.js";

const PAGE_ROWS = 50;
const COLUMNS = {
  time: "Time",
  key: "Key",
  name: "Model",
  outcome: "Outcome",
  "number wait": "Wait",
  "number first": "First token",
  "number total": "Total",
  "number prompt": "In",
  "number cached": "Cached",
  "number output": "Out",
  "number speed": "Tokens/s",
};
// When a client is at fault the message may quote its prompt, so only the code is kept.
const CAUSES = {
  invalid_request: "The request was not valid. Its client was told why.",
  context_length_exceeded: "The prompt was longer than the context.",
  invalid_api_key: "It had no key, or a wrong one.",
  forbidden: "Its key, host or origin is not allowed to do that.",
  model_not_found: "It named a model that is not here, or not open to its key.",
  request_timeout: "Its client stopped sending, or stopped reading.",
  request_too_large: "Its body was larger than limits.max_body.",
  rate_limit_exceeded: "Its key was at its limit of requests.",
  insufficient_quota: "Its key has used its budget of tokens.",
  internal_error: "A fault in Gearshift. The log has the traceback.",
};

const hasFailed = ({ outcome }) => outcome !== "ok" && outcome !== "cancelled";
const FILTERS = { All: () => true, Failed: hasFailed };

let query = "";
let filter = "All";
let rows = PAGE_ROWS;
/** The list as it stood when it was paused. */
let paused = null;

export function requestsView() {
  const requests = paused ?? live.requests;
  const found = requests.filter((each) =>
    matches(query, each.id, each.trace_id, each.client, each.model, each.variant, each.outcome),
  );
  const shown = found.filter(FILTERS[filter]);
  const choices = Object.entries(FILTERS).map(([name, test]) => ({
    name,
    total: found.filter(test).length,
    tone: name === "Failed" && "bad",
  }));
  const pause = () => (paused = paused ? null : [...live.requests]);
  return [
    h("div", { class: "heading" },
      h("h1", {}, "Requests"),
      h("button", { onclick: pause }, paused ? "Resume" : "Pause"),
    ),
    h("section", { class: "card", "aria-label": "Of these requests" }, summary(found)),
    h("section", { class: "card list" },
      h("div", { class: "toolbar" },
        searchBox("Search by key, model or id", query, (text) => (query = text)),
        filters(choices, filter, (name) => (filter = name)),
      ),
      shown.length
        ? table({ id: "requests", "aria-label": "Requests" }, COLUMNS,
          shown.slice(-rows).reverse().map(row),
        )
        : empty(requests.length ? "No request matches." : "Requests appear here as they end."),
      shown.length > rows &&
        h("button", { class: "more", onclick: () => (rows += 4 * PAGE_ROWS) }, "Show older"),
    ),
  ];
}

function summary(requests) {
  const waits = requests.flatMap((each) => each.first_token_seconds ?? []).sort((a, b) => a - b);
  const wait = (share) => duration(waits[Math.floor(share * waits.length)]);
  const total = (field) => sum(requests.map((each) => each[field]));
  const cached = total("cached_tokens") / (total("prompt_tokens") || 1);
  const since = requests.length > 0 && `Since ${clock(requests[0].time)}`;
  return figures(
    { name: "Requests", value: count(requests.length), note: since },
    { name: "Failed", value: count(requests.filter(hasFailed).length) },
    {
      name: "First token",
      value: waits.length ? wait(0.5) : "–",
      note: waits.length > 0 && `Median; 95% within ${wait(0.95)}`,
    },
    { name: "Cached", value: `${Math.round(100 * cached)}%`, note: "Of prompt tokens" },
    savedFigure([...live.models.values()]),
  );
}

/** Tokens a second from the first token on, so no wait counts. Null if there is too little. */
export function writingSpeed(request) {
  const { output_tokens: tokens, first_token_seconds: first, total_seconds: total } = request;
  return tokens > 1 && first !== null && total > first ? (tokens - 1) / (total - first) : null;
}

function row(request) {
  const { model: name, variant, first_token_seconds: first, total_seconds: total } = request;
  const model = live.models.get(name);
  const speed = writingSpeed(request);
  const cells = {
    time: [
      h("time", {}, clock(request.time)),
      h("p", { class: "id", title: request.id }, request.id),
    ],
    key: request.client,
    name: [
      model ? h("a", { href: linkTo("models", name) }, name) : name,
      variant && h("p", { class: "quiet small" },
        swatch(model ? tint(model, variant) : NEUTRAL), variant,
      ),
    ],
    outcome: outcome(request),
    "number wait": name && duration(request.wait_seconds),
    "number first": first !== null && duration(first),
    "number total": name && duration(total),
    "number prompt": variant && count(request.prompt_tokens),
    "number cached": variant && count(request.cached_tokens),
    "number output": variant && count(request.output_tokens),
    "number speed": speed && rate(speed),
  };
  return tableRow(COLUMNS, { key: request.serial, class: hasFailed(request) && "broken", cells });
}

function outcome(request) {
  const isOk = request.outcome === "ok";
  const label = isOk ? "Answered" : sentence(request.outcome.replaceAll("_", " "));
  const cause = request.cause || CAUSES[request.outcome];
  return [
    h("span", { class: hasFailed(request) && "bad" },
      label, request.tools_dropped && ", without its tools",
    ),
    cause && h("p", { class: "small" }, message(cause)),
    request.reason && h("p", { class: "quiet small" }, sentence(request.reason.text)),
  ];
}
