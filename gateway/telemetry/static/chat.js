// A small conversation with the model that is shown. Each answer says which variant wrote it.

import { distinctVariants, swatch, tint } from "./colours.js";
import { byId, followingEnd, h, render } from "./dom.js";
import { duration, rate } from "./format.js";
import { events, request } from "./gateway.js";

let model;
let turns = [];
let answering = null; // an AbortController, while an answer is on its way

export function showChat(shown) {
  if (shown.name !== model?.name) {
    answering?.abort();
    turns = [];
    byId("chat-pin").selectedIndex = 0;
  }
  model = shown;
  byId("chat-text").placeholder = `Message ${model.name}`;
  byId("chat-form").hidden = byId("chat-pin").hidden = model.task !== "chat";
  byId("chat-form").onsubmit = (event) => {
    event.preventDefault();
    const question = byId("chat-text").value.trim();
    if (answering) answering.abort();
    else if (question) ask(question);
  };
  // Enter would press the form's button, which now says Stop.
  byId("chat-text").onkeydown = (event) => !(answering && event.key === "Enter");
  render(
    byId("chat-pin"),
    h("option", {}, "Let Gearshift choose"),
    distinctVariants(model).map(({ name }) => h("option", { value: name }, `Pin to ${name}`)),
  );
  showTurns();
}

async function ask(question) {
  const messages = turns.filter((turn) => turn.answer && !turn.error).flatMap((turn) => [
    { role: "user", content: turn.question },
    { role: "assistant", content: turn.answer },
  ]);
  messages.push({ role: "user", content: question });
  const turn = { question, answer: "", reasoning: "", variants: new Set() };
  turns.push(turn);
  byId("chat-text").value = "";
  answering = new AbortController();
  showTurns();
  try {
    await stream(messages, turn);
  } catch (error) {
    if (answering.signal.aborted) turn.timing = "stopped";
    else turn.error = error.message;
  }
  answering = null;
  showTurns();
}

async function stream(messages, turn) {
  const pin = byId("chat-pin");
  const sent = performance.now();
  const elapsedSeconds = () => (performance.now() - sent) / 1000;
  const response = await request("v1/chat/completions", {
    body: { model: model.name, messages, stream: true, stream_options: { include_usage: true } },
    headers: pin.selectedIndex > 0 ? { "x-gearshift-variant": pin.value } : {},
    signal: answering.signal,
  });
  turn.reason = decodeURIComponent(response.headers.get("x-gearshift-reason") ?? "");
  let firstSeconds;
  for await (const chunk of events(response)) {
    if (chunk.error) throw new Error(chunk.error.message);
    firstSeconds ??= elapsedSeconds();
    if (chunk.system_fingerprint) turn.variants.add(chunk.system_fingerprint);
    turn.answer += chunk.choices[0]?.delta.content ?? "";
    turn.reasoning += chunk.choices[0]?.delta.reasoning_content ?? "";
    if (chunk.usage) {
      const speed = rate(chunk.usage.completion_tokens / elapsedSeconds());
      turn.timing = `first token ${duration(firstSeconds)} · ${speed} tokens/s`;
    }
    showTurns();
  }
}

function showTurns() {
  const hint = model.task === "chat"
    ? "Send a message to see which variant answers, and why."
    : `This model's task is ${model.task}, so there is nothing to chat with.`;
  const content = turns.length ? turns.map(exchange) : h("p", { class: "empty" }, hint);
  followingEnd(byId("chat"), () => render(byId("chat"), content));
  render(byId("chat-send"), answering ? "Stop" : "Send");
}

function exchange({ question, reasoning, answer, error, variants, reason, timing }) {
  const authors = [...variants].map((name, i) => [
    i > 0 && " then ",
    h("b", {}, swatch(tint(model, name)), name),
  ]);
  const isWaiting = !(authors.length || error || timing);
  return h("div", { class: "exchange" },
    h("p", { class: "question" }, question),
    reasoning && h("p", { class: "reasoning quiet small" }, reasoning.trim()),
    h("p", { class: "answer" }, answer.trim()),
    error && h("p", { class: "problem" }, error),
    h("p", { class: "byline quiet small" },
      isWaiting && "Waiting for a variant…",
      authors,
      [reason, timing].filter(Boolean).map((fact) => (authors.length ? ` · ${fact}` : fact)),
    ),
  );
}
