// Each engine has one colour throughout. Its second variant within a model gets another.

import { h } from "./dom.js";

const PALETTE_SIZE = 8; // --series-0 to --series-7 in base.css
const seats = new Map();

export const NEUTRAL = "--colour: var(--neutral)";

/** One replica of each of the model's variants. */
export const distinctVariants = (model) =>
  model.variants.filter((one, index, all) => all.findIndex((v) => v.name === one.name) === index);

/** A style that sets `--colour`, which the style sheet uses for fills and strokes. */
export function tint(model, name) {
  const variants = distinctVariants(model);
  const engine = variants.find((variant) => variant.name === name)?.engine;
  if (!engine) return NEUTRAL;
  const rank = variants.filter((v) => v.engine === engine).findIndex((v) => v.name === name);
  const seat = `${engine} ${rank}`;
  if (!seats.has(seat)) seats.set(seat, seats.size % PALETTE_SIZE);
  return `--colour: var(--series-${seats.get(seat)})`;
}

/** Hand out colours in the configuration's order, so they do not depend on what is drawn first. */
export function seatAll(models) {
  for (const model of models) for (const variant of model.variants) tint(model, variant.name);
}

export const swatch = (style) => h("i", { class: "swatch", style });
