"""Turns a handler's result into a reply's body, once it is known to be what the annotation promised."""

from __future__ import annotations

import math
import re
from typing import Any

from pydantic import ValidationError

from stoker.wire.media_types import JSON
from stoker.worker.apis.typed import media
from stoker.worker.apis.typed.reading import problems_of
from stoker.worker.apis.typed.results import needs_no_check, result_validator
from stoker.worker.apis.typed.schemas import core_parts
from stoker.worker.apis.typed.signature import Type
from stoker.worker.apis.typed.values import File

EVENTS, LINES, TEXT = "text/event-stream", "application/x-ndjson", "text/plain; charset=utf-8"
# What pydantic makes of a float that is not finite, by its configuration.
_MAY_NOT_BE_FINITE = re.compile(rb"null|NaN|Infinity").search
_PLAIN_TYPES = {"any", "bool", "dict", "float", "int", "list", "none", "nullable", "str", "tuple", "union"}


class BadResult(Exception):
    """A result that cannot be sent. Its text goes to the incident, and not to the client."""


class Writer:
    """Owns the type of a handler's replies, or of the pieces of its streams."""

    def __init__(self, declared: Type) -> None:
        self.schema = declared.schema
        self._validate = result_validator(declared.adapter).validate_python
        self._serializer = declared.adapter.serializer
        self.ready_class = needs_no_check(declared.adapter)  # its instances are written as JSON, as they are
        kinds = {str(part.get("type")) for part in core_parts(declared.adapter.core_schema)}
        self._is_free_form = "any" in kinds and kinds <= _PLAIN_TYPES

    def checked(self, result: Any) -> Any:
        """Only what the annotation names is sent, so a dict or a subclass cannot leak more."""
        try:
            return self._validate(result, context=media.OF_A_RESULT, by_name=True)
        except ValidationError as error:
            said = "; ".join(f"{name}: {text}" for name, text in problems_of(error, "result")[:3])
            raise BadResult(f"It does not fit the annotation of what is returned ({said}).") from None

    def as_json(self, value: Any) -> bytes:
        try:
            value = media.spelt_out(value) if self._is_free_form else value
            body = self._serializer.to_json(value, by_alias=True, warnings=False, fallback=media.as_plain)
        except (ValueError, TypeError, RecursionError) as error:
            raise BadResult(f"It cannot be written as JSON: {str(error)[:300].rstrip('.')}.") from None
        if _MAY_NOT_BE_FINITE(body) and (place := _not_finite(self.as_python(value))) is not None:
            raise BadResult(f"JSON has no NaN or infinity, and result{place} is one.")
        return body

    def as_python(self, value: Any) -> Any:
        """Dicts in place of models, with arrays left as they are."""
        return self._serializer.to_python(value, by_alias=True, warnings=False)


def as_file(value: Any, accept: str) -> File | None:
    """None for what is sent as JSON."""
    if isinstance(value, (bytes, bytearray)):
        return File(bytes(value))
    if isinstance(value, File):
        if not isinstance(value.content, (bytes, bytearray)):
            raise BadResult(f"The content of a File must be bytes, not {type(value.content).__name__}.")
        return value
    return media.picture_file(value, accept) if media.is_picture(value) else None


class StreamWriter:
    """Owns the form of one stream, which its type, its first piece and the client's Accept header decide."""

    def __init__(self, writer: Writer, accept: str) -> None:
        self._writer, self._has_begun, self.file_name = writer, False, ""
        kinds = writer.schema.kinds
        self._may_be_text = kinds in ({"string"}, {"any"})
        self.media_type = EVENTS if EVENTS in accept.lower() else TEXT if kinds == {"string"} else LINES

    def write(self, piece: Any) -> bytes:
        value = self._writer.checked(piece)
        file = None if media.is_picture(value) else as_file(value, "")
        if not self._has_begun:
            self._has_begun, self._is_bytes = True, bool(file)
            if file:
                self.media_type, self.file_name = file.media_type, file.name
            elif self.media_type == LINES and self._may_be_text and isinstance(value, str):
                self.media_type = TEXT
        if self._is_bytes != bool(file) or (self.media_type == TEXT and not file and not isinstance(value, str)):
            raise BadResult(f"A stream that began as {self.media_type} went on with {type(value).__name__}.")
        if file:
            return file.content
        if self.media_type == TEXT and isinstance(value, str):
            return value.encode(errors="replace")
        return (b"data: %s\n\n" if self.media_type == EVENTS else b"%s\n") % self._writer.as_json(value)


def whole_reply(writer: Writer, result: Any, accept: str) -> tuple[str, str, bytes]:
    """The media type, the file's name if there is one, and the body."""
    value = writer.checked(result)
    file = None if type(value) in (dict, list) else as_file(value, accept)
    return (file.media_type, file.name, file.content) if file else (JSON, "", writer.as_json(value))


def _not_finite(value: Any) -> str | None:
    """The place of the first such number, as Python would index it."""
    if isinstance(value, float):
        return None if math.isfinite(value) else ""
    if hasattr(value, "tolist") and hasattr(value, "dtype"):
        return _not_finite(value.tolist())
    if isinstance(value, (dict, list, tuple, set, frozenset)):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if (place := _not_finite(member)) is not None:
                return f"[{key!r:.60}]{place}"
    return None
