// A conversation in the playground, and the requests that answer it.
//
// It has a lane for each variant that is being compared. A lane sees only its own answers.

import { redraw } from "./dom.js";
import { live, refresh } from "./feed.js";
import { Refusal, events, inTurn, request } from "./gateway.js";

const STORED_PREFIX = "gearshift-chat ";
// Engines stop a token or two short of the context's end.
const CONTEXT_MARGIN_TOKENS = 8;
// A long conversation may outgrow the context, the memory for a longer one, or a request's limit.
const TOO_LONG = ["context_length_exceeded", "insufficient_memory", "request_too_large"];

const conversations = new Map();

/** Each model has one, which lasts as long as the tab. */
export function conversationWith(model) {
  if (!conversations.has(model)) conversations.set(model, new Conversation(model));
  return conversations.get(model);
}

// This also comes before a reload, and before a phone discards the tab.
document.addEventListener("visibilitychange", () => {
  for (const conversation of conversations.values()) conversation.store();
});

export function forgetConversations() {
  conversations.clear();
  for (const name of Object.keys(sessionStorage)) {
    if (name.startsWith(STORED_PREFIX)) sessionStorage.removeItem(name);
  }
}

class Conversation {
  /** `pin` is a variant's name, or "". `start` is the first turn that still fits the context. */
  lanes = [{ pin: "", start: 0 }];
  /** Each has `text`, `images`, and the `answers` of the lanes. */
  turns = [];
  draft = { text: "", images: [] };
  system = "";
  /** Fields of the request, as typed. One that is blank is left to the model. */
  settings = {};
  #model;
  #answering = null;

  constructor(model) {
    this.#model = model;
    Object.assign(this, JSON.parse(sessionStorage.getItem(STORED_PREFIX + model)));
    for (const answer of this.turns.flatMap((turn) => turn.answers)) answer.end ??= "stopped";
  }

  /** Browsers store about 5 MB. Images go first; the conversation then says that they have. */
  store() {
    for (const lost of [null, "url"]) {
      try {
        const json = JSON.stringify(this, (name, value) => (name === lost ? undefined : value));
        return sessionStorage.setItem(STORED_PREFIX + this.#model, json);
      } catch (error) {
        if (error.name !== "QuotaExceededError") throw error;
      }
    }
  }

  get isAnswering() {
    return this.#answering !== null;
  }

  stop() {
    this.#answering?.abort();
  }

  clear() {
    this.stop();
    this.turns = [];
    this.lanes = this.lanes.map(({ pin }) => ({ pin, start: 0 }));
  }

  /** Another variant may have a longer context, so its lane starts from the first turn. */
  pin(index, variant) {
    this.lanes[index] = { pin: variant, start: 0 };
  }

  send() {
    const { text, images } = this.draft;
    if (this.isAnswering || !(text.trim() || images.length)) return;
    this.turns.push({ text: text.trim(), images, answers: [] });
    this.draft = { text: "", images: [] };
    return this.answerLast();
  }

  async answerLast() {
    if (this.isAnswering) return;
    const { signal } = (this.#answering = new AbortController());
    const turns = [...this.turns];
    const previous = turns.at(-1).answers;
    turns.at(-1).answers = this.lanes.map(() => ({ text: "", reasoning: "", variants: [] }));
    const run = async (lane, index) => {
      const answer = turns.at(-1).answers[index];
      if (previous[index]?.end === "context") halve(lane, turns);
      try {
        await inTurn(signal, () => this.#answer(lane, index, turns, signal));
      } catch (error) {
        answer.end = signal.aborted ? "stopped" : "error";
        answer.error = signal.aborted ? "" : error.message;
      }
      redraw();
    };
    const lanes = [...this.lanes];
    if (shareDevice(this.#model, lanes)) {
      for (const [index, lane] of lanes.entries()) await run(lane, index);
    } else {
      await Promise.all(lanes.map(run));
    }
    this.#answering = null;
    redraw();
    await refresh();
    for (const answer of turns.at(-1).answers) answer.record = recordOf(answer);
  }

  /** When the context is full, the older half of what was sent is left out, until the rest fits. */
  async #answer(lane, index, turns, signal) {
    const answer = turns.at(-1).answers[index];
    const trial = { ...lane };
    for (;;) {
      try {
        const response = await request("v1/chat/completions", {
          body: this.#body(turns.slice(trial.start), index),
          headers: lane.pin ? { "x-gearshift-variant": encodeURIComponent(lane.pin) } : {},
          signal,
        });
        answer.leftOut = lane.start = trial.start;
        return await read(response, answer, this.#model);
      } catch (error) {
        const isFull = TOO_LONG.includes(error.code) && !answer.variants.length;
        if (!(isFull && halve(trial, turns))) throw error;
      }
    }
  }

  #body(turns, index) {
    const past = turns.slice(0, -1).flatMap((turn) => {
      const { text, error } = turn.answers[index] ?? turn.answers[0];
      return text && !error ? [asked(turn), { role: "assistant", content: text }] : [];
    });
    const system = this.system.trim() ? [{ role: "system", content: this.system }] : [];
    const settings = Object.entries(this.settings)
      .filter(([, text]) => text !== "")
      .map(([name, text]) => [name, Number.isNaN(Number(text)) ? text : Number(text)]);
    return {
      model: this.#model,
      messages: [...system, ...past, asked(turns.at(-1))],
      ...Object.fromEntries(settings),
      stream: true,
      stream_options: { include_usage: true },
    };
  }
}

/** Then they answer in turn. At once, each would show half of its speed. */
function shareDevice(model, lanes) {
  const variants = live.models.get(model)?.variants ?? [];
  const [first, second = []] = lanes.map(({ pin }) =>
    variants.filter(({ name }) => !pin || name === pin).flatMap(({ devices }) => devices),
  );
  return first.some((device) => second.includes(device));
}

/** The gateway's account of it. Its timings count neither the network nor a busy browser. */
export const recordOf = (answer) =>
  answer.record ?? live.requests.findLast(({ id }) => id === answer.id);

/** False if only the newest message is left. */
function halve(lane, turns) {
  const past = turns.length - 1 - lane.start;
  lane.start += Math.ceil(past / 2);
  return past > 0;
}

function asked({ text, images }) {
  const parts = images
    .filter(({ url }) => url)
    .map(({ url }) => ({ type: "image_url", image_url: { url } }));
  if (parts.length && text) parts.push({ type: "text", text });
  return { role: "user", content: parts.length ? parts : text };
}

async function read(response, answer, model) {
  const header = (name) => decodeURIComponent(response.headers.get(`x-gearshift-${name}`) ?? "");
  Object.assign(answer, { reason: header("reason"), replaced: header("replaced") });
  answer.id = response.headers.get("x-request-id");
  let finish;
  for await (const chunk of events(response)) {
    if (chunk.error) throw new Refusal(chunk.error);
    const [choice] = chunk.choices;
    const variant = chunk.system_fingerprint;
    if (variant && variant !== answer.variants.at(-1)) answer.variants.push(variant);
    answer.text += choice?.delta.content ?? "";
    answer.reasoning += choice?.delta.reasoning_content ?? "";
    answer.usage = chunk.usage ?? answer.usage;
    finish = choice?.finish_reason ?? finish;
    redraw();
  }
  if (!finish) throw new Error("The connection closed before the answer was finished.");
  const variants = live.models.get(model)?.variants ?? [];
  const context = variants.find(({ name }) => name === answer.variants.at(-1))?.context;
  const isFull = context && answer.usage?.total_tokens >= context - CONTEXT_MARGIN_TOKENS;
  answer.end = finish === "length" && isFull ? "context" : finish;
}
