"""Finds NaN and infinity among a request's floats. pydantic lets them in, and a reply cannot hold what they lead to."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel

from stoker.worker.apis.typed.schemas import core_parts

_WRITTEN = re.compile(r"(?i)(?<![a-z])(nan|inf|infinity)(?![a-z])|\de\+?\d{3}|\d{309}").search


def checks_floats(core_schema: Any) -> bool:
    """False for a type that has no float, or in which the handler asks for such values with `allow_inf_nan=True`."""
    parts = list(core_parts(core_schema))
    return any(part.get("type") == "float" for part in parts) and not any(p.get("allow_inf_nan") is True for p in parts)


def sent_not_finite(value: Any, sent: Any) -> str | None:
    """The name of the first such field of a validated value. A validator of the handler's may make one of `null`."""
    place = _place_in(value)
    return ".".join(place) if place is not None and _WRITTEN(_as_text(sent)) else None


def _as_text(sent: Any) -> str:
    return sent.decode("latin-1") if isinstance(sent, (bytes, bytearray)) else str(sent)


def _place_in(value: Any) -> list[str] | None:
    if isinstance(value, float):
        return None if math.isfinite(value) else []
    if isinstance(value, (str, int)):
        return None
    if isinstance(value, list) and value and isinstance(value[0], float):
        with contextlib.suppress(TypeError, OverflowError):
            if math.isfinite(sum(value)):  # far faster than a look at each
                return None
    for key, member in _members(value):
        if (place := _place_in(member)) is not None:
            field = type(value).model_fields.get(key) if isinstance(value, BaseModel) else None
            return [str((field and field.alias) or key), *place]
    return None


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    """Without the defaults, which may well be infinite."""
    if isinstance(value, BaseModel):
        return [each for each in vars(value).items() if each[0] in value.model_fields_set]
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, (list, tuple, set, frozenset)):
        return enumerate(value)
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return [(each.name, given) for each in fields if (given := getattr(value, each.name, None)) is not each.default]
