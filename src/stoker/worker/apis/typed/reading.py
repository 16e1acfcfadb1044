"""Turns one request's inputs into a validated value, or says which of its fields are wrong."""

from __future__ import annotations

import codecs
import copy
import inspect
import json
from typing import Any
from urllib.parse import unquote_plus

from pydantic import ValidationError

from stoker.wire.media_types import JSON, parse_media_type
from stoker.wire.orders import Header, Input
from stoker.wire.protocols import FILES_HEADER
from stoker.worker.apis.typed.finite import checks_floats, sent_not_finite
from stoker.worker.apis.typed.media import NPY_MAGIC, Upload
from stoker.worker.apis.typed.schemas import ANYTHING, Schema
from stoker.worker.apis.typed.signature import Signature
from stoker.worker.apis.typed.values import Reject

BODY = "body"
_WHOLE = (BODY, "data")  # the names under which TorchServe's clients send a whole body, in a form or over gRPC
_FORM = "application/x-www-form-urlencoded"
_MOST_PROBLEMS, _IN_THE_MESSAGE, _LONGEST = 20, 3, 200


class Invalid(Reject):
    """A request that does not fit the handler's types. It owns the names of the wrong fields, and what is wrong."""

    def __init__(self, *problems: tuple[str, str]) -> None:
        self.problems = [(name[:_LONGEST], text[: 2 * _LONGEST]) for name, text in problems[:_MOST_PROBLEMS]]
        said = [f"{name}: {text.rstrip('.')}." for name, text in self.problems[:_IN_THE_MESSAGE]]
        more = [f"And {len(problems) - len(said)} more."] * (len(problems) > len(said))
        super().__init__(" ".join(said + more), 422)


def problems_of(error: ValidationError, whole: str = BODY) -> list[tuple[str, str]]:
    """None of them quotes a value."""
    found = []
    for each in error.errors(include_url=False, include_context=False, include_input=False):
        name = ".".join(str(part) for part in each["loc"] if not str(part).startswith("function-"))
        found.append((name or whole, each["msg"].removeprefix("Value error, ")))
    return found


def header(headers: list[Header], name: bytes) -> str:
    """`name` is in lower case. Empty if there is no such header."""
    return next((value.decode("latin-1") for key, value in headers if key.lower() == name), "")


def with_file_names(headers: list[Header], inputs: list[Input]) -> list[Input]:
    names = json.loads(header(headers, FILES_HEADER) or "{}")
    return [(n, kind, Upload.of(content, kind, names[n]) if n in names else content) for n, kind, content in inputs]


def parse_json(content: bytes | str, **options: Any) -> Any:
    """Raises ValueError for half of a surrogate pair too. No tokenizer takes one, so it would fail a whole batch."""
    text = content if isinstance(content, str) else content.decode(json.detect_encoding(content))
    value = json.loads(text, **options)
    if "\\ud" in text or "\\uD" in text:
        try:
            json.dumps(value, ensure_ascii=False, default=lambda _: None).encode()
        except UnicodeEncodeError:
            raise ValueError("a string has half of a surrogate pair, as when an emoji is cut in two") from None
    return value


class Reader:
    """Owns the rules by which a body, a form or gRPC's inputs become the value that one handler takes."""

    def __init__(self, signature: Signature) -> None:
        self.schema = signature.input.schema
        self._signature, self._validator = signature, signature.input.adapter.validator
        self._extra, self._checks_floats = signature.input.extra, checks_floats(signature.input.adapter.core_schema)
        self._takes_text_or_file = bool(self.schema.kinds & {"string", "binary"})
        # A file that happens to hold JSON is still a file.
        self._takes_any_file = self.schema.kinds == {"binary"} and "image/*" not in str(self.schema.document)

    def read(self, headers: list[Header], inputs: list[Input]) -> Any:
        """Raises Invalid, or whatever a validator of the handler's raises that pydantic lets through."""
        if len(inputs) == 1 and inputs[0][0] == BODY and inputs[0][1] == JSON and BODY not in self.schema.fields:
            return self._whole(JSON, inputs[0][2])
        sent_as = parse_media_type(header(headers, b"content-type")).name
        if sent_as == "multipart/form-data" and self.schema.has_files:
            inputs = with_file_names(headers, inputs)
        name, media_type, content = inputs[-1] if inputs else (BODY, "", b"")
        is_form = sent_as == "multipart/form-data" or (sent_as == _FORM and not media_type)
        if name == BODY and not is_form and (sent_as or not inputs or BODY not in self.schema.fields):
            has_default = self._signature.default is not inspect.Parameter.empty
            if not content and sent_as in ("", _FORM) and self._takes_text_or_file and not has_default:
                raise Invalid((BODY, "The request has no body. To send an empty one, give it a Content-Type"))
            return self._whole(media_type, content)  # any inputs before it are the fields of a query
        if "model_name" not in self.schema.fields:  # it chose the model
            inputs = [each for each in inputs if each[0] != "model_name"]
        if len(inputs) == 1 and self._stands_for_the_body(*inputs[0][:2]):
            return self._whole(*inputs[0][1:])
        if not self.schema.kinds & {"object", "any"}:
            names = " or ".join(dict.fromkeys([*self._signature.names, "data"]))
            advice = f"Send it as the whole body with its Content-Type, or as one field named {names}"
            raise Invalid((BODY, f"The model takes one value, and was sent a form with other fields. {advice}"))
        return self.validate(self._fields(inputs))

    def check_query(self, names: bytes) -> None:
        """An option in the query would be ignored, and the answer would be to another question."""
        sent = [unquote_plus(name) for name in names.decode("latin-1").split("&")]
        taken = {*self.schema.fields, *self._signature.names} - {"model_name"}
        if misplaced := [name for name in sent if name in taken]:
            raise Invalid(*((name, "Send the field in the body, and not in the query") for name in misplaced))

    def validate(self, value: Any) -> Any:
        """For a value that did not come as JSON text. It is not strict, since a form has nothing but text."""
        try:
            valid = self._validator.validate_python(value, strict=False, extra=self._extra)
        except ValidationError as error:
            raise Invalid(*problems_of(error)) from None
        return _finite(valid, value) if self._checks_floats else valid

    def _stands_for_the_body(self, name: str, media_type: str) -> bool:
        if name in self.schema.fields:
            return False
        is_a_file = bool(media_type) and "object" not in self.schema.kinds
        return is_a_file or name in _WHOLE or [name] == self._signature.names

    def _whole(self, media_type: str, content: bytes) -> Any:
        if not content and self._signature.default is not inspect.Parameter.empty:
            return copy.deepcopy(self._signature.default)
        if not content and self._signature.has_fields:
            return self.validate({})
        kind = parse_media_type(media_type)
        if self._takes_any_file or not (kind.name == JSON or kind.name.endswith("+json")):
            is_file = self.schema.has_files and self.schema.kinds == {"object"} and not _is_text(media_type, content)
            value = content if is_file else value_of(self.schema, BODY, media_type, content)
            if not (isinstance(value, (dict, list)) or self._is_wrapped(value, kind.name)):
                if self.schema.kinds == {"object"}:
                    raise Invalid((BODY, "Input should be a JSON object, or a form with its fields"))
                return self.validate(value)
        try:
            is_plain = not kind.charset and not content.startswith(codecs.BOM_UTF8)
            text = content if is_plain else _text(BODY, media_type, content)
            valid = self._validator.validate_json(text, extra=self._extra)
            return _finite(valid, text) if self._checks_floats else valid
        except ValidationError as error:
            problems = problems_of(error)
        if content.lstrip().startswith(b"{") and not self.schema.kinds & {"object", "any"} and problems[0][0] == BODY:
            problems[0] = BODY, f"{problems[0][1]}. Send the value itself as the body, with no object around it"
        raise Invalid(*problems)

    def _is_wrapped(self, value: Any, media_type: str) -> bool:
        """Whether a body that is not labelled as text is `{"text": ...}`, for a handler that takes `text` alone."""
        if not isinstance(value, str) or media_type.startswith("text/") or not value.lstrip().startswith("{"):
            return False
        try:
            return self._signature.names[0] in json.loads(value)
        except (ValueError, RecursionError):
            return False

    def _fields(self, inputs: list[Input]) -> dict[str, Any]:
        sent: dict[str, list[tuple[str, bytes]]] = {}
        for name, media_type, content in inputs:
            sent.setdefault(name, []).append((media_type, content))
        fields = {}
        for name, values in sent.items():
            schema = self.schema.fields.get(name, ANYTHING)
            is_list = schema.kinds == {"array"} and not values[0][1].lstrip().startswith(b"[")
            if is_list or (len(values) > 1 and "array" in schema.kinds):
                fields[name] = [value_of(schema.items, name, *value) for value in values]
            elif len(values) > 1:
                raise Invalid((name, "The field is sent more than once"))
            else:
                fields[name] = value_of(schema, name, *values[0])
        return fields


def _finite(valid: Any, sent: Any) -> Any:
    if (name := sent_not_finite(valid, sent)) is not None:
        raise Invalid((name or BODY, "Input should be a finite number"))
    return valid


def value_of(schema: Schema, name: str, media_type: str, content: bytes) -> Any:
    """What a field or an unlabelled body holds: a file, text or JSON, by what its type takes."""
    kinds, kind = schema.kinds, parse_media_type(media_type)
    is_text = kind.name.startswith("text/") or kind.name in ("", _FORM)
    if "binary" in kinds and (len(kinds) == 1 or not (is_text and _is_text(media_type, content))):
        return Upload.of(content, media_type)
    if "tensor" in kinds and content.startswith(NPY_MAGIC):
        return bytes(content)
    if "any" in kinds and not ((is_text or kind.name == JSON) and _is_text(media_type, content)):
        return bytes(content)
    text = _text(name, media_type, content)
    takes_text = bool(kinds & {"string", "any", "binary"})
    is_structure = kinds & {"object", "array", "tensor", "any"} and text.lstrip().startswith(("{", "["))
    if takes_text and (kind.name == "text/plain" or not is_structure):
        return text
    try:
        return parse_json(text)
    except (ValueError, RecursionError) as error:
        if is_structure and not takes_text:
            raise Invalid((name, f"Invalid JSON: {error}")) from None
        return text


def _text(name: str, media_type: str, content: bytes) -> str:
    kind = parse_media_type(media_type)
    try:
        return kind.text_of(content)
    except (LookupError, UnicodeDecodeError):
        raise Invalid((name, f"Input should be text in {kind.charset or 'UTF-8'}")) from None


def _is_text(media_type: str, content: bytes) -> bool:
    try:
        _text(BODY, media_type, content)
    except Invalid:
        return False
    return True
