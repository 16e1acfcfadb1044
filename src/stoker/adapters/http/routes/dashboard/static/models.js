// The table of models: a row for each version, with notes below it.

import { withFilter } from "./address.js";
import { causeOf } from "./attention.js";
import { byId, html, show } from "./dom.js";
import { duration, moment, number, percent, plural, size, words } from "./format.js";

export const COLOURS = { ready: "good", loading: "wary", failed: "bad", draining: "wary" };

const quiet = (text) => html("span", { class: "quiet" }, text);
const total = (model, field) => model.workers.reduce((sum, worker) => sum + (worker[field] ?? 0), 0);

// A heading, and what a version's cell holds. A cell with nothing in it gets a dash.
const FIGURES = [
  ["Requests/s", ({ lastMinute }) => [number(lastMinute.rate)]],
  ["Errors", ({ lastMinute: { errors, rate } }) => (errors ? [html("b", { class: "bad" }, percent(errors, rate))] : rate ? ["0"] : [])],
  ["p50", ({ lastMinute: { p50 } }) => (p50 === null ? [] : [duration(p50)])],
  ["p99", ({ lastMinute: { p99 } }) => (p99 === null ? [] : [duration(p99)])],
  ["Queue", queue],
  ["Memory", memory],
  ["GPU memory", (model) => (total(model, "gpuMemory") ? [size(total(model, "gpuMemory"))] : [])],
];

export function showModels(models, chosen) {
  const figures = models.some((model) => model.deviceType === "gpu") ? FIGURES : FIGURES.slice(0, -1);
  const headings = [...["Model", "State", "Workers"].map((text) => html("th", {}, text)), ...figures.map(([text]) => html("th", { class: "number" }, text))];
  show(byId("headings"), ...headings);
  const versions = Map.groupBy(models, (model) => model.modelName);
  // What has failed comes first, and a model's versions stay together.
  const hasFailed = (group) => group.some((model) => model.state === "failed");
  const ordered = [...versions.values()].sort((a, b) => hasFailed(b) - hasFailed(a)).flat();
  const note = (content) => html("tr", { class: "note" }, html("td", { colspan: headings.length }, ...content));
  const rows = ordered.flatMap((model) => [row(model, versions.get(model.modelName).length > 1, figures), ...notes(model).map(note)]);
  show(byId("models"), ...rows);
  show(byId("no-models"), chosen ? `${chosen} is not registered.` : "No model is registered.");
  byId("no-models").hidden = models.length > 0;
}

function row(model, hasSiblings, figures) {
  const name = html("a", { href: withFilter("model", model.modelName), "data-model": model.modelName }, model.modelName);
  const role = hasSiblings && model.defaultVersion ? [" ", html("span", { class: "tag" }, "default")] : [];
  const figure = ([heading, contentOf]) => {
    const content = contentOf(model);
    return html("td", { class: content.length ? "number" : "number none", "data-label": heading }, ...(content.length ? content : [quiet("–")]));
  };
  return html(
    "tr",
    {},
    html("td", { class: "name" }, name, ` ${model.modelVersion}`, ...role),
    html("td", {}, html("span", { class: `state ${COLOURS[model.state] ?? "quiet"}` }, stateOf(model))),
    html("td", { class: "workers" }, ...model.workers.map(chip), quiet(wanted(model))),
    ...figures.map(figure),
  );
}

function stateOf({ state, onDemand }) {
  if (state !== "idle" || !onDemand) return words(state);
  return onDemand.loads && onDemand.evictions >= onDemand.loads ? "evicted" : "cold";
}

function queue({ isOpen, jobQueueStatus: { pendingRequests: waiting, remainingCapacity: free } }) {
  return isOpen ? [String(waiting), quiet(` / ${waiting + free}`)] : [];
}

function memory(model) {
  const [own, shared] = [total(model, "privateMemory"), Math.max(0, ...model.workers.map((worker) => worker.sharedMemory))];
  return own ? [size(own), quiet(` + ${size(shared)} shared`)] : [];
}

function wanted({ isOpen, state, workers, minWorkers, maxWorkers }) {
  if (!isOpen || state === "idle") return "";
  if (minWorkers !== maxWorkers) return `${workers.length} of ${minWorkers} to ${maxWorkers}`;
  return workers.length === minWorkers ? "" : `${workers.length} of ${minWorkers}`;
}

function chip(worker) {
  const state = words(worker.status);
  const facts = [
    `started ${moment(Date.parse(worker.startTime) / 1000)}`,
    plural(worker.requests, "request"),
    `${size(worker.privateMemory)} private`,
    ...(worker.gpuMemory ? [`${size(worker.gpuMemory)} on the GPU`] : []),
  ];
  const look = { class: `worker ${COLOURS[state] ?? "quiet"}`, title: facts.join(", ") };
  return html("span", look, `${worker.id} ${state}`, quiet(worker.pid ? ` pid ${worker.pid}` : ""));
}

function notes(model) {
  const problems = Object.entries(model.lastMinute.problems).map(([reason, count]) => `${count} ${words(reason)}`);
  const replaced = Object.entries(model.replacements).filter(([, count]) => count).map(([reason, count]) => `${count} for ${words(reason)}`);
  const facts = [
    ...(problems.length ? [html("span", { class: "bad" }, `Errors in the last minute: ${problems.join(", ")}. `)] : []),
    ...(replaced.length ? [`Workers replaced: ${replaced.join(", ")}. `] : []),
    ...(model.state === "idle" ? ["The next request loads it. "] : []),
    ...(model.onDemand?.loads ? [comings(model.onDemand)] : []),
  ];
  return [causeOf(model), facts, ...model.notices.map((text) => [text])].filter((content) => content.length);
}

function comings({ loads, evictions, coldWaits, coldWaitSeconds }) {
  const waits = coldWaits ? `; ${plural(coldWaits, "request")} waited ${duration(coldWaitSeconds / coldWaits)}${coldWaits > 1 ? " on average" : ""}` : "";
  return `${plural(loads, "load")} on demand, ${plural(evictions, "eviction")}${waits}.`;
}
