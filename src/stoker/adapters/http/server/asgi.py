"""An exchange as Starlette's routes expect it. A reply is sent whole, unless its route streams it."""

import asyncio
from collections.abc import Callable, Sequence

from starlette.types import Message, Scope

from stoker.adapters.http.server.exchange import Exchange
from stoker.wire.orders import Header

# Our own keys in a scope.
SCOPE_KEY = "stoker.connection"
SPELT_HEADERS = "stoker.headers"
REQUEST_ID = "stoker.request_id"


class BodyTooLarge(Exception):
    """A request's body has outgrown its exchange's limit."""

    def __init__(self, limit: int) -> None:
        self.limit = limit


class NoRoomForBody(Exception):
    """The server had too little memory to keep a request's body."""


class Bridge:
    """Gives a route one exchange's request, and holds the route's reply until it is whole.

    With `lines_of`, which writes out a reply's headers, a body that comes in several messages is streamed instead.
    """

    def __init__(self, exchange: Exchange, lines_of: Callable[[Sequence[Header]], bytes] | None = None) -> None:
        self.status = 0
        self.headers: list[Header] = []
        self.pieces: list[bytes] = []
        self._exchange, self._lines_of = exchange, lines_of

    def scope(self, path: str, query: bytes) -> Scope:
        exchange = self._exchange
        return {
            "type": "http",
            "app": self,  # with one, the router raises for an unknown route instead of answering in plain text
            "http_version": exchange.version,
            "method": exchange.method,
            "scheme": "https" if exchange.connection.transport.get_extra_info("sslcontext") else "http",
            "path": path,
            "raw_path": exchange.url.partition(b"?")[0],
            "root_path": "",
            "query_string": query,
            "headers": [(name.lower(), value) for name, value in exchange.headers],
            "client": exchange.connection.client,
            "server": None,
            SCOPE_KEY: exchange.connection,
            SPELT_HEADERS: exchange.headers,
            REQUEST_ID: exchange.id,
        }

    async def receive(self) -> Message:
        exchange = self._exchange
        transport = exchange.connection.transport
        if not (exchange.is_whole or exchange.size > exchange.limit or exchange.has_no_room or transport.is_closing()):
            arrived = asyncio.Event()
            exchange.on_body = lambda _: arrived.set()
            exchange.invite_body()
            await arrived.wait()
        if exchange.size > exchange.limit:
            raise BodyTooLarge(exchange.limit)
        if exchange.has_no_room:
            raise NoRoomForBody
        if not exchange.is_whole:
            return {"type": "http.disconnect"}
        return {"type": "http.request", "body": exchange.take_body(), "more_body": False}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self.headers = message["status"], message["headers"]
        elif self._lines_of and (message.get("more_body") or self._exchange.has_begun_reply):
            if not self._exchange.has_begun_reply:
                self._exchange.begin_stream(self.status, self._lines_of(self.headers))
            await self._exchange.send_piece(message.get("body", b""))
            if not message.get("more_body"):
                await self._exchange.end_stream()
        else:
            self.pieces.append(message.get("body", b""))
