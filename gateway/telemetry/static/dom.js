// Views are functions from state to descriptions of elements. Strings only ever become text.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "circle", "text"]);
// Windows' and macOS's default interval.
const DOUBLE_CLICK_MS = 500;

const mounted = new Map();
const drawn = new WeakMap();
const scrolledAway = new WeakMap();
let isDue = false;

/**
 * Describes an element. Attributes and children that are null, undefined, false or "" are left out.
 * `key` keeps an element, and its focus, with its subject when a list changes. `follow` keeps it
 * scrolled to its end, unless the reader scrolls away. A child that is a function is given the
 * element, to measure it. A description that is given again costs nothing to draw.
 */
export const h = (tag, attributes = {}, ...children) => ({ tag, attributes, children });

/** Keeps `element` showing `view()`, until the function that this returns is called. */
export function mount(element, view) {
  mounted.set(element, view);
  patchChildren(element, [view()]);
  return () => mounted.delete(element);
}

/** Draws in the next frame. This follows every handler without being asked. */
export function redraw() {
  if (!isDue) requestAnimationFrame(drawNow);
  isDue = true;
}

export function drawNow() {
  isDue = false;
  for (const [element, view] of mounted) patchChildren(element, [view()]);
}

const isPresent = (value) => ![null, undefined, false, ""].includes(value);

/** Without a `key`, a child is known by its place, counting those that are left out. */
function identify(parent, children, path = "", found = new Map()) {
  children.forEach((given, index) => {
    const child = typeof given === "function" ? given(parent) : given;
    if (Array.isArray(child)) identify(parent, child, `${path}${index}.`, found);
    else if (isPresent(child)) {
      found.set(`${path}${child.attributes?.key ?? index}<${child.tag}`, child);
    }
  });
  return found;
}

function patchChildren(parent, children) {
  const wanted = identify(parent, children);
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const id = drawn.get(node)?.id;
    if (wanted.has(id)) kept.set(id, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [id, child] of wanted) {
    const node = kept.get(id) ?? create(child.tag);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    const before = drawn.get(node)?.child;
    if (child === before) continue;
    if (child.tag) patchElement(node, child, before?.attributes ?? {});
    else patchText(node, String(child));
    drawn.set(node, { id, child });
  }
}

function create(tag) {
  if (!tag) return document.createTextNode("");
  if (SVG_TAGS.has(tag)) return document.createElementNS("http://www.w3.org/2000/svg", tag);
  return document.createElement(tag);
}

function patchText(node, text) {
  // Appending keeps a reader's selection while an answer grows.
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

function patchElement(element, { attributes, children }, before) {
  const { key, follow, value, ...plain } = attributes;
  for (const name in { ...before, ...plain }) {
    if (attributes[name] !== before[name]) setAttribute(element, name, plain[name]);
  }
  patchChildren(element, children);
  // An option's value falls back on its text, so it is set even when the two seem equal.
  const isNew = !("value" in before);
  if (value !== undefined && (isNew || element.value !== value)) element.value = value;
  if (follow) keepAtEnd(element);
}

function keepAtEnd(element) {
  element.onscroll ??= () => {
    const isAway = element.scrollHeight - element.scrollTop - element.clientHeight > 32;
    scrolledAway.set(element, isAway);
  };
  if (!scrolledAway.get(element)) element.scrollTop = element.scrollHeight;
}

function setAttribute(element, name, value) {
  if (name.startsWith("on")) element[name] = value ? (event) => handle(value, event) : null;
  // The page's policy forbids style attributes, but not the style object.
  else if (name === "style") element.style.cssText = value || "";
  else if (name.startsWith("aria-") && value !== undefined) element.setAttribute(name, value);
  else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  else element.removeAttribute(name);
}

async function handle(handler, event) {
  redraw();
  await handler(event);
  redraw();
}

// A press often puts another control under the pointer or the focus: Load becomes Unload, Send
// becomes Stop, a dialog opens. The second half of a double press must not reach that control.
let lastPress = {};
addEventListener("click", (event) => {
  const control = event.target.closest("button, a, summary");
  if (!control) return;
  const press = { control, label: control.textContent, time: event.timeStamp };
  const isRelabelled = control === lastPress.control && press.label !== lastPress.label;
  if (event.detail > 1 || (isRelabelled && press.time - lastPress.time < DOUBLE_CLICK_MS)) {
    event.preventDefault();
    event.stopPropagation();
  } else {
    lastPress = press;
  }
}, { capture: true });
addEventListener("keydown", (event) => {
  const isHeldDown = event.repeat && event.key === "Enter";
  if (isHeldDown && event.target.closest("button")) event.preventDefault();
});
