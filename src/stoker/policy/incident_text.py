"""An incident as a block of text, and as JSON. The JSON is a public format: keys may be added, never changed."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec

from stoker.domain.incident import Evidence, Incident, Kind, Phase
from stoker.policy.diagnosis.values import FINDINGS, describe_size
from stoker.policy.frames import is_the_models, short_path
from stoker.wire.reports import StackFrame

_MAX_FRAMES = 12
_MAX_LIBRARY_FRAMES = 3
_MAX_LINES = 12
_MAX_OUTPUT_LINES = 20
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_WHAT = {
    Phase.UNPACK: "failed to unpack",
    Phase.INSTALL: "failed to install its requirements",
    Phase.IMPORT: "failed to load",
    Phase.INITIALIZE: "failed to load",
    Phase.REQUEST: "failed a request",
    Phase.IDLE: "lost a worker",
}
_WHAT_OF_KIND = {Kind.MEMORY_LEAK: "is leaking memory", Kind.ROLLBACK: "was rolled back"}
# They serve the rules, and tell a reader nothing that the cause does not.
_UNSHOWN_FACTS = (
    "raised_in",
    "reason",
    "weights_format",
    "timeout_seconds",
    "timeout_setting",
    "url",
    "error",
    "fix",
    "typed_problem",
    "typed_fix",
    "requirements",
    "install_py_dep_per_model",
    *FINDINGS,
)


def as_json(incident: Incident) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(incident)
    return fields


def from_json(fields: Any) -> Incident:
    """Raises ValueError for anything that is not an incident. Unknown keys are ignored."""
    try:
        return msgspec.convert(fields, Incident)
    except msgspec.ValidationError as error:
        raise ValueError(f"Not an incident: {error}") from None


def headline(incident: Incident) -> str:
    what = _WHAT_OF_KIND.get(incident.kind) or _WHAT[incident.phase]
    times = f", {incident.count} times" if incident.count > 1 else ""
    subject = f"{incident.model} {incident.version}".strip() or "The server"
    if not incident.model and incident.phase is Phase.IDLE:
        what = "was killed"
    if "fix" in incident.evidence.facts:  # a model with no code, which has no archive to unpack
        what = "cannot be served"
    if "thread" in incident.evidence.facts:
        what = "lost a thread"
    return f"{subject} {what} (incident {incident.id}, {incident.kind.value}{times})"


def render(incident: Incident) -> str:
    lines = [f"Cause:  {incident.cause}"]
    if incident.advice:
        lines.append(f"Advice: {incident.advice}")
    lines += _evidence(incident.evidence)
    # Indented throughout, so that quoted text cannot pass for a log line of its own.
    text = "\n".join([headline(incident), *lines]).replace("\n", "\n  ")
    return harmless(text)


def harmless(text: str) -> str:
    """What a handler or another machine wrote must not be able to drive the terminal."""
    return _CONTROL.sub("?", text)


def _evidence(evidence: Evidence) -> Iterator[str]:
    for number, raised in enumerate(evidence.exceptions):
        message = [line for line in raised.message.splitlines() if line.strip()]
        if len(message) > _MAX_LINES:
            message[_MAX_LINES - 3 : -3] = ["..."]
        yield ("Caused by " if number else "") + raised.type + (": " if message else "") + "\n  ".join(message)
        yield from _frames(raised.frames)
    if evidence.stack:
        yield "Stack, innermost first, with libraries listed last:"
        yield from _frames(evidence.stack)
    if memory := evidence.memory:
        yield f"Memory: {describe_size(memory.used)} used of {describe_size(memory.limit)} ({memory.limit_source})"
        if memory.front:
            yield f"  the front: {describe_size(memory.front)}"
        yield from (f"  {name}: {describe_size(size)}" for name, size in memory.workers.items())
        yield from (f"  {h.path}: {h.description}, {describe_size(h.size)}" for h in memory.holders[:5])
    if evidence.output:
        yield "Last output:"
        yield from (f"  | {line}" for line in evidence.output[-_MAX_OUTPUT_LINES:])
    facts = [f"{name}={value}" for name, value in evidence.facts.items() if value and name not in _UNSHOWN_FACTS]
    if facts:
        yield f"Facts: {'; '.join(facts)}"


def _frames(frames: Sequence[StackFrame]) -> Iterator[str]:
    """The model's own, innermost first, and then the few innermost of its libraries."""
    runs = [(frame, len(list(run))) for frame, run in groupby(reversed(frames))]
    own = [run for run in runs if is_the_models(run[0])][:_MAX_FRAMES]
    others = [run for run in runs if not is_the_models(run[0])][: _MAX_LIBRARY_FRAMES if own else _MAX_FRAMES]
    for frame, count in own + others:
        label = "at" if is_the_models(frame) or not own else "in library"
        repeated = " (recursing)" if count > 1 else ""
        yield f"  {label} {short_path(frame)} line {frame.line}, in {frame.function}{repeated}"
        if frame.source and label == "at":
            yield f"      {frame.source}"
