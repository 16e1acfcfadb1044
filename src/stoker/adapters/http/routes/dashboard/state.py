"""Everything that the page shows, in one reply. Only it and `stoker status` read this, so it may change."""

import json
from collections.abc import Sequence
from dataclasses import replace
from time import time
from typing import Any, NamedTuple

from stoker import __version__
from stoker.adapters.descriptions import describe_models
from stoker.adapters.http.routes.dashboard.incidents import IncidentList, Listed, in_brief
from stoker.domain.status import ModelState, ModelStatus
from stoker.engine.engine import Engine
from stoker.policy.diagnosis.values import LOADING
from stoker.telemetry.history import History
from stoker.wire.media_types import JSON

_RECENT_SECONDS = 15 * 60


class Question(NamedTuple):
    """What the page asks for."""

    model: str  # if it is not empty, the charts and incidents are this model's
    span: str
    since: float  # points up to this time are left out
    most_incidents: int


async def state(engine: Engine, history: History, incident_list: IncidentList, asked: Question) -> dict[str, Any]:
    statuses, everything = engine.describe_all(), await incident_list.all()
    models = await describe_models([replace(each, incidents=[]) for each in statuses], in_detail=True)
    for model, status in zip(models, statuses, strict=True):
        if schema := model.pop("schema", None):
            model["schema"] = {"example": _example(schema), "inputTypes": schema.get("inputTypes", [])}
        model["isOpen"] = status.is_open
        model["lastMinute"] = history.last_minute((status.spec.name, status.spec.version))
        model["failure"] = _failure(status, everything) if status.state is ModelState.FAILED else None
    incidents = [each for each in everything if asked.model in ("", each.incident.model)]
    now = time()
    return {
        "version": __version__,
        "now": now,
        "health": engine.health().value,
        "limitSource": engine.governor.source,
        "freeMemory": engine.governor.room.free,
        "models": models,
        "incidents": [in_brief(each) for each in incidents[: asked.most_incidents]],
        "incidentCount": len(incidents),
        "recentIncidents": sum(each.incident.last_seen > now - _RECENT_SECONDS for each in incidents),
        "lastMinute": history.last_minute((asked.model,) if asked.model else ()),
        "latest": history.latest(asked.model),
        "points": history.points(asked.span, asked.model, asked.since),
        "marks": [mark._asdict() for mark in history.marks() if asked.model in ("", mark.model)],
    }


def _example(schema: dict[str, Any]) -> str:
    """As the text to send, since JavaScript would round a large whole number."""
    if "example" not in schema:
        return ""
    example = schema["example"]
    if isinstance(example, str) and schema["inputTypes"][:1] != [JSON]:
        return example
    return json.dumps(example, indent=2, ensure_ascii=False)


def _failure(model: ModelStatus, incidents: Sequence[Listed]) -> dict[str, Any] | None:
    """Why a model has failed: its latest failure to load, or else its latest incident."""
    subject = model.spec.name, model.spec.version
    own = [Listed(incident) for incident in model.incidents]
    own = own or [each for each in incidents if (each.incident.model, each.incident.version) == subject]
    return in_brief(next((each for each in own if each.incident.phase in LOADING), own[0])) if own else None
