"""A comparison as text and as JSON. The JSON is a public format: keys may be added, never changed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from stoker.check.answers import duration
from stoker.check.compare import Answers, Compared, Comparison
from stoker.check.sides import Side
from stoker.domain.secrets import redact, redact_all
from stoker.policy.incident_text import harmless
from stoker.policy.memory_text import megabytes
from stoker.telemetry.terminal import GREEN, RED, YELLOW, paint, print_table

_FORMAT_VERSION = 1
_STYLES = {"same": GREEN, "varies": GREEN, "differs": RED, "unknown": YELLOW}
_MOST_PRINTED, _MOST_IN_JSON = 5, 100  # of one input's differences
_MOST_NAMED = 20
_LABELS = ("old", "new")


def to_json(comparison: Comparison, sides: Sequence[Side]) -> dict[str, Any]:
    def answers(each: Answers) -> dict[str, Any]:
        status = (each.failure or each.outcomes[0]).status if each.outcomes else None
        return {"status": status, "error": str(each.failure) if each.failure else None}

    def row(each: Compared) -> dict[str, Any]:
        found = each.judgement.differences
        return {
            "input": each.name,
            "verdict": each.judgement.verdict,
            "reason": each.judgement.reason or None,
            "old": answers(each.old),
            "new": answers(each.new),
            "differences": [{"path": one.path, "old": one.old, "new": one.new} for one in found[:_MOST_IN_JSON]],
            "difference_count": len(found),
            "varying": each.judgement.varying[:_MOST_IN_JSON],
        }

    document: dict[str, Any] = {"version": _FORMAT_VERSION, "verdict": comparison.verdict}
    for label, side, latency in zip(_LABELS, sides, comparison.latencies or (None, None), strict=True):
        document[label] = {
            "name": side.name,
            "over_http": side.is_remote,
            "median_seconds": latency and latency.median,
            "slowest_seconds": latency and latency.slowest,
            "memory_bytes": side.memory and side.memory.size,
            "memory_of": side.memory and side.memory.of,
        }
    return redact_all(document | {"inputs": list(map(row, comparison.inputs))})


def print_comparison(comparison: Comparison, sides: Sequence[Side]) -> None:
    for label, side in zip(_LABELS, sides, strict=True):
        print(f"{label}  {side.name}")
    print()
    for each in comparison.inputs:
        verdict = each.judgement.verdict
        lines = (harmless(redact(line)).replace("\n", " ") for line in (each.name, *_details(each)))
        print(f"  {paint(verdict.ljust(7), _STYLES[verdict])}  " + "\n             ".join(lines))
    print()
    rows = [
        (
            label,
            latency and duration(latency.median),
            latency and duration(latency.slowest),
            f"{megabytes(side.memory.size)}, for {side.memory.of}" if side.memory else "not visible from here",
        )
        for label, side, latency in zip(_LABELS, sides, comparison.latencies or (None, None), strict=True)
    ]
    print_table(("", "MEDIAN", "SLOWEST", "MEMORY"), rows, {})
    if sides[0].is_remote != sides[1].is_remote:
        print("Only the URL's figures include HTTP and a server. For like with like, serve both and compare two URLs.")
    print()
    print(harmless(redact(" ".join(_summary(comparison.inputs)))))


def _details(each: Compared) -> Iterator[str]:
    judgement = each.judgement
    if judgement.reason:
        yield judgement.reason
    yield from map(str, judgement.differences[:_MOST_PRINTED])
    if len(judgement.differences) > _MOST_PRINTED:
        yield f"and {len(judgement.differences) - _MOST_PRINTED:,} more"
    if judgement.varying and not judgement.reason:
        yield f"Not compared, since the old side varies there by itself: {_some(judgement.varying, _MOST_PRINTED)}"
    for label, answers in zip(_LABELS, (each.old, each.new), strict=True):
        if answers.failure:
            yield f"{label}: {answers.failure}"


def _summary(inputs: Sequence[Compared]) -> Iterator[str]:
    counts, total = (
        Counter(each.judgement.verdict for each in inputs),
        f"{len(inputs):,} input{'s' * (len(inputs) > 1)}",
    )

    def named(verdict: str) -> str:
        return _some([each.name for each in inputs if each.judgement.verdict == verdict], _MOST_NAMED)

    if counts["differs"]:
        yield f"The answers differ for {counts['differs']:,} of {total}: {named('differs')}."
    if counts["unknown"]:
        yield f"{counts['unknown']:,} of {total} could not be compared: {named('unknown')}."
    if not (counts["differs"] or counts["unknown"]):
        yield f"The answers are the same for {total}" + (
            ", apart from what varies by itself." if counts["varies"] else "."
        )


def _some(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
