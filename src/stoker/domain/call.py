"""One inference request and its answer, whatever the protocol."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from msgspec import Struct

from stoker.domain.errors import CallFailed, Failure
from stoker.wire.orders import Header, Input

SMALL_BODY = 1 << 14  # a body up to this size is never refused for lack of memory
JSON_HEADERS = (("content-type", "application/json"),)  # all that most replies have


class Call(Struct):
    """One inference request."""

    id: str
    model: str
    version: str | None  # None is the default version
    headers: list[Header]
    inputs: list[Input]
    route: str = ""  # for one of OpenAI's routes, the handler's method; see wire/routes.py
    served_by: str = ""  # the version that has it; the engine sets it, and may change it until the answer begins
    is_copy: bool = False  # a shadow's, which no client waits for
    is_lent: bool = False  # a canary's, which moves to the old version if the new one never starts it


class Pieces(Protocol):
    """The rest of a streamed reply. Iterating raises CallFailed if the handler fails part-way."""

    def __aiter__(self) -> AsyncIterator[bytes]: ...

    def abandon(self) -> None:
        """Say that nobody will read on. Harmless once the stream has ended."""


class Reply(Struct):
    """A handler's answer to a call: whole, or the start of a stream."""

    body: bytes  # of a stream, the first piece
    status: int = 200
    phrase: str = ""
    headers: Sequence[tuple[str, str]] = ()
    rest: Pieces | None = None
    hold: object = None  # counts a large body against the front's memory; keep it until the client has the body

    @property
    def content_type(self) -> str:
        """Empty if it has none."""
        return {name.lower(): value for name, value in self.headers}.get("content-type", "")


async def read_start(reply: Reply, is_enough: Callable[[int], bool]) -> bytes:
    """A reply's body, with its stream until that ends or its size so far is enough. Raises CallFailed if it is cut."""
    if not reply.rest:
        return reply.body
    body = bytearray(reply.body)
    try:
        async for piece in reply.rest:
            body += piece
            if is_enough(len(body)):
                break
    finally:
        reply.rest.abandon()
    return bytes(body)


async def read_whole(reply: Reply, model: str, limit: int) -> bytes:
    """A reply's body, with all of its stream. Raises CallFailed if the stream is cut, or grows beyond `limit` bytes."""
    body = await read_start(reply, lambda size: size > limit)
    if reply.rest and len(body) > limit:
        raise CallFailed(Failure.RESPONSE_TOO_LARGE, model)
    return body
