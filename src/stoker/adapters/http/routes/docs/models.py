"""Each model's path in the OpenAPI document, from the schema that its worker reported."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from stoker.adapters.http.routes.openapi import ERROR, json_reply
from stoker.domain.status import ModelStatus

Json = dict[str, Any]

_JSON, _FORM, _LINES, _OWN = "application/json", "multipart/form-data", "application/x-ndjson", "#/$defs/"
_BINARY, _TEXT = {"type": "string", "format": "binary"}, {"type": "string"}
_FIELD = {"type": "object", "required": ["name", "message"], "properties": {"name": _TEXT, "message": _TEXT}}
_INVALID = {"allOf": [ERROR, {"type": "object", "properties": {"fields": {"type": "array", "items": _FIELD}}}]}
_UNDECLARED = "Its handler declares no types, or has not loaded yet."
_ASK_FOR_KEY = "Requests need the inference key, and so does the list of models. Press Authorize to enter it."


def document_with_models(general: Json, models: Sequence[ModelStatus], needs_key: bool) -> Json:
    """It is OpenAPI 3.1, whose schemas are the JSON Schema that pydantic writes."""
    components: Json = {}
    paths = {
        f"/predictions/{quote(model.spec.name)}": {"post": _operation(model, components)}
        for model in models
        if not model.spec.schema or "input" in model.spec.schema
    }
    for path, operations in general["paths"].items():
        paths[path] = {method: {**operation, "tags": ["Server"]} for method, operation in operations.items()}
    found = {**general, "openapi": "3.1.0", "servers": [{"url": "."}], "paths": paths}
    if not needs_key:
        return {**found, "components": {"schemas": components}}
    return {
        **found,
        "info": {**general["info"], "description": _ASK_FOR_KEY},
        "security": [{"key": []}],
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(model: ModelStatus, components: Json) -> Json:
    name, schema = model.spec.name, model.spec.schema
    head = {"tags": ["Models"], "operationId": f"predict_{name}"}
    errors = {"default": json_reply("An error.", ERROR)}
    if not schema:
        body = {"content": {_JSON: {"schema": {}}, "application/octet-stream": {"schema": _BINARY}}}
        responses = {"200": {"description": "The prediction."}, **errors}
        return {**head, "summary": _UNDECLARED, "requestBody": body, "responses": responses}
    prefix = re.sub(r"[^\w.-]", lambda odd: f"-{ord(odd[0]):x}", name, flags=re.ASCII)
    parts = {
        part: _moved(schema[part], f"{prefix}.{part}.", components)
        for part in ("input", "output", "piece")
        if part in schema
    }
    taken = {kind: _content(kind, parts["input"]) for kind in schema["inputTypes"]}
    if "example" in schema:
        taken[_JSON]["example"] = schema["example"]
    given = {kind: _content(kind, parts.get("piece" if kind == _LINES else "output")) for kind in schema["outputTypes"]}
    summary, _, description = schema["description"].partition("\n")
    return {
        **head,
        "summary": summary,
        "description": description.strip(),
        "requestBody": {"required": True, "content": taken},
        "responses": {
            "200": {"description": "The prediction.", "content": given},
            "422": json_reply("The request does not fit the model's types.", _INVALID),
            **errors,
        },
    }


def _content(media_type: str, schema: Json | None) -> Json:
    if schema is not None and media_type in (_JSON, _LINES):
        return {"schema": schema}
    if schema and media_type == _FORM:
        fields = {name: _in_a_form(field) for name, field in schema.get("properties", {}).items()}
        return {"schema": {**schema, "properties": fields}}
    return {"schema": _TEXT if media_type.startswith("text/") else _BINARY}


def _in_a_form(field: Json) -> Json:
    """A form has no null, and Swagger UI offers to pick a file only for a field that can be nothing else."""
    options = [option for option in field.get("anyOf", ()) if option.get("type") != "null"]
    rest = {key: value for key, value in field.items() if key != "anyOf" and value is not None}
    return {**rest, **options[0]} if len(options) == 1 else field


def _moved(schema: Mapping[str, Any], prefix: str, components: Json) -> Json:
    """The schema, with its definitions among the document's components. The prefix keeps models apart."""

    def pointing(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: pointing(member) for key, member in value.items()}
        if isinstance(value, str) and value.startswith(_OWN):
            return f"#/components/schemas/{prefix}{value.removeprefix(_OWN)}"
        return [pointing(member) for member in value] if isinstance(value, list) else value

    moved: Json = pointing(dict(schema))
    components.update({prefix + name: definition for name, definition in moved.pop("$defs", {}).items()})
    return moved
