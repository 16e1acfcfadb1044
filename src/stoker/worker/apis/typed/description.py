"""What the front is told of a typed handler, for the model's description and its OpenAPI document."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stoker.wire.media_types import JSON
from stoker.wire.routes import METHODS
from stoker.worker.apis.typed.media import NPY
from stoker.worker.apis.typed.schemas import Schema
from stoker.worker.apis.typed.signature import Signature
from stoker.worker.apis.typed.writing import EVENTS, LINES

_DATATYPES = {"boolean": "BOOL", "integer": "INT64", "number": "FP64"}
_MOST_DIMENSIONS = 8  # a type may be a list of itself


def describe(handler: Any, function: Callable[..., Any], signature: Signature | None) -> dict[str, Any]:
    """`signature` is None for a handler that serves only OpenAI's routes."""
    routes = {"routes": [path for name, path in METHODS.items() if callable(getattr(handler, name, None))]}
    if not signature:
        return routes
    text = function.__doc__ or (handler if isinstance(handler, ModuleType) else type(handler)).__doc__
    taken, given = signature.input.schema, signature.output
    found: dict[str, Any] = {
        "description": inspect.cleandoc(text or ""),
        "input": taken.document,
        "inputTypes": _input_types(taken),
    }
    types = _output_types(given.schema) if given else []
    if given:
        found["output"] = given.schema.document
    if signature.piece and not (given and given.schema.kinds == {"any"}):
        found["piece"] = signature.piece.schema.document
        types += _stream_types(signature.piece.schema)
    if found["inputTypes"][0] == JSON:
        with contextlib.suppress(OverflowError, RecursionError):
            found["example"] = taken.example()
    outputs = _tensors(given.schema, "output", None) if given else []
    lone_name = next(iter(signature.names), "input")
    found["tensors"] = {"inputs": _tensors(taken, lone_name, "FP64"), "outputs": outputs}
    # A default or a bound may be infinite, which JSON cannot say.
    whole = json.dumps({**found, "outputTypes": list(dict.fromkeys(types)), **routes}, default=str)
    return dict(json.loads(whole, parse_constant=lambda _: None))


def _tensors(schema: Schema, lone_name: str, if_undeclared: str | None) -> list[dict[str, Any]]:
    """For KServe's metadata. An array of any dtype takes FP64, but nobody knows what it gives, so it is left out."""
    found = []
    for name, field in (schema.fields if schema.kinds == {"object"} else {lone_name: schema}).items():
        shape: list[int] = []
        while field.kinds == {"array"} and len(shape) < _MOST_DIMENSIONS:
            shape, field = [*shape, -1], field.items
        datatype = _DATATYPES.get("".join(field.kinds), None if "any" in field.kinds else "BYTES")
        if field.kinds == {"tensor"}:
            array = next(option["x-array"] for option in field.options if "x-array" in option)
            shape += [-1 if size is None else size for size in array["shape"] or [None]]
            datatype = _datatype(array["dtype"]) if array["dtype"] else if_undeclared
        if datatype:
            found.append({"name": name, "datatype": datatype, "shape": shape or [1]})
    return found


def _datatype(dtype: str) -> str:
    return dtype.upper().replace("FLOAT", "FP") if dtype.startswith(("bool", "int", "uint", "float")) else "BYTES"


def _binary_types(schema: Schema) -> list[str]:
    binary = (option for option in schema.options if option.get("format") == "binary")
    return [option.get("contentMediaType", "application/octet-stream") for option in binary]


def _input_types(schema: Schema) -> list[str]:
    """The most natural comes first."""
    if schema.kinds == {"binary"}:
        return _binary_types(schema)[:1]
    if any("binary" in field.kinds for field in schema.fields.values()):
        return ["multipart/form-data", JSON]
    return [
        JSON,
        *["text/plain"] * ("string" in schema.kinds),
        *[NPY] * ("tensor" in schema.kinds),
        *_binary_types(schema),
    ]


def _output_types(schema: Schema) -> list[str]:
    binary = [name.replace("image/*", "image/png") for name in _binary_types(schema)]
    return binary if schema.kinds == {"binary"} else [JSON, *binary]


def _stream_types(schema: Schema) -> list[str]:
    if schema.kinds == {"binary"} and "image/*" not in _binary_types(schema):
        return _binary_types(schema)
    return ["text/plain" if schema.kinds == {"string"} else LINES, EVENTS]
