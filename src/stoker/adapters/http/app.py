"""What one listener does with a request. Predictions are served right here; the rest goes to Starlette's router.

A plain prediction needs no task: it goes from the parser's callback to the engine, and from the engine's to the socket.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import httptools
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import BaseRoute, Router
from starlette.types import Scope

from stoker.adapters.errors import Refused, describe_error, no_room, not_allowed, not_found, refusal_reason, too_large
from stoker.adapters.http.browsers import InferenceGuard
from stoker.adapters.http.calls import CallReader, read_inputs, without_describe
from stoker.adapters.http.inputs import ClientLeft, whole_body
from stoker.adapters.http.reply_headers import allow_header, as_lines, common_headers, encoded, merged
from stoker.adapters.http.server.asgi import SPELT_HEADERS, Bridge
from stoker.adapters.http.server.exchange import Exchange, json_bytes
from stoker.adapters.http.targets import FindTarget, Target, no_target, routed_path
from stoker.adapters.local_users import caller, is_owner, user_of_connection
from stoker.adapters.openai import error_event, worded_for
from stoker.adapters.request_ids import request_ids
from stoker.adapters.tokens import Keys
from stoker.adapters.version_header import version_header
from stoker.domain.call import JSON_HEADERS, SMALL_BODY, Call, Pieces, Reply, read_whole
from stoker.domain.errors import BadRequest, CallFailed, StokerError
from stoker.domain.secrets import headers_without_keys
from stoker.engine.engine import Engine
from stoker.engine.tasks import Tasks
from stoker.wire.media_types import parse_media_type
from stoker.wire.orders import Header, Input

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # for the access log only, as nginx has it
_LEAST_LIMIT = 1 << 20  # for the other routes, so that a small max_request_size does not lock operators out
_LONGEST_REMEMBERED = 256
_TAKEN_APART_AT_ONCE = 2  # inflating or splitting a body takes memory that nothing counts yet
_JSON = b"content-type: application/json\r\n"
_FORMS = ("multipart/", "application/x-www-form-urlencoded")

# Client, method, target, HTTP version, status, seconds, the model's version.
RequestServed = Callable[[tuple[str, int] | None, str, bytes, str, int, float, str], None]


@dataclass(frozen=True)
class Routes:
    """What one listener serves, and to whom."""

    others: Sequence[BaseRoute]
    find_target: FindTarget = no_target
    is_public: bool = True  # false where only operators come, who are told everything
    word_error: Callable[[StokerError, bool], dict[str, Any]] = describe_error
    guard: Callable[[Scope], None] = lambda scope: None  # raises to refuse a request for one of the others
    pages: InferenceGuard | None = None
    checks_users: bool = False  # whether other users of the machine are told from the server's own
    own_limits: tuple[str, ...] = ()  # the path prefixes of the others that apply each model's own request limit


class _Place(NamedTuple):
    """A request's URL, taken apart."""

    path: str
    query: bytes
    target: Target | None


@functools.lru_cache(maxsize=32)
def _body_type(header: bytes) -> tuple[str, bool, bool]:
    """A Content-Type as text, whether it is a form's, and whether it declares a charset."""
    text = header.decode("latin-1")
    return text, text.lower().startswith(_FORMS), bool(parse_media_type(text).charset)


class App:
    """Answers the requests of one listener."""

    def __init__(self, routes: Routes, engine: Engine, keys: Keys | None, served: RequestServed) -> None:
        self._routes, self._router = routes, Router(list(routes.others), redirect_slashes=False)
        self._known_place = functools.lru_cache(maxsize=1024)(self._place)
        self._engine, self._reader, self._served = engine, CallReader(engine, keys), served
        self._pages = routes.pages
        self._limit, self._decodes = engine.settings.max_request_size, engine.settings.decode_input_request
        self._common = common_headers(engine.settings)
        self._common_lines = functools.lru_cache(maxsize=1024)(lambda version: as_lines(self._headers_for(version)))
        self._ids = request_ids()
        self._tasks = Tasks()
        self._take_room = engine.bodies.for_request
        self._taking_apart = asyncio.Semaphore(_TAKEN_APART_AT_ONCE)
        self._bytes_in_hand = 0  # of bodies that are whole but not yet queued

    def __call__(self, exchange: Exchange) -> None:
        exchange.id, exchange.take_room = next(self._ids), self._take_room
        try:
            place = (self._known_place if len(exchange.url) < _LONGEST_REMEMBERED else self._place)(exchange.url)
            if not place.target or exchange.method == "OPTIONS":
                has_own = place.path.startswith(self._routes.own_limits)
                exchange.limit = max(self._engine.limits.largest_request if has_own else self._limit, _LEAST_LIMIT)
                return self._in_task(self._route(exchange, place), exchange)
            fields, exchange.limit = exchange.fields, self._limit
            if place.target.route and exchange.method != "POST":
                raise not_allowed()
            if self._pages:
                self._pages.check_prediction(exchange.method, fields)
            exchange.limit = self._reader.check_head(fields, place.target)
            if exchange.is_whole:
                return self._predict(place, exchange)
            exchange.on_body = functools.partial(self._predict, place)
            if b"expect" in fields:
                exchange.invite_body()
        except Exception as error:
            self._fail(exchange, error)

    def _place(self, url: bytes) -> _Place:
        try:
            parts = httptools.parse_url(url)
        except httptools.HttpParserError:
            raise BadRequest("Invalid HTTP message.") from None
        path = unquote_to_bytes(parts.path or b"/").decode(errors="replace")
        return _Place(path, parts.query or b"", self._routes.find_target(path))

    # Predictions

    def _predict(self, place: _Place, exchange: Exchange) -> None:
        try:
            if exchange.size > exchange.limit:
                raise too_large(exchange.limit)
            if exchange.has_no_room:
                raise no_room()
            media_type, is_form, has_charset = _body_type(exchange.fields.get(b"content-type", b""))
            if is_form or b"content-encoding" in exchange.fields or not self._engine.started.is_set():
                self._in_task(self._take_apart(place, exchange), exchange)
            elif has_charset:
                self._submit(place, exchange, [whole_body(media_type, exchange.take_body(), self._decodes)])
            else:
                self._submit(place, exchange, [("body", media_type, exchange.take_body())])
        except Exception as error:
            self._fail(exchange, error)

    async def _take_apart(self, place: _Place, exchange: Exchange) -> None:
        task, most = asyncio.current_task(), self._engine.settings.max_queued_bytes
        if not task or exchange.connection.transport.is_closing():
            raise ClientLeft
        if self._bytes_in_hand and self._bytes_in_hand + exchange.size > most:
            raise Refused(503, "ServiceUnavailableException", f"Requests in hand take up max_queued_bytes ({most}).")
        exchange.connection.on_departure = task.cancel
        self._bytes_in_hand += exchange.size
        try:
            await self._engine.started.wait()
            is_large = exchange.size > SMALL_BODY or b"content-encoding" in exchange.fields
            async with self._taking_apart if is_large else contextlib.nullcontext():
                receive, settings = Bridge(exchange).receive, self._engine.settings
                exchange.headers, inputs = await read_inputs(
                    receive, exchange.fields, exchange.headers, exchange.limit, settings
                )
                self._submit(place, exchange, inputs)
        except asyncio.CancelledError:
            raise ClientLeft from None
        finally:
            self._bytes_in_hand -= exchange.size

    def _submit(self, place: _Place, exchange: Exchange, inputs: list[Input]) -> None:
        target, connection = place.target, exchange.connection
        assert target
        if connection.transport.is_closing():
            raise ClientLeft
        call = self._reader.call(exchange.id, target, place.query, exchange.fields, exchange.headers, inputs)
        answer = self._engine.predict(call)
        connection.on_departure = answer.cancel
        answer.add_done_callback(functools.partial(self._answer, exchange, call))

    def _answer(self, exchange: Exchange, call: Call, answer: asyncio.Future[Reply]) -> None:
        exchange.model_version = call.served_by
        if answer.cancelled():
            return self._log(exchange, CLIENT_LEFT)
        if error := answer.exception():
            return self._fail(exchange, error)
        reply = answer.result()
        if reply.headers is JSON_HEADERS:  # so common that it should not pay for the checks of a handler's headers
            lines = b"x-request-id: %s\r\n%s%s" % (exchange.id.encode(), self._common_lines(call.served_by), _JSON)
        else:
            lines = self._lines(exchange, encoded(reply.headers) if reply.headers else ())
        if reply.rest:
            return self._in_task(self._stream(exchange, call, lines, reply, reply.rest), exchange)
        exchange.reply(reply.status, lines, reply.body, reply.phrase)
        if reply.hold:
            exchange.connection.keep_until_read(reply.hold)
        self._log(exchange, reply.status)

    async def _stream(self, exchange: Exchange, call: Call, lines: bytes, first: Reply, rest: Pieces) -> None:
        connection = exchange.connection
        connection.on_departure = rest.abandon
        try:
            if connection.transport.is_closing():
                raise ClientLeft
            if exchange.can_stream:
                exchange.begin_stream(first.status, lines + b"ts_stream_next: true\r\n", first.phrase)
                await exchange.send_piece(first.body)
                first.body, first.hold = b"", None
                try:
                    async for piece in rest:
                        await exchange.send_piece(piece)
                except CallFailed as failed:
                    if (target := self._place(exchange.url).target) and target.route:
                        await exchange.send_piece(error_event(describe_error(failed, in_detail=False)))
                    raise
                await exchange.end_stream()
            else:
                body = await read_whole(first, call.model, self._engine.limits.of(call.model, call.version).response)
                exchange.reply(first.status, lines, body, first.phrase)
                connection.keep_until_read(self._engine.bodies.regardless(len(body)))
        finally:
            rest.abandon()
        self._log(exchange, first.status)

    # The rest

    async def _route(self, exchange: Exchange, place: _Place) -> None:
        path = routed_path(exchange.method, place.path)
        bridge = Bridge(exchange, functools.partial(self._lines, exchange))
        scope = bridge.scope(path, place.query)
        scope[SPELT_HEADERS] = headers_without_keys(without_describe(exchange.headers))
        self._routes.guard(scope)
        if self._pages:
            self._pages.check_route(exchange.method, path, exchange.fields)
        if self._routes.checks_users:
            caller.set(functools.partial(user_of_connection, exchange.connection.transport))
        try:
            await self._router(scope, bridge.receive, bridge.send)
        except HTTPException as error:
            raise (not_allowed() if error.status_code == 405 or path == "/" else not_found()) from None
        if exchange.has_begun_reply:  # the route has streamed it
            return self._log(exchange, bridge.status)
        body = b"".join(bridge.pieces)
        exchange.reply(bridge.status, self._lines(exchange, bridge.headers), body)
        if len(body) > SMALL_BODY:  # a workflow's, say
            exchange.connection.keep_until_read(self._engine.bodies.regardless(len(body)))
        self._log(exchange, bridge.status)

    def _in_task(self, work: Coroutine[Any, Any, None], exchange: Exchange) -> None:
        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                self._fail(exchange, error)

        self._tasks.start(guarded())

    def _fail(self, exchange: Exchange, error: BaseException) -> None:
        if isinstance(error, ClientLeft | ClientDisconnect):
            return self._log(exchange, CLIENT_LEFT)
        if not isinstance(error, StokerError):
            log.error("Request %s failed. This is a bug in Stoker.", exchange.id, exc_info=error)
            error = StokerError("Internal server error.")
        if isinstance(error, Refused | BadRequest):
            self._count_refusal(exchange, error)
        in_detail = self._engine.settings.debug_errors or (not self._routes.is_public and is_owner())
        body = self._routes.word_error(error, in_detail)
        status, body = worded_for(exchange.url.partition(b"?")[0].decode("latin-1"), exchange.fields, body)
        if exchange.has_begun_reply:
            exchange.cut_stream()
        else:
            headers = []
            if status == 405:
                path = routed_path(exchange.method, self._place(exchange.url).path)
                headers.append(allow_header(self._routes.others, path, exchange.method))
            exchange.reply(status, self._lines(exchange, headers) + _JSON, json_bytes(body))
        self._log(exchange, status)

    def _count_refusal(self, exchange: Exchange, error: Refused | BadRequest) -> None:
        with contextlib.suppress(BadRequest):  # its URL cannot be read
            if exchange.method != "OPTIONS" and (target := self._place(exchange.url).target):
                self._engine.count_refusal(target.model, target.version, refusal_reason(error))

    def _lines(self, exchange: Exchange, theirs: Sequence[Header]) -> bytes:
        if not theirs:
            return b"x-request-id: %s\r\n%s" % (exchange.id.encode(), self._common_lines(exchange.model_version))
        ours = [(b"x-request-id", exchange.id.encode()), *self._headers_for(exchange.model_version)]
        return as_lines(merged(ours, theirs))

    def _headers_for(self, version: str) -> list[Header]:
        return [*self._common, *encoded([version_header(version)])] if version else self._common

    def _log(self, exchange: Exchange, status: int) -> None:
        seconds = monotonic() - exchange.began
        client, served_by = exchange.connection.client, exchange.model_version
        self._served(client, exchange.method, exchange.url, exchange.version, status, seconds, served_by)
