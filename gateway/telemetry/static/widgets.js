// The small parts that several views share.

import { h, mount } from "./dom.js";

// Each is drawn in a square of 16 units.
const ICONS = {
  close: "M4 4l8 8M12 4l-8 8",
  image: "M2.5 3h11v10h-11zM2.5 11l3.5-3.5 3 3 1.5-1.5 3 3M10.5 6h.01",
  plus: "M8 3v10M3 8h10",
  remove: "M3 4.5h10M6.5 4.5v-2h3v2M4.5 4.5l.5 9h6l.5-9",
};

export const icon = (name) =>
  h("svg", { class: "icon", viewBox: "0 0 16 16", "aria-hidden": true },
    h("path", { d: ICONS[name] }),
  );

export const iconButton = (name, label, onclick) =>
  h("button", { type: "button", class: "bare", "aria-label": label, title: label, onclick },
    icon(name),
  );

export const brand = (href) =>
  h("a", { class: "brand", href },
    h("img", { src: "static/icon.svg", alt: true, width: 26, height: 26 }),
    "Gearshift",
  );

export const stateLabel = ({ label, tone = "" }) => h("span", { class: `state ${tone}` }, label);

export const bar = (share, style = "") =>
  h("div", { class: "bar" }, h("i", { style: `${style}; width: ${Math.min(100, 100 * share)}%` }));

/** One of the gateway's messages, whose names are in backticks. */
export const message = (text) =>
  text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));

export const empty = (...text) => h("p", { class: "empty" }, text);

export const card = (size, title, unit, ...content) =>
  h("section", { class: `card ${size}` },
    h("h2", {}, title, unit && h("small", {}, unit)),
    content,
  );

/** Each is `{ name, value, note }`. */
export const figures = (...items) =>
  h("dl", { class: "figures" }, items.filter(Boolean).map(({ name, value, note }) =>
    h("div", { key: name },
      h("dt", {}, name),
      h("dd", {}, value),
      note && h("dd", { class: "small" }, note),
    ),
  ));

export const searchBox = (label, value, onchange) =>
  h("input", {
    type: "search",
    "aria-label": label,
    placeholder: label,
    "aria-keyshortcuts": "/",
    value,
    oninput: (event) => onchange(event.target.value),
  });

/** Buttons of which one is pressed. Each is `{ name, total, tone }`. */
export const filters = (choices, chosen, onchange) =>
  h("div", { class: "filters", role: "group" }, choices.map(({ name, total, tone }) =>
    h("button", { "aria-pressed": name === chosen, onclick: () => onchange(name) },
      name, " ", h("span", { class: (total && tone) || "quiet" }, total),
    ),
  ));

/** `options` are `[value, text]`. */
export const select = (attributes, options, onchange) =>
  h("select", { ...attributes, onchange: (event) => onchange(event.target.value) },
    options.map(([value, text]) => h("option", { key: value, value }, text)),
  );

/**
 * Each row is laid out as a grid, so a phone can stack its cells. That hides a table's meaning from
 * some screen readers, so the roles are stated. `columns` maps each cell's class to its heading.
 */
export function table(attributes, columns, rows) {
  const headings = Object.entries(columns).map(([name, heading]) =>
    h("th", { role: "columnheader", class: name }, h("span", {}, heading)),
  );
  return h("table", { role: "table", ...attributes },
    h("thead", {}, h("tr", { role: "row" }, headings)),
    h("tbody", {}, rows),
  );
}

/** `cells` has the keys of `columns`, and `note` goes under them all. */
export const tableRow = (columns, { cells, note, ...attributes }) =>
  h("tr", { role: "row", ...attributes },
    Object.entries(columns).map(([name, heading]) =>
      h("td", { role: "cell", class: name, "data-label": heading }, cells[name]),
    ),
    note && h("td", { role: "cell", class: "notes" }, note),
  );

/** Shows `view(close)` over the page. Resolves to what `close` is given; Escape gives nothing. */
export function openDialog(title, view, size = "") {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.className = `card ${size}`;
  dialog.ariaLabel = title;
  let result;
  const close = (value) => {
    result = value;
    dialog.close();
  };
  const unmount = mount(dialog, () => [
    h("h2", {}, title, iconButton("close", "Close", () => close())),
    view(close),
  ]);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      unmount();
      dialog.remove();
      resolve(result);
    };
  });
}

/** Resolves to true if the reader agrees. The focus starts on Cancel. */
export const confirm = (title, content, verb, tone = "primary") =>
  openDialog(title, (close) => [
    content,
    h("div", { class: "buttons" },
      h("button", { autofocus: true, onclick: () => close() }, "Cancel"),
      h("button", { class: tone, onclick: () => close(true) }, verb),
    ),
  ]);

/** Tells a screen reader of something that others can see. */
export function announce(text) {
  document.getElementById("spoken").textContent = text;
}
