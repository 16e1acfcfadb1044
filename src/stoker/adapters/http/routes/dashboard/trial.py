"""Runs a request from the dashboard's form, and passes the reply on as it comes.

The page gets lines of JSON: the status, each piece in Base64, and last the outcome. So a handler cannot choose what the
browser makes of the reply, and a failure half-way through a stream can still name its incident.
"""

import json
from base64 import b64encode
from collections.abc import Mapping
from time import monotonic

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stoker.adapters.errors import describe_error
from stoker.adapters.http.inputs import read_body, split_body
from stoker.adapters.http.routes.routing import unless_client_leaves
from stoker.adapters.http.server.asgi import REQUEST_ID
from stoker.domain.call import Call, Reply
from stoker.domain.errors import StokerError
from stoker.engine.engine import Engine

_MOST_PASSED_ON = 32 << 20
_MOST_IN_A_LINE = 192 << 10


async def try_request(request: Request, engine: Engine, reply_headers: Mapping[str, str]) -> Response:
    content_type = request.headers.get("content-type", "")
    name, version = request.path_params["name"], request.path_params["version"]
    body = await read_body(request.receive, dict(request.scope["headers"]), engine.limits.of(name, version).request)
    # No other header is passed on: a handler must not see the management key.
    headers = [(b"Content-Type", content_type.encode("latin-1"))] if content_type else []
    inputs = await split_body(body, content_type, b"", engine.settings.decode_input_request)
    return _Trial(Call(request.scope[REQUEST_ID], name, version, headers, inputs), engine, reply_headers)


class _Trial(Response):
    """Owns one call, from its start until its last line is sent or the page has left."""

    def __init__(self, call: Call, engine: Engine, headers: Mapping[str, str]) -> None:
        # Without the second header, nginx would hold the pieces back.
        super().__init__(headers={**headers, "x-accel-buffering": "no"}, media_type="application/x-ndjson")
        self._call, self._engine = call, engine
        self._size = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await unless_client_leaves(Request(scope), self._run())
        await send({"type": "http.response.body"})

    async def _run(self) -> None:
        began, failure = monotonic(), None
        try:
            await self._pass_on(await self._engine.predict(self._call))
        except StokerError as error:
            failure = describe_error(error, in_detail=False)
        await self._line(seconds=monotonic() - began, failure=failure, isCut=self._size > _MOST_PASSED_ON)

    async def _pass_on(self, reply: Reply) -> None:
        try:
            media_type = next((value for name, value in reply.headers if name.lower() == "content-type"), "")
            await self._line(status=reply.status, type=media_type)
            if await self._piece(reply.body) and reply.rest:
                async for piece in reply.rest:
                    if not await self._piece(piece):
                        break
        finally:
            if reply.rest:
                reply.rest.abandon()

    async def _piece(self, piece: bytes) -> bool:
        """Says whether there is room for more."""
        kept = memoryview(piece)[: _MOST_PASSED_ON - self._size]
        self._size += len(piece)
        for start in range(0, len(kept), _MOST_IN_A_LINE):
            await self._line(piece=b64encode(kept[start : start + _MOST_IN_A_LINE]).decode())
        return self._size <= _MOST_PASSED_ON

    async def _line(self, **fields: object) -> None:
        await self._send({"type": "http.response.body", "body": json.dumps(fields).encode() + b"\n", "more_body": True})
