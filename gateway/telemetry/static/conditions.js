// What a model's or a replica's status comes to, in the words that the page uses.

import { sentence, sum } from "./format.js";

const COMING_UP = new Set(["preparing", "starting", "waking"]);
const GOING_DOWN = new Set(["draining", "stopping", "falling_asleep"]);

export const isComingUp = (variant) => COMING_UP.has(variant.state) || variant.wanted;

export const isUp = (variant) => variant.state === "ready" || isComingUp(variant);

export const runningOf = (model) => sum(model.variants.map((variant) => variant.running));

export const totalBytes = (byDevice) => sum(Object.values(byDevice ?? {}));

export function servingOf(model) {
  const ready = model.variants.filter((variant) => variant.state === "ready");
  return ready.find((v) => v.chosen) ?? ready.find((v) => v.running) ?? ready[0];
}

/** Its variant's name, and its number if the variant has several replicas. */
export function replicaName(model, { name, replica }) {
  const hasCopies = model?.variants.some((other) => other.name === name && other.replica > 0);
  return hasCopies ? `${name} #${replica}` : name;
}

const isTooLarge = (variant) => variant.state === "stopped" && !variant.footprint_bytes;

/** Why it cannot serve, or "". */
export function troubleOf(variant) {
  const isOut = ["failed", "unavailable"].includes(variant.state) || isTooLarge(variant);
  return isOut ? variant.detail : variant.failure;
}

export function replicaCondition(variant) {
  const { state, wanted, failure } = variant;
  if (state === "ready") return { label: "Ready", tone: "good" };
  if (state === "unavailable") return { label: "Unavailable", tone: "bad" };
  if (failure && isComingUp(variant)) return { label: "Retrying", tone: "busy" };
  if (COMING_UP.has(state) || GOING_DOWN.has(state)) {
    return { label: sentence(state.replace("_", " ")), tone: "busy" };
  }
  if (wanted) return { label: "Waiting", tone: "busy" };
  if (isTooLarge(variant)) return { label: "Cannot run", tone: "bad" };
  if (state === "failed" || failure) return { label: "Failed", tone: "bad" };
  return { label: state === "asleep" ? "Asleep" : "Not loaded" };
}

/** That of its most telling replica. `isBroken` is true if none of them can serve. */
export function modelCondition(model) {
  const { variants } = model;
  if (!variants.length) return { label: "Reading", tone: "busy", troubled: [] };
  const troubled = variants.filter(troubleOf);
  const telling =
    servingOf(model) ??
    variants.find(isComingUp) ??
    variants.find(({ state }) => GOING_DOWN.has(state) || state === "asleep") ??
    variants.find((variant) => !troubleOf(variant)) ??
    variants[0];
  const isBroken = troubled.length === variants.length;
  return { ...replicaCondition(telling), telling, troubled, isBroken };
}
