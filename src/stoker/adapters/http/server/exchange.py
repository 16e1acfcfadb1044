"""One request on a connection, and the writing of its reply."""

import asyncio
import functools
import json
import re
import socket
import struct
from collections.abc import Callable
from email.utils import formatdate
from http import HTTPStatus
from time import monotonic, time
from typing import Protocol

from stoker.wire.orders import Header

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
STATUS_LINES = {code: b"HTTP/1.1 %d %s\r\n" % (code, _PHRASES.get(code, b"")) for code in range(100, 600)}
_NOT_IN_A_PHRASE = re.compile(r"[^ -~]+")
_JOIN_BELOW = 1 << 14
_WITHOUT_BODY = (204, 304)
UNCOUNTED = 1 << 14  # a body may run so far ahead of the room that it has taken
HEADER_COST = 200  # bytes of Python's objects for each header
_EXCHANGE_COST = 1000


@functools.lru_cache(maxsize=1)
def date_line(second: float) -> bytes:
    return b"date: %s\r\n" % formatdate(second, usegmt=True).encode()


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _always(size: int, held: int) -> bool:
    return True


class ClientConnection(Protocol):
    """The connection, as requests see it."""

    transport: asyncio.Transport
    client: tuple[str, int] | None
    on_departure: Callable[[], object] | None  # called if the client leaves before its reply
    has_sent_first_byte: bool  # of the next status line

    def answered(self, exchange: "Exchange") -> None: ...
    def keep_until_read(self, hold: object) -> None: ...
    async def drained(self) -> None: ...


class Exchange:
    """Owns one request, from its head to the last byte of its reply."""

    __slots__ = (
        "_is_invited",
        "_sends_body",
        "began",
        "chunks",
        "connection",
        "fields",
        "has_begun_reply",
        "has_no_room",
        "head_hold",
        "headers",
        "held",
        "holds",
        "id",
        "is_answered",
        "is_whole",
        "keeps_alive",
        "limit",
        "method",
        "model_version",
        "on_body",
        "size",
        "take_room",
        "url",
        "version",
    )

    def __init__(
        self,
        connection: ClientConnection,
        method: str,
        url: bytes,
        version: str,
        headers: list[Header],
        fields: dict[bytes, bytes],
        keeps_alive: bool,
    ) -> None:
        self.connection, self.method, self.url, self.version = connection, method, url, version
        self.headers = headers  # in the client's spelling, which is how handlers look them up
        self.fields = fields  # the same, by lower-case name
        self.keeps_alive = keeps_alive
        self.began = monotonic()
        self.id = self.model_version = ""
        self.chunks: list[bytes] = []
        self.size = self.held = 0
        self.holds: list[object] = []  # they count `held` bytes of the body against the server's memory
        self.head_hold: object = None  # it counts `overhead`, if the head is large or the request has had to wait
        self.limit = 1 << 62
        # Is given more bytes of the body, and `held`. It returns a hold, or None if there is no room.
        self.take_room: Callable[[int, int], object] = _always
        self.on_body: Callable[[Exchange], object] | None = (
            None  # called once it is whole, above `limit`, or has no room
        )
        self.is_whole = self.has_no_room = self.has_begun_reply = self.is_answered = self._is_invited = False

    def overhead(self) -> int:
        """The memory that it may take beyond what `holds` count: its head, and the start of its body."""
        declared = float(self.fields.get(b"content-length", UNCOUNTED * (b"transfer-encoding" in self.fields)))
        head = sum(len(name) * 2 + len(value) + HEADER_COST for name, value in self.headers)
        return _EXCHANGE_COST + len(self.url) + head + int(min(declared, UNCOUNTED))

    def invite_body(self) -> None:
        if self._awaits_invitation():
            self._is_invited = True
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def take_body(self) -> bytes:
        body, self.chunks, self.holds = b"".join(self.chunks), [], []
        return body

    def reply(self, status: int, lines: bytes, body: bytes, phrase: str = "") -> None:
        """`lines` are from `reply_headers.as_lines`."""
        connection = self.connection
        is_usual = status == 200 and self.keeps_alive and self.is_whole and self.version == "1.1"
        if is_usual and not (phrase or connection.has_sent_first_byte):
            self.has_begun_reply = True
            head = b"HTTP/1.1 200 OK\r\n%s%scontent-length: %d\r\n\r\n" % (date_line(time() // 1), lines, len(body))
        elif status in _WITHOUT_BODY:
            head, body = self._opening(status, phrase) + lines + b"\r\n", b""
        else:
            head = b"%s%scontent-length: %d\r\n\r\n" % (self._opening(status, phrase), lines, len(body))
        if self.method == "HEAD":
            body = b""
        transport = connection.transport
        if not transport.is_closing():
            if len(body) < _JOIN_BELOW:
                transport.write(head + body)
            else:
                transport.writelines((head, body))
        self._end()

    @property
    def can_stream(self) -> bool:
        """Whether the client could tell a stream that was cut from a whole one.

        HTTP/1.0, which nginx speaks by default, ends a stream by hanging up. Only a TCP reset says that it was cut,
        and a Unix socket has none.
        """
        return self.version != "1.0" or self.connection.client is not None

    def begin_stream(self, status: int, lines: bytes, phrase: str = "") -> None:
        is_chunked = self.version != "1.0" and status not in _WITHOUT_BODY
        self._sends_body = self.method != "HEAD" and status not in _WITHOUT_BODY
        self.keeps_alive &= is_chunked
        if self.version == "1.0":
            self._reset_on_close(True)  # from the start, so that it holds even if this process is killed
        self._write(self._opening(status, phrase) + lines + b"transfer-encoding: chunked\r\n" * is_chunked + b"\r\n")

    async def send_piece(self, piece: bytes) -> None:
        """Returns once the client has room for another."""
        if piece and self._sends_body:
            self._write(piece if self.version == "1.0" else b"%x\r\n%s\r\n" % (len(piece), piece))
        await self.connection.drained()

    async def end_stream(self) -> None:
        transport = self.connection.transport
        if self.version == "1.0" and not transport.is_closing():
            transport.set_write_buffer_limits(high=1, low=0)
            await self.connection.drained()  # it is whole only once the kernel has all of it
            self._reset_on_close(False)
        elif self._sends_body:
            self._write(b"0\r\n\r\n")
        self._end()

    def cut_stream(self) -> None:
        """The status has been sent, so only the way the connection ends can say that the reply is not whole."""
        if self.version == "1.0":
            self.connection.transport.abort()  # over TLS, `close` would announce an orderly end
        else:
            self.connection.transport.close()  # the pieces so far arrive, and the last chunk does not

    def _reset_on_close(self, resets: bool) -> None:
        transport = self.connection.transport
        if not transport.is_closing():
            linger = struct.pack("ii", resets, 0)
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)

    def _opening(self, status: int, phrase: str) -> bytes:
        self.has_begun_reply = True
        line = STATUS_LINES[status]
        if phrase:  # SageMaker's toolkits put exception text there, so it can hold anything
            line = b"HTTP/1.1 %d %s\r\n" % (status, _NOT_IN_A_PHRASE.sub(" ", phrase[:200]).strip().encode())
        line += date_line(time() // 1)
        if self.connection.has_sent_first_byte:
            line, self.connection.has_sent_first_byte = line[1:], False
        if not self.is_whole and self._awaits_invitation():
            # The client may or may not send the body that it announced, so nothing after it can be read.
            self.keeps_alive, self.is_whole = False, True
        if not self.keeps_alive:
            return line + b"connection: close\r\n"
        return line + b"connection: keep-alive\r\n" if self.version == "1.0" else line

    def _awaits_invitation(self) -> bool:
        expected = self.fields.get(b"expect", b"").lower()
        return expected == b"100-continue" and not (self._is_invited or self.is_whole or self.size)

    def _write(self, data: bytes) -> None:
        transport = self.connection.transport
        if not transport.is_closing():
            transport.write(data)

    def _end(self) -> None:
        self.is_answered = True
        self.on_body = None
        self.chunks.clear()
        self.holds.clear()
        self.connection.answered(self)
