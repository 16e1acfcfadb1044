import { filter, withFilter } from "./address.js";
import { KeyNeeded, ask, forgetKey, hasKey, setKey } from "./api.js";
import { showAttention } from "./attention.js";
import { drawCharts, redraw } from "./charts.js";
import { byId, offer, show } from "./dom.js";
import { moment } from "./format.js";
import { revealLinked, showIncidents } from "./incidents.js";
import { COLOURS, showModels } from "./models.js";
import { showRollouts } from "./rollouts.js";
import { offerTargets, startTrials } from "./trial.js";

const POLL_MS = 2000;
const PATIENCE_MS = 6000;
const SPAN_SECONDS = { "15m": 15 * 60, "12h": 12 * 3600 };
const INCIDENTS_AT_ONCE = 20;
const THEME = "stoker.theme";

const main = document.querySelector("main");
let points = [];
let mostIncidents = INCIDENTS_AT_ONCE;
let shownQuery = location.search;
let lastHeard = null;
let timer = null;
let turn = 0; // a reply to any but the latest question is dropped

async function refresh() {
  clearTimeout(timer);
  const [mine, model, span] = [++turn, filter("model"), filter("span") === "12h" ? "12h" : "15m"];
  const query = new URLSearchParams({ model, span, since: points.at(-1)?.at ?? 0, incidents: mostIncidents });
  // A slow reply is still waited for: a busy server is when the figures are needed most.
  const worry = setTimeout(() => mine === turn && showSilence("no reply yet"), PATIENCE_MS);
  const result = await ask(`state?${query}`, { signal: AbortSignal.timeout(10 * PATIENCE_MS) }).catch((error) => error);
  clearTimeout(worry);
  if (mine !== turn) return;
  if (result instanceof KeyNeeded) return askForKey();
  if (!document.hidden) timer = setTimeout(refresh, POLL_MS);
  if (result instanceof Error) showSilence(result.message);
  else showState(result, model, span);
}

function showState(state, model, span) {
  lastHeard = state.now;
  // Points from the future are left over from before the server's clock was set back.
  points = [...points, ...state.points].filter(({ at }) => at > state.now - SPAN_SECONDS[span] && at <= state.now + 1);
  const [isFirst, wasSigningIn] = [main.hidden, !byId("sign-in").hidden];
  main.hidden = byId("filters").hidden = false;
  if (wasSigningIn) main.focus({ preventScroll: true });
  main.classList.remove("stale");
  byId("sign-in").hidden = byId("trouble").hidden = true;
  byId("sign-out").hidden = !hasKey();
  show(byId("version"), state.version);
  showHealth(state.health, COLOURS[state.health]);

  const models = state.models.filter((each) => !model || each.modelName === model);
  showFilters(state.models, model, span, models.length > 0);
  showRollouts(models, Boolean(model));
  showModels(models, model);
  offerTargets(models, state.models);
  showIncidents(state.incidents, state.incidentCount);
  showAttention(models, state);
  drawCharts(state, points, model, SPAN_SECONDS[span]);
  if (isFirst) revealLinked();
}

function showFilters(models, model, span, isRegistered) {
  const names = new Set([...models.map((each) => each.modelName), ...(model ? [model] : [])]);
  offer(byId("model"), [["", "All"], ...[...names].map((name) => [name, name])]);
  for (const [id, value] of [["model", model], ["span", span]]) if (byId(id).value !== value) byId(id).value = value;
  byId("chosen").hidden = !model;
  show(byId("chosen-name"), isRegistered ? model : `${model} (not registered)`);
  byId("all-models").href = withFilter("model", "");
}

/** The last figures stay on the page: they may be all that is left of a server that has died. */
function showSilence(reason) {
  const asOf = lastHeard ? ` This is how it stood at ${moment(lastHeard)}.` : "";
  show(byId("trouble"), `The server does not answer (${reason}).${asOf} Trying again.`);
  byId("trouble").hidden = false;
  main.classList.add("stale");
  showHealth("unreachable", "bad");
}

function showHealth(text, colour) {
  show(byId("health"), text);
  byId("health").className = `state ${colour}`;
  document.title = text ? `Stoker: ${text}` : "Stoker";
}

function askForKey() {
  if (hasKey()) show(byId("key-refused"), "That key is wrong or has expired.");
  forgetKey();
  showHealth("", "");
  show(byId("renewal"), `curl -H "Authorization: Bearer API_KEY" \\\n  "${new URL("token?type=management", location.href)}"`);
  for (const element of [main, ...["trouble", "recent", "filters"].map(byId)]) element.hidden = true;
  byId("sign-out").hidden = !lastHeard; // the hidden page still holds what the last key gave access to
  byId("sign-in").hidden = false;
  byId("key").focus();
}

function startOver() {
  points = [];
  shownQuery = location.search;
  mostIncidents = INCIDENTS_AT_ONCE;
  return refresh();
}

function setFilter(name, value) {
  history.pushState(null, "", withFilter(name, value) + (name === "span" ? location.hash : ""));
  startOver().then(() => name === "model" && revealLinked());
}

addEventListener("popstate", async () => {
  if (shownQuery !== location.search) await startOver();
  revealLinked();
});
document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  // A link to the address that the page already has would do nothing.
  if (link.hash && link.hash === location.hash) revealLinked();
  if (!("model" in link.dataset)) return;
  event.preventDefault();
  setFilter("model", link.dataset.model);
  scrollTo(0, 0);
});
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim().replace(/[^!-~]/g, "?")); // a header can hold no other characters
  byId("key").value = "";
  show(byId("key-refused"));
  refresh();
});
byId("sign-out").addEventListener("click", () => {
  forgetKey();
  location.reload(); // so that nothing the key gave access to stays in the page
});
byId("model").addEventListener("change", ({ target }) => setFilter("model", target.value));
byId("span").addEventListener("change", ({ target }) => setFilter("span", target.value));
byId("more-incidents").addEventListener("click", () => {
  mostIncidents += 5 * INCIDENTS_AT_ONCE;
  refresh();
});
byId("theme").addEventListener("change", ({ target }) => {
  document.documentElement.dataset.theme = target.value;
  localStorage.setItem(THEME, target.value);
  redraw();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());

document.documentElement.dataset.theme = byId("theme").value = localStorage.getItem(THEME) ?? "";
startTrials();
refresh();
