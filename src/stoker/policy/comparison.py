"""Judges one input from several answers of an old side and of a new one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from stoker.policy.differences import (
    BODY,
    CONTENT_TYPE,
    STATUS,
    Answer,
    Difference,
    Tolerance,
    differences,
    value_paths,
)

Verdict = Literal["same", "varies", "differs", "unknown"]


@dataclass(frozen=True)
class Judgement:
    """`varies` is `same` apart from the paths in `varying`. `unknown` has a `reason`, and says nothing either way."""

    verdict: Verdict
    differences: list[Difference] = field(default_factory=list)
    varying: list[str] = field(default_factory=list)  # where the old side's answers differ from each other
    reason: str = ""


def is_success(answer: Answer) -> bool:
    return 200 <= answer.status < 300


def judge(old: Sequence[Answer], new: Sequence[Answer], tolerance: Tolerance) -> Judgement:
    """Only the old side's variation excuses a difference. A new side that has begun to vary has changed."""
    first = old[0]
    if len(statuses := sorted({answer.status for answer in old})) > 1:
        return Judgement("unknown", reason=f"The old side's status varies: {', '.join(map(str, statuses))}.")
    if other := next((answer for answer in new if answer.status != first.status), None):
        return Judgement("differs", [Difference(STATUS, str(first.status), str(other.status))])
    if not is_success(first):
        return Judgement("unknown", reason=f"Both sides fail, with status {first.status}.")
    if not any(answer.body for answer in (*old, *new)):
        return Judgement("unknown", reason="Both answers are empty.")
    variation = _Variation([each for answer in old[1:] for each in differences(first, answer, tolerance, None)])
    found: dict[str, Difference] = {}
    for answer in dict.fromkeys(new):
        for each in differences(first, answer, tolerance, None):
            if not variation.excuses(each):
                found.setdefault(each.path, each)
    if found:
        return Judgement("differs", list(found.values()), variation.paths)
    if not variation.paths:
        return Judgement("same")
    if all(map(variation.covers, value_paths(first.body))):
        reason = "The old side's whole answer varies by itself, so nothing is left to compare."
        return Judgement("unknown", varying=variation.paths, reason=reason)
    return Judgement("varies", varying=variation.paths)


class _Variation:
    """Knows the places where a side's answers to one input differ from each other."""

    def __init__(self, seen: Sequence[Difference]) -> None:
        # Where the members or the type vary, so does everything below.
        self._whole = {each.container or each.path for each in seen if each.container or each.is_retyped}
        self._values = {each.path for each in seen}
        places = dict.fromkeys(each.container or each.path for each in seen)
        self.paths = [path for path in places if not self._is_below_whole(path)]

    def covers(self, path: str) -> bool:
        return BODY in self._values or path in self._values or path in self._whole or self._is_below_whole(path)

    def excuses(self, difference: Difference) -> bool:
        """A score that varies is no excuse for one that is missing, or has turned into null."""
        if difference.path == CONTENT_TYPE:
            return CONTENT_TYPE in self._values
        if difference.container or difference.is_retyped:
            place = difference.container or difference.path
            return BODY in self._values or place in self._whole or self._is_below_whole(place)
        return self.covers(difference.path)

    def _is_below_whole(self, path: str) -> bool:
        return bool(self._whole) and any(path[:at] in self._whole for at, mark in enumerate(path) if mark in ".[")
