// The list of incidents. One is open at a time, and it is always the one that the page's address names.

import { incidentAddress, linkIncident, linkedIncident } from "./address.js";
import { NotFound, ask } from "./api.js";
import { byId, html, show } from "./dom.js";
import { moment, words } from "./format.js";

const FROM_JOURNAL = "From the journal, which leaves out what could quote a request.";

const list = byId("incidents");
let listed = [];
let opened = null; // the open incident in full. It stays on the page even if it is not among those listed.
let turn = 0; // a reply to any but the latest question is dropped

export const linkTo = (id, text) => html("a", { href: incidentAddress(id) }, text);

export function showIncidents(incidents, count) {
  listed = incidents;
  byId("more-incidents").hidden = count <= incidents.length;
  show(byId("more-incidents"), `Show more (${count - incidents.length} left)`);
  const latest = listed.find((each) => each.id === linkedIncident());
  if (latest && (opened?.id !== latest.id || latest.count > opened.count)) load();
  render();
}

/** Opens the incident that the page's address names, and brings it into view. */
export async function revealLinked() {
  await load();
  const entry = list.querySelector("details[open]");
  entry?.querySelector("summary").focus({ preventScroll: true });
  if (linkedIncident()) (entry ?? byId("incident-trouble")).scrollIntoView({ block: "center" });
}

async function find(id) {
  if (!/^\w+$/.test(id)) throw new NotFound(); // dots, say, would ask for another path
  return ask(`incidents/${id}`);
}

async function load() {
  const [mine, id] = [++turn, linkedIncident()];
  const result = id ? await find(id).catch((error) => error) : null;
  if (mine !== turn) return;
  const hasFailed = result instanceof Error;
  if (!hasFailed || opened?.id !== id) opened = hasFailed ? null : result;
  const trouble = result instanceof NotFound ? "was not found, on this server or in its journal." : `could not be fetched (${result?.message}).`;
  show(byId("incident-trouble"), hasFailed ? `Incident ${id} ${trouble}` : "");
  render();
}

/** Entries are updated in place, and keep their order while one is being read. */
function render() {
  const current = opened?.id === linkedIncident() ? opened : null;
  const incidents = listed.map((each) => (each.id === current?.id ? current : each));
  if (current && !incidents.includes(current)) incidents.unshift(current);
  const ids = new Set(incidents.map((incident) => `incident-${incident.id}`));
  for (const entry of [...list.children]) if (!ids.has(entry.id)) entry.remove();
  const isBeingRead = list.matches(":hover, :focus-within");
  incidents.forEach((incident, index) => {
    const known = byId(`incident-${incident.id}`);
    const entry = known ?? newEntry(incident.id);
    if (!known || (!isBeingRead && list.children[index] !== entry)) list.insertBefore(entry, list.children[index]);
    entry.open = incident.id === linkedIncident();
    show(entry.querySelector("summary"), ...summary(incident));
    show(entry.querySelector("dl"), ...(incident === current ? story(incident) : []));
  });
  byId("no-incidents").hidden = incidents.length > 0;
}

function newEntry(id) {
  const heading = html("summary", {});
  heading.addEventListener("click", (event) => {
    event.preventDefault();
    linkIncident(id === linkedIncident() ? "" : id);
    render();
    load();
  });
  return html("details", { id: `incident-${id}` }, heading, html("dl", {}));
}

function summary(incident) {
  const times = incident.count > 1 ? `${incident.count} times, last ` : "";
  return [
    html("span", { class: `kind ${incident.kind === "memory_leak" ? "wary" : "bad"}` }, words(incident.kind)),
    html("span", { class: "name" }, html("b", {}, incident.model || "server"), ` ${incident.version}`),
    html("span", { class: "when quiet" }, times + moment(incident.lastSeen)),
    html("span", { class: "brief quiet" }, incident.cause),
  ];
}

function story(incident) {
  const source = incident.isFromJournal ? ` ${FROM_JOURNAL}` : "";
  const terms = [
    ["Cause", incident.cause],
    ["Fix", incident.advice],
    ["Incident", `${incident.id}, first seen ${moment(incident.firstSeen)}.${source}`],
    ["Evidence", incident.evidence && html("pre", { tabindex: 0 }, incident.evidence)],
  ];
  return terms.flatMap(([term, text]) => (text ? [html("dt", {}, term), html("dd", {}, text)] : []));
}
