"""The management routes for rollouts and rollbacks."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.adapters.http.routes.routing import RouteTable, json_response, query_alone, query_or_json
from stoker.adapters.management import ROLLING_OUT, Management, Outcome
from stoker.adapters.tokens import Keys
from stoker.domain.errors import BadRequest


def rollout_routes(management: Management, keys: Keys | None) -> list[Route]:
    table = RouteTable(management.engine, keys, "management")

    @table.on("POST", "/models/{model_name}/{model_version}/rollout", query=ROLLING_OUT)
    async def start(request: Request) -> Response:
        """Try a version beside the default one, as a canary or as a shadow."""
        name, version = request.path_params["model_name"], request.path_params["model_version"]
        return json_response(await management.roll_out(name, version, await query_or_json(request)), 202)

    @table.on("POST", "/models/{model_name}/rollback")
    async def roll_back(request: Request) -> Outcome:
        """End the model's rollout or, if there is none, return to its previous default version."""
        if (await query_alone(request)).names():
            raise BadRequest("A rollback takes no parameters.", "To choose the version, use set-default.")
        return await management.roll_back(request.path_params["model_name"])

    @table.on("GET", "/rollouts")
    async def list_rollouts(request: Request) -> Any:
        """List each model's running or latest rollout."""
        return {"rollouts": management.list_rollouts()}

    @table.on("GET", "/rollouts/{model_name}")
    async def show(request: Request) -> Any:
        """Show a model's running or latest rollout."""
        return management.describe_rollout(request.path_params["model_name"])

    return table.routes
