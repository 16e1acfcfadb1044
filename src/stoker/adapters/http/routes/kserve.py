"""KServe's routes for health and metadata. Its predictions are among the targets.

OpenAI has /v1/models too, so on the inference port those replies have the fields of both.
"""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.adapters.http.routes.routing import RouteTable, json_response
from stoker.adapters.management import listed_models
from stoker.adapters.open_inference import is_model_ready, is_offered, model_metadata, server_metadata
from stoker.adapters.openai import model_object, served_name
from stoker.adapters.tokens import Keys
from stoker.domain.backend import Backend
from stoker.domain.status import Health

_V2_MODEL = ("/v2/models/{model_name}", "/v2/models/{model_name}/versions/{model_version}")


def kserve_routes(backend: Backend, keys: Keys | None, roles: list[str]) -> list[Route]:
    if "inference" in roles:
        return _v1(backend, keys, "inference") + (_v2(backend, keys) if is_offered(backend.settings) else [])
    return _v1(backend, keys, "management") if "management" in roles else []


def _v1(backend: Backend, keys: Keys | None, key: str) -> list[Route]:
    table, created = RouteTable(backend, keys, key), int(time.time())
    for_openai_too = key == "inference"

    @table.on("GET", "/v1/models")
    async def list_models(request: Request) -> Any:
        """List the models' names."""
        names = [model.spec.name for model in listed_models(backend)]
        if not for_openai_too:
            return {"models": names}
        return {"models": names, "object": "list", "data": [model_object(name, created) for name in names]}

    @table.on("GET", "/v1/models/{model_name}", early=True)
    async def model_ready(request: Request) -> Response:
        """200 if this model has a loaded worker."""
        name = served_name(backend, "/".join(request.path_params.values()))
        fields = model_object(name, created) if for_openai_too else {}
        return _readiness(is_model_ready(backend, name, None), name=name, **fields)

    if for_openai_too:
        table.on("GET", "/v1/models/{hub_owner}/{hub_name}", early=True)(model_ready)
    return table.routes


def _v2(backend: Backend, keys: Keys | None) -> list[Route]:
    keyed, open_to_all = RouteTable(backend, keys, "inference"), RouteTable(backend, None, None)

    @open_to_all.on("GET", "/v2/health/live", early=True)
    async def live(request: Request) -> Any:
        """200 whenever the server runs."""
        return {"live": True}

    @open_to_all.on("GET", "/v2/health/ready", early=True)
    async def ready(request: Request) -> Response:
        """200 once every start-up model has a loaded worker."""
        return _readiness(backend.health() is Health.READY)

    @open_to_all.on("GET", *(f"{path}/ready" for path in _V2_MODEL), early=True)
    async def model_ready(request: Request) -> Response:
        """200 if this model has a loaded worker."""
        return _model_readiness(backend, request)

    @keyed.on("GET", "/v2", early=True)
    async def describe_server(request: Request) -> Any:
        """Describe the server."""
        return server_metadata()

    @keyed.on("GET", *_V2_MODEL)
    async def describe_model(request: Request) -> Any:
        """List a model's versions."""
        return model_metadata(backend, request.path_params["model_name"], request.path_params.get("model_version"))

    return keyed.routes + open_to_all.routes


def _model_readiness(backend: Backend, request: Request) -> Response:
    name = request.path_params["model_name"]
    return _readiness(is_model_ready(backend, name, request.path_params.get("model_version")), name=name)


def _readiness(is_ready: bool, **fields: object) -> Response:
    """Probes and Triton's client read only the status; KServe's client reads the body."""
    return json_response({**fields, "ready": is_ready}, 200 if is_ready else 503)
