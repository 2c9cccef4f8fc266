// Feeds each update from the gateway to the parts of the page.

import { showChat } from "./chat.js";
import { seatAll } from "./colours.js";
import { showCurves } from "./curves.js";
import { Decisions } from "./decisions.js";
import { showDevices } from "./devices.js";
import { byId, h, render } from "./dom.js";
import { follow } from "./feed.js";
import { duration } from "./format.js";
import { linkTo, showModels, showSummary } from "./summary.js";
import { Timeline } from "./timeline.js";
import { showTrends } from "./trends.js";
import { showVariants } from "./variants.js";

const timelines = new Map();
let decisions;
let status;

function onUpdate(update, isFirst) {
  if (isFirst) {
    timelines.clear();
    decisions = new Decisions();
  }
  status = update.status;
  for (const { name } of status.models) {
    if (!timelines.has(name)) timelines.set(name, new Timeline(update.time));
  }
  for (const entry of update.entries) {
    decisions.note(entry);
    if (entry.type === "request") timelines.get(entry.model)?.note(entry);
  }
  for (const model of status.models) timelines.get(model.name).sample(update.time, model);
  seatAll(status.models);
  showConnection(status.ready ? "Live" : "Not ready", status.ready ? "good" : "busy");
  byId("board").hidden = false;
  draw();
}

function showConnection(text, tone) {
  render(byId("connection"), text);
  byId("connection").className = `state ${tone}`;
  byId("board").classList.toggle("stale", tone === "bad");
}

function draw() {
  if (byId("board").hidden || document.hidden) return;
  const { models } = status;
  const model = models.find((each) => linkTo(each) === location.hash) ?? models[0];
  const timeline = timelines.get(model.name);
  render(byId("about"), `v${status.version} · up ${duration(status.uptime_seconds)}`);
  render(byId("problems"), status.problems.map((problem) => h("p", { class: "problem" }, problem)));
  showModels(models, model);
  showSummary(model, timeline);
  showVariants(model);
  showDevices(status);
  showTrends(model, timeline);
  showCurves(model);
  decisions.show(model);
  showChat(model);
}

for (const change of ["hashchange", "resize", "visibilitychange"]) addEventListener(change, draw);
follow(onUpdate, (state) => showConnection(state, "bad"));
