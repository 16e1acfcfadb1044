"""Tensors of the open inference protocol as plain lists, so that a worker needs no numpy."""

from __future__ import annotations

import base64
import itertools
import math
import struct
import sys
from typing import Any

# Datatype: its struct code, and what numpy and torch call it.
NUMERIC = {
    "BOOL": ("?", "bool"),
    "UINT8": ("B", "uint8"),
    "UINT16": ("H", "uint16"),
    "UINT32": ("I", "uint32"),
    "UINT64": ("Q", "uint64"),
    "INT8": ("b", "int8"),
    "INT16": ("h", "int16"),
    "INT32": ("i", "int32"),
    "INT64": ("q", "int64"),
    "FP16": ("e", "float16"),
    "FP32": ("f", "float32"),
    "FP64": ("d", "float64"),
}
_BY_DTYPE = {dtype: datatype for datatype, (_, dtype) in NUMERIC.items()}
_BY_DTYPE["bfloat16"] = "FP32"  # the narrowest datatype that holds its values
_PLAIN = frozenset((bool, int, float, str))
MAX_DIMENSIONS = 32


def flatten(value: Any) -> list[Any]:
    flat = [value]
    # By type, since a test of each of a million numbers would take longer than most models do.
    while any(issubclass(kind, (list, tuple)) or hasattr(kind, "tolist") for kind in set(map(type, flat))):
        flat = list(itertools.chain.from_iterable(map(_parts, flat)))
    return flat


def _parts(item: Any) -> Any:
    if hasattr(item, "tolist"):
        item = item.tolist()
    return item if isinstance(item, (list, tuple)) else (item,)


def nest(flat: list[Any], shape: Any) -> Any:
    """Row-major, like `reshape`: one size may be -1. Raises ValueError if the data does not fit."""
    if not isinstance(shape, list) or len(shape) > MAX_DIMENSIONS or any(type(n) is not int or n < -1 for n in shape):
        raise ValueError(f"its shape must be a list of at most {MAX_DIMENSIONS} sizes")
    known = math.prod(size for size in shape if size != -1)
    sizes = [len(flat) // (known or 1) if size == -1 else size for size in shape]
    if shape.count(-1) > 1 or math.prod(sizes) != len(flat):
        raise ValueError(f"its {len(flat)} values do not fit the shape {shape}")
    if not flat:
        return []  # not nested: a shape such as [10**9, 0] would cost memory that the client never sent
    for size in reversed(sizes[1:]):
        flat = [flat[start : start + size] for start in range(0, len(flat), size)]
    return flat if sizes else flat[0]


def unpack(datatype: str, raw: bytes) -> list[Any]:
    """The values in the binary form of a tensor. Raises ValueError if it is cut short."""
    try:
        if datatype != "BYTES":
            code = NUMERIC[datatype][0]
            return list(struct.unpack(f"<{len(raw) // struct.calcsize(code)}{code}", raw))
        values, offset = [], 0
        while offset < len(raw):
            (size,) = struct.unpack_from("<I", raw, offset)
            (value,) = struct.unpack_from(f"{size}s", raw, offset + 4)
            values.append(_text_if_possible(value))
            offset += 4 + size
    except struct.error:
        raise ValueError(f"its binary data is not a whole number of {datatype} values") from None
    return values


def _text_if_possible(value: bytes) -> str | bytes:
    """Text reaches the handler as it would have in JSON."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value


def array_bytes(result: Any) -> tuple[str, bytes] | None:
    """The datatype and binary form of an array or tensor of numbers, with no work for each value. Else None."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    name = str(getattr(result, "dtype", "")).removeprefix("torch.")
    if not numpy or name not in _BY_DTYPE or name == "bfloat16":
        return None
    if torch and type(result) is torch.Tensor and result.layout is torch.strided:
        result = result.detach().cpu().resolve_neg().numpy()
    if type(result) is not numpy.ndarray:
        return None
    return _BY_DTYPE[name], result.astype(result.dtype.newbyteorder("<"), copy=False).tobytes()


def describe(result: Any) -> dict[str, Any]:
    """The `datatype`, `shape` and `data` of one output. The shape is flat, as in TorchServe."""
    flat = flatten(result)
    dtypes = _dtypes(result)
    datatype = (len(dtypes) == 1 and _BY_DTYPE.get(dtypes.pop())) or _infer_datatype(flat)
    if datatype == "BYTES":
        flat = [_for_json(value) for value in flat]
    return {"datatype": datatype, "shape": [len(flat)], "data": flat}


def _dtypes(result: Any) -> set[str]:
    """Those of the arrays and scalars in a result, at any depth. A plain Python value counts as ""."""
    if not isinstance(result, (list, tuple)):
        return {str(getattr(result, "dtype", "")).removeprefix("torch.")}
    if _PLAIN.issuperset(map(type, result)):
        return {""} if result else set()
    return set().union(*map(_dtypes, result))


def _infer_datatype(values: list[Any]) -> str:
    kinds = set(map(type, values))
    if kinds == {bool}:
        return "BOOL"
    if kinds and kinds <= {bool, int}:
        least, most = min(values), max(values)
        if least >= -(2**63) and most < 2**63:
            return "INT64"
        return "UINT64" if least >= 0 and most < 2**64 else "BYTES"
    return "FP64" if kinds <= {bool, int, float} else "BYTES"


def _for_json(value: Any) -> Any:
    if not isinstance(value, (bytes, bytearray)):
        return value
    text = _text_if_possible(bytes(value))
    return text if isinstance(text, str) else base64.b64encode(text).decode()
