"""`stoker status`."""

import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from json import dumps
from typing import Any

from stoker.api.client import Client, Model, RequestFailed, Worker, _model
from stoker.cli.connecting import HERE, Where, connect
from stoker.domain.incident import Incident
from stoker.domain.rollout import RolloutStatus
from stoker.policy.incident_text import as_json, from_json, harmless, headline
from stoker.policy.memory_text import megabytes
from stoker.telemetry.terminal import GREEN, RED, YELLOW, print_table

_PATIENCE = 30.0
_INCIDENTS_SHOWN = 5
_LONGEST_CAUSE = 300
_STYLES = {"ready": GREEN, "loading": YELLOW, "unloading": YELLOW, "no_workers": YELLOW, "failed": RED}


def status(model: str | None = None, /, *, json: bool = False, where: Where = HERE) -> None:
    """Show a running server's models, workers and latest incidents.

    The rate, errors and p99 latency are those of the last minute.

    Examples: `stoker status`, `stoker status resnet --url http://10.0.0.5:8081 --key-file keys.json`

    Parameters
    ----------
    model
        NAME or NAME/VERSION. Show only this model, with its workers and how Stoker batches its requests.
    json
        Print the models and incidents as JSON, in the management API's format, with each model's `lastMinute`.
    """
    with connect(where, timeout=_PATIENCE) as client:
        descriptions, recent = client._describe(model), _recent(client, model)
        if model is None:  # the management API does not list an archive that cannot be read
            unread = (each["modelName"] for each in recent.get("models", ()) if not each["modelVersion"])
            listed = {each["modelName"] for each in descriptions}
            descriptions += [each for name in sorted(set(unread) - listed) for each in client._describe(name)]
        figures = {(each["modelName"], each["modelVersion"]): each for each in recent.get("models", ())}
        if json:
            for each in descriptions:
                if own := figures.get((each["modelName"], each.get("modelVersion"))):
                    each["lastMinute"] = _traffic_json(own["lastMinute"])
            found = _incidents(client, model, "/ui/incidents" if recent else "/incidents")
            print(dumps({"models": descriptions, "incidents": list(map(as_json, found))}, indent=2))
            return
        models = [client._read(_model, each) for each in descriptions]
        incidents = recent["incidents"] if recent else list(map(_in_brief, _incidents(client, model)))
    if models:
        headings = ("MODEL", "VERSION", "STATE", "WORKERS", "BATCH", "QUEUED", "REQ/S", "ERRORS", "P99", "MEMORY")
        rows = [_row(each, models, figures.get((each.name, each.version), {})) for each in models]
        print_table(headings, rows, _STYLES)
    else:
        print("No model is registered.")
    if model and any(each.workers for each in models):
        print()
        _print_workers(models)
    for each in models:
        learnt = [each.batching_note] if model and each.batching_note else []
        troubles = _troubles(figures.get((each.name, each.version), {}))
        for notice in [*_rollout(each.rollout), *troubles, *each.notices, *learnt]:
            print(harmless(f"\n{f'{each.name} {each.version}'.strip()}: {notice}"))
    version = (model or "").partition("/")[2]
    incidents = [incident for incident in incidents if version in ("", incident["version"])]
    if incidents:
        print("\nIncidents (`stoker why ID` explains one):")
        for incident in incidents[:_INCIDENTS_SHOWN]:
            print(harmless(f"  {_age(incident['lastSeen']):>10}  {incident['headline']}"))
        if len(incidents) > _INCIDENTS_SHOWN:
            print(f"  and {len(incidents) - _INCIDENTS_SHOWN} more")


def _recent(client: Client, model: str | None) -> dict[str, Any]:
    """The dashboard's figures, with the journal's incidents. Empty for a server that has no dashboard."""
    name = (model or "").partition("/")[0]
    try:
        found: dict[str, Any] = client._ask("GET", "/ui/state", model=name, since="inf", incidents=sys.maxsize)
    except RequestFailed:
        return {}
    return found if "lastMinute" in found else {}


def _in_brief(incident: Incident) -> dict[str, Any]:
    return {"version": incident.version, "lastSeen": incident.last_seen, "headline": headline(incident)}


def _troubles(figures: dict[str, Any]) -> Iterator[str]:
    if failure := figures.get("failure"):
        yield f"{textwrap.shorten(failure['cause'], _LONGEST_CAUSE)} (incident {failure['id']})"
    if problems := figures.get("lastMinute", {}).get("problems"):
        counts = (f"{count} {reason.replace('_', ' ')}" for reason, count in problems.items())
        yield f"Errors in the last minute: {', '.join(counts)}."


def _traffic(minute: dict[str, Any] | None) -> list[str | None]:
    if not minute:
        return [None] * 3
    errors, p99 = sum(minute["problems"].values()), minute["p99"]
    return [
        _number(minute["rate"]),
        f"{_number(100 * errors / minute['requests'])}%" if minute["requests"] else None,
        None if p99 is None else f"{_number(p99)} s" if p99 >= 1 else f"{_number(p99 * 1000)} ms",
    ]


def _traffic_json(minute: dict[str, Any]) -> dict[str, Any]:
    """Scripts may rely on these names, unlike on the dashboard's own."""
    return {
        "requests": minute["requests"],
        "requestsPerSecond": minute["rate"],
        "errors": sum(minute["problems"].values()),
        "errorsByReason": minute["problems"],
        **{f"{name}Seconds": minute[name] for name in ("mean", "p50", "p99")},
    }


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{round(value, 3):.3g}"


def _rollout(status: RolloutStatus | None) -> list[str]:
    if not status or status.is_over:
        return []
    return [f"{'Shadow' if status.shadow else f'Rollout at {status.percent:g} %'}. {status.message}"]


def _incidents(client: Client, model: str | None, path: str = "/incidents") -> list[Incident]:
    name, _, version = (model or "").partition("/")
    try:
        found = client._read(lambda body: list(map(from_json, body["incidents"])), client._ask("GET", path))
    except RequestFailed as failed:
        if failed.status != 404:  # a port that also serves predictions does not list them
            raise
        return []
    return [each for each in found if name in ("", each.model) and version in ("", each.version)]


def _row(model: Model, models: list[Model], figures: dict[str, Any]) -> list[object]:
    has_siblings = sum(other.name == model.name for other in models) > 1
    ready = sum(worker.status == "READY" for worker in model.workers)
    wanted = f"{model.min_workers}-{model.max_workers}" if model.max_workers > model.min_workers else model.min_workers
    memory = _memory(model.workers)
    return [
        model.name,
        (model.version or "-") + ("*" if has_siblings and model.is_default else ""),
        model.state or ("ready" if ready else "loading" if model.min_workers else "no_workers"),
        f"{ready}/{wanted}",
        model.batch_size,
        model.queued,
        *_traffic(figures.get("lastMinute")),
        megabytes(memory) if memory else None,
    ]


def _memory(workers: list[Worker]) -> int:
    """What workers share is counted once for each machine."""
    total, shared = 0, Counter[str | None]()
    for worker in workers:
        private = worker.private_memory or worker.memory_usage
        total += private
        shared[worker.node] = max(shared[worker.node], worker.memory_usage - private)
    return total + shared.total()


def _print_workers(models: list[Model]) -> None:
    has_nodes = any(worker.node for model in models for worker in model.workers)
    rows = [
        [
            worker.id,
            model.version or None,
            worker.status.lower(),
            worker.pid,
            "gpu" if worker.gpu else "cpu",
            worker.requests,
            megabytes(worker.memory_usage),
            None if worker.private_memory is None else megabytes(worker.private_memory),
            *([worker.node] if has_nodes else []),
        ]
        for model in models
        for worker in model.workers
    ]
    headings = ["WORKER", "VERSION", "STATE", "PID", "DEVICE", "REQUESTS", "RESIDENT", "PRIVATE"]
    print_table(headings + ["NODE"] * has_nodes, rows, _STYLES)


def _age(moment: float) -> str:
    seconds = max(0, time.time() - moment)
    size, unit = next(((s, u) for s, u in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= s), (1, "s"))
    return f"{seconds // size:.0f} {unit} ago"
