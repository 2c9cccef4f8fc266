// Staying connected to /admin/events, and asking for a key when one is needed.

import { byId } from "./dom.js";
import { events, key, request } from "./gateway.js";

const RETRY_MS = 2000;
// An update is due every second, so this much silence is a dead connection.
const SILENCE_MS = 15000;

/** Calls `onUpdate(update, isFirst)`. The first update of a connection has the recent history. */
export async function follow(onUpdate, onLost) {
  byId("forget-key").onclick = () => {
    key.forget();
    location.reload();
  };
  for (;;) {
    const refusal = await listen(onUpdate).catch((error) => error);
    if (refusal?.status === 401 || refusal?.status === 403) {
      onLost("Locked");
      await askForKey(refusal);
    } else {
      onLost("Reconnecting");
      await new Promise((resume) => setTimeout(resume, RETRY_MS));
    }
  }
}

async function listen(onUpdate) {
  const connection = new AbortController();
  let watchdog;
  const expectMore = () => {
    clearTimeout(watchdog);
    watchdog = setTimeout(() => connection.abort(), SILENCE_MS);
  };
  try {
    expectMore();
    const response = await request("admin/events", { signal: connection.signal });
    byId("key-form").hidden = true;
    byId("forget-key").hidden = !key.get();
    byId("metrics-link").hidden = Boolean(key.get()); // a link cannot carry the key
    let isFirst = true;
    for await (const update of events(response)) {
      expectMore();
      try {
        onUpdate(update, isFirst);
      } catch (error) {
        reportError(error); // the page's own fault, which reconnecting would only hide
      }
      isFirst = false;
    }
  } finally {
    clearTimeout(watchdog);
    connection.abort();
  }
}

function askForKey(refusal) {
  const isFirstAsk = refusal.status === 401 && !key.get();
  byId("key-refusal").textContent = isFirstAsk
    ? "Use one of server.api_keys that has admin: true."
    : refusal.message;
  byId("key-refusal").className = isFirstAsk ? "quiet" : "problem";
  key.forget();
  byId("log").close();
  byId("board").hidden = byId("forget-key").hidden = true;
  byId("key-form").hidden = false;
  byId("key").focus();
  return new Promise((resume) => {
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      key.set(byId("key").value.trim());
      event.target.reset();
      resume();
    };
  });
}
