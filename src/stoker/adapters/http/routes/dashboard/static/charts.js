// What each chart shows, the figures above it, and the cursor that they share.

import { byId, html, show } from "./dom.js";
import { clock, duration, number, plural, size, words } from "./format.js";
import { Plot } from "./plot.js";
import { showStages } from "./stages.js";

const VERSION_COLOURS = ["main", "second", "third", "wary"];
const LIMITS = { cgroup: "cgroup limit", memory_limit: "memory_limit", learnt: "learnt limit" };

let view = null; // what was last drawn
let cursor = null; // the point being read, or null for the present

const line = (label, colour, value, look = {}) => ({ label, colour, value, ...look });
const FILLED = { isFilled: true };
const DASHED = { isDashed: true };

// `present` gives a line's figure while no point is being read, and `period` says what that figure covers.
const CHARTS = [
  { id: "rate", title: "Requests per second", format: number, least: 1, lines: rateLines, present: recentMean, period: "now" },
  { id: "latency", title: "Latency of answers", format: duration, least: 0.001, lines: latencyLines, present: lastMinute, period: "last minute" },
  { id: "queue", title: "Queue", format: number, least: 2, lines: () => [line("waiting", "main", (point) => point.queue, FILLED)] },
  { id: "batch", title: "Batch size", format: number, least: 2, lines: () => [line("mean", "main", (point) => point.batch, FILLED)], present: lastMinute, period: "last minute" },
  { id: "memory", title: "Memory", format: size, lines: memoryLines },
  { id: "gpu", title: "GPU memory", format: size, lines: gpuLines },
];

for (const chart of CHARTS) {
  const label = `${chart.title}. Arrow keys read earlier values.`;
  const area = html("div", { class: "plot", tabindex: 0, role: "img", "aria-label": label });
  chart.plot = new Plot(area, chart.format, (highest) => topFor(chart, highest));
  chart.caption = html("figcaption", {});
  chart.figure = html("figure", { id: chart.id, class: "card" }, chart.caption, area);
  area.addEventListener("pointermove", (event) => read(nearest(chart.plot.timeAt(event.clientX))));
  area.addEventListener("pointerleave", () => read(null));
  area.addEventListener("blur", () => read(null));
  area.addEventListener("keydown", step);
  byId("charts").insertBefore(chart.figure, ["rate", "latency"].includes(chart.id) ? byId("stages") : null);
}
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);

/** A young server's few points are spread over the width, until they fill `seconds`. */
export function drawCharts(state, points, model, seconds) {
  const start = Math.max(state.now - seconds, Math.min(points[0]?.at ?? state.now, state.now - 60));
  const versions = [...new Set([...points, ...state.latest].flatMap((point) => Object.keys(point.versions)))];
  const marks = state.marks.filter((mark) => mark.at >= start);
  const own = state.models.filter((each) => each.modelName === model);
  const minute = { ...state.lastMinute, versions: Object.fromEntries(own.map((each) => [each.modelVersion, each.lastMinute])) };
  view = { state, points, marks, start, model, minute, versions: versions.length > 1 ? versions : [] };
  redraw();
}

export function redraw() {
  if (!view) return;
  for (const chart of CHARTS) chart.figure.hidden = !(chart.shown = chart.lines()).length;
  for (const chart of shownCharts()) {
    chart.plot.draw(chart.shown, view.points, chart.id === "memory" ? view.marks : [], view.start, view.state.now);
  }
  read(cursor && nearest(cursor.at));
}

const shownCharts = () => CHARTS.filter((chart) => !chart.figure.hidden);
const ever = (value) => view.points.some(value) || view.state.latest.some(value);

function byVersion(label, figure) {
  const colour = (index) => VERSION_COLOURS[index % VERSION_COLOURS.length];
  return view.versions.map((version, index) => line(`${label} ${version}`, colour(index), (point) => figure(point.versions[version])));
}

function rateLines() {
  const versions = byVersion("to", (figures) => figures?.rate ?? 0);
  const lines = versions.length ? versions : [line("in all", "main", (point) => point.rate, FILLED)];
  const hasErrors = ever((point) => point.errors);
  lines.push(line("errors", hasErrors ? "bad" : "quiet", (point) => point.errors, { isFilled: hasErrors }));
  // Probes, and requests that are refused before they reach a model, are no model's errors.
  if (!view.model && ever((point) => point.serverErrors > point.errors + 0.01)) {
    lines.push(line("HTTP 5xx", "wary", (point) => point.serverErrors, DASHED));
  }
  return lines;
}

function latencyLines() {
  if (view.versions.length) return byVersion("p99 of", (figures) => figures?.p99);
  return [line("mean", "main", (point) => point.mean, FILLED), line("p99", "second", (point) => point.p99)];
}

function memoryLines() {
  const source = view.state.limitSource;
  const used = line(source === "host" || source === "memory_limit" ? "used by Stoker" : "used", "main", (point) => point.used, FILLED);
  return source === "host" ? [used] : [used, line(LIMITS[source], "quiet", (point) => point.limit, DASHED)];
}

function gpuLines() {
  const cards = view.state.latest.at(-1)?.gpus ?? [];
  const used = cards.map(([card], place) => {
    const value = (point) => point.gpus.find(([index]) => index === card)?.[1];
    return line(`on GPU ${card}`, VERSION_COLOURS[place % VERSION_COLOURS.length], value, { isFilled: cards.length === 1 });
  });
  const sizes = [...new Set(cards.map(([, , total]) => total))];
  return [...used, ...sizes.map((total) => line("size", "quiet", () => total, DASHED))];
}

function topFor(chart, highest) {
  if (chart.least) return roundUp(Math.max(highest, chart.least));
  if (chart.shown.some((each) => each.isDashed)) return highest || 2 ** 30; // the limit is the top
  return 2 ** Math.ceil(Math.log2(Math.max(highest, 2 ** 26)));
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  const digits = power === 1 ? [1, 2, 4, 6, 8, 10] : [1, 2, 3, 4, 6, 8, 10]; // half of a small count stays whole
  return digits.find((digit) => digit * power >= value) * power;
}

// The figures above the charts

function latest(each) {
  const point = view.state.latest.at(-1);
  return point ? each.value(point) : null;
}

function lastMinute(each) {
  return each.value(view.minute);
}

/** Of the last few points, as one alone is mostly chance when requests are rare. */
function recentMean(each) {
  const recent = view.state.latest;
  return recent.length ? recent.reduce((sum, point) => sum + each.value(point), 0) / recent.length : null;
}

function read(point) {
  cursor = point ?? null;
  if (!view) return;
  for (const chart of shownCharts()) {
    chart.plot.point(cursor?.at ?? null);
    const period = html("span", { class: "period" }, cursor ? clock(cursor.at) : (chart.period ?? "now"));
    if (chart.id === "memory" && view.marks.length) period.prepend(html("span", { class: "wary" }, `▾ ${replacements()} `));
    show(chart.caption, html("h2", {}, chart.title), period, html("p", { class: "legend" }, ...legend(chart)));
  }
  showStages(cursor ?? view.minute, cursor ? clock(cursor.at) : "last minute");
}

function legend(chart) {
  const entry = (colour, figure, label) => html("span", {}, html("b", { class: colour }, figure), ` ${label} `);
  const entries = chart.shown.map((each) => {
    const value = (cursor ? each.value(cursor) : (chart.present ?? latest)(each)) ?? null;
    return entry(each.colour, value === null ? "–" : chart.format(value), each.label);
  });
  if (chart.id !== "memory") return entries;
  if (view.state.limitSource === "host" && !cursor) entries.push(entry("quiet", size(view.state.freeMemory), "free on the host"));
  return entries;
}

function replacements() {
  const here = view.marks.find((mark) => cursor && nearest(mark.at) === cursor);
  if (here) return `${here.workers} replaced, ${words(here.reason)}: ${here.model}`;
  return `${plural(view.marks.reduce((sum, mark) => sum + mark.workers, 0), "worker")} replaced`;
}

function nearest(at) {
  const closer = (best, point) => (Math.abs(point.at - at) < Math.abs(best.at - at) ? point : best);
  return view.points.reduce(closer, view.points[0]);
}

function step(event) {
  const by = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity }[event.key];
  if (event.key === "Escape") read(null);
  if (!by || !view.points.length) return;
  event.preventDefault();
  const index = view.points.indexOf(cursor ?? view.points.at(-1)) + by;
  read(view.points[Math.max(0, Math.min(index, view.points.length - 1))]);
}
