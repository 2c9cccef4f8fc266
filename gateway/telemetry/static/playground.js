// Chatting with a model, or with two of its variants side by side.

import { evictedName } from "./actions.js";
import { distinctVariants, swatch, tint } from "./colours.js";
import { isComingUp, isUp, modelCondition, servingOf, troubleOf } from "./conditions.js";
import { conversationWith, recordOf } from "./conversation.js";
import { h, redraw } from "./dom.js";
import { live } from "./feed.js";
import { count, duration, facts, listed, plural, rate, sentence } from "./format.js";
import { requestJson } from "./gateway.js";
import { writingSpeed } from "./requests.js";
import { linkTo } from "./routes.js";
import { empty, icon, iconButton, message, select } from "./widgets.js";

const SAMPLING = {
  temperature: ["Temperature", { min: 0, max: 2 }],
  max_tokens: ["Max tokens", { min: 1, step: 1 }],
  top_p: ["Top p", { min: 0, max: 1 }],
  top_k: ["Top k", { min: 0, step: 1 }],
  min_p: ["Min p", { min: 0, max: 1 }],
  seed: ["Seed", { step: 1 }],
};
const EFFORTS = ["none", "low", "medium", "high"];
const CUTS = {
  length: "The answer was cut at the limit of tokens. Raise Max tokens for a longer one.",
  context: "The answer was cut, as the context is full. Older messages will be left out next time.",
  stopped: "Stopped.",
};
const TRANSCRIPT = {
  id: "chat",
  class: "scroll",
  role: "log",
  "aria-label": "Conversation",
  tabindex: 0,
  follow: true,
};
const IMAGE_FILE = { id: "images", type: "file", accept: "image/*", multiple: true, hidden: true };

let lastModel = "";
let showsSettings = false; // on a narrow screen; a wide one always has them

export function playgroundView(name) {
  const models = [...live.models.values()].filter((model) => model.task === "chat");
  const named = (wanted) => models.find((model) => model.name === wanted);
  const model = name
    ? named(name)
    : named(lastModel) ?? models.find(servingOf) ??
      models.find((each) => !modelCondition(each).isBroken) ?? models[0];
  if (!model) {
    const back = h("a", { href: linkTo("models") }, "All models");
    return h("section", { class: "card" }, empty(`There is no model ${name} to chat with. `, back));
  }
  lastModel = model.name;
  const chat = conversationWith(model.name);
  return h("div", { class: `playground card ${showsSettings ? "with-settings" : ""}` },
    h("h1", { class: "unseen" }, "Playground"),
    toolbar(models, model, chat),
    h("div", { key: model.name, ...TRANSCRIPT },
      chat.turns.length
        ? chat.turns.map((turn) => exchange(model, chat, turn))
        : empty(h("b", {}, model.name), "Send a message to see which variant answers, and why."),
    ),
    composer(model, chat),
    settings(chat),
  );
}

function toolbar(models, model, chat) {
  const variants = distinctVariants(model).map(({ name }) => name);
  const pinChoice = ({ pin }, index) => {
    const options = [["", "Any variant"], ...variants.map((name) => [name, name])];
    if (pin && !variants.includes(pin)) options.push([pin, `${pin} (gone)`]);
    const label = index ? "Variant to compare" : "Variant to answer";
    return select({ "aria-label": label, value: pin }, options, (name) => chat.pin(index, name));
  };
  const isComparing = chat.lanes.length > 1;
  const compare = () => {
    if (isComparing) return chat.lanes.pop();
    if (!chat.lanes[0].pin) chat.pin(0, servingOf(model)?.name ?? variants[0]);
    chat.pin(1, variants.find((name) => name !== chat.lanes[0].pin));
  };
  const names = models.map(({ name }) => [name, name]);
  const hasChoice = variants.length > 1 || chat.lanes.some(({ pin }) => pin);
  return h("div", { class: "toolbar" },
    select({ "aria-label": "Model", class: "model", value: model.name }, names, (name) => {
      lastModel = name;
      location.hash = linkTo("playground", name);
    }),
    hasChoice && chat.lanes.map(pinChoice),
    (variants.length > 1 || isComparing) &&
      h("button", { "aria-pressed": isComparing, onclick: compare }, "Compare"),
    h("button", { class: "push", onclick: () => chat.clear() }, "New chat"),
    h("button", {
      class: "settings-switch",
      "aria-pressed": showsSettings,
      onclick: () => (showsSettings = !showsSettings),
    }, "Settings"),
  );
}

function settings(chat) {
  const set = (name) => (value) => (chat.settings[name] = value);
  const number = ([name, [label, limits]]) =>
    h("label", {}, label, h("input", {
      type: "number",
      step: "any",
      ...limits,
      placeholder: "Default",
      value: chat.settings[name] ?? "",
      oninput: ({ target }) => set(name)(target.value),
    }));
  const efforts = [["", "Default"], ...EFFORTS.map((effort) => [effort, sentence(effort)])];
  return h("aside", { class: "settings scroll", "aria-label": "Settings" },
    h("label", { class: "whole" }, "System prompt", h("textarea", {
      rows: 7,
      placeholder: "How the model should behave",
      value: chat.system,
      oninput: ({ target }) => (chat.system = target.value),
    })),
    Object.entries(SAMPLING).map(number),
    h("label", { class: "whole" }, "Reasoning effort",
      select({ value: chat.settings.reasoning_effort ?? "" }, efforts, set("reasoning_effort")),
    ),
  );
}

function composer(model, chat) {
  const { draft } = chat;
  const sees = model.features.includes("vision");
  const send = (event) => {
    event.preventDefault();
    document.getElementById("chat").scrollTop = Number.MAX_SAFE_INTEGER;
    return chat.send();
  };
  const stop = () => chat.stop();
  const onkeydown = (event) =>
    event.key === "Enter" && !event.shiftKey && !event.isComposing && send(event);
  const take = (event) => {
    const { files } = event.clipboardData ?? event.dataTransfer ?? event.target;
    if (!files.length) return;
    event.preventDefault();
    const attached = attach(draft, [...files], sees);
    if (event.type === "change") event.target.value = "";
    return attached;
  };
  const ondragover = (event) => event.preventDefault();
  const choose = () => document.getElementById("images").click();
  return h("form", { class: "composer", onsubmit: send, onpaste: take, ondrop: take, ondragover },
    h("p", { class: "small warn", role: "status" }, draft.problem || warning(model, chat)),
    thumbnails(draft.images, (image) => draft.images.splice(draft.images.indexOf(image), 1)),
    h("div", { class: "entry" },
      sees && [
        h("input", { ...IMAGE_FILE, onchange: take }),
        h("button", { type: "button", "aria-label": "Attach an image", onclick: choose },
          icon("image"),
        ),
      ],
      h("textarea", {
        rows: 1,
        "aria-label": "Message",
        placeholder: "Message",
        value: draft.text,
        oninput: ({ target }) => Object.assign(chat.draft, { text: target.value, problem: "" }),
        onkeydown,
      }),
      h("button", { type: "button", class: "primary", onclick: chat.isAnswering ? stop : send },
        chat.isAnswering ? "Stop" : "Send",
      ),
    ),
  );
}

async function attach(draft, files, sees) {
  draft.problem = sees ? "" : "This model cannot see images.";
  for (const file of sees ? files : []) {
    const reader = new FileReader();
    if (file.type.startsWith("image/")) {
      reader.readAsDataURL(file);
      await new Promise((resume) => (reader.onloadend = resume));
    }
    if (reader.result) draft.images.push({ name: file.name, url: reader.result });
    else draft.problem = `${file.name} cannot be read as an image.`;
  }
}

const thumbnails = (images, onremove) =>
  images.length > 0 && h("ul", { class: "images" }, images.map((image) =>
    h("li", {},
      image.url
        ? h("img", { src: image.url, alt: image.name })
        : h("span", { class: "quiet small" }, `${image.name} was too large to keep`),
      onremove && iconButton("close", `Remove ${image.name}`, () => onremove(image)),
    ),
  ));

/** What the gateway says that a start would stop. It is asked again when what is loaded changes. */
let forecast = {};

function warning(model, chat) {
  const { isBroken, telling } = modelCondition(model);
  if (isBroken) return `${model.name} cannot be served: ${troubleOf(telling)}`;
  const isLoaded = ({ pin }) => model.variants.some((v) => isUp(v) && (!pin || v.name === pin));
  const pins = chat.lanes.filter((lane) => !isLoaded(lane)).map(({ pin }) => pin || undefined);
  if (!pins.length || !model.variants.length || chat.isAnswering) return "";

  const promised = live.status.devices.map((device) => device.promised_bytes);
  const question = JSON.stringify([model.name, pins, promised]);
  if (forecast.question !== question) {
    const asked = (forecast = { question, names: [] });
    const plans = pins.map((variant) =>
      requestJson("admin/plan", { query: { model: model.name, variant } }),
    );
    Promise.allSettled(plans).then((results) => {
      const evicts = results.flatMap(({ value }) => value?.evicts ?? []);
      asked.names = [...new Set(evicts.map(evictedName))];
      redraw();
    });
  }
  if (!forecast.names.length) return "";
  const stopped = listed(forecast.names);
  return `A message loads ${pins[0] ?? model.name}, which stops ${stopped} to make room.`;
}

function exchange(model, chat, turn) {
  const isLast = turn === chat.turns.at(-1);
  const again = () => {
    document.getElementById("chat").focus(); // The button is about to go.
    return chat.answerLast();
  };
  return h("div", { class: "exchange" },
    thumbnails(turn.images),
    turn.text && h("p", { class: "question" }, turn.text),
    h("div", { class: "answers" }, turn.answers.map((answer) => reply(model, answer))),
    isLast && !chat.isAnswering && h("button", { class: "again", onclick: again }, "Answer again"),
  );
}

function reply(model, answer) {
  const { text, reasoning, variants, end, error, leftOut, replaced } = answer;
  const notices = [
    leftOut > 0 &&
      `The context is full, so the model was not shown the oldest ${plural(leftOut, "exchange")}.`,
    replaced && `The model was shown a note or a repair in place of: ${replaced}.`,
    // The gateway has a cause for a cut that a key's budget made.
    (end === "length" && recordOf(answer)?.cause) || CUTS[end],
  ];
  const authors = variants.map((name, index) => [
    index > 0 && " then ",
    h("b", {}, swatch(tint(model, name)), name),
  ]);
  return h("article", { "aria-busy": !end },
    reasoning && h("details", { class: "reasoning", open: !text },
      h("summary", {}, text || end ? "Reasoning" : "Reasoning…"),
      h("p", {}, reasoning.trim()),
    ),
    text && h("p", { class: "answer" }, text.trimStart()),
    error && h("p", { class: "problem", role: "alert" }, h("span", {}, message(error))),
    notices.map((notice) => notice && h("p", { class: "notice small warn" }, notice)),
    !variants.length && !end && h("p", { class: "state busy" }, waitingFor(model)),
    authors.length > 0 && h("p", { class: "byline quiet small" }, authors, " · ", timings(answer)),
  );
}

function waitingFor(model) {
  const coming = model.variants.find(isComingUp);
  return coming ? `Starting ${coming.name}` : "Waiting for its turn";
}

function timings(answer) {
  const { usage } = answer;
  const record = answer.end && recordOf(answer);
  const speed = record && writingSpeed(record);
  return facts(
    answer.reason,
    usage && plural(usage.completion_tokens, "token"),
    record?.cached_tokens && `${count(record.cached_tokens)} cached`,
    record?.first_token_seconds && `first token ${duration(record.first_token_seconds)}`,
    speed && `${rate(speed)} tokens/s`,
  );
}
