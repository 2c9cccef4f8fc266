// The JSON Schemas of the OpenAPI document, as lists of fields that open one level at a time.

import { h } from "./dom.js";
import { facts } from "./format.js";

// Larger bounds are only those of a machine's integers.
const LARGEST_STATED = 1e9;

let named = {};
const opened = new Set();

export const useSchemas = (schemas) => (named = schemas);

/** Its content is made only while it is open, since a schema may contain itself. */
export function disclosure(path, attributes, summary, content) {
  const ontoggle = ({ target }) => (target.open ? opened.add(path) : opened.delete(path));
  return h("details", { ...attributes, ontoggle },
    h("summary", {}, summary),
    opened.has(path) && content(),
  );
}

const nameOf = (schema) => schema.$ref?.split("/").at(-1);
const resolve = (schema) => (schema.$ref ? named[nameOf(schema)] : schema);
const choicesOf = (schema) => schema.anyOf ?? schema.oneOf;

function typeOf(given) {
  const schema = resolve(given);
  if (schema.properties) return nameOf(given) ?? "object";
  const values = schema.enum ?? ("const" in schema && [schema.const]);
  if (values) return values.map((value) => JSON.stringify(value)).join(" | ");
  const choices = choicesOf(schema)?.filter(({ type }) => type !== "null");
  if (choices) return choices.map(typeOf).join(" | ");
  const item = schema.items && typeOf(schema.items);
  if (item) return item.includes(" | ") ? `array of (${item})` : `array of ${item}`;
  return schema.type ?? "any";
}

/** The objects that a value may be or hold, each as `[name, schema]`. */
function objectsIn(given) {
  const schema = resolve(given);
  if (schema.properties) return [[nameOf(given), schema]];
  const { items, contentSchema, additionalProperties } = schema;
  const inner = [choicesOf(schema), items, contentSchema, additionalProperties];
  return inner.flat().filter((each) => each && each !== true).flatMap(objectsIn);
}

function notes(given) {
  const all = [given, ...(choicesOf(given) ?? [])];
  const first = (name) => all.find((schema) => name in schema)?.[name];
  const bound = (words, name) =>
    Math.abs(first(name)) < LARGEST_STATED && `${words} ${first(name)}`;
  const usual = JSON.stringify(given.default ?? null);
  return facts(
    first("description")?.replace(/\.$/, ""),
    bound("from", "minimum"),
    bound("above", "exclusiveMinimum"),
    bound("up to", "maximum"),
    !["null", '""', "[]", "{}"].includes(usual) && `default ${usual}`,
  );
}

export function field(path, name, schema, isRequired) {
  const line = [
    h("code", {}, name),
    h("span", { class: "type" }, typeOf(schema)),
    isRequired && h("span", { class: "warn small" }, "required"),
    notes(schema) && h("p", { class: "quiet small" }, notes(schema)),
  ];
  const here = `${path}/${name}`;
  const isNested = objectsIn(schema).length > 0;
  return h("li", {}, isNested ? disclosure(here, {}, line, () => fields(here, schema)) : line);
}

/** The required fields and those of `example` come first, and the rest by the alphabet. */
export function fields(path, schema, example = {}) {
  const objects = objectsIn(schema);
  return objects.map(([title, { properties, required = [] }]) => {
    const all = Object.keys(properties).sort();
    const names = new Set([...Object.keys(example), ...required, ...all]);
    return [
      objects.length > 1 && h("h4", {}, title),
      h("ul", { class: "fields" }, [...names].filter((name) => name in properties).map((name) =>
        field(`${path}/${title}`, name, properties[name], required.includes(name)),
      )),
    ];
  });
}
