// One model's load and output over the last minutes.
//
// The gateway keeps no samples while nobody watches. So the seconds before the page connected are
// rebuilt from the timings of requests, which fill in as the ones then running come to an end.

import { sum } from "./format.js";

export const KEPT_SECONDS = 300;
// A command polls at once, and a rate over so short a time would be noise.
const MIN_SAMPLE_SECONDS = 0.5;

const blank = (time) => ({ time, queued: 0, running: new Map(), output: new Map() });
const add = (totals, name, amount) => totals.set(name, (totals.get(name) ?? 0) + amount);

export class Timeline {
  #rebuilt;
  #sampled = [];
  #previous;
  #requests = [];

  constructor(now) {
    this.#rebuilt = Array.from({ length: KEPT_SECONDS }, (_, ago) => blank(now - ago)).reverse();
  }

  /** Oldest first. `running` and `output` (tokens a second) are by variant. */
  get points() {
    return [...this.#rebuilt, ...this.#sampled];
  }

  /** Tokens a second, lately. */
  get output() {
    return sum([...(this.#sampled.at(-1) ?? this.#rebuilt.at(-1))?.output.values() ?? []]);
  }

  /** The requests that ended in the last minutes, up to a few hundred. */
  get requests() {
    return this.#requests;
  }

  sample(now, model) {
    if (now - this.#previous?.time < MIN_SAMPLE_SECONDS) return;
    const point = { ...blank(now), queued: model.queued };
    const tokens = new Map();
    for (const variant of model.variants) {
      add(point.running, variant.name, variant.running);
      add(tokens, variant.name, variant.output_tokens);
    }
    if (this.#previous) {
      for (const [name, total] of tokens) {
        const made = Math.max(0, total - (this.#previous.tokens.get(name) ?? total));
        point.output.set(name, made / (now - this.#previous.time));
      }
      this.#sampled.push(point);
    }
    this.#previous = { time: now, tokens };
    const isRecent = ({ time }) => time >= now - KEPT_SECONDS;
    this.#rebuilt = this.#rebuilt.filter(isRecent);
    this.#sampled = this.#sampled.filter(isRecent);
    this.#requests = this.#requests.filter(isRecent).slice(-200);
  }

  note(request) {
    this.#requests.push(request);
    const arrived = request.time - request.total_seconds;
    const sent = request.variant ? arrived + request.wait_seconds : request.time;
    const writing = Math.min(arrived + (request.first_token_seconds ?? 0), request.time - 0.001);
    for (let i = this.#rebuilt.length - 1; this.#rebuilt[i]?.time > arrived; i--) {
      const point = this.#rebuilt[i];
      const overlap = (from, to) =>
        Math.max(0, Math.min(to, point.time) - Math.max(from, point.time - 1));
      const share = overlap(writing, request.time) / (request.time - writing);
      point.queued += overlap(arrived, sent);
      add(point.running, request.variant, overlap(sent, request.time));
      add(point.output, request.variant, share * request.output_tokens);
    }
  }
}
