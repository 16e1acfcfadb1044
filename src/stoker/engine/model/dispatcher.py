"""A model's queue, and the forming of batches for its workers."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, takewhile

from stoker.domain.call import Call
from stoker.domain.errors import CallFailed, Failure
from stoker.domain.spec import Tuning
from stoker.engine.calls.job import Job
from stoker.engine.clock import Clock
from stoker.engine.workers.worker import Worker
from stoker.policy.batch_choice import choose, in_view
from stoker.policy.batch_learning import BatchLearner, may_learn
from stoker.policy.batching import BATCHES_AHEAD, FAST_SECONDS, may_work_ahead, seconds_to_wait

_SWEEP_SECONDS = 0.1


class Dispatcher:
    """Owns the calls that wait for one model version, and hands them to its workers in batches."""

    def __init__(
        self,
        model: str,
        tuning: Tuning,
        most_bytes: int,
        workers: list[Worker],
        admit_call: Callable[[Worker], bool],
        patience: Callable[[], float],
        clock: Clock,
    ) -> None:
        """`patience` gives the seconds that a call may wait for a worker to load; infinity while one serves."""
        self._model, self._most_bytes = model, most_bytes
        self._workers, self._admit_call, self._patience = workers, admit_call, patience
        self._clock = clock
        self.follow(tuning)
        self._waiting: deque[Job] = deque()
        self._alone: deque[Job] = deque()  # from a failed batch; each runs again by itself, before the others
        self._bytes = 0
        self._loop = asyncio.get_running_loop()
        self._wake_up: asyncio.TimerHandle | asyncio.Handle | None = None
        self._wake_up_at = 0.0
        self._sweep_timer: asyncio.TimerHandle | None = None

    def follow(self, tuning: Tuning) -> None:
        """Forms batches as this says from now on, and forgets what was learnt."""
        self._tuning = tuning
        self._batch_size = 1 if tuning.async_communication else tuning.batch_size
        self._delay = None if tuning.continuous_batching else tuning.max_batch_delay
        self._may_skip_queue = self._batch_size == 1 and may_work_ahead(tuning)
        self.learner = BatchLearner(self._batch_size) if may_learn(tuning) else None

    @property
    def pending(self) -> int:
        """The clients' calls that wait. A shadow's copies are no demand, here and in `delay`."""
        ahead = (batch for worker in self._workers if worker.calls_ahead for batch in [*worker.batches.values()][1:])
        jobs = chain(self._queued(), *(batch.jobs for batch in ahead))
        return sum(job.is_wanted and not job.call.is_copy for job in jobs)

    @property
    def is_empty(self) -> bool:
        return not (self._waiting or self._alone)

    @property
    def delay(self) -> float:
        """How long the oldest call has waited."""
        return next((self._clock() - job.queued_at for job in self._waiting if not job.call.is_copy), 0.0)

    def holds(self, worker: Worker) -> bool:
        """Whether calls yet to come need this very worker."""
        return False

    def submit(self, job: Job) -> None:
        """Raises CallFailed if there is no room."""
        if self._may_skip_queue and not (self._waiting or self._alone):
            # Calls handed ahead count as queued, but they cannot fill a queue of this size.
            is_roomy = len(self._workers) * BATCHES_AHEAD <= self._tuning.job_queue_size
            if is_roomy and (worker := self._freest()):
                return worker.run([job])
        if self._is_full(job):
            self._make_room(job)
        if self._waiting and self._waiting[-1].call.is_copy and not job.call.is_copy:
            copies = takewhile(lambda job: job.call.is_copy, reversed(self._waiting))
            self._waiting.insert(-len(list(copies)), job)
        else:
            self._waiting.append(job)
        self._bytes += job.size
        if self._batch_size == 1:
            self.pump()
        else:
            self._pump_in(0)  # after the other requests that this turn of the loop has read
        if self._waiting and not self._sweep_timer:
            self._sweep_later()

    def take_back(self, jobs: list[Job], alone: bool = False) -> None:
        """They keep their place, at the head of the queue."""
        queue = self._alone if alone else self._waiting
        queue.extendleft(reversed(jobs))
        self._bytes += sum(job.size for job in jobs)
        self._sweep_later()

    def carry_on(self, worker: Worker, jobs: list[Job]) -> None:
        """The next step of a continuous batch, with whoever has arrived meanwhile."""
        for job in jobs:
            job.call.inputs = []  # a handler gets them once, and keeps its state by request id
        worker.run(jobs + self._take(worker, self._batch_size - len(jobs)) if worker.room else jobs)

    def learn_from(self, jobs: list[Job], seconds: float) -> None:
        """Takes note of a batch that has run to its end."""
        # Choosing requests would take longer than a fast batch does.
        if self.learner and (seconds >= FAST_SECONDS or self.learner.groups_by_size):
            # A handler spends next to no time on a request that it turns down.
            sizes = [job.size for job in jobs if not _was_refused(job)]
            if sizes:
                self.learner.record(sizes, seconds, self._clock())

    def worker_gone(self, worker: Worker) -> None:
        """Forgets whatever tied calls to this worker."""

    def expect_no_more(self) -> None:
        """The version has left the registry, and only serves the calls that it has accepted."""

    def fail_all(self, failure: CallFailed) -> None:
        self._drop(lambda _: True, failure)

    def fail_calls(self, which: Callable[[Call], bool], failure: CallFailed) -> None:
        self._drop(lambda job: job.is_wanted and which(job.call), failure)

    def pump(self) -> None:
        """Hands out as much as the workers have room for."""
        while (self._waiting or self._alone) and (worker := self._freest()):
            if self._alone:
                if worker.batches and not self._tuning.async_communication:
                    return
                jobs = self._pop(self._alone, 1)
            elif self._batch_size == 1:
                jobs = self._pop(self._waiting, 1)
            elif self._is_due(worker, len(self._waiting), self._waiting[0]):
                jobs = self._next_batch()
            else:
                return
            if jobs:
                worker.run(jobs)

    def _make_room(self, job: Job) -> None:
        """Raises CallFailed if there is none. A client's call is never refused because of a shadow's copies."""
        refusal = Failure.NO_TICKET if self._tuning.use_job_ticket else Failure.QUEUE_FULL
        self._drop(lambda job: not job.is_wanted, None)
        copies = 0
        if not job.call.is_copy:
            self._drop(lambda job: job.call.is_copy, CallFailed(refusal, self._model))
            batches = (batch for worker in self._workers for batch in worker.batches.values())
            copies = sum(each.call.is_copy for batch in batches for each in batch.jobs)
        if self._is_full(job, copies):
            raise CallFailed(refusal, self._model)

    def _is_full(self, job: Job, extra_room: int = 0) -> bool:
        waiting = len(self._waiting) + len(self._alone) - extra_room
        if self._bytes and self._bytes + job.size > self._most_bytes:
            return True
        for worker in self._workers:
            if worker.batches:
                waiting += worker.calls_ahead
            elif worker.room:
                waiting -= self._batch_size  # those that an idle worker is about to take do not count
        if self._tuning.use_job_ticket and self._tuning.async_communication:
            return len(self._waiting) >= extra_room and not self._freest()
        return waiting >= (0 if self._tuning.use_job_ticket else self._tuning.job_queue_size)

    def _freest(self) -> Worker | None:
        """Of equals, the one that has waited longest, so that workers take turns."""
        best, least = None, 0
        for worker in self._workers:
            load = len(worker.batches)
            if load >= worker.room or (best and (load, worker.used_at) >= (least, best.used_at)):
                continue
            if not worker.growth.expected or self._admit_call(worker):
                best, least = worker, load
        return best

    def _is_due(self, worker: Worker, waiting: int, oldest: Job) -> bool:
        if worker.batches:
            return waiting >= self._batch_size  # a short batch may still fill before the worker is free
        wait = seconds_to_wait(waiting, self._clock() - oldest.queued_at, self._batch_size, self._delay)
        if wait:
            self._pump_in(wait)
        return not wait

    def _next_batch(self) -> list[Job]:
        learner = self.learner
        if not (learner and learner.groups_by_size and learner.cost):
            return self._pop(self._waiting, self._batch_size)
        oldest = self._pop(self._waiting, in_view(self._batch_size))
        if len(oldest) < 2:
            return oldest
        sizes = [job.size for job in oldest]
        positions = choose(learner.cost, sizes, len(oldest) + len(self._waiting), self._batch_size)
        jobs = [oldest.pop(position) for position in reversed(positions)]
        self.take_back(oldest)
        return jobs[::-1]

    def _take(self, worker: Worker, count: int) -> list[Job]:
        return self._pop(self._waiting, count)

    def _pop(self, queue: deque[Job], count: int) -> list[Job]:
        jobs: list[Job] = []
        while queue and len(jobs) < count:
            job = queue.popleft()
            self._bytes -= job.size
            if not job.is_wanted:
                job.end()
            elif self._clock() > job.expires_at:
                job.fail(CallFailed(Failure.EXPIRED, self._model))
            else:
                jobs.append(job)
        return jobs

    def _pump_in(self, seconds: float) -> None:
        def wake() -> None:
            self._wake_up = None
            self.pump()

        at = self._clock() + seconds
        if self._wake_up:
            if self._wake_up_at <= at:
                return
            self._wake_up.cancel()
        self._wake_up_at = at
        self._wake_up = self._loop.call_later(max(seconds, 0.001), wake) if seconds else self._loop.call_soon(wake)

    # Calls that have waited too long

    def _queued(self) -> Iterator[Job]:
        yield from self._alone
        yield from self._waiting

    def _drop(self, unwanted: Callable[[Job], bool], failure: CallFailed | None) -> None:
        for queue in (self._alone, self._waiting):
            dropped = {job: None for job in queue if unwanted(job)}
            if not dropped:
                continue
            kept = [job for job in queue if job not in dropped]
            queue.clear()
            queue.extend(kept)
            for job in dropped:
                self._bytes -= job.size
                if failure:
                    job.fail(CallFailed(failure.failure, failure.model, failure.incident))
                job.end()

    def _sweep_later(self) -> None:
        self._sweep_timer = self._sweep_timer or self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._sweep_timer = None
        now, patience = self._clock(), self._patience()
        self._drop(lambda job: not job.is_wanted, None)
        self._drop(lambda job: now > job.expires_at, CallFailed(Failure.EXPIRED, self._model))
        self._drop(lambda job: now - job.queued_at > patience, CallFailed(Failure.STILL_LOADING, self._model))
        self.pump()  # a worker that was held back for memory may have room now
        if not self.is_empty:
            self._sweep_later()


def _was_refused(job: Job) -> bool:
    """Whether its answer is an error. A call whose client has left was most likely computed all the same."""
    answer = job.answer
    return answer.done() and not answer.cancelled() and bool(answer.exception() or answer.result().status >= 400)
