// Numbers as people read them.

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export const count = (number) => Math.round(number).toLocaleString("en");

/** Keeps a decimal where it matters: a large model on a CPU makes 0.8 tokens a second. */
export const rate = (number) => (number < 10 ? `${Number(number.toFixed(1))}` : count(number));

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function bytes(number) {
  const mib = number / 2 ** 20;
  if (mib < 1) return `${Math.round(mib * 1024)} KiB`;
  return mib < 1024 ? `${Math.round(mib)} MiB` : `${(mib / 1024).toFixed(1)} GiB`;
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 2 * 3600) return `${Math.round(seconds / 60)} min`;
  if (seconds < 2 * 86400) return `${Math.round(seconds / 3600)} h`;
  return `${Math.round(seconds / 86400)} days`;
}

const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

export const clock = (seconds) => CLOCK.format(seconds * 1000);

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const compact = (number) => COMPACT.format(number);

/** The parts that there are, with dots between them. */
export const facts = (...parts) => parts.filter(Boolean).join(" · ");

const LIST = new Intl.ListFormat("en-GB");

export const listed = (names) => LIST.format(names);

/** True if each word of `query` is in one of `texts`. */
export function matches(query, ...texts) {
  const text = texts.join(" ").toLowerCase();
  return query.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}
