// The page's addresses: `#/VIEW`, or `#/VIEW/MODEL`.

export const linkTo = (view, model) => `#/${view}${model ? `/${encodeURIComponent(model)}` : ""}`;

export function currentRoute() {
  const [, view, ...name] = location.hash.split("/");
  try {
    return { view: view || "models", name: decodeURIComponent(name.join("/")) };
  } catch {
    return { view, name: name.join("/") }; // typed by hand, with a bare percent sign
  }
}
