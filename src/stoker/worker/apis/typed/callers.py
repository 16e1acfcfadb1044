"""The way back to the clients of one batch. Each request ends alone, with a reply, a stream or a failure."""

from __future__ import annotations

import functools
import json
from typing import Any, Protocol
from urllib.parse import quote

from stoker.wire import frames
from stoker.wire.media_types import JSON
from stoker.wire.orders import Header
from stoker.wire.protocols import INTERNAL
from stoker.wire.reports import Trouble
from stoker.worker.apis.protocol import Clients, Refusal
from stoker.worker.apis.typed.reading import Invalid, header
from stoker.worker.apis.typed.values import Reject, Request
from stoker.worker.apis.typed.writing import EVENTS, BadResult, StreamWriter, Writer, whole_reply
from stoker.worker.diagnostics import evidence


def refusal_of(reject: Reject) -> Refusal:
    if isinstance(reject, Invalid):
        return Refusal(reject.status, reject.message, "ValidationException", reject.problems)
    return Refusal(reject.status, reject.message, "RejectedException")


@functools.lru_cache(maxsize=64)
def _head(media_type: str, file_name: str = "") -> bytes:
    headers = {"content-type": media_type}
    if file_name:
        headers["content-disposition"] = f"attachment; filename*=UTF-8''{quote(file_name, safe='', errors='replace')}"
    if media_type == EVENTS:
        headers["x-accel-buffering"] = "no"  # or nginx holds events back until its buffer is full
    return frames.pack_head("", headers)


_JSON_HEAD = _head(JSON)


class Outbox:
    """Owns the replies of one batch that are ready and not yet sent, so that the last ones go in a single frame."""

    __slots__ = ("clients", "limit", "model_dir", "results")

    def __init__(self, clients: Clients, limit: int, model_dir: str) -> None:
        self.clients, self.limit, self.model_dir = clients, limit, model_dir
        self.results: list[frames.Result] = []

    def flush(self) -> None:
        if self.results:
            results, self.results = self.results, []
            self.clients.send_results(results)


class Recipient(Protocol):
    """Whoever gets the result for one value that the handler is given: a client, or one instance of its request."""

    @property
    def is_waiting(self) -> bool: ...

    def answer(self, writer: Writer, result: Any) -> None: ...

    def send_piece(self, writer: Writer, piece: Any) -> None: ...

    def end_stream(self, writer: Writer) -> None: ...

    def fail(self, error: Exception) -> None: ...


class Caller:
    """One request's client. It owns the state of that request's reply."""

    __slots__ = ("_index", "_is_over", "_outbox", "_stream", "headers")

    def __init__(self, outbox: Outbox, index: int, headers: list[Header]) -> None:
        self._outbox, self._index, self.headers = outbox, index, headers
        self._is_over = False
        self._stream: StreamWriter | None = None

    @property
    def is_waiting(self) -> bool:
        return not (self._is_over or self._outbox.clients.has_left(self._index))

    def request(self, request_id: str) -> Request:
        """For a handler that asks for it."""
        shown = (each for each in self.headers if not each[0].startswith(INTERNAL))
        headers = {name.decode("latin-1").lower(): value.decode(errors="replace") for name, value in shown}
        return Request(request_id, headers, functools.partial(self._outbox.clients.has_left, self._index))

    def answer(self, writer: Writer, result: Any) -> None:
        if type(result) is writer.ready_class:
            return self.send(_JSON_HEAD, writer.as_json(result))
        # Only a picture depends on that header, and looking for it would slow every request.
        accept = header(self.headers, b"accept") if hasattr(result, "getbands") else ""
        media_type, file_name, body = whole_reply(writer, result, accept)
        self.send(_head(media_type, file_name), body)

    def send_piece(self, writer: Writer, piece: Any) -> None:
        stream = self._stream_of(writer)
        body = stream.write(piece)
        self.send(_head(stream.media_type, stream.file_name), body, more=True)
        self._outbox.flush()

    def end_stream(self, writer: Writer) -> None:
        self.send(_head(self._stream_of(writer).media_type), b"")

    def describe(self, schema: dict[str, Any]) -> None:
        """Answers an operator who asks for the model's customized metadata."""
        self.send(_JSON_HEAD, json.dumps(schema).encode())

    def send(self, head: bytes, body: bytes, more: bool = False, status: int = 200) -> None:
        outbox = self._outbox
        if self._is_over:
            return
        if len(body) > outbox.limit:
            self._is_over = True
            facts = {"size": str(len(body)), "limit": str(outbox.limit)}
            return outbox.clients.fail(self._index, "too_large", Trouble([], facts))
        self._is_over = not more
        outbox.results.append((self._index, more, status, head, body))

    def fail(self, error: Exception) -> None:
        if self._is_over:
            return
        self._is_over, outbox = True, self._outbox
        if isinstance(error, BadResult):
            return outbox.clients.fail(self._index, "unserialisable", Trouble([], {"bad_result": str(error)}))
        if not isinstance(error, Reject):
            return outbox.clients.fail(self._index, "raised", evidence.capture(error, outbox.model_dir))
        trouble = evidence.capture(error, outbox.model_dir) if error.status >= 500 else Trouble([])
        outbox.clients.refuse(self._index, refusal_of(error), trouble)

    def _stream_of(self, writer: Writer) -> StreamWriter:
        self._stream = self._stream or StreamWriter(writer, header(self.headers, b"accept"))
        return self._stream
