"""Routes that show what handlers wrote, and so are never on a public port: incidents, stacks and their like."""

from dataclasses import asdict
from typing import Any

from starlette.requests import Request
from starlette.routing import Route

from stoker.adapters.errors import Refused
from stoker.adapters.http.routes.routing import RouteTable
from stoker.adapters.tokens import Keys
from stoker.domain.secrets import redact_all
from stoker.domain.status import StageSeconds, WorkerState
from stoker.engine.engine import Engine
from stoker.policy.incident_text import as_json
from stoker.system.py_spy import pid_namespace


def operator_routes(engine: Engine, keys: Keys | None) -> list[Route]:
    table = RouteTable(engine, keys, "management", owner_only=True)

    @table.on("GET", "/incidents", early=True, query="model")
    async def incidents(request: Request) -> Any:
        """List incidents, the latest first."""
        return {"incidents": [as_json(each) for each in engine.incidents.recent(request.query_params.get("model"))]}

    @table.on("GET", "/incidents/{id}", early=True)
    async def incident(request: Request) -> Any:
        """Show one incident."""
        if not (found := engine.incidents.get(request.path_params["id"])):
            raise Refused(404, "IncidentNotFoundException", f"Incident not found: {request.path_params['id']}")
        return as_json(found)

    @table.on("GET", "/stacks/{model_name}", "/stacks/{model_name}/{model_version}", early=True)
    async def stacks(request: Request) -> Any:
        """Show what the model's workers are doing."""
        workers = await engine.stacks(request.path_params["model_name"], request.path_params.get("model_version"))
        return {
            worker: {thread: [asdict(redact_all(frame)) for frame in frames] for thread, frames in threads.items()}
            for worker, threads in workers.items()
        }

    @table.on("GET", "/stages/{model_name}", "/stages/{model_name}/{model_version}", early=True)
    async def stages(request: Request) -> Any:
        """Show the model's time by stage, and the processes that a profiler should sample."""
        model = engine.describe(request.path_params["model_name"], request.path_params.get("model_version"))
        totals = model.stages or StageSeconds()
        return {
            "name": model.spec.name,
            "version": model.spec.version,
            "requests": totals.requests,
            "seconds": totals.by_stage(),
            "directory": str(model.spec.directory),
            "pids": [worker.pid for worker in model.workers if worker.state is WorkerState.READY],
            "pidNamespace": pid_namespace(),
        }

    return table.routes
