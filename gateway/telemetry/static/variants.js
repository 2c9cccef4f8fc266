// A row for each replica of each variant: its state, its load, and what can be done to it.

import { swatch, tint } from "./colours.js";
import { byId, h, render } from "./dom.js";
import { openLog } from "./engine-log.js";
import { bytes, count, sentence, sum } from "./format.js";
import { request } from "./gateway.js";

const TONES = { ready: "good", failed: "bad", unavailable: "bad", stopped: "", asleep: "" };
const LOADABLE = new Set(["stopped", "asleep", "failed"]);
const UNLOADABLE = new Set(["preparing", "starting", "ready", "asleep", "waking"]);

export function showVariants(model) {
  render(byId("variants"), model.variants.map((variant) => row(model, variant)));
  byId("variants").onclick = ({ target }) => {
    const { action, variant, replica } = target.dataset;
    if (action === "log") openLog(model.name, variant, replica);
    else if (action) command(action, model.name, variant);
  };
}

function row(model, variant) {
  const { name, replica, state, detail, chosen, running, slots, signals } = variant;
  const hasReplicas = model.variants.some((other) => other.name === name && other.replica > 0);
  const title = hasReplicas ? `${name} #${replica}` : name;
  const heldBytes = sum(Object.values(variant.memory_bytes));
  const facts = [
    variant.engine,
    variant.role !== "auto" && variant.role,
    variant.devices.join(" + "),
    heldBytes && bytes(heldBytes),
    variant.context && `${count(variant.context)} context`,
  ];
  const cautions = [
    variant.spilled_bytes && `${bytes(variant.spilled_bytes)} of weights in RAM`,
    ...variant.compromises,
  ].filter(Boolean);
  const tone = TONES[state] ?? "busy";
  const kv = signals?.kv_usage;
  const button = (action) => {
    const target = { "data-action": action, "data-variant": name, "data-replica": replica };
    const label = sentence(action);
    return h("button", { ...target, "aria-label": `${label} ${title}` }, label);
  };

  return h("li", { class: chosen && "chosen", style: tint(model, name), "data-name": title },
    h("div", { class: "who" },
      h("b", {}, swatch(), title),
      h("span", { class: "quiet small" }, facts.filter(Boolean).join(" · ")),
    ),
    h("span", { class: `state ${tone}`, title: detail }, sentence(state.replace("_", " "))),
    h("div", { class: "slots" },
      h("span", { class: "small" },
        h("span", {}, h("b", {}, running), slots && ` of ${slots}`),
        typeof kv === "number" && h("span", {}, `KV ${Math.round(100 * kv)}%`),
      ),
      h("div", { class: "bar" }, h("i", { style: `width: ${(100 * running) / (slots ?? 1)}%` })),
    ),
    h("div", { class: "actions" },
      button("log"),
      LOADABLE.has(state) && button("load"),
      UNLOADABLE.has(state) && button("unload"),
    ),
    state !== "ready" && detail && h("p", { class: `note ${tone}` }, sentence(detail)),
    cautions.length > 0 && h("p", { class: "note warn" }, sentence(cautions.join("; "))),
  );
}

async function command(action, model, variant) {
  const refusal = byId("action-error");
  refusal.hidden = true;
  try {
    await request(`admin/${action}`, { body: { model, variant } });
  } catch (error) {
    refusal.textContent = `Could not ${action} ${variant}: ${error.message}`;
    refusal.hidden = false;
  }
}
