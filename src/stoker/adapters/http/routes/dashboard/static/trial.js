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
let shownName = ""; // of the model that the form was last aimed at
let offered = ""; // the example that was put in the box, which is replaced only while it is unchanged
let underWay = null;

/** `models` are those that the page is narrowed to, and `registered` are all. */
export function offerTargets(models, registered) {
  targets = models.filter((model) => model.modelVersion);
  const hasSiblings = (model) => targets.some((other) => other !== model && other.modelName === model.modelName);
  const label = (model) => `${model.modelName} ${model.modelVersion}${model.defaultVersion && hasSiblings(model) ? " (default)" : ""}`;
  const choices = targets.map((model) => [pathOf(model), label(model)]);
  const isInUse = body.value !== offered || file.files.length > 0;
  // What was written for one model must not go to another because the first has left.
  if (isInUse && shownName && !registered.some((model) => model.modelName === shownName && model.modelVersion)) {
    offer(target, [["", `${shownName} (not registered)`], ...choices]);
    if (target.value) target.value = "";
    return targetChanged();
  }
  offer(target, choices);
  const defaults = targets.filter((model) => model.defaultVersion);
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
  shownName = model?.modelName ?? shownName;
  // A menu cuts a long name short, and the end is often all that tells two names apart.
  show(byId("route"), model ? `POST /predictions/${model.modelName}/${model.modelVersion}` : "");
  const example = model?.schema?.example ?? "";
  if (example !== offered && (body.value === offered || !body.value)) body.value = offered = example;
  bodyChanged();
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
    for await (const lines of askForLines(`try/${target.value}`, options)) {
      const head = lines.find((line) => "status" in line);
      if (head) {
        status = head.status;
        reply.begin(head.type);
      }
      reply.add(lines.flatMap((line) => line.piece ?? []));
      ending = lines.find((line) => "seconds" in line) ?? ending;
      if (status && !ending) show(outcome, statusOf(status), quiet(`${size(reply.size)} so far…`));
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
