"""Sequence batching: the calls of one sequence go to one worker, in order, one in each batch."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from stoker.domain.call import Call
from stoker.domain.errors import CallFailed, Failure
from stoker.domain.policies import SequenceHeaders
from stoker.engine.calls.job import Job
from stoker.engine.calls.lost_sequences import LostSequences
from stoker.engine.clock import NEVER
from stoker.engine.model.dispatcher import Dispatcher
from stoker.engine.workers.worker import Worker


@dataclass(eq=False)
class _Sequence:
    """The calls that share a sequence id, and the worker that holds their state."""

    id: str
    opened_at: float
    active_at: float
    is_lost: bool  # until a call that starts it afresh reaches a worker
    follows_default: bool = False  # a call of it named no version, so the next may reach another
    worker: Worker | None = None  # chosen when its first call is handed out
    jobs: set[Job] = field(default_factory=set)  # waiting or running
    running: set[Job] = field(default_factory=set)
    is_closing: bool = False


class SequenceDispatcher(Dispatcher):
    """Owns the open sequences of one version."""

    def __init__(self, headers: SequenceHeaders, lost: LostSequences, version: str, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._headers, self._lost, self._version = headers, lost, version
        self._open: dict[str, _Sequence] = {}
        self._sequence_of: dict[Job, _Sequence] = {}

    def holds(self, worker: Worker) -> bool:
        self._close_expired()
        return any(sequence.worker is worker for sequence in self._open.values())

    def has_sequence_of(self, call: Call) -> bool:
        self._close_expired()
        return _header(call, self._headers.id) in self._open

    def submit(self, job: Job) -> None:
        self._close_expired()
        sequence = self._sequence_for(job)
        if len(sequence.jobs - sequence.running) >= self._tuning.max_sequence_job_queue_size:
            raise CallFailed(Failure.QUEUE_FULL, self._model)
        self._sequence_of[job] = sequence
        sequence.jobs.add(job)
        self._open[sequence.id] = sequence
        job.on_end = self._job_ended
        try:
            super().submit(job)
        except CallFailed:
            self._job_ended(job)
            raise
        sequence.active_at = self._clock()
        sequence.follows_default |= job.call.version is None
        sequence.is_closing |= _header(job.call, self._headers.end).lower() == "true"

    def take_back(self, jobs: list[Job], alone: bool = False) -> None:
        for job in jobs:
            if sequence := self._sequence_of.get(job):
                sequence.running.discard(job)
        super().take_back(jobs)

    def carry_on(self, worker: Worker, jobs: list[Job]) -> None:
        # A worker that is stopping takes no new sequence, but the call that ends a running stream must reach it.
        for job in jobs:
            job.call.inputs = []
        # That call shares its sequence's place, as in TorchServe, so that it gets into a full batch too.
        seated = {self._sequence_of.get(job, job) for job in jobs}
        ready = self._ready_for(worker)
        following = [job for job in ready if self._sequence_of[job] in seated]
        others = [job for job in ready if job not in following][: max(0, self._batch_size - len(seated))]
        worker.run(jobs + self._hand_to(worker, following + others))

    def worker_gone(self, worker: Worker) -> None:
        """Its sequences' state went with it. Starting them afresh in silence would give wrong answers."""
        for sequence in [sequence for sequence in self._open.values() if sequence.worker is worker]:
            del self._open[sequence.id]
            self._drop(sequence.jobs.copy().__contains__, CallFailed(Failure.SEQUENCE_LOST, self._model))
            self._note_lost(sequence)

    def expect_no_more(self) -> None:
        """From this moment, and not only once the workers have gone, the next call would reach another version."""
        self._close_expired()
        for sequence in self._open.values():
            if not sequence.is_closing:
                self._note_lost(sequence)

    def pump(self) -> None:
        loads = Counter(sequence.worker for sequence in self._open.values())
        for worker in sorted(self._workers, key=loads.__getitem__):
            if worker.batches or not (worker.room or loads[worker]):
                continue
            ready = self._ready_for(worker)
            # Waiting is of use only while another of this worker's sequences could join.
            if ready and (len(ready) >= loads[worker] > 0 or self._is_due(worker, len(ready), ready[0])):
                jobs = self._take(worker, self._batch_size)
                if jobs:
                    worker.run(jobs)

    def _take(self, worker: Worker, count: int) -> list[Job]:
        return self._hand_to(worker, self._ready_for(worker)[:count])

    def _hand_to(self, worker: Worker, jobs: list[Job]) -> list[Job]:
        for job in jobs:
            self._waiting.remove(job)
            self._bytes -= job.size
            sequence = self._sequence_of[job]
            if sequence.is_lost:
                for version in self._versions_of(job.call.version is None):
                    self._lost.discard(self._model, version, sequence.id)
            sequence.worker, sequence.is_lost = worker, False
            sequence.running.add(job)
        return jobs

    def _ready_for(self, worker: Worker) -> list[Job]:
        """The first waiting call of each sequence that this worker may serve now."""
        first: dict[_Sequence, Job] = {}
        for job in self._waiting:
            if job.is_wanted:
                first.setdefault(self._sequence_of[job], job)
        for sequence, job in list(first.items()):
            if sequence.is_lost and not _starts(job.call, self._headers):
                # The call that would have started it afresh was given up while it waited.
                del first[sequence]
                self._drop({job}.__contains__, CallFailed(Failure.SEQUENCE_LOST, self._model))
        share = self._share_of(worker, [sequence for sequence in first if sequence.worker is None])
        return [
            job
            for sequence, job in first.items()
            if sequence.worker is worker or sequence in share
            # In a continuous batch a sequence's next call may join its running one, which is how clients stop a stream.
            if len(sequence.running) <= self._tuning.continuous_batching
        ]

    def _share_of(self, worker: Worker, new: list[_Sequence]) -> set[_Sequence]:
        """Deals them to the least loaded one by one, or whoever is idle first would keep a whole burst for good."""
        if not (worker.room and new):
            return set()
        loads = Counter(sequence.worker for sequence in self._open.values())
        takers = [worker, *(other for other in self._workers if other.room and other is not worker)]
        share = set()
        for sequence in new:
            taker = min(takers, key=loads.__getitem__)
            loads[taker] += 1
            if taker is worker:
                share.add(sequence)
        return share

    def _sequence_for(self, job: Job) -> _Sequence:
        names = self._headers
        sequence_id = _header(job.call, names.id)
        if not sequence_id:
            sequence_id = self._lost.new_id()
            job.call.headers.append((names.start.encode(), b"true"))
        job.call.headers.append((names.id.encode(), sequence_id.encode("latin-1")))  # in the handler's spelling
        if not (sequence := self._open.get(sequence_id)):
            versions, idle = self._versions_of(job.call.version is None), self._tuning.sequence_max_idle / 1000
            lost = [self._lost.note_call(self._model, each, sequence_id, job.queued_at, idle) for each in versions]
            sequence = _Sequence(sequence_id, job.queued_at, job.queued_at, any(lost))
        # Calls may queue behind the one that starts a lost sequence afresh.
        if sequence.is_lost and not (_starts(job.call, names) or any(each.is_wanted for each in sequence.jobs)):
            raise CallFailed(Failure.SEQUENCE_LOST, self._model)
        if sequence_id not in self._open and len(self._open) >= self._tuning.max_num_sequence:
            raise CallFailed(Failure.NO_SEQUENCE_SLOT, self._model)
        return sequence

    def _note_lost(self, sequence: _Sequence) -> None:
        active_at = NEVER if sequence.jobs else sequence.active_at  # it is not idle while a call of it runs
        for version in self._versions_of(sequence.follows_default):
            self._lost.add(self._model, version, sequence.id, active_at)

    def _versions_of(self, follows_default: bool) -> tuple[str | None, ...]:
        return (self._version, None) if follows_default else (self._version,)

    def _job_ended(self, job: Job) -> None:
        sequence = self._sequence_of.pop(job)
        sequence.jobs.discard(job)
        sequence.running.discard(job)
        sequence.active_at = self._clock()
        ended = [sequence]
        for name, value in job.reply_headers or ():
            if name.lower() == self._headers.end.lower():
                ended += [self._open[each] for each in map(str.strip, value.split(";")) if each in self._open]
        for index, each in enumerate(ended):
            each.is_closing |= index > 0
            # One that never reached a worker has no state here, and a rollout may have moved it to another version.
            if (each.is_closing or not each.worker) and not each.jobs and self._open.get(each.id) is each:
                del self._open[each.id]

    def _close_expired(self) -> None:
        now, idle, age = self._clock(), self._tuning.sequence_max_idle / 1000, self._tuning.sequence_timeout / 1000
        for sequence in list(self._open.values()):
            if not sequence.jobs and (0 < idle < now - sequence.active_at or 0 < age < now - sequence.opened_at):
                del self._open[sequence.id]


def _starts(call: Call, names: SequenceHeaders) -> bool:
    return _header(call, names.start).lower() == "true"


def _header(call: Call, name: str) -> str:
    wanted = name.lower().encode()
    return next((value.decode("latin-1") for key, value in call.headers if key.lower() == wanted), "")
