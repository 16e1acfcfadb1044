"""Puts what happens to one model on record: incidents, with their evidence, and notices."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from stoker.domain.incident import Diagnosis, Evidence, Fault, Incident, Kind, Phase
from stoker.domain.spec import ModelSpec, Tuning
from stoker.engine.calls.job import Job
from stoker.engine.incidents.store import IncidentStore
from stoker.wire.reports import Notice, Trouble

log = logging.getLogger(__name__)

_MOST_NOTICES = 20


class Recorder:
    """Owns one model's notices, and adds what is known about the model to each of its incidents."""

    def __init__(self, spec: Callable[[], ModelSpec], store: IncidentStore) -> None:
        self.notices: dict[str, str] = {}  # by topic
        self._spec, self._store = spec, store

    def notice(self, notice: Notice) -> None:
        if notice.topic not in self.notices:
            if len(self.notices) >= _MOST_NOTICES:
                return
            log.warning("%s: %s", self._spec(), notice.text)
        self.notices[notice.topic] = notice.text

    def withdraw(self, topic: str) -> None:
        self.notices.pop(topic, None)

    def fault(self, kind: Kind, phase: Phase, evidence: Evidence, diagnosis: Diagnosis | None = None) -> Fault:
        spec = self._spec()
        if phase in (Phase.IMPORT, Phase.INITIALIZE) or evidence.exceptions:
            evidence = replace(evidence, facts={**spec.facts, **evidence.facts})
        return Fault(kind, spec.name, spec.version, phase, evidence, str(spec.directory), diagnosis)

    def trouble(self, kind: Kind, phase: Phase, trouble: Trouble, output: Sequence[str] = ()) -> Fault:
        return self.fault(kind, phase, Evidence(trouble.chain, output=list(output), facts=trouble.facts))

    def record(self, fault: Fault, worker: str, jobs: Sequence[Job] = ()) -> Incident:
        facts = {"worker": worker, **fault.evidence.facts}
        if jobs:
            facts["request_ids"] = ", ".join(job.call.id for job in jobs[:8])
        bodies = [content for job in jobs for _, _, content in job.call.inputs]
        return self._store.record(replace(fault, evidence=replace(fault.evidence, facts=facts)), bodies)

    def capture(self, incident: Incident, tuning: Tuning, jobs: Sequence[Job]) -> None:
        """Keeps the requests that failed with this incident, if `capture_failures` is on."""
        if (capturer := self._store.capturer) and (journalled := self._store.journalled(incident)):
            capturer.offer(journalled, self._spec(), tuning, [job.call for job in jobs])

    def thread_failed(self, trouble: Trouble, phase: Phase, worker: str) -> None:
        """No call fails at this moment, but later ones may for want of what the thread was to do."""
        self.record(self.trouble(Kind.HANDLER_ERROR, phase, trouble), worker)
