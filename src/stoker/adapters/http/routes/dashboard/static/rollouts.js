// The old and the new version of each rollout, side by side.

import { byId, html, show } from "./dom.js";
import { duration, percent, size, words } from "./format.js";
import { linkTo } from "./incidents.js";

const COLOURS = { waiting: "wary", running: "main", promoted: "good", rolled_back: "bad" };

const milliseconds = (value) => (value === null ? "–" : duration(value / 1000));
const FIGURES = [
  ["Requests", (side) => String(side.requests)],
  ["Errors", (side) => (side.errors ? `${side.errors} (${percent(side.errors, side.requests)})` : "0")],
  ["Handler p50", (side) => milliseconds(side.p50Ms)],
  ["Handler p99", (side) => milliseconds(side.p99Ms)],
  ["Memory growth", (side) => (side.memoryGrowth > 0 ? size(side.memoryGrowth) : "–")],
];

/** One that has ended is shown only with its model chosen, unless it was rolled back. */
export function showRollouts(models, isOneModel) {
  const isNews = (rollout) => isOneModel || ["waiting", "running", "rolled_back"].includes(rollout.state);
  const rollouts = models.map((model) => model.rollout).filter((rollout) => rollout && isNews(rollout));
  show(byId("rollouts"), ...rollouts.map(card));
  byId("rollouts").hidden = !rollouts.length;
}

function card(rollout) {
  const share = rollout.state === "running" ? [`${rollout.shadow ? "copies of " : ""}${rollout.percent} % of requests`] : [];
  const state = html("span", { class: `state ${COLOURS[rollout.state] ?? "quiet"}` }, [words(rollout.state), ...share].join(", "));
  const side = (role, version, figures) => {
    const cells = FIGURES.map(([heading, figure]) => html("td", { class: "number", "data-label": heading }, figure(figures)));
    return html("tr", {}, html("td", { class: "name" }, html("b", {}, version), ` ${role}`), ...cells);
  };
  const headings = html("tr", {}, html("th", {}, "Version"), ...FIGURES.map(([text]) => html("th", { class: "number" }, text)));
  const sides = html("tbody", {}, side("old", rollout.fromVersion, rollout.old), side("new", rollout.version, rollout.new));
  const story = html(
    "div",
    {},
    html("h2", { class: "name" }, `Rollout of ${rollout.modelName} ${rollout.version}`),
    state,
    html("p", {}, `${rollout.message} `, ...(rollout.incident ? [linkTo(rollout.incident, `Incident ${rollout.incident}`)] : [])),
    ...(rollout.comparison ? [html("p", {}, `${rollout.comparison.different} of ${rollout.comparison.compared} answers differ.`)] : []),
    ...(rollout.comparison?.differences ?? []).map((text) => html("p", { class: "quiet" }, text)),
  );
  return html("div", { class: "card rollout" }, story, html("table", {}, html("thead", {}, headings), sides));
}
