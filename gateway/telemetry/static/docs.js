// The API reference: every route of openapi.json, with a form that sends a request to it.

import { h, mount, redraw } from "./dom.js";
import { matches, sentence } from "./format.js";
import { inTurn, key, requestJson, withKey } from "./gateway.js";
import { disclosure, field, fields, useSchemas } from "./schemas.js";
import { brand, empty, searchBox } from "./widgets.js";

// The end of a reply that is longer, or never ends.
const SHOWN_CHARACTERS = 100_000;

let routes = [];
let problem = "";
let query = "";

function page() {
  const found = routes.filter((route) => matches(query, route.id, route.about));
  const tags = [...new Set(found.map((route) => route.tag))];
  return [
    h("header", { class: "top" }, h("div", { class: "masthead" },
      brand("./"),
      h("div", { class: "aside" },
        h("a", { href: "./" }, "Console"),
        h("a", { href: "openapi.json" }, "openapi.json"),
      ),
    )),
    h("main", {},
      h("div", { class: "heading" }, h("h1", {}, "API")),
      h("p", { class: "quiet" },
        "A client's base URL is ", h("code", {}, new URL("v1", location).href), ".",
      ),
      h("div", { class: "toolbar" },
        searchBox("Search routes", query, (text) => (query = text)),
        h("label", { class: "key" }, "API key", h("input", {
          type: "password",
          placeholder: "If the gateway has keys",
          value: key.get() ?? "",
          oninput: ({ target }) => key.set(target.value.replace(/[^ -~]/g, "")),
        })),
      ),
      problem && h("p", { class: "problem", role: "alert" }, problem),
      routes.length > 0 && !found.length && empty("No route matches."),
      tags.map((tag) => h("section", { key: tag, class: "card" },
        h("h2", {}, sentence(tag)),
        found.filter((route) => route.tag === tag).map(entry),
      )),
    ),
  ];
}

function entry(route) {
  const { id, method, path, about } = route;
  const summary = [
    h("b", { class: `method ${method}` }, method),
    h("code", {}, path),
    h("span", { class: "quiet" }, about),
  ];
  return disclosure(id, { key: id, class: "route" }, summary, () =>
    h("div", { class: "halves" }, h("div", {}, reference(route)), trial(route)),
  );
}

function reference({ id, parameters, body, responses }) {
  const reply = ([status, { description, content = {} }]) => [
    h("h3", {}, `Reply ${status} `, h("span", { class: "quiet" }, description)),
    h("ul", { class: "fields" }, Object.entries(content).map(([type, { schema = {} }]) =>
      field(`${id} ${status}`, type, schema),
    )),
  ];
  return [
    body && [h("h3", {}, "Body"), fields(id, body.schema, body.example)],
    parameters.length > 0 && [
      h("h3", {}, parameters.every((each) => each.in === "header") ? "Headers" : "Parameters"),
      h("ul", { class: "fields" }, parameters.map(({ name, description, schema, required }) =>
        field(id, name, { ...schema, ...(description && { description }) }, required),
      )),
    ],
    Object.entries(responses).map(reply),
  ];
}

function trial(route) {
  const { typed, sending, reply } = route;
  const edit = (name) => ({
    value: typed[name] ?? "",
    spellcheck: "false",
    oninput: ({ target }) => (typed[name] = target.value),
  });
  const onsubmit = (event) => {
    event.preventDefault();
    return sending ? sending.abort() : send(route);
  };
  return h("form", { class: "trial", onsubmit },
    h("h3", {}, "Try it"),
    route.parameters.filter((each) => each.in !== "header").map(({ name, required }) =>
      h("label", {}, name, h("input", { ...edit(name), required })),
    ),
    route.body && h("textarea", { ...edit(""), rows: 10, "aria-label": "Body" }),
    h("button", { class: "primary" }, sending ? "Stop" : "Send"),
    reply && [
      h("p", { class: reply.isOk ? "good" : "bad", role: "status" }, reply.status),
      reply.text && h("pre", { tabindex: 0, follow: Boolean(sending) }, reply.text),
    ],
  );
}

function addressOf({ path, parameters, typed }) {
  const filled = path.replace(/{(\w+)}/g, (_, name) => encodeURIComponent(typed[name]));
  const address = new URL(`.${filled}`, location);
  for (const { name, in: place } of parameters) {
    if (place === "query" && typed[name]) address.searchParams.set(name, typed[name]);
  }
  return address;
}

async function send(route) {
  const { signal } = (route.sending = new AbortController());
  const reply = (route.reply = { isOk: true, status: "Waiting", text: "" });
  try {
    await inTurn(signal, async () => {
      const response = await fetch(addressOf(route), {
        method: route.method,
        headers: withKey(route.body && { "content-type": "application/json" }),
        body: route.body && route.typed[""],
        signal,
      });
      Object.assign(reply, { isOk: response.ok, status: `HTTP ${response.status}` });
      const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
      for (let part; reader && !(part = await reader.read()).done; redraw()) {
        reply.text = (reply.text + part.value).slice(-SHOWN_CHARACTERS);
      }
    });
    reply.text = indented(reply.text);
  } catch (error) {
    Object.assign(reply, { isOk: false, status: signal.aborted ? "Stopped" : error.message });
  }
  route.sending = null;
}

function indented(text) {
  try {
    return JSON.stringify(JSON.parse(text), null, 2);
  } catch {
    return text; // a stream, a log or metrics
  }
}

function routeOf(path, method, operation) {
  const { tags, description, summary, parameters = [], requestBody, responses } = operation;
  const body = requestBody?.content["application/json"];
  const blanks = (body?.schema.required ?? []).map((name) => [name, ""]);
  const example = body?.example ?? Object.fromEntries(blanks);
  return {
    id: `${method} ${path}`,
    method,
    path,
    tag: tags?.[0] ?? "other",
    about: description ?? summary,
    parameters,
    body,
    responses,
    /** The form's parameters by name, and its body under "". */
    typed: { "": JSON.stringify(example, null, 2) },
  };
}

mount(document.getElementById("page"), page);
try {
  const { paths, components } = await requestJson("openapi.json");
  useSchemas(components.schemas);
  routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, about]) => routeOf(path, method.toUpperCase(), about)),
  );
} catch (error) {
  problem = `Could not read openapi.json. ${error.message}`;
}
redraw();
