"""Replies and errors as Starlette's responses, which is what Ray's proxy takes."""

from collections.abc import AsyncIterator, Sequence

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Match, Route

from stoker.adapters.descriptions import Json
from stoker.adapters.errors import describe_error, not_allowed, not_found
from stoker.adapters.http.reply_headers import allow_header, encoded, merged
from stoker.adapters.http.routes.routing import json_response
from stoker.adapters.http.targets import routed_path
from stoker.adapters.openai import worded_for
from stoker.domain.call import Reply
from stoker.domain.errors import StokerError
from stoker.wire.routes import METHODS


async def answer_from(routes: Sequence[Route], request: Request, in_detail: bool) -> Response:
    path = routed_path(request.method, request.scope["path"])
    scope, is_known = {**request.scope, "path": path}, path in ("/", *METHODS.values())
    try:
        for route in routes:
            match, found = route.matches(scope)
            if match is Match.FULL:
                response: Response = await route.endpoint(Request({**scope, **found}, request.receive))
                return response
            is_known |= match is Match.PARTIAL
        raise not_allowed() if is_known else not_found()
    except StokerError as error:
        response = error_response(describe_error(error, in_detail), request)
        if response.status_code == 405:
            response.raw_headers.append(allow_header(routes, path, request.method))
        return response


def error_response(body: Json, request: Request) -> Response:
    status, worded = worded_for(request.scope["path"], dict(request.scope["headers"]), body)
    return json_response(worded, status)


def reply_response(reply: Reply, pieces: AsyncIterator[bytes] | None) -> Response:
    """`pieces` is the whole of a stream, its first piece too."""
    if pieces:
        response: Response = StreamingResponse(pieces, reply.status, {"ts_stream_next": "true"})
    else:
        response = Response(reply.body if reply.status not in (204, 304) else b"", reply.status)
    response.raw_headers += merged([], encoded(reply.headers))
    return response
