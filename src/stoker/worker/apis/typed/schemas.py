"""Reads a type's JSON schema: which forms a value may come in, and what one may look like."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

_EXAMPLES: dict[str, Any] = {
    "boolean": False,
    "null": None,
    "string": "text",
    "date": "2025-01-31",
    "date-time": "2025-01-31T12:00:00Z",
    "duration": "PT1H",
    "email": "name@example.com",
    "time": "12:00:00",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
    "binary": "",
}
_MOST_IN_AN_EXAMPLE = 1024  # values


class _Lenient(GenerateJsonSchema):
    """Describes as anything what has no schema, such as a type with only a validator of its own."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


class Schema:
    """One part of a JSON schema, with the definitions that it refers to."""

    def __init__(self, document: dict[str, Any], definitions: dict[str, Any]) -> None:
        self.document, self._definitions = document, definitions

    @classmethod
    def of(cls, adapter: TypeAdapter[Any], mode: Any) -> Schema:
        document = adapter.json_schema(mode=mode, schema_generator=_Lenient)
        return cls(document, document.get("$defs", {}))

    @functools.cached_property
    def options(self) -> list[dict[str, Any]]:
        """The members of a union, or else the one type, with references followed."""
        found, waiting, followed = [], [self.document], set()
        while waiting:
            part = waiting.pop()
            if (name := part.get("$ref", "").rpartition("/")[2]) in self._definitions:
                waiting += [] if name in followed else [self._definitions[name]]
                followed.add(name)
            elif members := part.get("anyOf") or part.get("oneOf"):
                waiting += reversed(members)
            else:
                found.append(part)
        return found

    @functools.cached_property
    def kinds(self) -> frozenset[str]:
        """JSON's types apart from null, and `binary`, `tensor` and `any`."""
        return frozenset(map(_kind, self.options)) - {"null"}

    @functools.cached_property
    def fields(self) -> dict[str, Schema]:
        parts = (option.get("properties", {}).items() for option in self.options)
        return {name: Schema(part, self._definitions) for properties in parts for name, part in properties}

    @functools.cached_property
    def has_files(self) -> bool:
        return any("binary" in part.kinds | part.items.kinds for part in (self, *self.fields.values()))

    def close_objects(self) -> None:
        """Says of each class that it takes no other fields."""
        for part in (self.document, *self._definitions.values()):
            if "properties" in part:
                part.setdefault("additionalProperties", False)

    @functools.cached_property
    def items(self) -> Schema:
        return Schema(next((o["items"] for o in self.options if o.get("items")), {}), self._definitions)

    def example(self, room: int = _MOST_IN_AN_EXAMPLE) -> Any:
        """The handler's own example, or else a value of the right form. Raises OverflowError if that is too large."""
        if room < 1:
            raise OverflowError
        part = {**self.options[0], **self.document}
        if given := part.get("examples") or part.get("enum"):
            return given[0]
        if "const" in part or "default" in part:
            return part.get("const", part.get("default"))
        kind = part.get("type")
        if kind == "object":
            fields = Schema(self.options[0], self._definitions).fields
            shown = [n for n, f in fields.items() if n in part.get("required", ()) or "examples" in f.document]
            return {name: fields[name].example(room - 16) for name in shown}
        if kind == "array" and "prefixItems" in part:
            return [Schema(item, self._definitions).example(room // 2) for item in part["prefixItems"]]
        if kind == "array":
            count = min(max(part.get("minItems", 1), 1), part.get("maxItems", math.inf))
            if "$ref" in self.items.document and room < _MOST_IN_AN_EXAMPLE // 2 and not part.get("minItems"):
                return []  # it may refer to itself
            return [self.items.example(room // max(count, 2))] * count if count else []
        if kind == "string":
            text = _EXAMPLES.get(part.get("format", kind), "text")
            return text.ljust(part.get("minLength", 0), ".")[: part.get("maxLength")]
        return _EXAMPLES[kind] if kind in ("boolean", "null") else _number(part)


ANYTHING = Schema({}, {})


def core_parts(part: Any) -> Iterable[dict[str, Any]]:
    """Every dict in one of pydantic's core schemas, at any depth."""
    if isinstance(part, dict):
        yield part
    if isinstance(part, (dict, list, tuple)):
        for member in part.values() if isinstance(part, dict) else part:
            yield from core_parts(member)


def _kind(option: dict[str, Any]) -> str:
    if "x-array" in option:
        return "tensor"
    return "binary" if option.get("format") == "binary" else str(option.get("type", "any"))


def _number(part: dict[str, Any]) -> float:
    least = part.get("minimum", part.get("exclusiveMinimum", -math.inf))
    most = part.get("maximum", part.get("exclusiveMaximum", math.inf))
    if least < 1 < most or 1 in (part.get("minimum"), part.get("maximum")):
        return 1
    inside = most - 1 if math.isinf(least) else least + 1 if math.isinf(most) else (least + most) / 2
    return int(inside) if part.get("type") == "integer" else float(inside)
