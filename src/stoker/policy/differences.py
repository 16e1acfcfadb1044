"""How two answers to one request differ: in status, in JSON by path, or in bytes."""

import itertools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

STATUS, BODY = "status", "body"

_MISSING = object()
_MOST_SHOWN = 80
_FIRST_WITHOUT_FRACTION = 1 << 23  # from here on, every float32 is a whole number


class Answer(NamedTuple):
    """What a client got."""

    status: int
    body: bytes


@dataclass(frozen=True)
class Tolerance:
    """How far apart two fractions may be. A batch, or another number of threads, sums in another order."""

    relative: float = 1e-3
    absolute: float = 1e-4


USUAL_TOLERANCE = Tolerance()


@dataclass(frozen=True)
class Difference:
    """One place where two answers differ. `old` and `new` quote the answers, and so may hold a caller's data."""

    path: str  # STATUS, BODY for a body that is not JSON, or a place in the JSON such as $.scores[2]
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
    if old.body == new.body:
        return []
    try:
        return list(itertools.islice(_in_json("$", _parse(old.body), _parse(new.body), tolerance), most))
    except (ValueError, RecursionError):
        return [_in_bytes(old.body, new.body)]


def value_paths(body: bytes) -> list[str]:
    """Every place where a body holds a value, named as in a Difference."""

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
        return list(below("$", _parse(body)))
    except (ValueError, RecursionError):
        return [BODY] if body else []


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
        is_close = math.isclose(old, new, rel_tol=tolerance.relative, abs_tol=tolerance.absolute)
        return is_close or (math.isnan(old) and math.isnan(new))
    except OverflowError:
        return False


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
