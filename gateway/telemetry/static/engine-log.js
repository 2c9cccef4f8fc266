// The end of an engine's log, kept fresh while its dialog is open.

import { byId, followingEnd, render } from "./dom.js";
import { request } from "./gateway.js";

const LINES = 500;
const REFRESH_MS = 2000;

export async function openLog(model, variant, replica) {
  const [dialog, text] = [byId("log"), byId("log-text")];
  const watching = new AbortController();
  const path = `admin/log?${new URLSearchParams({ model, variant, replica, lines: LINES })}`;
  render(byId("log-title"), `Log of ${model} on ${variant}`);
  render(text);
  byId("log-close").onclick = () => dialog.close();
  dialog.onclose = () => watching.abort();
  dialog.showModal();

  while (!watching.signal.aborted) {
    const log = await request(path, { signal: watching.signal })
      .then((response) => response.text())
      .catch((error) => `Could not read the log: ${error.message}`);
    if (watching.signal.aborted) return;
    followingEnd(text, () => render(text, log || "This engine has written nothing."));
    await new Promise((resume) => setTimeout(resume, REFRESH_MS));
  }
}
