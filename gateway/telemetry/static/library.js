// Pulling a model from the hub, and removing one that was pulled.

import { actionError, perform } from "./actions.js";
import { runningOf } from "./conditions.js";
import { h } from "./dom.js";
import { live, refresh } from "./feed.js";
import { bytes, facts, plural } from "./format.js";
import { request, requestJson } from "./gateway.js";
import { linkTo } from "./routes.js";
import { announce, confirm, icon, iconButton, message, openDialog } from "./widgets.js";

// A removal looks through every process for the files, and may delete many gigabytes.
const REMOVE_DEADLINE_MS = 120_000;

/** The pulls that have ended, and that the reader has dismissed. */
const dismissed = new Set();

export const pullButton = (tone = "") =>
  h("button", { class: tone, onclick: () => openDialog("Pull a model", pullForm()) },
    icon("plus"), "Pull a model",
  );

async function pull(weights, name) {
  const started = await requestJson("admin/pull", { body: { weights, name } });
  await refresh();
  dismissed.delete(started.name);
  announce(`Pulling ${started.name}`);
}

function pullForm() {
  let problem = "";
  let isSending = false;
  const submit = async (event, close) => {
    event.preventDefault();
    if (isSending) return;
    const { weights, called } = event.target.elements;
    [isSending, problem] = [true, ""];
    await pull(weights.value.trim().split(/\s+/), called.value.trim() || undefined)
      .then(close, (error) => (problem = error.message));
    isSending = false;
  };
  const plain = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  return (close) =>
    h("form", { onsubmit: (event) => submit(event, close) },
      h("label", {}, "Repository on Hugging Face", h("input", {
        ...plain,
        name: "weights",
        placeholder: "owner/repo:Q4_K_M",
        required: true,
        autofocus: true,
      })),
      h("p", { class: "quiet small" },
        "Without a quantisation, Gearshift picks one. ",
        "Several, with spaces between, become variants of one model.",
      ),
      h("label", {}, "Name", h("input", { ...plain, name: "called", placeholder: "Optional" })),
      problem && h("p", { class: "problem", role: "alert" }, h("span", {}, message(problem))),
      h("div", { class: "buttons" },
        h("button", { type: "button", onclick: () => close() }, "Cancel"),
        h("button", { class: "primary", "aria-disabled": isSending }, "Pull"),
      ),
    );
}

/** The pulls that are under way or have just ended, and the files that could not be served. */
export function libraryNews() {
  const { pulls, unreadable } = live.status;
  for (const { name, state } of pulls) if (state === "running") dismissed.delete(name);
  const shown = pulls.filter(({ name, state }) =>
    !dismissed.has(name) && (state !== "done" || live.models.has(name)),
  );
  return [
    shown.length > 0 &&
      h("ul", { id: "pulls", class: "card", "aria-label": "Pulls" }, shown.map(pullRow)),
    unreadable.length > 0 && h("details", { id: "unreadable", class: "card" },
      h("summary", { class: "warn" }, `${plural(unreadable.length, "file")} could not be read`),
      unreadable.map((cause) => h("p", { class: "small" }, cause)),
    ),
  ];
}

function pullRow({ name, weights, state, step, done_bytes: done, total_bytes: total, error }) {
  const act = (verb, work) => () => perform(verb, { model: name }, work);
  const cancel = act("cancel", () => request("admin/pull/cancel", { body: { model: name } }));
  const again = act("pull", () => pull(weights, name));
  const amount = total && `${bytes(done)} of ${bytes(total)}`;
  const isRunning = state === "running";
  const outcome = {
    running: h("p", { class: "quiet small" }, facts(step, amount)),
    done: h("p", { class: "good small", role: "status" }, "Pulled, and ready to use."),
    failed: h("p", { class: "bad small", role: "alert" }, message(error)),
    cancelled: h("p", { class: "quiet small" }, "Cancelled. What has arrived is kept."),
  };
  return h("li", { key: name, "data-pull": name },
    h("div", {},
      h("b", {}, name),
      h("div", { key: state }, outcome[state]),
      isRunning && h("progress", {
        key: Boolean(total),
        max: total,
        value: total ? done : undefined,
        "aria-label": `Pulling ${name}`,
      }),
      !live.models.has(name) && actionError(name),
    ),
    isRunning &&
      h("button", { "aria-label": `Cancel the pull of ${name}`, onclick: cancel }, "Cancel"),
    ["failed", "cancelled"].includes(state) && weights.length > 0 &&
      h("button", { onclick: again }, state === "failed" ? "Try again" : "Resume"),
    state === "done" && live.models.get(name).task === "chat" &&
      h("a", { class: "button", href: linkTo("playground", name) }, "Chat"),
    !isRunning && iconButton("close", "Dismiss", () => dismissed.add(name)),
  );
}

/** Only for a model that was pulled. Gearshift deletes no file that it did not fetch. */
export function removeButton(model) {
  const { name, details } = model;
  if (!details?.removable) return null;
  return iconButton("remove", `Remove ${name}`, async () => {
    const running = runningOf(model);
    const content = [
      h("p", {},
        `This deletes its ${bytes(details.size_bytes)} of files, `,
        "except any that something else uses.",
      ),
      running > 0 && h("p", {}, `It has ${plural(running, "request")} under way.`),
    ];
    if (await confirm(`Remove ${name}?`, content, "Remove", "danger")) {
      await perform("remove", { model: name }, () => remove(name));
    }
  });
}

async function remove(name) {
  const signal = AbortSignal.timeout(REMOVE_DEADLINE_MS);
  const removal = await requestJson("admin/remove", { body: { model: name }, signal });
  const freed = `Removed ${name}, which freed ${bytes(removal.freed_bytes)}.`;
  if (location.hash === linkTo("models", name)) location.hash = linkTo("models");
  if (!removal.kept.length) return announce(freed);
  openDialog("Some files were kept", () =>
    [freed, ...removal.kept].map((text) => h("p", {}, message(text))),
  );
}
