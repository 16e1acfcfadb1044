"""The metrics listener's route."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.adapters.http.routes.routing import RouteTable
from stoker.engine.engine import Engine
from stoker.telemetry.hub import Telemetry

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def metrics_routes(engine: Engine, telemetry: Telemetry) -> list[Route]:
    table = RouteTable(engine, None, None)

    @table.on("GET", "/metrics", early=True, query="name[]")
    async def metrics(request: Request) -> Response:
        """Metrics in Prometheus' text format."""
        names, server = request.query_params.getlist("name[]"), (engine.health(), engine.governor.room)
        telemetry.settle()
        page = await asyncio.to_thread(telemetry.exposition, names, engine.describe_all(), server)
        return Response(page, headers={"content-type": _CONTENT_TYPE})

    return table.routes
