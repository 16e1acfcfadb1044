"""/openapi.json, with each model's own schema, and the page at /docs that shows it. The page is Swagger UI."""

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from stoker.adapters.errors import bad_token, not_found
from stoker.adapters.http.routes.docs.models import document_with_models
from stoker.adapters.http.routes.openapi import document
from stoker.adapters.http.routes.routing import RouteTable
from stoker.adapters.http.targets import FindTarget
from stoker.adapters.management import listed_models
from stoker.adapters.tokens import Keys
from stoker.config.settings import Profile
from stoker.domain.backend import Backend

_STATIC = Path(__file__).parent / "static"
_FILES = {
    "start.js": ("start.js", "text/javascript"),
    "swagger-ui-bundle.js": ("swagger-ui-bundle.js.gz", "text/javascript"),
    "swagger-ui.css": ("swagger-ui.css.gz", "text/css"),
}
_HEADERS = {
    # A handler's docstring is shown as Markdown, and must not make the browser call any other host.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
        "media-src blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
}


def docs_routes(backend: Backend, keys: Keys | None, others: Sequence[Route], find_target: FindTarget) -> list[Route]:
    """`others` are the listener's other routes, which the document lists after the models."""
    table, described = RouteTable(backend, None, None), list(others)

    @table.on("GET", "/openapi.json")
    async def openapi(request: Request) -> Any:
        key = request.headers.get("authorization")
        if keys and key and not keys.allows("inference", key):
            raise bad_token()
        models = list(listed_models(backend)) if key or not keys else []
        if backend.settings.profile is Profile.MMS:  # which names no model on this port
            models = [model for model in models if model.spec.schema]
        return document_with_models(document(described, find_target), models, needs_key=bool(keys))

    @table.on("GET", "/docs", early=True)
    async def page(request: Request) -> Response:
        # The page's links are relative, so that it works behind a proxy's prefix.
        if request.scope.get("raw_path", b"").endswith(b"/"):
            return RedirectResponse("../docs")
        return Response((_STATIC / "index.html").read_bytes(), headers=_HEADERS, media_type="text/html")

    @table.on("GET", "/docs/{name}", early=True)
    async def static(request: Request) -> Response:
        if request.path_params["name"] not in _FILES:
            raise not_found()
        file, media_type = _FILES[request.path_params["name"]]
        content = (_STATIC / file).read_bytes()
        if file.endswith(".gz") and "gzip" in request.headers.get("accept-encoding", ""):
            return Response(content, headers={**_HEADERS, "content-encoding": "gzip"}, media_type=media_type)
        return Response(gzip.decompress(content) if file.endswith(".gz") else content, 200, _HEADERS, media_type)

    return table.routes
