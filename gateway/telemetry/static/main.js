// The frame around the views: the header, what must always be seen, and the request for a key.

import { forgetErrors } from "./actions.js";
import { forgetConversations } from "./conversation.js";
import { drawNow, h, mount, redraw } from "./dom.js";
import { follow, live, refresh } from "./feed.js";
import { clock, duration, facts } from "./format.js";
import { key } from "./gateway.js";
import { keysView } from "./keys.js";
import { modelView } from "./model.js";
import { modelsView, sortAgain } from "./models.js";
import { playgroundView } from "./playground.js";
import { requestsView } from "./requests.js";
import { currentRoute, linkTo } from "./routes.js";
import { brand, stateLabel } from "./widgets.js";

const VIEWS = {
  models: ["Models", (name) => (name ? modelView(name) : modelsView())],
  playground: ["Playground", playgroundView],
  requests: ["Requests", requestsView],
  keys: ["Keys", keysView],
};

const focusContent = () => document.querySelector("main")?.focus({ preventScroll: true });

function page() {
  const route = currentRoute();
  const view = Object.hasOwn(VIEWS, route.view) ? route.view : "models";
  const [title, content] = VIEWS[view];
  const isLost = live.connection === "lost";
  const isLocked = live.connection === "locked";
  document.title = facts(isLost && "Offline", route.name, title, "Gearshift");
  return [
    h("button", { class: "skip", onclick: focusContent }, "Skip to the content"),
    h("header", { class: "top" }, masthead(isLocked ? null : view, route.name), alerts()),
    isLocked && keyForm(),
    !isLocked && live.status &&
      h("main", { key: view, class: isLost && "stale", tabindex: -1 }, content(route.name)),
  ];
}

/** The playground's link carries the model that is being looked at. */
function masthead(shown, model) {
  const tab = ([view, [title]]) => {
    const carries = view === "playground" && live.models.get(model)?.task === "chat";
    const href = linkTo(view, carries && model);
    return h("a", { href, "aria-current": view === shown && "page" }, title);
  };
  const forgetKey = () => {
    key.forget();
    forgetConversations();
    location.reload();
  };
  const { status } = live;
  return h("div", { class: "masthead" },
    brand(linkTo("models")),
    shown && h("nav", { "aria-label": "Views" }, Object.entries(VIEWS).map(tab)),
    h("div", { class: "aside" },
      h("span", { id: "connection", role: "status" }, stateLabel(connection())),
      shown && status &&
        h("span", { class: "about" },
          `v${status.version} · up ${duration(status.uptime_seconds)}`,
        ),
      h("a", { href: "docs" }, "API"),
      // A link cannot carry the key.
      shown && !key.get() && h("a", { href: "metrics" }, "Metrics"),
      shown && key.get() && h("button", { onclick: forgetKey }, "Forget key"),
    ),
  );
}

function connection() {
  if (live.connection === "connecting") return { label: "Connecting" };
  if (live.connection === "locked") return { label: "Locked" };
  if (live.connection === "lost") return { label: "Reconnecting", tone: "bad" };
  return live.status.ready ? { label: "Live", tone: "good" } : { label: "Not ready", tone: "busy" };
}

function alerts() {
  const since = live.status && ` This page shows how things stood at ${clock(live.time)}.`;
  return h("div", { id: "alerts", role: "alert" },
    live.connection === "lost" && h("p", {}, live.refusal.message, since, " Trying again."),
    live.connection === "live" && live.status.problems.map((problem) => h("p", {}, problem)),
  );
}

function keyForm() {
  const { status, message } = live.refusal;
  const isFirstAsk = status === 401 && !key.get();
  const onsubmit = (event) => {
    event.preventDefault();
    key.set(event.target.elements.key.value.trim());
    event.target.reset();
    refresh();
  };
  return h("main", { key: "door" },
    h("form", { class: "card door", onsubmit },
      h("h1", {}, "This gateway needs an admin key"),
      h("p", { id: "key-refusal", class: isFirstAsk ? "quiet" : "problem", role: "alert" },
        isFirstAsk ? "Use one of server.api_keys that has admin: true." : message,
      ),
      h("div", { class: "entry" },
        h("input", {
          name: "key",
          type: "password",
          "aria-label": "Admin key",
          placeholder: "Admin key",
          autocomplete: "current-password",
          pattern: "\\s*[ -~]+\\s*",
          title: "Letters, digits and punctuation in ASCII",
          required: true,
          autofocus: true,
        }),
        h("button", { class: "primary" }, "Connect"),
      ),
      h("p", { class: "quiet small" }, "The key stays in this tab, until you close it."),
    ),
  );
}

addEventListener("hashchange", () => {
  const isChoosing = document.activeElement.matches("select");
  forgetErrors();
  sortAgain();
  drawNow();
  scrollTo(0, 0);
  if (!isChoosing) focusContent();
});
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, textarea, select")) return;
  event.preventDefault();
  search.focus();
});
addEventListener("resize", redraw);
mount(document.getElementById("page"), page);
follow();
