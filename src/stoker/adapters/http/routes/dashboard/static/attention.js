// What is wrong now, at the top of the page, so that nobody has to scroll to learn of it.

import { incidentAddress } from "./address.js";
import { byId, html, show } from "./dom.js";
import { plural } from "./format.js";
import { linkTo } from "./incidents.js";

const MOST_FAILURES = 3;
const LONGEST_CAUSE = 300;

export function showAttention(models, { incidents, recentIncidents }) {
  byId("recent").hidden = !recentIncidents;
  if (recentIncidents) {
    byId("recent").href = incidentAddress(incidents[0].id);
    show(byId("recent"), `${plural(recentIncidents, "incident")} in 15 minutes`);
  }

  const failed = models.filter((model) => model.state === "failed");
  const headline = (model) => html("b", {}, `${`${model.modelName} ${model.modelVersion}`.trim()} has failed. `);
  const lines = failed.slice(0, MOST_FAILURES).map((model) => html("p", {}, headline(model), ...causeOf(model)));
  if (failed.length > MOST_FAILURES) lines.push(html("p", {}, `${failed.length - MOST_FAILURES} more have failed. The table of models gives their causes.`));
  show(byId("failures"), ...lines);
  byId("failures").hidden = !failed.length;
}

export function causeOf({ failure }) {
  if (!failure) return [];
  const cause = failure.cause.length > LONGEST_CAUSE ? `${failure.cause.slice(0, LONGEST_CAUSE)}…` : failure.cause;
  return [html("span", {}, `${cause} `), linkTo(failure.id, `Incident ${failure.id}`)];
}
