// Talking to the gateway. Paths are relative, so the page works under a proxy's prefix.
//
// A browser opens six connections to a host, for all its tabs together, and makes further requests
// wait. So only answers hold a connection, never all six, and any other request has a deadline.

const KEY_ITEM = "gearshift-key";
const DEADLINE_MS = 8000;
const STREAM_LOCKS = ["stream 1", "stream 2", "stream 3", "stream 4"];

export const key = {
  get: () => sessionStorage.getItem(KEY_ITEM),
  set: (value) => sessionStorage.setItem(KEY_ITEM, value),
  forget: () => sessionStorage.removeItem(KEY_ITEM),
};

export class Refusal extends Error {
  /** `problem` is the `error` of the gateway's reply. */
  constructor(problem, status) {
    super(problem?.message ?? `The reply was HTTP ${status}.`);
    this.code = problem?.code;
    this.status = status;
  }
}

export const withKey = (headers) => ({
  ...(key.get() && { authorization: `Bearer ${key.get()}` }),
  ...headers,
});

/** GET, or POST if there is a body. Throws a `Refusal` with the gateway's own words. */
export async function request(path, { query, body, method, headers, signal } = {}) {
  const given = Object.entries(query ?? {}).filter(([, value]) => value !== undefined);
  const response = await fetch(query ? `${path}?${new URLSearchParams(given)}` : path, {
    method: method ?? (body ? "POST" : "GET"),
    body: body && JSON.stringify(body),
    headers: withKey({ ...(body && { "content-type": "application/json" }), ...headers }),
    cache: "no-store", // or the browser makes requests for one address take turns
    signal: signal ?? AbortSignal.timeout(DEADLINE_MS),
  }).catch((error) => {
    const isLate = error.name === "TimeoutError";
    throw new Error(`The gateway ${isLate ? "did not answer in time" : "cannot be reached"}.`);
  });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw new Refusal(reply.error, response.status);
}

export const requestJson = async (path, options) => (await request(path, options)).json();

/** Runs `work` once it may hold a connection. Browsers have locks only for HTTPS and localhost. */
export async function inTurn(signal, work) {
  signal.throwIfAborted();
  if (!navigator.locks) return work();
  const waiting = new AbortController();
  const options = { signal: AbortSignal.any([signal, waiting.signal]) };
  let done;
  await Promise.allSettled(STREAM_LOCKS.map((name) =>
    navigator.locks.request(name, options, () => {
      if (waiting.signal.aborted) return;
      waiting.abort();
      return (done = work());
    }),
  ));
  return done ?? Promise.reject(signal.reason);
}

/** The JSON of each server-sent event. `EventSource` would do, but cannot send a key. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (unfinished + part.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}
