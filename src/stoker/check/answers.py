"""The requests that a check sends, and how it compares what comes back."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stoker.adapters.http.inputs import split_body
from stoker.api.payloads import encode
from stoker.domain.errors import CallFailed
from stoker.domain.incident import Incident
from stoker.policy.differences import Answer, differences
from stoker.wire.orders import Header, Input
from stoker.wire.routes import METHODS, ROUTE_HEADER

LONGEST_STREAM = 64 << 20
_MOST_SHOWN = 300


class Request(Protocol):
    """Anything that the harness can send."""

    async def as_sent(self) -> tuple[list[Header], list[Input]]: ...


@dataclass(frozen=True)
class Sample:
    """A request's body, with the name of the file that it came from."""

    name: str
    content: bytes
    media_type: str

    @classmethod
    def read(cls, path: Path, media_type: str | None) -> "Sample":
        return cls(str(path), *encode(path, media_type))

    async def as_sent(self) -> tuple[list[Header], list[Input]]:
        """What the HTTP front makes of it."""
        headers = [
            (b"Content-Type", self.media_type.encode(errors="replace")),
            (b"Content-Length", b"%d" % len(self.content)),
            (b"explain", b"False"),
            (b"url_path", b""),
        ]
        return headers, await split_body(self.content, self.media_type)


@dataclass(frozen=True)
class Outcome:
    """The reply to one request, or its failure, and how long it took."""

    seconds: float
    status: int = 0
    body: bytes = b""
    failure: CallFailed | None = None
    is_cut: bool = False  # a stream that went on for too long, of which `body` is the start
    content_type: str = ""

    @property
    def is_good(self) -> bool:
        return self.failure is None and self.status < 400

    @property
    def incident(self) -> Incident | None:
        return self.failure.incident if self.failure else None

    @property
    def answer(self) -> Answer:
        return Answer(self.status, self.body, self.content_type)

    def matches(self, other: "Outcome") -> bool:
        """In status and body."""
        own, others = Answer(self.status, self.body), Answer(other.status, other.body)
        return self.is_good and other.is_good and not differences(own, others, most=1)

    def __str__(self) -> str:
        if self.failure:
            said = f" {self.failure.status}: {self.failure.message}" if self.failure.status else ""
            return f"{self.failure.cause}{said}"
        return _excerpt(self.body) if self.is_good else f"Status {self.status}: {_excerpt(self.body)}"


def route_in(headers: Sequence[Header]) -> str:
    """For a request to one of OpenAI's routes, the handler's method. Empty for a prediction."""
    route = dict(headers).get(ROUTE_HEADER, b"").decode("latin-1")
    return route if route in METHODS else ""


def _excerpt(body: bytes) -> str:
    try:
        text = json.dumps(json.loads(body), ensure_ascii=False)
    except (ValueError, RecursionError):
        try:
            text = " ".join(body.decode().split("\n"))
        except UnicodeDecodeError:
            return f"({len(body):,} bytes that are not text)"
    return f"{text[:_MOST_SHOWN]}... ({len(body):,} bytes)" if len(text) > _MOST_SHOWN else text or "(nothing)"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
