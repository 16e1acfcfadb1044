"""Counts what one version does with the calls of a rollout."""

import asyncio
import functools
import math
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from stoker.domain.call import Call, Pieces, Reply
from stoker.domain.errors import CallFailed, Failure
from stoker.domain.incident import Incident
from stoker.engine.calls.job import NEVER_STARTED, Job
from stoker.engine.clock import Clock
from stoker.engine.model.model import Model
from stoker.engine.workers.worker import Batch
from stoker.policy.rollout_figures import Counts, MemoryTrace

# These come of the load, the client or an earlier failure, and say nothing about the version.
_NOT_COUNTED = (
    *NEVER_STARTED,
    *(Failure.EXPIRED, Failure.SLOW_READER, Failure.SEQUENCE_LOST, Failure.SHUTTING_DOWN),
    *(Failure.NO_ROOM_FOR_REQUEST, Failure.NO_ROOM_FOR_REPLY),
)
_WARM_UP_BATCHES = 3  # of each worker, which are not timed
_TOGETHER = 0.001  # seconds


class Listener(Protocol):
    """Follows the answer to one call."""

    def begin(self, reply: Reply) -> None: ...
    def add(self, piece: bytes) -> None: ...
    def end(self, status: int | None) -> None:
        """The status is 500 for a failure of any kind, and None for a call that does not count."""


class Side:
    """Owns one version's figures, and knows which of its calls belong to the rollout."""

    def __init__(self, model: Model, counts: Counts, clock: Clock) -> None:
        self.model = model
        self.counts = counts  # of the step that is under way
        self.total = Counts()  # without the times
        self.memory = MemoryTrace()
        self.in_flight: dict[str, float] = {}  # when each was sent, by id
        self.incident: Incident | None = None  # of the latest failure that had one
        self.cause = ""  # of the latest failure, for want of an incident
        self.overdue_after = math.inf  # a client that leaves after so many seconds of the handler's has been failed
        self.extra_delay = 0.0  # how much longer than the other version it waits for a batch to fill
        self.on_failure: Callable[[], None] = lambda: None
        self.slowest = 0.0  # the longest that a call has taken to be answered whole
        self._clock = clock
        self._retried: dict[str, tuple[set[str], CallFailed | None]] = {}  # the rest of its batch, and their failure
        self._group_began, self._group_size = 0.0, 0
        self._served = 0  # also the calls that name this version, since those take memory too
        self._served_at = -math.inf
        model.on_batch, model.on_retry = self._batch_served, self._retrying

    def close(self) -> None:
        self.model.on_batch = self.model.on_retry = None
        self.model.stages.resume()

    def submit(self, call: Call, listener: Listener | None = None) -> asyncio.Future[Reply]:
        self.in_flight[call.id] = self._clock()
        answer = self.model.submit(call)
        answer.add_done_callback(functools.partial(self._answered, call.id, listener))
        return answer

    def turns_down_for_size(self, call: Call) -> bool:
        """Counts it if so. The front goes by the default version's limit, and so would refuse it after a promotion."""
        limit = self.model.tuning.max_request_size
        if is_too_large := sum(len(content) for _, _, content in call.inputs) > limit:
            self._count_failure(True, f"They are larger than its maxRequestSize ({limit} bytes).")
        return is_too_large

    def sample_memory(self) -> None:
        workers = [worker for worker in self.model.pool.workers if worker.takes_calls]
        self.memory.add(self._served, sum(worker.growth.grown for worker in workers), len(workers))

    def longest_held(self) -> float:
        batches = (batch for worker in self.model.pool.workers for batch in worker.batches.values())
        return max((self._clock() - batch.sent_at for batch in batches), default=0.0)

    def longest_wait(self) -> float:
        """Of the calls that have not ended."""
        now = self._clock()
        return now - next(iter(self.in_flight.values()), now)

    def silence(self) -> float:
        """How long calls have waited while none was answered. Those that name this version may have gone first."""
        return min(self.longest_wait(), self._clock() - self._served_at)

    def _retrying(self, jobs: list[Job]) -> None:
        if all(job.call.id in self.in_flight for job in jobs):
            ids = {job.call.id for job in jobs}
            for job in jobs:
                self._retried.setdefault(job.call.id, (ids, job.last_failure))

    def _hidden_failure(self, id: str, is_answered: bool) -> CallFailed | None:
        """A batch's failure counts once, with its last call, if every call was answered when it ran again."""
        ids, failure = self._retried.pop(id, (set(), None))
        if not is_answered:
            ids.clear()  # this call may have been the cause
        is_last = ids == {id}
        ids.discard(id)
        return failure if is_last else None

    def _is_overdue(self, id: str) -> bool:
        """Whether the handler has had the call for too long, or the call waits behind such ones on every worker."""
        since = self._clock() - self.overdue_after
        workers = [worker for worker in self.model.pool.workers if worker.batches or worker.takes_calls]
        late = [[batch for batch in worker.batches.values() if batch.sent_at < since] for worker in workers]
        if late and all(late) and not self.model.tuning.async_communication:
            return True
        return any(job.call.id == id for batches in late for batch in batches for job in batch.jobs)

    def _batch_served(self, batch: Batch, seconds: float) -> None:
        if ended := sum(job.is_over for job in batch.jobs):
            self._served, self._served_at = self._served + ended, self._clock()
        own = next((job for job in batch.jobs if job.call.id in self.in_flight), None)
        if own and batch.number > _WARM_UP_BATCHES:
            self.counts.add_batch(seconds, len(batch.jobs), min(self.extra_delay, own.sent_at - own.queued_at))

    def _answered(self, id: str, listener: Listener | None, answer: asyncio.Future[Reply]) -> None:
        def end(outcome: int | BaseException | None) -> None:
            now, is_answered = self._clock(), isinstance(outcome, int) and outcome < 400
            sent_at = self.in_flight.pop(id, now)
            if is_answered:
                self.slowest = max(self.slowest, now - sent_at)
            if outcome is None and self._is_overdue(id):
                self._count_failure(False, "Its clients gave up waiting for the handler.")
            status = self._count(self._hidden_failure(id, is_answered) or outcome)
            if listener:
                listener.end(outcome if isinstance(outcome, int) else status)

        if answer.cancelled():
            return end(None)
        if error := answer.exception():
            return end(error)
        reply = answer.result()
        if listener:
            listener.begin(reply)
        if reply.rest:
            reply.rest = _WatchedStream(reply.rest, reply.status, listener.add if listener else None, end)
        else:
            end(reply.status)

    def _count(self, outcome: int | BaseException | None) -> int | None:
        if isinstance(outcome, CallFailed) and outcome.failure is Failure.NOT_TYPED:
            status = 400
        elif isinstance(outcome, CallFailed) and outcome.failure not in _NOT_COUNTED:
            self.incident = outcome.incident or self.incident
            status = outcome.status if outcome.failure is Failure.REJECTED else 500
        elif isinstance(outcome, int):
            status = outcome
        else:
            return None
        if status < 400:
            self.counts.answered += 1
            self.total.answered += 1
        else:
            self._count_failure(status < 500, f"Its handler set the status {status}.")
        return status

    def _count_failure(self, is_rejection: bool, cause: str) -> None:
        tuning, now = self.model.tuning, self._clock()
        has_room = self._group_size < tuning.batch_size or tuning.async_communication
        if not (has_room and now - self._group_began < _TOGETHER):
            self._group_began, self._group_size = now, 0
        self._group_size, self.cause = self._group_size + 1, cause
        for counts in (self.counts, self.total):
            counts.add_failure(is_rejection, self._group_size)
        self.on_failure()


class _WatchedStream:
    """Passes a stream on, and says once how it ended. A stream that is cut has failed, whatever its status was."""

    def __init__(
        self,
        pieces: Pieces,
        status: int,
        on_piece: Callable[[bytes], None] | None,
        on_end: Callable[[int | BaseException | None], None],
    ) -> None:
        self._pieces, self._status, self._on_piece, self._on_end = pieces, status, on_piece, on_end
        self._is_over = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for piece in self._pieces:
                if self._on_piece:
                    self._on_piece(piece)
                yield piece
        except CallFailed as failed:
            self._end(failed)
            raise
        self._end(self._status)

    def abandon(self) -> None:
        self._end(self._status if self._status >= 400 else None)
        self._pieces.abandon()

    def _end(self, outcome: int | BaseException | None) -> None:
        if not self._is_over:
            self._is_over = True
            self._on_end(outcome)
