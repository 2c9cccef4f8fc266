// The page's copy of the gateway's state, kept fresh by polling /admin/updates.

import { seatAll } from "./colours.js";
import { Decisions } from "./decisions.js";
import { redraw } from "./dom.js";
import { requestJson } from "./gateway.js";
import { Timeline } from "./timeline.js";

const POLL_MS = 1000;
const KEPT_REQUESTS = 1000;

export const live = {
  /** "connecting", "live", "lost", or "locked" until an admin's key is given. */
  connection: "connecting",
  /** Why it is lost or locked. */
  refusal: null,
  /** The gateway's clock at the last update. */
  time: 0,
  connectedAt: 0,
  status: null,
  /** By name, in the configuration's order. */
  models: new Map(),
  /** Oldest first. */
  requests: [],
  decisions: new Decisions(),
};

const timelines = new Map();
let cursor = "";
let serial = 0;
let wake = () => {};
let waiters = [];

/** A model has one only once it is used or looked at, since most of a library is neither. */
export function timelineOf(name) {
  if (!timelines.has(name)) timelines.set(name, new Timeline(live.time));
  return timelines.get(name);
}

/** Polls now. Resolves once a poll that began after the call has ended. */
export const refresh = () =>
  new Promise((resolve) => {
    waiters.push(resolve);
    wake();
  });

export async function follow() {
  document.addEventListener("visibilitychange", () => {
    cursor = ""; // A hidden tab does not poll, so its charts are rebuilt when it is next seen.
    if (!document.hidden) refresh();
  });
  for (;;) {
    const served = waiters.splice(0);
    await poll();
    redraw();
    for (const resolve of served) resolve();
    if (waiters.length) continue;
    await new Promise((resume) => {
      wake = resume;
      if (!document.hidden && live.connection !== "locked") setTimeout(resume, POLL_MS);
    });
  }
}

async function poll() {
  let update;
  try {
    update = await requestJson("admin/updates", { query: { since: cursor } });
  } catch (error) {
    live.connection = [401, 403].includes(error.status) ? "locked" : "lost";
    live.refusal = error;
    cursor = "";
    return;
  }
  cursor = update.cursor;
  live.connection = "live";
  take(update);
}

function take({ time, whole, status, names, entries }) {
  if (whole) {
    Object.assign(live, { connectedAt: time, requests: [], decisions: new Decisions() });
    timelines.clear();
  }
  Object.assign(live, { time, status });
  if (names) live.models = new Map(names.map((name) => [name, live.models.get(name)]));
  for (const model of status.models) {
    live.models.set(model.name, model);
    if (model.queued || model.variants.some((variant) => variant.running)) timelineOf(model.name);
  }
  seatAll(status.models);

  for (const entry of entries) {
    entry.serial = serial++; // A client may give two requests the same id.
    live.decisions.note(entry);
    if (entry.type !== "request") continue;
    live.requests.push(entry);
    if (live.models.has(entry.model)) timelineOf(entry.model).note(entry);
  }
  live.requests = live.requests.slice(-KEPT_REQUESTS);

  for (const [name, timeline] of timelines) {
    if (live.models.has(name)) timeline.sample(time, live.models.get(name));
    else timelines.delete(name);
  }
}
