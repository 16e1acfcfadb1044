// Where an answered request's time went, on average.

import { byId, html, show } from "./dom.js";
import { duration } from "./format.js";

const STAGES = {
  queue: "Waiting for a worker, or for a batch to fill",
  decode: "Turning the request's bytes into the handler's input",
  handler: "Running the handler, for the whole batch",
  encode: "Turning the handler's result into bytes",
  transfer: "Passing between the server and the worker",
};

export function showStages({ stages }, period) {
  const total = Object.values(stages ?? {}).reduce((sum, seconds) => sum + seconds, 0);
  const whole = html("span", {}, html("b", { class: "main" }, total ? duration(total) : "–"), " per request");
  show(
    byId("stages").querySelector("figcaption"),
    html("h2", {}, "Time by stage"),
    html("span", { class: "period" }, period),
    html("p", { class: "legend" }, whole),
  );
  const rows = Object.entries(STAGES).map(([name, meaning]) => {
    const bar = html("progress", { value: total ? stages[name] / total : 0, "aria-hidden": true });
    return html("li", { title: meaning }, html("span", {}, name), bar, html("span", {}, total ? duration(stages[name]) : "–"));
  });
  show(byId("stages").querySelector("ul"), ...rows);
}
