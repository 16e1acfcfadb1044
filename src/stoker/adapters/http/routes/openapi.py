"""The OpenAPI document of each listener, made from its routes."""

import re
from collections.abc import Sequence
from typing import Any

from starlette.requests import Request
from starlette.routing import Route

from stoker import __version__
from stoker.adapters.http.routes import openai_schemas
from stoker.adapters.http.routes.routing import DescribedRoute, RouteTable
from stoker.adapters.http.targets import DESCRIPTION_PATH, SUMMARIES, FindTarget
from stoker.domain.backend import Backend

ERROR = {
    "type": "object",
    "required": ["code", "type", "message"],
    "properties": {"code": {"type": "integer"}}
    | {name: {"type": "string"} for name in ("type", "message", "cause", "incident")},
}
_STATUS = {"type": "object", "required": ["status"], "properties": {"status": {"type": "string"}}}


def document(routes: Sequence[Route], find_target: FindTarget) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for path, summary in SUMMARIES.items():
        if (target := find_target(path)) and (target.version or "{model_version}" not in path):
            query = "" if target.model or target.route else "model_name"
            paths[path] = {"post": _operation(True, path, summary, query)}
    for route in routes:
        if isinstance(route, DescribedRoute) and route.summary:
            takes_body = route.method == "POST" and not route.query
            operation = _operation(takes_body, route.path, route.summary, route.query)
            paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {"openapi": "3.0.1", "info": {"title": "Stoker", "version": __version__}, "paths": paths}


def _operation(takes_body: bool, path: str, summary: str, query: str) -> dict[str, Any]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", path)
    ]
    for name, _, kind in (entry.partition(":") for entry in query.split()):
        parameters.append(
            {"name": name, "in": "query", "required": name == "url", "schema": {"type": kind or "string"}}
        )
    error = openai_schemas.ERROR if path in openai_schemas.BODIES else ERROR
    responses = {"200": {"description": "Success."}, "default": json_reply("An error.", error)}
    if "synchronous" in query:
        responses["202"] = json_reply("The workers are being started or stopped.", _STATUS)
    if path.startswith(("/ping", "/ready")):
        responses["500"] = json_reply("A model has failed.", _STATUS)
        responses["503"] = json_reply("Loading or draining.", _STATUS)
    content = openai_schemas.BODIES.get(path) or {"*/*": {"schema": {"type": "string", "format": "binary"}}}
    body = {"requestBody": {"content": content}}
    return {"summary": summary, "parameters": parameters, **(body if takes_body else {}), "responses": responses}


def json_reply(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def with_description(backend: Backend, routes: list[Route], find_target: FindTarget) -> list[Route]:
    """These routes, and one more that describes them and the paths of predictions."""
    table = RouteTable(backend, None, None)

    @table.on("GET OPTIONS", DESCRIPTION_PATH, early=True)
    async def describe(request: Request) -> Any:
        return document(routes, find_target)

    return routes + table.routes
