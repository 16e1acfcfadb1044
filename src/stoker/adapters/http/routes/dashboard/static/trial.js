// The form that sends a request to a model.

import { askForLines } from "./api.js";
import { byId, html, offer, show } from "./dom.js";
import { duration, size } from "./format.js";
import { linkTo } from "./incidents.js";
import { Reply } from "./reply.js";

const JSON_TYPE = "application/json";

const [form, target, body, file, send, outcome] = ["trial", "target", "body", "file", "send", "outcome"].map(byId);
const pathOf = (model) => [model.modelName, model.modelVersion].map(encodeURIComponent).join("/");
const targetModel = () => targets.find((model) => pathOf(model) === target.value);

let targets = [];
let chosen = ""; // the user's own choice, which outlasts a change of the default version
let offered = ""; // the example that was put in the box, which is replaced only while it is unchanged
let underWay = null;

export function offerTargets(models) {
  targets = models.filter((model) => model.modelVersion);
  const hasSiblings = (model) => targets.some((other) => other !== model && other.modelName === model.modelName);
  const label = (model) => `${model.modelName} ${model.modelVersion}${model.defaultVersion && hasSiblings(model) ? " (default)" : ""}`;
  offer(target, targets.map((model) => [pathOf(model), label(model)]));
  const defaults = targets.filter((model) => model.defaultVersion);
  const isInUse = body.value !== offered || file.files.length > 0;
  const shownName = targetModel()?.modelName;
  const wanted =
    targets.find((model) => pathOf(model) === chosen) ??
    defaults.find((model) => isInUse && model.modelName === shownName) ??
    defaults.find((model) => model.state !== "failed") ??
    defaults[0];
  if (wanted && target.value !== pathOf(wanted)) target.value = pathOf(wanted);
  targetChanged();
}

export function startTrials() {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!underWay) run();
    else if (event.submitter) underWay.abort();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  });
  target.addEventListener("change", () => {
    chosen = target.value;
    targetChanged();
  });
  body.addEventListener("input", bodyChanged);
  file.addEventListener("change", bodyChanged);
  byId("drop-file").addEventListener("click", () => {
    file.value = "";
    bodyChanged();
    file.focus();
  });
}

function targetChanged() {
  const model = targetModel();
  // A menu cuts a long name short, and the end is often all that tells two names apart.
  show(byId("route"), model ? `POST /predictions/${model.modelName}/${model.modelVersion}` : "");
  const example = exampleOf(model?.schema ?? {});
  if (example !== offered && (body.value === offered || !body.value)) body.value = offered = example;
  bodyChanged();
}

function exampleOf({ example, inputTypes }) {
  if (example === undefined) return "";
  return typeof example === "string" && inputTypes[0] !== JSON_TYPE ? example : JSON.stringify(example, null, 2);
}

function bodyChanged() {
  body.disabled = file.files.length > 0;
  byId("drop-file").hidden = !file.files.length;
  byId("type").placeholder = guessType();
}

function guessType() {
  if (file.files.length) return file.files[0].type || "application/octet-stream";
  const declared = targetModel()?.schema?.inputTypes[0];
  if (declared === JSON_TYPE || declared === "text/plain") return declared;
  try {
    return typeof JSON.parse(body.value) === "object" ? JSON_TYPE : "text/plain";
  } catch {
    return "text/plain";
  }
}

async function run() {
  underWay = new AbortController();
  const headers = { "Content-Type": byId("type").value.trim() || guessType() };
  const options = { method: "POST", headers, body: file.files[0] ?? body.value, signal: underWay.signal };
  const reply = new Reply();
  let [status, ending, trouble] = [null, null, "The connection ended before the reply did."];
  show(send, "Cancel");
  show(outcome, "Waiting…");
  try {
    for await (const line of askForLines(`try/${target.value}`, options)) {
      if ("status" in line) {
        status = line.status;
        reply.begin(line.type);
      } else if ("piece" in line) reply.add(line.piece);
      else ending = line;
      if (!ending) show(outcome, statusOf(status), quiet(`${size(reply.size)} so far…`));
    }
  } catch (error) {
    trouble = underWay.signal.aborted ? "Cancelled." : error.message;
  }
  const remarks = await reply.end(Boolean(ending && !ending.failure && !ending.isCut));
  show(outcome, ...(ending ? describe(status, ending, reply, remarks) : [bad(trouble)]));
  underWay = null;
  show(send, "Send");
}

function describe(status, { seconds, failure, isCut }, reply, remarks) {
  const facts = [duration(seconds), ...(status ? [size(reply.size)] : []), ...remarks, ...(isCut ? ["the rest was dropped"] : [])];
  if (!failure) return [statusOf(status), quiet(facts.join(", "))];
  const headline = status ? bad(`Cut short after status ${status}.`) : statusOf(failure.code);
  const link = failure.incident ? [linkTo(failure.incident, `Incident ${failure.incident}`)] : [];
  const why = html("span", { class: "why" }, [failure.message, failure.cause].filter(Boolean).join(" – "));
  return [headline, quiet(facts.join(", ")), ...link, why];
}

const statusOf = (status) => html("b", { class: status < 400 ? "good" : "bad" }, `${status} `);
const quiet = (text) => html("span", { class: "quiet" }, `${text} `);
const bad = (text) => html("b", { class: "bad" }, `${text} `);
