"""The routes that manage and run workflows."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from stoker.adapters.descriptions import Json
from stoker.adapters.errors import Refused, describe_error
from stoker.adapters.http.calls import read_inputs
from stoker.adapters.http.routes.routing import (
    ANY_METHOD,
    RouteTable,
    json_response,
    query,
    query_or_json,
    unless_client_leaves,
)
from stoker.adapters.http.server.asgi import REQUEST_ID, SPELT_HEADERS
from stoker.adapters.management import PAGING, Management, Outcome, json_or_text, names_in, page_of, timeouts_in
from stoker.adapters.tokens import Keys
from stoker.domain.errors import CallFailed, Failure
from stoker.engine.workflows import NameTaken, NodeFailed, Workflow, WorkflowNotFound, Workflows
from stoker.store.urls import shown

_REGISTERING = "url workflow_name response_timeout:integer startup_timeout:integer s3_sse_kms:boolean"


def workflow_routes(workflows: Workflows, keys: Keys | None, roles: list[str]) -> list[Route]:
    return [
        *(_management_routes(workflows, keys) if "management" in roles else ()),
        *(_inference_routes(workflows, keys) if "inference" in roles else ()),
    ]


def _management_routes(workflows: Workflows, keys: Keys | None) -> list[Route]:
    table = RouteTable(workflows.engine, keys, "management")
    require_model_api = Management(workflows.engine).require_model_api

    @table.on("GET", "/workflows", query=PAGING)
    async def list_workflows(request: Request) -> Json:
        """List the workflows."""
        return page_of([_listing(workflow) for workflow in workflows.all()], "workflows", query(request))

    @table.on("POST", "/workflows", query=_REGISTERING)
    async def register(request: Request) -> Outcome:
        """Register a workflow."""
        require_model_api()
        given = await query_or_json(request)
        given.allow_only(*names_in(_REGISTERING))
        url, name = given.required("url"), given.text("workflow_name")
        with _in_torchserves_words():
            added = await workflows.register(url, name, timeouts_in(given), given.flag("s3_sse_kms", False))
        return Outcome(200, f"Workflow {added.archive.name} has been registered and scaled successfully.")

    @table.on("GET", "/workflows/{workflow_name}")
    async def describe(request: Request) -> list[Json]:
        """Describe a workflow."""
        with _in_torchserves_words():
            return [_description(workflows.find(request.path_params["workflow_name"]))]

    @table.on("DELETE", "/workflows/{workflow_name}")
    async def unregister(request: Request) -> Outcome:
        """Unregister a workflow."""
        require_model_api()
        name = request.path_params["workflow_name"]
        with _in_torchserves_words():
            await workflows.unregister(name)
        return Outcome(200, f'Workflow "{name}" unregistered')

    return table.routes


def _inference_routes(workflows: Workflows, keys: Keys | None) -> list[Route]:
    table = RouteTable(workflows.engine, keys, "inference")
    settings = workflows.engine.settings

    @table.on(f"POST {ANY_METHOD}", "/wfpredict/{workflow_name}")
    async def predict(request: Request) -> Response:
        """Run a workflow."""
        scope, name = request.scope, request.path_params["workflow_name"]
        fields, limit = dict(scope["headers"]), settings.max_request_size
        headers, inputs = await read_inputs(request.receive, fields, scope[SPELT_HEADERS], limit, settings)
        try:
            with _in_torchserves_words():
                replies = await unless_client_leaves(
                    request, workflows.predict(name, scope[REQUEST_ID], headers, inputs)
                )
        except NodeFailed as failed:
            return json_response(_failure(failed, settings.debug_errors), 500)
        if len(replies) == 1:
            return Response(replies.popitem()[1], media_type="application/json")
        return json_response({node: json_or_text(reply) for node, reply in replies.items()})

    return table.routes


@contextmanager
def _in_torchserves_words() -> Iterator[None]:
    try:
        yield
    except WorkflowNotFound as error:
        raise Refused(404, "WorkflowNotFoundException", error.message) from None
    except NameTaken as error:
        raise Refused(409, "ConflictStatusException", error.message, error.cause) from None


def _failure(failed: NodeFailed, in_detail: bool) -> Json:
    error = failed.error
    body = describe_error(error, in_detail)
    if not isinstance(error, CallFailed) or error.failure is Failure.REJECTED:
        body["cause"] = f"{error.cause} {error.message}".strip()
    return {**body, "code": 500, "type": "InternalServerException", "message": failed.message}


def _listing(workflow: Workflow) -> Json:
    return {"workflowName": workflow.archive.name, "workflowUrl": shown(workflow.url)}


def _description(workflow: Workflow) -> Json:
    graph = workflow.archive.graph
    edges = ", ".join(f"{node.name}=[{', '.join(node.children)}]" for node in graph.nodes if node.children)
    return {
        **_listing(workflow),
        "minWorkers": graph.defaults.min_workers,
        "maxWorkers": graph.defaults.max_workers,
        "batchSize": graph.defaults.batch_size,
        "maxBatchDelay": graph.defaults.max_batch_delay,
        "workflowDag": f"{{{edges}}}",
    }
