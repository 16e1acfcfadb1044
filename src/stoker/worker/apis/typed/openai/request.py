"""One request to one of OpenAI's routes: its fields, and the way back to its client."""

from __future__ import annotations

from typing import Any, NoReturn

from pydantic_core import to_json

from stoker.wire import frames
from stoker.wire.media_types import parse_media_type
from stoker.wire.orders import Input, WireCall
from stoker.wire.routes import ROUTE_HEADER, TAKES_A_FORM, error_body, event
from stoker.worker.apis.typed import values
from stoker.worker.apis.typed.callers import Caller, Outbox
from stoker.worker.apis.typed.media import Upload
from stoker.worker.apis.typed.reading import parse_json, with_file_names

_JSON = frames.pack_head("", {"content-type": "application/json"})
_TEXT = frames.pack_head("", {"content-type": "text/plain; charset=utf-8"})
# Without the second header, nginx holds events back until its buffer is full.
_EVENTS = frames.pack_head("", {"content-type": "text/event-stream; charset=utf-8", "x-accel-buffering": "no"})


class BadField(Exception):
    """The client's mistake, in the field `param` if it is in one."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.code = message, param, code


class Request:
    """Owns the fields of a request that nobody has taken yet, and the request's reply."""

    def __init__(self, call: WireCall, caller: Caller, outbox: Outbox) -> None:
        self.id, headers, self._inputs = call
        self.route = dict(headers)[ROUTE_HEADER].decode()
        self.fields: dict[str, Any] = {}
        self.model = ""  # replies repeat the name that the client used
        self.caller, self._outbox = caller, outbox
        self.is_streaming = False

    def read(self) -> None:
        is_form = self.route == TAKES_A_FORM
        given = _form(with_file_names(self.caller.headers, self._inputs)) if is_form else _json(self._inputs[0])
        # In OpenAI's API, null is the same as leaving a field out.
        self.fields = {name: value for name, value in given.items() if value is not None}
        self.model = self.fields.pop("model")

    def take(self, name: str, kind: type | tuple[type, ...], what: str, default: Any = ...) -> Any:
        """Removes a field, which is required unless it has a default. `what` describes `kind` to the client."""
        value = self.fields.pop(name, default)
        if value is ...:
            raise BadField(f"{name} is required.", name, "missing_required_parameter")
        if value is not default and type(value) not in (kind if isinstance(kind, tuple) else (kind,)):
            raise BadField(f"{name} must be {what}.", name, "invalid_type")
        return value

    def take_choice(self, name: str, choices: tuple[str, ...]) -> str:
        """The first choice is the default."""
        value = self.fields.pop(name, choices[0])
        if value not in choices:
            raise BadField(f"{name} must be {' or '.join(choices)}.", name, "unsupported_value")
        return str(value)

    def for_handler(self) -> values.Request:
        return self.caller.request(self.id)

    def answer(self, value: object) -> None:
        self.caller.send(_JSON, to_json(value))

    def answer_text(self, text: str) -> None:
        self.caller.send(_TEXT, text.encode())

    def refuse(self, mistake: BadField) -> None:
        self.caller.send(_JSON, to_json(error_body(400, mistake.message, mistake.param, mistake.code)), status=400)

    def send_event(self, value: object) -> None:
        self.is_streaming = True
        self.caller.send(_EVENTS, event(to_json(value)), more=True)
        self._outbox.flush()

    def end_events(self) -> None:
        self.caller.send(_EVENTS, event(b"[DONE]"))


def _json(body: Input) -> dict[str, Any]:
    """The front has seen to it that the body is an object."""
    _, media_type, content = body
    text = parse_media_type(media_type).text_of
    try:
        fields: dict[str, Any] = parse_json(text(content), parse_constant=_no_constant, object_pairs_hook=_each_once)
    except (ValueError, LookupError, RecursionError) as error:
        raise BadField(f"The body is not valid JSON: {str(error)[:200]}.") from None
    return fields


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"it has no {name}")


def _each_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if fields.setdefault(name, value) is not value:
            shown = name[:80].encode(errors="replace").decode()
            raise BadField(f"{shown} is given more than once.", shown)
    return fields


def _form(inputs: list[Input]) -> dict[str, Any]:
    """A file stays bytes, and any other field becomes text."""
    fields: dict[str, Any] = {}
    for name, file_type, content in inputs:
        try:
            fields[name] = Upload.of(content, file_type) if name == "file" and file_type else content.decode()
        except UnicodeDecodeError:
            raise BadField(f"{name} must be a file with a name, or UTF-8 text.", name, "invalid_type") from None
    return fields
