"""KServe's two protocols for a typed handler: `instances` in v1, and named tensors with their shapes in v2."""

from __future__ import annotations

import json
import math
import struct
from typing import Any

from stoker.wire import frames
from stoker.wire.orders import Load, WireCall
from stoker.worker.apis.typed import media
from stoker.worker.apis.typed.callers import Caller, Recipient
from stoker.worker.apis.typed.reading import BODY, Invalid, Reader, header, parse_json, value_of
from stoker.worker.apis.typed.schemas import ANYTHING, Schema
from stoker.worker.apis.typed.values import Reject
from stoker.worker.apis.typed.writing import BadResult, Writer, as_file
from ts.torch_handler.request_envelope import _tensors

_JSON_LENGTH = "inference-header-content-length"
_CONTAINERS = {"array", "tensor", "any"}
_KEYS_OF_V1 = ("instances", "parameters", "id", "model_name", "signature_name")
# The protocol's own parameters, which Triton's, KServe's and MLServer's clients send. They change no answer.
_PARAMETERS_OF_V2 = ("binary_data_output", "content_type", "headers", "priority", "timeout")


class _InProtocol:
    """A recipient whose reply is one document, which leaves no room for a stream."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    @property
    def is_waiting(self) -> bool:
        return self._caller.is_waiting

    def send_piece(self, writer: Writer, piece: Any) -> None:
        self.end_stream(writer)

    def end_stream(self, writer: Writer) -> None:
        self.fail(Reject("The model streams its reply, which KServe's protocols cannot carry. Use /predictions."))

    def fail(self, error: Exception) -> None:
        self._caller.fail(error)


def _document(content: bytes, key: str, **options: Any) -> dict[str, Any]:
    try:
        document = parse_json(content, **options)
    except (ValueError, RecursionError) as error:
        raise Invalid((BODY, f"Invalid JSON: {error}")) from None
    if not (isinstance(document, dict) and isinstance(document.get(key), list)):
        raise Invalid((key, "The body should be a JSON object with a list of this name"))
    return document


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(parameters := holder.get("parameters") or {}, dict):
        raise Invalid(("parameters", "Input should be an object"))
    return parameters


def _body_of(call: WireCall) -> bytes:
    return call[2][-1][2] if call[2] else b""


# The first protocol


def read_v1(reader: Reader, caller: Caller, call: WireCall, order: Load) -> list[tuple[Recipient, Any]]:
    """Each instance is what one request would hold. The request's `parameters` are fields of every instance."""
    document = _document(_body_of(call), "instances", object_hook=_decoded)
    if unknown := [name for name in document if name not in _KEYS_OF_V1]:
        raise Invalid(*((name, "Send a field in each instance, or under parameters") for name in unknown))
    shared, count = _parameters(document), len(document["instances"])
    if not count:
        raise Invalid(("instances", "List should have at least 1 item"))
    predictions: dict[int, bytes] = {}
    values: list[tuple[Recipient, Any]] = []
    for number, instance in enumerate(document["instances"]):
        if shared and not isinstance(instance, dict):
            raise Invalid(("parameters", "Only instances that are objects can take parameters"))
        try:
            value = reader.validate({**shared, **instance} if shared else instance)
        except Invalid as invalid:
            named = [(f"instances.{number}.{name}".removesuffix(f".{BODY}"), text) for name, text in invalid.problems]
            raise Invalid(*named) from None
        values.append((_Instance(caller, predictions, number, count), value))
    return values


def _decoded(found: dict[str, Any]) -> Any:
    """The protocol writes bytes as `{"b64": ...}`."""
    if [*found] != ["b64"] or not isinstance(found["b64"], str):
        return found
    return media.from_base64(found["b64"])


class _Instance(_InProtocol):
    """One instance of a request. The last one to be answered sends all the predictions."""

    def __init__(self, caller: Caller, predictions: dict[int, bytes], number: int, count: int) -> None:
        super().__init__(caller)
        self._predictions, self._number, self._count = predictions, number, count

    def answer(self, writer: Writer, result: Any) -> None:
        self._predictions[self._number] = writer.as_json(writer.checked(result))
        if len(self._predictions) == self._count:
            joined = b",".join(self._predictions[number] for number in range(self._count))
            self._caller.send(frames.JSON_HEAD, b'{"predictions":[%s]}' % joined)


# The second protocol


class _Binary:
    """The bytes after a request's JSON, which each tensor takes its part of without a copy."""

    def __init__(self, body: bytes, start: int) -> None:
        self._rest = memoryview(body)[start:]

    def take(self, size: int) -> memoryview:
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


def read_v2(reader: Reader, caller: Caller, call: WireCall, order: Load) -> list[tuple[Recipient, Any]]:
    """Each input is a field. A lone one, whatever its name, is the body of a handler that has no field of that name."""
    body, length = _body_of(call), header(call[1], _JSON_LENGTH.encode())
    if length and not (length.isascii() and length.isdigit() and len(length) < 12):
        raise Invalid((_JSON_LENGTH, "The header should be a number of bytes"))
    end = int(length) if length else len(body)
    document, binary = _document(body[:end], "inputs"), _Binary(body, end)
    for key in ("inputs", "outputs"):
        named = document.get(key) or []
        if not (isinstance(named, list) and all(isinstance(t, dict) and isinstance(t.get("name"), str) for t in named)):
            raise Invalid((key, "Input should be a list of objects, each with a name"))
        if len({tensor["name"] for tensor in named}) < len(named):
            raise Invalid((key, "Each should have a name of its own"))
    tensors, schema = document["inputs"], reader.schema
    given = _parameters(document).items()
    value: Any = {name: each for name, each in given if name in schema.fields or not _is_the_protocols(name)}
    if len(tensors) == 1 and tensors[0]["name"] not in schema.fields and _may_be_the_body(tensors[0], schema):
        if value:
            raise Invalid(*((name, "The one tensor is the whole body, so it takes no parameter") for name in value))
        value = _read_tensor(tensors[0], schema, binary)
    else:
        value.update((t["name"], _read_tensor(t, schema.fields.get(t["name"], ANYTHING), binary)) for t in tensors)
    return [(_Inference(caller, document, call[0], order), reader.validate(value))]


def _is_the_protocols(parameter: str) -> bool:
    return parameter in _PARAMETERS_OF_V2 or parameter.startswith(("sequence_", "triton_"))


def _may_be_the_body(tensor: dict[str, Any], schema: Schema) -> bool:
    return schema.kinds != {"object"} or (
        tensor.get("datatype") == "BYTES" and tensor["name"] in (BODY, "data", "input")
    )


def _read_tensor(tensor: dict[str, Any], schema: Schema, binary: _Binary) -> Any:
    name, datatype, shape = tensor["name"], str(tensor.get("datatype")), tensor.get("shape")
    size = _parameters(tensor).get("binary_data_size")
    try:
        if datatype != "BYTES" and datatype not in _tensors.NUMERIC:
            raise ValueError(f"its datatype must be BYTES or one of {', '.join(_tensors.NUMERIC)}")
        if size is None and "data" not in tensor:
            raise ValueError("it has no data")
        raw = binary.take(size if type(size) is int and size > 0 else 0)
        if size is not None and len(raw) != size:
            raise ValueError("its binary_data_size is not within the bytes that follow the JSON")
        if "tensor" in schema.kinds and datatype != "BYTES":
            return _array(tensor, None if size is None else raw)
        flat = _tensors.flatten(tensor["data"]) if size is None else _tensors.unpack(datatype, bytes(raw))
        _tensors.nest(flat, shape)
    except ValueError as problem:
        raise Invalid((name, f"The tensor is malformed: {problem}")) from None
    is_one = len(flat) == 1 and not schema.kinds & _CONTAINERS
    if datatype == "BYTES":
        is_base64 = size is None and _parameters(tensor).get("content_type") == "base64"
        of_one = schema if is_one else _schema_of_element(schema, len(shape or ()))
        flat = [_element(value, of_one, name, is_base64) for value in flat]
    return flat[0] if is_one else _tensors.nest(flat, shape)


def _array(tensor: dict[str, Any], raw: memoryview | None) -> Any:
    import numpy

    dtype, shape = numpy.dtype(_tensors.NUMERIC[tensor["datatype"]][1]), tensor.get("shape")
    if not isinstance(shape, list) or any(type(size) is not int or size < -1 for size in shape):
        raise ValueError("its shape must be a list of sizes")
    if raw is None:
        return media.as_array(_tensors.flatten(tensor["data"]), dtype, None).reshape(shape)
    return numpy.frombuffer(raw, dtype.newbyteorder("<")).astype(dtype).reshape(shape)


def _schema_of_element(schema: Schema, dimensions: int) -> Schema:
    if "tensor" in schema.kinds:
        return ANYTHING
    is_nested = dimensions > 1 and schema.items.kinds & {"array", "tensor"}
    return _schema_of_element(schema.items, dimensions - 1) if is_nested else schema.items


def _element(value: Any, schema: Schema, name: str, is_base64: bool) -> Any:
    """One of a BYTES tensor, which holds text, a file or JSON."""
    if not isinstance(value, (str, bytes)) or (isinstance(value, str) and schema.kinds == {"any"}):
        return value
    if isinstance(value, str) and "binary" in schema.kinds and (is_base64 or "image/*" in str(schema.document)):
        return value
    return value_of(schema, name, "", value if isinstance(value, bytes) else value.encode(errors="surrogatepass"))


class _Inference(_InProtocol):
    """One request of the second protocol. Each field of an object is an output, and any other result is `output`."""

    def __init__(self, caller: Caller, document: dict[str, Any], request_id: str, order: Load) -> None:
        super().__init__(caller)
        model = (order.manifest or {}).get("model") or {}
        self._reply = {
            "id": str(document.get("id") or request_id),
            "model_name": order.model_name,
            "model_version": model.get("modelVersion") or "1.0",
        }
        self._is_binary = _parameters(document).get("binary_data_output")
        wanted = document.get("outputs") or ()
        self._wanted = {each["name"]: _parameters(each).get("binary_data", self._is_binary) for each in wanted}

    def answer(self, writer: Writer, result: Any) -> None:
        members = _members(writer, writer.checked(result))
        if len(self._wanted) == 1 and [*members] == ["output"]:
            members = dict.fromkeys(self._wanted, members["output"])
        if missing := [name for name in self._wanted if name not in members]:
            return self.fail(
                Invalid(("outputs", f"The model has no output {missing[0]}. It gave {', '.join(members)}"))
            )
        outputs, binary = [], []
        for name, is_binary in (self._wanted or dict.fromkeys(members, self._is_binary)).items():
            output, raw = _write_tensor(members[name], bool(is_binary))
            outputs.append({"name": name, **output})
            binary += [raw] if is_binary else []
        try:
            document = json.dumps({**self._reply, "outputs": outputs}, allow_nan=False, separators=(",", ":")).encode()
        except ValueError:
            raise BadResult("JSON has no NaN or infinity, and an output holds one.") from None
        headers = {"content-type": media.OCTETS, _JSON_LENGTH: len(document)}
        self._caller.send(frames.pack_head("", headers) if binary else frames.JSON_HEAD, b"".join([document, *binary]))


def _members(writer: Writer, value: Any) -> dict[str, Any]:
    """The outputs by name: arrays and bytes as they are, and the rest as JSON would have it. None is left out."""
    if file := as_file(value, ""):
        return {"output": file.content}
    python = writer.as_python(value)
    members = python if isinstance(python, dict) else {"output": python}
    if not all(map(_is_ready, members.values())):
        plain = json.loads(writer.as_json(value))
        plain = plain if isinstance(python, dict) else {"output": plain}
        members = {name: members[name] if _is_ready(members.get(name)) else each for name, each in plain.items()}
    return {str(name): member for name, member in members.items() if member is not None}


def _is_ready(member: Any) -> bool:
    return type(member) in (bool, int, float, str, bytes) or hasattr(member, "dtype")


def _write_tensor(member: Any, is_binary: bool) -> tuple[dict[str, Any], bytes]:
    shape = list(member.shape) if getattr(member, "ndim", 0) else _shape_of(member)
    if is_binary and (packed := _tensors.array_bytes(member)):
        parameters = {"binary_data_size": len(packed[1])}
        return {"datatype": packed[0], "shape": shape or [1], "parameters": parameters}, packed[1]
    if shape is None:  # rows of unequal length, each of which becomes JSON
        member, shape = [json.dumps(row, separators=(",", ":")) for row in member], [len(member)]
    flat = _tensors.flatten(member)
    output = {**_tensors.describe(member), "shape": shape or [1]}
    if output["datatype"] == "BYTES":
        flat = [each if isinstance(each, (str, bytes)) else json.dumps(each, separators=(",", ":")) for each in flat]
        is_text = not any(isinstance(each, bytes) for each in flat)
        output["data"] = flat if is_text else [media.as_base64(each) for each in flat]
        if not (is_text or is_binary):
            output["parameters"] = {"content_type": "base64"}
    if not is_binary:
        return output, b""
    if output["datatype"] == "BYTES":
        parts = [each if isinstance(each, bytes) else each.encode() for each in flat]
        raw = b"".join(struct.pack("<I", len(part)) + part for part in parts)
    else:
        raw = struct.pack(f"<{math.prod(shape)}{_tensors.NUMERIC[output['datatype']][0]}", *flat)
    del output["data"]
    return {**output, "parameters": {"binary_data_size": len(raw)}}, raw


def _shape_of(value: Any) -> list[int] | None:
    """None for lists that are not rectangular."""
    if not isinstance(value, list):
        return []
    if not any(isinstance(row, list) for row in value):
        return [len(value)]
    first, *others = map(_shape_of, value)
    return None if first is None or any(other != first for other in others) else [len(value), *first]
