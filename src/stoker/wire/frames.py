"""The bytes on a worker's socket.

A frame is a length, a kind and a payload. Towards the worker, payloads are pickled. Towards the front they
are fixed-width fields and JSON, because whatever a model writes there must not be able to run in the front.

Batches are numbered from 1 for each worker. Each ends in exactly one of three ways: a RESULTS frame
marked as last, a SKIPPED frame, or a BatchFailed report without an index.
"""

from __future__ import annotations

import dataclasses
import json
import pickle
import struct
from collections.abc import Sequence
from typing import Any

from stoker.wire.orders import MetricSample, WireCall

ORDER, BATCH, REPORT, RESULTS, SKIPPED, METRICS, BULK = range(1, 8)
BULK_ABOVE = 1 << 15

HEADER = struct.Struct("<IB")
_RESULTS = struct.Struct("<Qd?")  # batch, seconds in the handler, last
_RESULT = struct.Struct("<I?HII")  # index, more, status, length of the head, length of the body
# Most frames hold one result, and are packed and unpacked in one step.
_LONE_RESULT = struct.Struct(_RESULTS.format + _RESULT.format[1:])
_LONE_FRAME = struct.Struct(HEADER.format + _LONE_RESULT.format[1:])
_NUMBER = struct.Struct("<Q")
_PICKLE_PROTOCOL = 5  # the newest that Python 3.9 reads

# Index in the batch, whether more will follow, status, head (see `pack_head`), body.
Result = tuple[int, bool, int, bytes, bytes]


class BrokenFrame(Exception):
    """The other side wrote something that is not a frame."""


def _frame(kind: int, payload: bytes) -> bytes:
    return HEADER.pack(len(payload), kind) + payload


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


def order_frame(order: object) -> bytes:
    return _frame(ORDER, pickle.dumps(order, _PICKLE_PROTOCOL))


def batch_frame(number: int, calls: list[WireCall]) -> tuple[bytes, bytes]:
    """In two parts, so that the payload is not copied again."""
    payload = pickle.dumps((number, calls), _PICKLE_PROTOCOL)
    return HEADER.pack(len(payload), BATCH), payload


def bulky_batch_frames(number: int, calls: list[WireCall]) -> list[bytes]:
    """Each large input goes ahead in a BULK frame, which the worker reads straight into the handler's bytearray."""
    parts: list[bytes] = []

    def lightened(content: bytes) -> Any:
        if len(content) <= BULK_ABOVE:
            return content
        parts.extend((HEADER.pack(len(content), BULK), content))
        return None

    calls = [(id, headers, [(n, t, lightened(content)) for n, t, content in inputs]) for id, headers, inputs in calls]
    return [*parts, *batch_frame(number, calls)]


def restore_bulk(calls: list[WireCall], bulk: Sequence[Any]) -> None:
    remaining = iter(bulk)
    for _, _, inputs in calls:
        inputs[:] = [(n, t, next(remaining) if content is None else content) for n, t, content in inputs]


def report_frame(report: Any) -> bytes:
    return _frame(REPORT, type(report).__name__.encode() + b"\n" + _json(dataclasses.asdict(report)))


def metrics_frame(samples: Sequence[MetricSample]) -> bytes:
    return _frame(METRICS, _json(samples))


def skipped_frame(number: int) -> bytes:
    return _frame(SKIPPED, _NUMBER.pack(number))


def read_skipped(payload: bytes) -> int:
    if len(payload) != _NUMBER.size:
        raise BrokenFrame("a SKIPPED frame of the wrong size")
    return int(_NUMBER.unpack(payload)[0])


def pack_head(phrase: str, headers: dict[Any, Any]) -> bytes:
    return _json([phrase, [[str(name), str(value)] for name, value in headers.items()]])


JSON_HEAD = pack_head("", {"content-type": "application/json"})  # all that most replies have


def results_frame(number: int, seconds: float, last: bool, results: Sequence[Result]) -> bytes:
    if len(results) == 1:
        index, more, status, head, body = results[0]
        size = _LONE_RESULT.size + len(head) + len(body)
        fields = _LONE_FRAME.pack(size, RESULTS, number, seconds, last, index, more, status, len(head), len(body))
        return fields + head + body
    parts = [b"", _RESULTS.pack(number, seconds, last)]
    size = _RESULTS.size
    for index, more, status, head, body in results:
        parts += (_RESULT.pack(index, more, status, len(head), len(body)), head, body)
        size += _RESULT.size + len(head) + len(body)
    parts[0] = HEADER.pack(size, RESULTS)
    return b"".join(parts)


def read_results(payload: bytes) -> tuple[int, float, bool, list[Result]]:
    if len(payload) >= _LONE_RESULT.size:
        number, seconds, last, index, more, status, head_size, body_size = _LONE_RESULT.unpack_from(payload)
        body_at = _LONE_RESULT.size + head_size
        if body_at + body_size == len(payload):
            return (
                number,
                seconds,
                last,
                [(index, more, status, payload[_LONE_RESULT.size : body_at], payload[body_at:])],
            )
    results = []
    try:
        number, seconds, last = _RESULTS.unpack_from(payload)
        at = _RESULTS.size
        while at < len(payload):
            index, more, status, head_size, body_size = _RESULT.unpack_from(payload, at)
            head_at = at + _RESULT.size
            body_at = head_at + head_size
            at = body_at + body_size
            results.append((index, more, status, payload[head_at:body_at], payload[body_at:at]))
    except struct.error as error:
        raise BrokenFrame("a RESULTS frame that is cut short") from error
    if at != len(payload):
        raise BrokenFrame("a result that is longer than its frame")
    return number, seconds, last, results


class FrameReader:
    """Cuts a byte stream into frames, in time linear in its length."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._missing = 0

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        if self._pieces:
            self._pieces.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return []
            data = b"".join(self._pieces)
            self._pieces = []
        frames = []
        at, size = 0, len(data)
        while at < size:
            end = start = at + HEADER.size
            if start <= size:
                length, kind = HEADER.unpack_from(data, at)
                if not ORDER <= kind <= METRICS:
                    raise BrokenFrame(f"a frame of unknown kind {kind}")
                end += length
            if end > size:
                self._pieces, self._missing = [data[at:]], end - size
                break
            frames.append((kind, data[start:end]))
            at = end
        return frames
