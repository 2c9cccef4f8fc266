// Building and updating elements. Strings only ever become text nodes.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "circle", "text"]);

export const byId = (id) => document.getElementById(id);

/** An element. Attributes and children that are null, undefined, false or "" are left out. */
export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) setAttribute(element, name, value);
  }
  element.append(...children.flat(Infinity).filter(isPresent));
  return element;
}

/** Make `parent` hold `children`, changing only what differs, so focus and selections survive. */
export function render(parent, ...children) {
  patch(parent, h("div", {}, children));
}

function patch(parent, model) {
  const wanted = [...model.childNodes];
  wanted.forEach((node, index) => {
    const present = parent.childNodes[index];
    if (!present) parent.append(node);
    else if (present.nodeName !== node.nodeName) present.replaceWith(node);
    else if (node.nodeType !== Node.TEXT_NODE) patchElement(present, node);
    else if (present.data !== node.data) present.data = node.data;
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function patchElement(element, model) {
  for (const name of element.getAttributeNames()) {
    if (!model.hasAttribute(name)) element.removeAttribute(name);
  }
  for (const { name, value } of model.attributes) {
    if (element.getAttribute(name) !== value) setAttribute(element, name, value);
  }
  patch(element, model);
}

function setAttribute(element, name, value) {
  // The page's policy forbids style attributes, but not the style object.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

const isPresent = (value) => ![null, undefined, false, ""].includes(value);

/** Run `change`, and keep the element scrolled to its end unless the reader has scrolled away. */
export function followingEnd(element, change) {
  const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 24;
  change();
  if (atEnd) element.scrollTop = element.scrollHeight;
}
