"""The dashboard at /ui. It shows what handlers wrote, and so is never on a public port."""

import json
from pathlib import Path

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from stoker.adapters.errors import not_found
from stoker.adapters.http.routes.dashboard.incidents import IncidentList, in_full
from stoker.adapters.http.routes.dashboard.state import Question, state
from stoker.adapters.http.routes.dashboard.trial import try_request
from stoker.adapters.http.routes.routing import RouteTable
from stoker.adapters.tokens import Keys
from stoker.domain.errors import BadRequest
from stoker.engine.engine import Engine
from stoker.policy.incident_text import as_json
from stoker.telemetry.history import SPANS
from stoker.telemetry.hub import Telemetry

TRIALS = "/ui/try/"
_INCIDENTS = 50
_STATIC = Path(__file__).parent / "static"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With Trusted Types and no policy, the browser refuses every way of turning a string into markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
}


def dashboard_routes(engine: Engine, telemetry: Telemetry, keys: Keys | None) -> list[Route]:
    """Call it on the event loop. From then on the charts' history is kept, whether or not anyone looks."""
    telemetry.history_sampler.follow(engine)
    incidents = IncidentList(engine)
    keyed, open_to_all = RouteTable(engine, keys, "management", owner_only=True), RouteTable(engine, None, None)

    @open_to_all.on("GET", "/ui", early=True)
    async def page(request: Request) -> Response:
        # The page's links are relative, so that it works behind a proxy's prefix.
        return RedirectResponse("../ui") if request.scope["raw_path"].endswith(b"/") else _file("index.html")

    @open_to_all.on("GET", "/ui/static/{name}", early=True)
    async def static(request: Request) -> Response:
        return _file(request.path_params["name"])

    @keyed.on("GET", "/ui/state", early=True)
    async def current_state(request: Request) -> Response:
        asked = request.query_params
        if (span := asked.get("span", "15m")) not in SPANS:
            raise BadRequest(f"span must be {' or '.join(SPANS)}.")
        try:
            since, most = float(asked.get("since", 0)), int(asked.get("incidents", _INCIDENTS))
        except ValueError:
            raise BadRequest("since and incidents must be numbers.") from None
        question = Question(asked.get("model", ""), span, since, most)
        return _json(await state(engine, telemetry.history, incidents, question))

    @keyed.on("GET", "/ui/incidents", early=True)
    async def all_incidents(request: Request) -> Response:
        return _json({"incidents": [as_json(each.incident) for each in await incidents.all()]})

    @keyed.on("GET", "/ui/incidents/{id}", early=True)
    async def incident(request: Request) -> Response:
        if not (found := await incidents.find(request.path_params["id"])):
            raise not_found()
        return _json(in_full(found))

    @keyed.on("POST", TRIALS + "{name}/{version}")
    async def trial(request: Request) -> Response:
        return await try_request(request, engine, _HEADERS)

    return open_to_all.routes + keyed.routes


def _file(name: str) -> Response:
    for path in _STATIC.iterdir():
        if path.name == name and path.suffix in _MEDIA_TYPES:
            return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])
    raise not_found()


def _json(value: object) -> Response:
    return Response(json.dumps(value, separators=(",", ":")), headers=_HEADERS, media_type="application/json")
