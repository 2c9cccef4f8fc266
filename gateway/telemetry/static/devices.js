// Each device's memory as a stacked bar, under its node's name if there are several nodes.

import { legend } from "./chart.js";
import { NEUTRAL, tint } from "./colours.js";
import { h } from "./dom.js";
import { bytes, sum } from "./format.js";

// The most that Gearshift holds back unasked. Only a tighter cap is worth a mention.
const USUAL_RESERVE_BYTES = 2 ** 30;
const SHADES = [1, 0.55, 0.3, 0.75];

export function deviceGauges(devices, models) {
  const nodes = [...new Set(devices.map((device) => device.node))];
  return h("div", { id: "devices" }, nodes.map((node) => [
    nodes.length > 1 && h("h3", {}, node ? `Node ${node}` : "This machine"),
    devices.filter((device) => device.node === node).map((device) => gauge(device, models)),
  ]));
}

function gauge(device, models) {
  const tenants = models.flatMap((model) =>
    model.variants.map((variant) => ({
      name: tenantName(model, variant, models),
      style: tint(model, variant.name),
      size: variant.memory_bytes[device.name] ?? 0,
    })),
  ).filter(({ size }) => size > 0);
  shadeRepeats(tenants);
  const others = { name: "other programs", style: NEUTRAL, size: device.others_bytes };
  const parts = [...tenants, others].filter((part) => part.size > 0);
  const usedBytes = sum(parts.map((part) => part.size));
  const freeBytes = Math.max(0, device.total_bytes - usedBytes);
  const percent = (size) => (100 * size) / Math.max(device.total_bytes, usedBytes, 1);
  const isCapped = device.total_bytes - device.capacity_bytes > USUAL_RESERVE_BYTES;
  const fullness = [h("b", {}, bytes(usedBytes)), ` of ${bytes(device.total_bytes)}`];

  return h("div", { class: "device", "data-name": device.name },
    h("p", {},
      h("b", {}, device.name),
      h("span", { class: "quiet small label", title: device.label }, device.label),
      h("span", { class: "small" }, fullness),
    ),
    h("div", { class: "bar" }, parts.map(({ name, style, size }) =>
      h("i", { style: `${style}; width: ${percent(size)}%`, title: `${name}: ${bytes(size)}` }),
    )),
    legend([
      ...parts.map((part) => ({ ...part, figure: bytes(part.size) })),
      { name: "free", style: "--colour: var(--track)", figure: bytes(freeBytes) },
      ...(isCapped ? [{ name: "may use", figure: bytes(device.capacity_bytes) }] : []),
    ]),
  );
}

/** Models on one engine have one colour, so each after the first gets a paler shade of it. */
function shadeRepeats(tenants) {
  const seen = new Map();
  for (const tenant of tenants) {
    const repeats = seen.get(tenant.style) ?? 0;
    seen.set(tenant.style, repeats + 1);
    tenant.style += `; opacity: ${SHADES[repeats % SHADES.length]}`;
  }
}

function tenantName(model, variant, models) {
  if (models.length === 1) return variant.name;
  return model.variants.length === 1 ? model.name : `${model.name} ${variant.name}`;
}
