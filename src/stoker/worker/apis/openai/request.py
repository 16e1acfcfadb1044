"""One request to one of OpenAI's routes: its fields, and the way back to its client."""

from __future__ import annotations

import asyncio
import json
from typing import Any, NoReturn

from pydantic_core import to_json

from stoker.wire.media_types import parse_media_type
from stoker.wire.orders import Input, Load, WireCall
from stoker.wire.routes import TAKES_A_FORM, error_body, event
from stoker.worker.apis.protocol import Clients, Head

_JSON = Head(200, "", {"content-type": "application/json"})
_TEXT = Head(200, "", {"content-type": "text/plain; charset=utf-8"})
# Without the second header, nginx holds events back until its buffer is full.
_EVENTS = Head(200, "", {"content-type": "text/event-stream; charset=utf-8", "x-accel-buffering": "no"})


class Invalid(Exception):
    """The client's mistake, in the field `param` if it is in one."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.code = message, param, code


class Request:
    """Owns the fields of a request that nobody has taken yet, and the request's reply."""

    def __init__(self, call: WireCall, order: Load, clients: Clients) -> None:
        self.id, headers, self._inputs = call
        self.route = headers[-1][1].decode()
        self.fields: dict[str, Any] = {}
        self.model = order.model_name  # replies repeat the name that the client used
        self.head = _JSON
        self.reply: object = b""  # the body, the end of a stream, or a refusal for the front to word
        self._clients, self._shares_loop = clients, order.concurrent

    def read(self) -> None:
        given = _form(self._inputs) if self.route == TAKES_A_FORM else _json(self._inputs[0])
        # In OpenAI's API, null is the same as leaving a field out.
        self.fields = {name: value for name, value in given.items() if value is not None}
        self.model = self.fields.pop("model", self.model)

    def take(self, name: str, kind: type | tuple[type, ...], what: str, default: Any = ...) -> Any:
        """Removes a field, which is required unless it has a default. `what` describes `kind` to the client."""
        value = self.fields.pop(name, default)
        if value is ...:
            raise Invalid(f"{name} is required.", name, "missing_required_parameter")
        if value is not default and type(value) not in (kind if isinstance(kind, tuple) else (kind,)):
            raise Invalid(f"{name} must be {what}.", name, "invalid_type")
        return value

    def take_choice(self, name: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        value = self.fields.pop(name, choices[0])
        if value not in choices:
            raise Invalid(f"{name} must be {' or '.join(choices)}.", name, "unsupported_value")
        return str(value)

    async def is_wanted(self) -> bool:
        if self._shares_loop:
            await asyncio.sleep(0)  # the loop must turn for the news of a client's leaving to arrive
        return not self._clients.is_cancelled(self.id)

    @property
    def is_streaming(self) -> bool:
        return self.head is _EVENTS

    def answer(self, value: object) -> None:
        self.reply = to_json(value)

    def answer_text(self, text: str) -> None:
        self.head, self.reply = _TEXT, text.encode()

    def refuse(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.head = _JSON._replace(status=status)
        self.reply = json.dumps(error_body(status, message, param, code), separators=(",", ":")).encode()

    def send_event(self, value: object) -> None:
        """Bytes are sent as they are, and anything else as JSON."""
        self.head = _EVENTS
        self._clients.send_pieces([(self.id, event(value if isinstance(value, bytes) else to_json(value)))])


def _json(body: Input) -> dict[str, Any]:
    """The front has seen to it that the body is an object."""
    _, media_type, content = body
    text = parse_media_type(media_type).text_of
    try:
        fields: dict[str, Any] = json.loads(text(content), parse_constant=_no_constant, object_pairs_hook=_each_once)
    except (ValueError, LookupError, RecursionError):
        raise Invalid("The body is not valid JSON.") from None
    return fields


def _no_constant(name: str) -> NoReturn:
    raise ValueError(name)


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) is not value:
            raise Invalid(f"{name} is given more than once.", name)
    return fields


def _form(inputs: list[Input]) -> dict[str, Any]:
    """A file stays bytes, and any other field becomes text."""
    fields: dict[str, Any] = {}
    for name, file_type, content in inputs:
        try:
            fields[name] = bytes(content) if name == "file" and file_type else content.decode()
        except UnicodeDecodeError:
            raise Invalid(f"{name} must be a file with a name, or UTF-8 text.", name, "invalid_type") from None
    return fields
