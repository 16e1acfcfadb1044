"""An HTTP/1.1 connection: feeds llhttp, hands on one request at a time, and bounds what a client can hold."""

import asyncio
import fcntl
import socket
import sys
import termios
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from time import time
from typing import Any, cast

import httptools

from stoker.adapters.http.server.exchange import HEADER_COST, STATUS_LINES, UNCOUNTED, Exchange, date_line, json_bytes
from stoker.wire.orders import Header

LARGEST_HEAD = 1 << 16
# Longer than the idle timeouts of the common load balancers, which answer 502 if the server hangs up first.
KEEP_ALIVE_SECONDS = 650
_MOST_PIPELINED = 8
_FIRST_LOOK, _SLOWEST_LOOK = 0.002, 0.25  # seconds between looks for the reset of a client that has stopped sending
_SMALL_CHUNK = 4096  # smaller ones are joined as they come, since each costs over 100 bytes to keep and join
_MANY_HEADERS = 64


@dataclass
class Limits:
    """Those of one listener, and what counts against them."""

    most_connections: int
    stall_seconds: float
    upload_bytes: int
    room_for_head: Callable[[int], object] = lambda size: True  # gives a hold, or None if there is no room
    connections: set["Connection"] = field(default_factory=set)
    uploading: int = 0  # bytes of the bodies that are not yet whole


class Connection(asyncio.Protocol):
    """Owns one client's socket, its parser, and the requests that wait on it."""

    def __init__(self, serve: Callable[[Exchange], None], limits: Limits) -> None:
        """`serve` gets each request once its head is read and the one before it is answered."""
        self.client: tuple[str, int] | None = None
        self.on_departure: Callable[[], object] | None = None
        self.has_sent_first_byte = False
        self._serve, self._limits = serve, limits
        self._loop = asyncio.get_running_loop()
        self._parser = self._new_parser()
        self._url = b""
        self._headers: list[Header] = []
        self._fields: dict[bytes, bytes] = {}  # the same, by lower-case name
        self._head_bytes = 0  # read since the parser last handed anything on
        self._head_hold: object = None  # it counts those
        self._in_head = True
        self._arriving: Exchange | None = None  # the one whose body is being read
        self._current: Exchange | None = None  # the one being served
        self._pipelined: deque[Exchange] = deque()
        self._uploaded = 0
        self._is_paused = False
        self._drained: asyncio.Event | None = None  # only while the client is behind with reading
        self._reply_hold: object = None
        self._progress = 0
        self._last_state: tuple[object, ...] = ()
        self._stalled_since = 0.0

    # What the transport calls

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        peer = transport.get_extra_info("peername")
        self.client = peer[:2] if isinstance(peer, tuple) else None
        limits = self._limits
        limits.connections.add(self)
        if len(limits.connections) > limits.most_connections:
            message = f"The server has max_connections ({limits.most_connections}) connections open."
            self._refuse(503, "ServiceUnavailableException", message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limits.connections.discard(self)
        self._end_upload()
        self._pipelined.clear()
        self.resume_writing()
        self._reply_hold = self._head_hold = None
        if self._current and self._current.on_body:
            self._hand_over_body(self._current)
        if self.on_departure:
            self.on_departure()
        self._parser = self._current = self._arriving = None  # they refer to us, and would wait for the collector

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(400, "BadRequestException", "Invalid HTTP message.")
        if self._head_bytes > LARGEST_HEAD:
            self._refuse_head()
        elif self._head_bytes or self._arriving:
            self._count_unfinished()

    def eof_received(self) -> bool:
        """True keeps the connection open for the replies that are due.

        A client that has only stopped sending looks just like one that has left, until something is sent to it. So it
        gets the first byte of its reply now, which is the same in every reply. One that has left answers with a reset.
        """
        due = [each for each in (self._current, *self._pipelined) if each and each.is_whole]
        if not due or due[0].has_begun_reply or self.transport.get_extra_info("sslcontext"):
            return False
        due[-1].keeps_alive = False
        self.has_sent_first_byte = True
        self.transport.write(b"H")
        self._look_for_reset(_FIRST_LOOK)
        return True

    def pause_writing(self) -> None:
        self._drained = asyncio.Event()

    def resume_writing(self) -> None:
        if self._drained:
            self._progress += 1
            self._drained.set()
            self._drained = None
            if not self.transport.get_extra_info("sslcontext"):  # else it has only reached the layer beneath
                self._reply_hold = None
            self._loop.call_soon(self._serve_next)

    # What the parser calls

    def on_message_begin(self) -> None:
        self._url, self._in_head = b"", True
        if self._headers:  # the last message's trailers, or a head that is being read again
            self._headers, self._fields = [], {}

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields[name.lower()] = value = value.rstrip(b" \t")
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        read, self._head_bytes, self._head_hold, self._in_head = self._head_bytes, 0, None, False
        self._progress += 1
        if read > LARGEST_HEAD and len(self._url) + sum(len(n) + len(v) + 4 for n, v in headers) > LARGEST_HEAD:
            self._refuse_head()
        if parser.should_upgrade() or self.transport.is_closing():
            return
        method, version = parser.get_method().decode(), parser.get_http_version()
        exchange = Exchange(self, method, self._url, version, headers, self._fields, parser.should_keep_alive())
        self._url, self._headers, self._fields = b"", [], {}  # trailers are not headers
        if b"transfer-encoding" in exchange.fields and self._refuses_codings(exchange):
            return
        must_wait = self._current or self._pipelined or self._drained
        if (must_wait or read > UNCOUNTED or len(headers) > _MANY_HEADERS) and not self._count_head(exchange):
            return self._refuse_for_memory()
        self._arriving = exchange
        if must_wait:
            self._pipelined.append(exchange)
            self._pause_if_backlogged()
        else:
            self._current = exchange
            self._serve(exchange)

    def on_body(self, chunk: bytes) -> None:
        self._head_bytes = 0
        self._progress += 1
        exchange = self._arriving
        if not exchange or exchange.is_answered:
            return self._end_upload()  # it was refused, and is read only so that the client gets to see that
        size = exchange.size = exchange.size + len(chunk)
        if not exchange.chunks and size <= UNCOUNTED and size <= exchange.limit:
            return exchange.chunks.append(chunk)  # most bodies end here, and `overhead` has counted this much
        if exchange.size - exchange.held > UNCOUNTED and not exchange.has_no_room:
            self._take_room(exchange)
        if exchange.size > exchange.limit or exchange.has_no_room:
            return self._hand_over_body(exchange)
        if exchange is not self._current:
            self._pause_if_backlogged()
        chunks, limits = exchange.chunks, self._limits
        if chunks and len(chunks[-1]) + len(chunk) < _SMALL_CHUNK:
            chunks[-1] += chunk
        else:
            chunks.append(chunk)
        self._uploaded += len(chunk)
        limits.uploading += len(chunk)
        if limits.uploading > limits.upload_bytes and limits.uploading > self._uploaded > LARGEST_HEAD:
            message = f"Requests on their way in take up max_queued_bytes ({limits.upload_bytes})."
            self._refuse(503, "ServiceUnavailableException", message)
            if self.transport.is_closing():  # free its room now, or the next upload in this turn is refused too
                chunks.clear()
                exchange.holds.clear()
                self._arriving = None
                self._end_upload()

    def on_message_complete(self) -> None:
        exchange, self._arriving = self._arriving, None
        if self._uploaded:
            self._end_upload()
        if exchange:
            exchange.is_whole = True
            self._hand_over_body(exchange)
            if exchange.is_answered and not exchange.keeps_alive:
                self.transport.close()

    # What exchanges and the listener call

    def answered(self, exchange: Exchange) -> None:
        self._progress += 1
        self._current = self.on_departure = None
        if not exchange.keeps_alive:
            if exchange.is_whole:  # hanging up on an upload would lose the reply
                self.transport.close()
        elif self._pipelined:
            self._loop.call_soon(self._serve_next)

    def keep_until_read(self, hold: object) -> None:
        """For whatever accounts for the reply that has just been written."""
        self._reply_hold = hold if self in self._limits.connections and self._unread() else None
        if self._reply_hold and not self._drained:  # it is about to go out, and `resume_writing` will not say so
            self._loop.call_later(_FIRST_LOOK, self._drop_hold_if_read)

    async def drained(self) -> None:
        if self._drained:
            await self._drained.wait()

    def shutdown(self) -> None:
        """Hangs up once the reply in hand has been written."""
        if self._current:
            self._current.keeps_alive = False
        else:
            self.transport.close()

    def end_if_stalled(self, now: float) -> None:
        unread = self._unread()
        self._drop_hold_if_read()
        state = (self._progress, unread, self._in_head)
        if state != self._last_state:
            self._last_state, self._stalled_since = state, now
        waited = now - self._stalled_since
        if waited < self._limits.stall_seconds:
            return
        if unread or self.transport.is_closing():
            self.transport.abort()
        elif not self._is_paused and (self._arriving is self._current if self._current else self._in_head):
            message = f"The request did not arrive within client_stall_timeout ({self._limits.stall_seconds:g} s)."
            self._refuse(408, "RequestTimeoutException", message)
        elif not self._current and (self._arriving or waited > KEEP_ALIVE_SECONDS):
            self.transport.close()

    def _look_for_reset(self, pause: float) -> None:
        """The transport no longer reads, so it would not notice."""
        if self.transport.is_closing():
            return
        if self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return self.transport.abort()
        self._loop.call_later(pause, self._look_for_reset, min(2 * pause, _SLOWEST_LOOK))

    def _refuses_codings(self, exchange: Exchange) -> bool:
        """The parser undoes `chunked` alone, and would hand on a body that is still in another coding."""
        listed = b",".join(value for name, value in exchange.headers if name.lower() == b"transfer-encoding")
        codings = [each.strip() for each in listed.lower().split(b",") if each.strip()]
        if codings == [b"chunked"]:
            exchange.keeps_alive &= exchange.version != "1.0"  # RFC 9112, 6.1: its framing is not to be trusted
            return False
        if codings[-1:] == [b"chunked"]:
            message = "The only Transfer-Encoding is chunked. To compress a body, use Content-Encoding."
            self._refuse(501, "NotImplementedException", message)
        else:
            self._refuse(400, "BadRequestException", "A Transfer-Encoding must end in chunked.")
        return True

    def _unread(self) -> int:
        """The bytes that the client has yet to take. A TLS transport does not tell of those in the layer beneath."""
        unread = self.transport.get_write_buffer_size()
        raw = self.transport.get_extra_info("sslcontext") and self.transport.get_extra_info("socket")
        if raw and raw.fileno() >= 0:
            unread += int.from_bytes(fcntl.ioctl(raw.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return unread

    def _serve_next(self) -> None:
        if self._pipelined and not (self._current or self._drained or self.transport.is_closing()):
            self._current = self._pipelined.popleft()
            self._pause_if_backlogged()
            self._serve(self._current)

    def _pause_if_backlogged(self) -> None:
        """Not for a short backlog, since only by reading do we learn that the client has left."""
        waiting = self._pipelined
        self._set_paused(len(waiting) > _MOST_PIPELINED or any(each.size > LARGEST_HEAD for each in waiting))

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused and not self.transport.is_closing():
            self._is_paused = is_paused
            (self.transport.pause_reading if is_paused else self.transport.resume_reading)()

    def _drop_hold_if_read(self) -> None:
        if self._reply_hold and not self._unread():
            self._reply_hold = None

    def _count_head(self, exchange: Exchange) -> object:
        exchange.head_hold = exchange.head_hold or self._limits.room_for_head(exchange.overhead())
        return exchange.head_hold

    def _count_unfinished(self) -> None:
        """Each connection keeps little while it waits for the rest of a request, but there can be thousands."""
        self._head_hold = None
        if self._arriving and not self._count_head(self._arriving):
            self._refuse_for_memory()
        elif self._head_bytes and (self._in_head or self._headers):
            self._head_hold = self._limits.room_for_head(self._head_bytes + HEADER_COST * len(self._headers))
            if not self._head_hold:
                self._refuse_for_memory()

    def _refuse_for_memory(self) -> None:
        self._url, self._headers, self._fields = b"", [], {}
        if self._arriving and self._arriving.is_answered:
            self.transport.close()
        else:
            self._refuse(503, "ServiceUnavailableException", "The server is short of memory.")

    def _take_room(self, exchange: Exchange) -> None:
        """Room is taken as bytes arrive, so that a client cannot reserve it by declaring a length."""
        if hold := exchange.take_room(exchange.size - exchange.held, exchange.held):
            exchange.holds.append(hold)
            exchange.held = exchange.size
        else:
            exchange.has_no_room, exchange.chunks, exchange.holds = True, [], []

    def _hand_over_body(self, exchange: Exchange) -> None:
        take, exchange.on_body = exchange.on_body, None
        if take:
            take(exchange)

    def _end_upload(self) -> None:
        self._limits.uploading -= self._uploaded
        self._uploaded = 0

    def _refuse(self, status: int, kind: str, message: str) -> None:
        """Answers what never became a request, and hangs up."""
        if self._current and self._current.is_whole:  # the fault is a later message's
            self._current.keeps_alive = False
            return self._set_paused(True)
        has_begun = self.has_sent_first_byte or (self._current and self._current.has_begun_reply)
        if not (self.transport.is_closing() or has_begun):
            body = json_bytes({"code": status, "type": kind, "message": message})
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINES[status] + date_line(time() // 1) + head + body)
        self.transport.close()

    def _refuse_head(self) -> None:
        message = f"The request line and headers are larger than {LARGEST_HEAD} bytes."
        self._refuse(431, "RequestTooLargeException", message)

    def _new_parser(self) -> Any:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # such data is dropped, not served
        return parser

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's HttpClient offers h2c with every request, and the parser would then drop the body."""
        method = self._parser.get_method()
        if method == b"CONNECT":
            return self._refuse(400, "BadRequestException", "Invalid HTTP message.")
        lines = [b"%s %s HTTP/1.1" % (method, self._url)]
        lines += [b"%s: %s" % header for header in self._headers if header[0].lower() != b"upgrade"]
        self._parser = self._new_parser()
        self._set_paused(True)
        self._loop.call_soon(self._read_again, b"\r\n".join(lines) + b"\r\n\r\n" + rest)

    def _read_again(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self._pause_if_backlogged()
            self.data_received(data)
