"""Turns request bytes into what handlers expect, and their results into bytes."""

from __future__ import annotations

import io
import json
import sys
from typing import Any

from stoker.wire.media_types import JSON, parse_media_type
from stoker.wire.orders import Header, Input
from stoker.wire.protocols import INTERNAL

_from_json = json.JSONDecoder().decode


def read_headers(headers: list[Header], media_types: list[tuple[str, str]]) -> dict[str, Any]:
    """As in TorchServe, each input's name is among the headers too, with its media type."""
    found: dict[str, Any] = {}
    for input_name, media_type in media_types:
        found[input_name] = {"content-type": media_type.partition(";")[0]}
    for name, value in headers:
        if not name.startswith(INTERNAL):
            found[name.decode("latin-1")] = value.decode("utf-8", "replace")
    return found


def decode(media_type: str, content: bytes) -> Any:
    """What does not parse is left as a bytearray, never bytes: handlers test for that type."""
    kind = parse_media_type(media_type)
    try:
        if kind.name == JSON:
            if kind.charset:
                return json.loads(kind.text_of(content))
            # Given bytes, json spends more on finding their encoding than on a small object. Only UTF-8 starts so.
            return _from_json(content.decode("utf-8", "surrogatepass")) if content[:2] == b'{"' else json.loads(content)
        if kind.is_text:
            return kind.text_of(content)
    except (ValueError, LookupError, RecursionError):
        pass
    return as_bytearray(content)


def json_mistake(inputs: list[Input]) -> str | None:
    """Says what is wrong with the first input that is labelled as JSON and does not parse. It quotes none of it."""
    for _, media_type, content in inputs:
        kind = parse_media_type(media_type)
        try:
            if kind.name == JSON:
                json.loads(kind.text_of(content) if kind.charset else content)
        except json.JSONDecodeError as error:
            return f"The body is not valid JSON: {error}."
        except (ValueError, LookupError, RecursionError):
            return "The body is not valid JSON."
    return None


def is_written_as_json(item: Any) -> bool:
    if type(item) is dict:
        return True
    if isinstance(item, (bytes, bytearray, str)):
        return False
    return not isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_bytearray(content: bytes | bytearray) -> bytearray:
    return content if isinstance(content, bytearray) else bytearray(content)


def encode(item: Any) -> bytes:
    """Raises whatever `json` raises for an item that it cannot write."""
    if type(item) is dict:
        return _indented(item, 0).encode()
    if isinstance(item, (bytes, bytearray)):
        return item  # type: ignore[return-value]
    if isinstance(item, str):
        return item.encode()
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor_type and isinstance(item, tensor_type):
        saved = io.BytesIO()
        sys.modules["torch"].save(item, saved)
        return saved.getvalue()
    return _indented(item, 0).encode()


_SCALARS, _TEXT = frozenset({str, int, float, bool, type(None)}), frozenset({str})
_MARGINS = ["\n" + "  " * depth for depth in range(5)]
_ONE_A_LINE = [json.JSONEncoder(separators=("," + margin, ": "), check_circular=False).encode for margin in _MARGINS]
_quoted = json.encoder.encode_basestring_ascii


def _indented(value: Any, depth: int) -> str:
    """What `json.dumps(value, indent=2)` gives, which is TorchServe's format.

    With `indent`, json leaves its C encoder, and a small reply then costs a quarter of the worker's time. A container
    of scalars needs only the right separator, so the C encoder gets those.
    """
    kind = type(value)
    if kind is str:
        return _quoted(value)
    if kind in _SCALARS:
        return _ON_ONE_LINE.encode(value)
    outer = _MARGINS[depth]
    if (kind is list or kind is dict) and value and depth + 1 < len(_MARGINS):
        inner, (opening, closing) = _MARGINS[depth + 1], "[]" if kind is list else "{}"
        if kind is list or _TEXT.issuperset(map(type, value)):
            if _SCALARS.issuperset(map(type, value if kind is list else value.values())):
                members = _ONE_A_LINE[depth + 1](value)[1:-1]
            elif kind is list:
                members = f",{inner}".join([_indented(each, depth + 1) for each in value])
            else:
                members = f",{inner}".join([f"{_quoted(k)}: {_indented(v, depth + 1)}" for k, v in value.items()])
            return f"{opening}{inner}{members}{outer}{closing}"
    return as_json(value, _INDENTED).replace("\n", outer)


def as_json(item: Any, encoder: json.JSONEncoder | None = None) -> str:
    encoder = encoder or _ON_ONE_LINE
    try:
        return encoder.encode(item)
    except TypeError as error:
        if not str(error).startswith("keys must be"):
            raise
    # json passes no key to `default`, and dict(zip(model.classes_, scores)) has numpy's.
    return encoder.encode(_with_plain_keys(item))


def _with_plain_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {as_plain_key(key): _with_plain_keys(member) for key, member in value.items()}
    return [_with_plain_keys(member) for member in value] if isinstance(value, (list, tuple)) else value


def as_plain_key(key: Any) -> Any:
    """Tensors are left alone: two of equal value are different keys, and one would be lost."""
    numpy = sys.modules.get("numpy")
    is_number = numpy and isinstance(key, numpy.generic) and key.dtype.kind in "biuf"
    return key.item() if is_number else key


def as_plain(value: Any) -> Any:
    """Turns arrays, tensors and numpy's scalars into lists and numbers, without importing either library."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    array: Any = value
    if isinstance(value, getattr(torch, "Tensor", ())):
        try:
            return array.tolist()
        except RuntimeError as error:  # it is sparse, say, or has no data
            raise TypeError(f"This tensor is not JSON serializable: {error}") from None
    is_numpy = isinstance(value, (getattr(numpy, "ndarray", ()), getattr(numpy, "generic", ())))
    # Dates would become numbers whose unit the client cannot know, and a long double has no Python type.
    if is_numpy and array.dtype.kind in "biufUO" and array.dtype.char != "g":
        return array.tolist()
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")


_ON_ONE_LINE, _INDENTED = json.JSONEncoder(default=as_plain), json.JSONEncoder(indent=2, default=as_plain)
