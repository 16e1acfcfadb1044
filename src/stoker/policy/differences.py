"""How two answers to one request differ: in status, in media type, in JSON by path, or in bytes."""

import itertools
import json
import math
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from stoker.wire.media_types import parse_media_type

STATUS, CONTENT_TYPE, BODY = "status", "content-type", "body"

_MISSING = object()
_MOST_SHOWN = 80
_FIRST_WITHOUT_FRACTION = 1 << 23  # from here on, every float32 is a whole number
_FLOAT32_ROUNDING, _FLOAT64_ROUNDING = 1e-5, 1e-14  # relative, after a long sum
_SHARE_OF_THE_LARGEST, _LEAST_ABSOLUTE = 0.01, 1e-7

# What a protocol writes around the model's answer. It is found in the bytes, since a reply may be a stream of events or
# end in binary tensors. No pattern can match inside a JSON string, where quotes are escaped.
_HEAD = 1024
_COMPLETION = re.compile(rb'"object":\s*"(?:chat\.completion|text_completion)')
_COMPLETION_ID, _CREATED = re.compile(rb'("id":\s*"(?:chat)?cmpl-)[\w-]*'), re.compile(rb'("created":\s*)\d+')
_INFERENCE = re.compile(rb'("model_name":\s*"[^"]*",\s*"model_version":\s*")[^"]*(?=",\s*"outputs")')
_MODELS_OWN = re.compile(r"\$\.(?:choices\[\d+\]\.(?:text|message\.content)$|outputs\[\d+\]\.data\b)")


class Answer(NamedTuple):
    """What a client got."""

    status: int
    body: bytes
    content_type: str = ""


@dataclass(frozen=True)
class Tolerance:
    """How far apart two fractions may be. A batch, or another number of threads, sums in another order.

    Up to their usual values, both give way where they would hide far more than rounding. Larger ones hold as they are.
    """

    relative: float = 1e-3
    absolute: float = 1e-4


USUAL_TOLERANCE = Tolerance()


@dataclass(frozen=True)
class Difference:
    """One place where two answers differ. `old` and `new` quote the answers, and so may hold a caller's data."""

    path: str  # STATUS, CONTENT_TYPE, BODY for a body that is not JSON, or a place in the JSON such as $.scores[2]
    old: str
    new: str
    container: str | None = None  # the path of the list or object, if the difference is in which members it has
    is_retyped: bool = False  # such as a number on one side, and null on the other

    def __str__(self) -> str:
        return f"{self.path}: {self.old} -> {self.new}"


def differences(
    old: Answer, new: Answer, tolerance: Tolerance = USUAL_TOLERANCE, most: int | None = 10
) -> list[Difference]:
    """The first `most` differences. Two equal errors have none, so the caller must decide what those prove.

    Whole numbers are ids, labels and counts, so they must be equal. The order of an object's keys does not count.
    """
    if old.status != new.status:
        return [Difference(STATUS, str(old.status), str(new.status))]
    # No client can rely on a type that is not sent, and TorchServe sends none unless the handler sets one.
    if old.content_type and _meaning(old.content_type) != _meaning(new.content_type):
        found = Difference(CONTENT_TYPE, old.content_type[:_MOST_SHOWN], new.content_type[:_MOST_SHOWN] or "(missing)")
        return [found, *_in_bodies(old.body, new.body, tolerance, most)][:most]
    return _in_bodies(old.body, new.body, tolerance, most)


def _meaning(content_type: str) -> tuple[str, str]:
    """Of the parameters only the charset counts, since another may be drawn at random, as a boundary is."""
    parsed = parse_media_type(content_type)
    return parsed.name, parsed.codec or parsed.charset


def _in_bodies(old: bytes, new: bytes, tolerance: Tolerance, most: int | None) -> list[Difference]:
    if old == new:
        return []
    before, after = _without_stamps(old), _without_stamps(new)
    if before == after:
        return []
    try:
        one, other = _parse(before), _parse(after)
        return list(itertools.islice(_in_json("$", one, other, _scaled_to([one, other], tolerance)), most))
    except (ValueError, RecursionError):
        return [_in_bytes(before, after)]


def value_paths(body: bytes) -> list[str]:
    """Every place where a body holds a value of the model's, named as in a Difference."""

    def below(path: str, value: Any) -> Iterator[str]:
        if value and isinstance(value, dict):
            for key, member in value.items():
                yield from below(_member(path, key), member)
        elif value and isinstance(value, list):
            for index, member in enumerate(value):
                yield from below(f"{path}[{index}]", member)
        else:
            yield path

    try:
        paths = list(below("$", _parse(body)))
    except (ValueError, RecursionError):
        return [BODY] if body else []
    return list(filter(_MODELS_OWN.match, paths)) or paths


def _without_stamps(body: bytes) -> bytes:
    """KServe's replies name the version, and OpenAI's have an id and the time. Those differ between equal models."""
    if _COMPLETION.search(body, 0, _HEAD):
        return _CREATED.sub(rb"\g<1>0", _COMPLETION_ID.sub(rb"\1", body))
    found = _INFERENCE.search(body, 0, _HEAD)
    return body[: found.end(1)] + body[found.end() :] if found else body


def _scaled_to(value: Any, tolerance: Tolerance) -> Tolerance:
    """If all of an answer's fractions are tiny, the usual absolute tolerance would leave none of them compared."""
    if tolerance.absolute > USUAL_TOLERANCE.absolute:
        return tolerance
    absolute = _LEAST_ABSOLUTE
    for number in _fractions_in(value):
        absolute = max(absolute, abs(number) * _SHARE_OF_THE_LARGEST)
        if absolute >= tolerance.absolute:
            break
    return replace(tolerance, absolute=min(absolute, tolerance.absolute))


def _fractions_in(value: Any) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _fractions_in(member)


def _parse(body: bytes) -> Any:
    return json.loads(body.decode())  # given bytes, it would take UTF-16 for the same answer


def _in_json(path: str, old: Any, new: Any, tolerance: Tolerance) -> Iterator[Difference]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key in old and key in new:
                yield from _in_json(_member(path, key), old[key], new[key], tolerance)
            else:
                yield Difference(
                    _member(path, key), _shown(old.get(key, _MISSING)), _shown(new.get(key, _MISSING)), path
                )
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield Difference(path, _items(old), _items(new), path)
        for index, (one, other) in enumerate(zip(old, new, strict=False)):
            if isinstance(one, dict | list) or not _is_same(one, other, tolerance):
                yield from _in_json(f"{path}[{index}]", one, other, tolerance)
    elif isinstance(old, str) and isinstance(new, str):
        if old != new:
            yield Difference(path, *_around_first_change(old, new))
    elif not _is_same(old, new, tolerance):
        is_retyped = type(old) is not type(new) and not _are_numbers(old, new)
        yield Difference(path, _shown(old), _shown(new), is_retyped=is_retyped)


def _member(path: str, key: str) -> str:
    return f"{path}.{key}" if key.isidentifier() else f"{path}[{json.dumps(key, ensure_ascii=False)}]"


def _are_numbers(old: Any, new: Any) -> bool:
    return {type(old), type(new)} <= {int, float}


def _is_same(old: Any, new: Any, tolerance: Tolerance) -> bool:
    if not _are_numbers(old, new):
        return type(old) is type(new) and old == new  # Python takes True for 1
    if old == new:
        return True
    if type(old) is type(new) is int:
        return False
    try:
        if all(abs(each) < _FIRST_WITHOUT_FRACTION and each % 1 == 0 for each in (old, new)):
            return False
        relative = tolerance.relative
        if abs(old - new) >= 1 and relative <= USUAL_TOLERANCE.relative:  # 0.1 % of a Unix time is three weeks
            relative = min(relative, _FLOAT32_ROUNDING if _is_float32(old) and _is_float32(new) else _FLOAT64_ROUNDING)
        is_close = math.isclose(old, new, rel_tol=relative, abs_tol=tolerance.absolute)
        return is_close or (math.isnan(old) and math.isnan(new))
    except OverflowError:
        return False


def _is_float32(number: float) -> bool:
    return bool(struct.unpack("f", struct.pack("f", float(number)))[0] == number)


def _in_bytes(old: bytes, new: bytes) -> Difference:
    try:
        return Difference(BODY, *_around_first_change(old.decode(), new.decode()))
    except UnicodeDecodeError:
        at = len(os.path.commonprefix([old, new]))  # noqa: RUF071
        one, other = (f"{len(each):,} bytes, {each[at : at + 4].hex() or 'ending'} at {at:,}" for each in (old, new))
        return Difference(BODY, one, other)


def _around_first_change(old: str, new: str) -> tuple[str, str]:
    same = len(os.path.commonprefix([old, new]))  # noqa: RUF071
    start = max(0, same - _MOST_SHOWN // 4) if max(len(old), len(new)) > _MOST_SHOWN else 0
    end = start + _MOST_SHOWN
    one, other = (
        "..." * (start > 0) + json.dumps(text[start:end], ensure_ascii=False) + "..." * (len(text) > end)
        for text in (old, new)
    )
    return one, other


def _items(values: list[Any]) -> str:
    return f"{len(values):,} item{'s' * (len(values) != 1)}"


def _shown(value: Any) -> str:
    if value is _MISSING:
        return "(missing)"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}..."
