"""KServe's v2 protocol, also called the open inference protocol."""

from __future__ import annotations

import io
import json
import math
import struct
from typing import Any

from ts.torch_handler.request_envelope import _tensors
from ts.torch_handler.request_envelope._joining import JoiningEnvelope, Opened, malformed, read_document
from ts.torch_handler.request_envelope.base import payload

# Triton's clients send tensors as bytes after the JSON unless told not to. This header says where the JSON ends.
JSON_LENGTH_HEADER = "inference-header-content-length"


class KServev2Envelope(JoiningEnvelope):
    """Reads tensors and names outputs. As in TorchServe, a handler may change `context.input_names`, which names the
    outputs, and `context.input_request_id`, which is the reply's id.
    """

    def parse_input(self, data: list[Any]) -> list[Any]:
        tensors = super().parse_input(data)
        if self.context is not None:
            opened = self._opened()
            self.context.input_names = [tensor["name"] for tensor in tensors]
            self.context.input_request_id = opened[0].document.get("id") if len(opened) == 1 else None
        return tensors

    def _opened(self, before: int | None = None) -> list[Opened]:
        return [request for request in (self._requests or ())[:before] if isinstance(request, Opened)]

    def _handlers_names(self, index: int, request: Opened) -> list[str] | None:
        """The names that the handler gave to this request's outputs, or None if it gave none."""
        names, opened = getattr(self.context, "input_names", None), self._opened()
        sent = [tensor["name"] for each in opened for tensor in each.items]
        if not names or list(names) == sent:
            return None
        if len(opened) > 1 and len(names) == len(sent):  # one for each result of the batch
            start = sum(len(each.items) for each in self._opened(before=index))
            return list(names[start : start + len(request.items)])
        return list(names)

    def _reply_id(self, index: int, request: Opened) -> Any:
        chosen = getattr(self.context, "input_request_id", None) if len(self._opened()) <= 1 else None
        return chosen or request.document.get("id") or self.context.get_request_id(index)

    def _open(self, index: int, row: dict[str, Any]) -> Opened:
        body, binary = self._split_body(index, payload(row))
        document = read_document(body, "inputs")
        outputs = document.get("outputs") or []
        if not isinstance(outputs, list) or not all(_is_named(output) for output in outputs):
            raise malformed('"outputs" must be a list of objects, each with a "name".')
        if not all(_is_named(tensor) for tensor in document["inputs"]):
            raise malformed('Each of "inputs" must be an object with a "name".')
        for output in outputs:
            _parameters(output)
        shared = {name: value for name, value in _parameters(document).items() if name != "binary_data_output"}
        return Opened([_read_input(tensor, shared, binary) for tensor in document["inputs"]], document)

    def _split_body(self, index: int, body: Any) -> tuple[Any, io.BytesIO]:
        if isinstance(body, (bytes, bytearray)) and getattr(self.context, "request_processor", None):
            for name, value in self.context.get_all_request_header(index).items():
                if name.lower() == JSON_LENGTH_HEADER:
                    try:
                        return body[: int(value)], io.BytesIO(body[int(value) :])
                    except (TypeError, ValueError):
                        raise malformed(f"The header {name} must be a number of bytes.") from None
        return body, io.BytesIO()

    def _seal(self, index: int, request: Opened, results: Any) -> Any:
        if not isinstance(results, (list, tuple)):
            raise TypeError(f"The handler must return a list of outputs, not {type(results).__name__}.")
        chosen = self._handlers_names(index, request)
        names = (chosen or [tensor["name"] for tensor in request.items])[: len(results)]
        names += [f"output-{position}" for position in range(len(names), len(results))]
        named = list(zip(names, results))
        wanted = [output["name"] for output in request.document.get("outputs") or ()]
        if wanted and set(wanted) <= set(names):
            named = [named[names.index(name)] for name in wanted]
        elif not chosen and _may_rename(names, wanted):
            named = list(zip(wanted, results))
        elif wanted:
            return malformed(f"The request asks for the outputs {wanted}, but the model gave {names}.")
        model = (self.context.manifest or {}).get("model", {})
        outputs, binary = _write_outputs(named, request.document)
        reply = {
            "id": self._reply_id(index, request),
            "model_name": model.get("modelName") or self.context.model_name,
            "model_version": model.get("modelVersion") or "1.0",
            "outputs": outputs,
        }
        if not binary:
            return reply
        head = json.dumps(reply).encode()
        self.context.set_response_header(index, JSON_LENGTH_HEADER, str(len(head)))
        self.context.set_response_content_type(index, "application/octet-stream")
        return b"".join([head, *binary])


def _may_rename(names: list[str], wanted: list[str]) -> bool:
    """The client's names will do where the handler gave none, unless one of them already means another output."""
    return len(names) == len(wanted) and all(new == old or new not in names for old, new in zip(names, wanted))


def _write_outputs(named: list[tuple[str, Any]], request: dict[str, Any]) -> tuple[list[dict[str, Any]], list[bytes]]:
    """The outputs, and the data of those that the client wants as bytes after the JSON."""
    by_default = _parameters(request).get("binary_data_output")
    wishes = {each["name"]: _parameters(each).get("binary_data", by_default) for each in request.get("outputs") or ()}
    outputs, binary = [], []
    for name, result in named:
        if wishes.get(name, by_default):
            datatype, count, raw = _as_binary(result)
            parameters = {"binary_data_size": len(raw)}
            outputs.append({"name": name, "datatype": datatype, "shape": [count], "parameters": parameters})
            binary.append(raw)
        else:
            outputs.append({"name": name, **_tensors.describe(result)})
    return outputs, binary


def _as_binary(result: Any) -> tuple[str, int, bytes]:
    """Its datatype, its number of values, and their bytes."""
    if whole := _tensors.array_bytes(result):
        return whole[0], math.prod(result.shape), whole[1]
    output = _tensors.describe(result)
    data, datatype = output["data"], output["datatype"]
    if datatype == "BYTES":  # from the result, as `data` has base64 for what is not text
        return datatype, len(data), b"".join(map(_with_length, _tensors.flatten(result)))
    return datatype, len(data), struct.pack(f"<{len(data)}{_tensors.NUMERIC[datatype][0]}", *data)


def _with_length(value: Any) -> bytes:
    if not isinstance(value, (bytes, bytearray)):
        value = (value if isinstance(value, str) else json.dumps(value)).encode()
    return struct.pack("<I", len(value)) + bytes(value)


def _is_named(tensor: Any) -> bool:
    return isinstance(tensor, dict) and isinstance(tensor.get("name"), str)


def _parameters(holder: dict[str, Any]) -> dict[str, Any]:
    parameters = holder.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise malformed('"parameters" must be a JSON object.')
    return parameters


def _read_input(tensor: dict[str, Any], shared: dict[str, Any], binary: io.BytesIO) -> dict[str, Any]:
    """The input with its data in shape, and with the request's parameters beneath its own."""
    try:
        shaped = {**tensor, "data": _shaped_data(tensor, binary)}
    except ValueError as problem:
        raise malformed(f'Input "{tensor["name"]}" is malformed: {problem}.') from None
    if shared:
        shaped["parameters"] = {**shared, **_parameters(tensor)}
    return shaped


def _shaped_data(tensor: dict[str, Any], binary: io.BytesIO) -> Any:
    datatype = str(tensor.get("datatype"))
    if datatype != "BYTES" and datatype not in _tensors.NUMERIC:
        raise ValueError(f"its datatype must be BYTES or one of {', '.join(_tensors.NUMERIC)}")
    size = _parameters(tensor).get("binary_data_size")
    if size is not None:
        if type(size) is not int or not 0 <= size <= len(binary.getvalue()) - binary.tell():
            raise ValueError("its binary_data_size is not within the bytes that follow the JSON")
        flat = _tensors.unpack(datatype, binary.read(size))
    elif "data" in tensor:
        flat = _tensors.flatten(tensor["data"])
    else:
        raise ValueError('it has no "data"')
    if datatype == "BYTES" and len(flat) == 1:
        return flat[0]  # TorchServe's handlers expect a lone string bare, whatever the shape says
    if datatype != "BYTES" and size is None and not set(map(type, flat)) <= {bool, int, float}:
        raise ValueError(f"{datatype} data must be numbers")
    return _tensors.nest(flat, tensor.get("shape"))
