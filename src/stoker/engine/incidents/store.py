"""The incidents of this run: diagnosed, folded, logged and journalled."""

import hashlib
import logging
import os
import re
import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from stoker.domain.incident import Diagnosis, Evidence, Fault, Incident, Kind
from stoker.domain.secrets import redact_all
from stoker.engine.clock import Clock
from stoker.engine.incidents.capturer import Capturer
from stoker.engine.observer import Observer
from stoker.policy.body_masking import without_bodies
from stoker.policy.diagnosis import candidate_rules, diagnose
from stoker.policy.diagnosis.values import LOADING
from stoker.policy.frames import blamed_frame, with_relative_paths
from stoker.policy.incident_text import headline, render
from stoker.store.journal import Journal

log = logging.getLogger(__name__)

MAX_PER_MODEL = 50
MAX_INCIDENTS = 500
_REMIND_AFTER_SECONDS = 60
_NEW_PER_MINUTE = 30  # for each model, in the log and the journal
_DIAGNOSES_PER_SECOND = 50  # beyond that, a repeat is only counted
_OUTPUT_LINES = 50
_LINE_LENGTH = 500

_VARYING = re.compile(r"/[^\s'\"]*/|\b[0-9a-f-]{8,}\b|0x[0-9a-f]+|\d+")
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


@dataclass
class _Entry:
    """An incident, and how much of it the log and the journal have."""

    incident: Incident
    logged_at: float | None = None  # monotonic
    journalled: Incident | None = None


class IncidentStore:
    """Owns this run's incidents, and folds the repeats of each into one."""

    def __init__(
        self, journal: Journal | None, observer: Observer, clock: Clock, capturer: Capturer | None = None
    ) -> None:
        self.capturer = capturer
        self._clock = clock
        self._journal = journal
        self._observer = observer
        self._entries: OrderedDict[str, _Entry] = OrderedDict()  # by fingerprint, the latest last
        self._minute_began = self._clock()
        self._new_this_minute: dict[str, int] = {}
        self._second_began = self._clock()
        self._diagnoses_this_second = 0
        self._seen_this_second: dict[Hashable, str] = {}  # fingerprints, by outline

    def record(self, fault: Fault, bodies: Sequence[bytes] = ()) -> Incident:
        """A repeat returns the same object with a higher count and, except in a flood, the latest evidence."""
        now = self._clock()
        if now - self._second_began >= 1:
            self._second_began, self._diagnoses_this_second, self._seen_this_second = now, 0, {}
        outline = _outline(fault)
        entry = self._entries.get(self._seen_this_second.get(outline, ""))
        if entry is None or outline is None or self._diagnoses_this_second < _DIAGNOSES_PER_SECOND:
            entry = self._diagnose(_tidy(with_relative_paths(fault)), bodies)
            self._diagnoses_this_second += 1
            self._seen_this_second[outline] = entry.incident.fingerprint
        else:
            entry.incident.count += 1
            entry.incident.last_seen = time.time()
        incident = entry.incident
        self._entries.move_to_end(incident.fingerprint)
        if self._journal and entry.journalled:
            entry.journalled.count, entry.journalled.last_seen = incident.count, incident.last_seen
            self._journal.append(entry.journalled)
        self._observer.incident_seen(incident)
        return incident

    def adopt(self, incident: Incident) -> None:
        """Puts on record, under its own id and time, one that an earlier server could not."""
        entry = self._entries[incident.fingerprint] = _Entry(incident)
        self._entries.move_to_end(incident.fingerprint, last=False)
        self._log(entry)
        if self._journal:
            self._journal.append(incident)
        self._observer.incident_seen(incident)

    def get(self, id: str) -> Incident | None:
        return next((entry.incident for entry in self._entries.values() if entry.incident.id == id), None)

    def journalled(self, incident: Incident) -> Incident | None:
        """The incident without what could quote a request. None if it came in a flood that the journal was spared."""
        entry = self._entries.get(incident.fingerprint)
        return entry.journalled if entry else None

    def masked(self, incident: Incident) -> Incident:
        """A copy that another incident may quote, since the journal must hold no request's body."""
        entry = self._entries.get(incident.fingerprint)
        if entry and entry.journalled:
            return entry.journalled
        return (
            replace(incident, cause="`stoker why` explains it.", advice="", evidence=Evidence())
            if self._journal
            else incident
        )

    def recent(self, model: str | None = None, version: str | None = None) -> list[Incident]:
        """The latest first."""
        incidents = (entry.incident for entry in reversed(self._entries.values()))
        return [found for found in incidents if model in (None, found.model) and version in (None, found.version)]

    def _diagnose(self, fault: Fault, bodies: Sequence[bytes]) -> _Entry:
        diagnosis = fault.diagnosis or diagnose(fault)
        fingerprint = _fingerprint(fault, diagnosis)
        now = time.time()
        entry = self._entries.get(fingerprint)
        if entry:
            incident = entry.incident
            incident.count += 1
            incident.last_seen = now
            incident.cause, incident.advice, incident.evidence = diagnosis.cause, diagnosis.advice, fault.evidence
        else:
            incident = Incident(
                id=os.urandom(4).hex(),
                kind=diagnosis.kind,
                model=fault.model,
                version=fault.version,
                phase=fault.phase,
                cause=diagnosis.cause,
                advice=diagnosis.advice,
                outlook=diagnosis.outlook,
                rule=diagnosis.rule,
                evidence=fault.evidence,
                fingerprint=fingerprint,
                first_seen=now,
                last_seen=now,
            )
            self._make_room(fault.model)
            entry = self._entries[fingerprint] = _Entry(incident)
        if self._log(entry) and self._journal:
            entry.journalled = without_bodies(incident, fault, bodies)
        return entry

    def _make_room(self, model: str) -> None:
        own = self.recent(model)
        if len(own) >= MAX_PER_MODEL:  # so that a noisy model does not push out the others' incidents
            del self._entries[own[-1].fingerprint]
        elif len(self._entries) >= MAX_INCIDENTS:
            self._entries.popitem(last=False)

    def _log(self, entry: _Entry) -> bool:
        """Says whether it did."""
        incident, now = entry.incident, self._clock()
        if entry.logged_at is None and self._may_publish_new(incident.model, now):
            log.error("%s", render(incident))
        elif entry.logged_at is not None and now - entry.logged_at >= _REMIND_AFTER_SECONDS:
            log.error("%s, again.", headline(incident))
        else:
            return False
        entry.logged_at = now
        return True

    def _may_publish_new(self, model: str, now: float) -> bool:
        if now - self._minute_began >= 60:
            self._minute_began, self._new_this_minute = now, {}
        count = self._new_this_minute[model] = self._new_this_minute.get(model, 0) + 1
        if count == _NEW_PER_MINUTE + 1:
            log.error("%s has had %d different incidents in a minute. For the rest, see GET /incidents.", model, count)
        return count <= _NEW_PER_MINUTE


def _outline(fault: Fault) -> Hashable:
    """Equal for faults that would be diagnosed alike. None for those that cannot come in floods."""
    if fault.kind not in (Kind.HANDLER_ERROR, Kind.BAD_OUTPUT, Kind.RESPONSE_TOO_LARGE) or fault.diagnosis:
        return None
    errors = tuple((raised.type, tuple(raised.frames), candidate_rules(raised)) for raised in fault.evidence.exceptions)
    return fault.model, fault.version, fault.kind, fault.evidence.facts.get("reason"), errors


def _fingerprint(fault: Fault, diagnosis: Diagnosis) -> str:
    """Where and how it failed. While serving, the text is left out, since it varies with the request."""
    evidence = fault.evidence
    parts: list[object] = [fault.model, fault.version, fault.phase.value, diagnosis.kind.value, diagnosis.rule]
    parts += [diagnosis.outlook.value, evidence.signal, evidence.exit_code]
    for raised in evidence.exceptions[:1] + evidence.exceptions[1:][-1:]:
        parts += [raised.type, blamed_frame(raised.frames), raised.frames[-1:]]
    if frame := blamed_frame(evidence.stack):
        parts.append(evidence.facts.get("loop") or (frame.file, frame.line))  # a loop is caught at any of its lines
    if fault.phase in LOADING and (evidence.exceptions or fault.kind is Kind.BAD_ARCHIVE):
        parts.append(_VARYING.sub("", diagnosis.cause))
    return hashlib.blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def _tidy(fault: Fault) -> Fault:
    """Hides the credentials that errors and source lines tend to quote, and bounds the output."""
    output = [_TERMINAL_CODE.sub("", line) for line in fault.evidence.output[-_OUTPUT_LINES:]]
    # Redacted before it is cut, since half a URL no longer shows where its password ends.
    evidence = redact_all(replace(fault.evidence, output=output))
    evidence = replace(
        evidence,
        output=[line[:_LINE_LENGTH] for line in evidence.output],
        facts={name: value[:2000] for name, value in evidence.facts.items()},
    )
    return replace(fault, evidence=evidence, diagnosis=redact_all(fault.diagnosis))
