"""One worker, as the front sees it: its state, the batches that it holds, and what becomes of each."""

import asyncio
from typing import Protocol

import msgspec

from stoker.domain.call import JSON_HEADERS, Reply
from stoker.domain.spec import Tuning
from stoker.domain.status import WorkerStatus
from stoker.engine.calls.job import Job
from stoker.engine.calls.stream import HIGH_WATER
from stoker.engine.process.group import ProcessGroup
from stoker.engine.process.rank_watch import RankWatch
from stoker.engine.services import Services
from stoker.engine.workers.state import MOVES, SHOWN_AS, IllegalMove, State, StopReason
from stoker.policy.batching import FAST_SECONDS, FAST_STREAK, batches_at_once, may_work_ahead
from stoker.policy.memory import Growth
from stoker.wire import frames, page
from stoker.wire.orders import Cancel, TakeCensus, TimeOut
from stoker.wire.reports import BatchFailed, Census, Exiting, SharedFileCreated

_read_head = msgspec.json.Decoder(tuple[str, list[tuple[str, str]]]).decode
_STALL_SECONDS = 0.01
_SETTLE_SECONDS = 0.002  # ample for a store to the shared page to reach the other core
_TIME_OUT_GRACE = 2.0
_LOOK_SECONDS = 0.1  # how soon a handler can learn that its client has left
_CENSUS_PATIENCE = 5.0


class Batch:
    """The calls that a worker was handed together."""

    __slots__ = ("failed_calls", "heard_at", "is_cancelled", "is_overdue", "jobs", "number", "sent_at")

    def __init__(self, number: int, jobs: list[Job], now: float) -> None:
        self.number = number
        self.jobs = jobs
        self.sent_at = self.heard_at = now
        self.is_overdue = self.is_cancelled = False
        self.failed_calls = 0


class Supervisor(Protocol):
    """Whoever decides what becomes of a worker's calls. That is its model."""

    def batch_served(self, worker: "Worker", batch: Batch, seconds: float) -> None: ...
    def batch_failed(self, worker: "Worker", batch: Batch, report: BatchFailed) -> None: ...
    def never_started(self, jobs: list[Job]) -> None: ...
    def not_read(self, jobs: list[Job], timed_out: bool = False) -> None: ...
    def is_stuck(self, worker: "Worker", batch: Batch) -> None: ...
    def reported(self, worker: "Worker", report: object) -> None: ...
    def measured(self, payload: bytes) -> None: ...


class Worker:
    """Owns a worker's state and the batches in its hands. Others read its fields, and only it writes them."""

    def __init__(
        self, number: int, group: ProcessGroup, tuning: Tuning, supervisor: Supervisor, services: Services
    ) -> None:
        self.number, self.name, self.group = number, group.name, group
        self.state = State.LOADING
        self.stop_reason: StopReason | None = None
        self.born_at = self.moved_at = services.clock()
        self.batches: dict[int, Batch] = {}  # oldest first
        self.room = 0  # how many batches it may hold
        self.used_at = 0.0
        self.requests = 0
        self.last_success = 0  # the number of the latest batch in which a call did not fail
        self.peak = 0  # its largest size while it loaded
        self.growth = Growth(0)
        self.sampled_at = 0.0
        self._supervisor, self._tasks, self._clock = supervisor, services.tasks, services.clock
        self._timeout = tuning.response_timeout
        self._concurrent = tuning.async_communication
        self._usual_room = max(1, tuning.job_queue_size) if self._concurrent else 1
        # Where other clients' streams flow through the same worker, one slow reader must not pause it.
        self._may_pause = not (self._concurrent or tuning.continuous_batching)
        self._may_work_ahead = may_work_ahead(tuning)
        self._loop = asyncio.get_running_loop()
        self.stopped_taking_calls: asyncio.Future[None] = self._loop.create_future()
        self._last_number = 0
        self._fast_streak = 0
        self._freed_at = 0.0
        self._paused = False
        self._deadline_timer: asyncio.TimerHandle | None = None
        self._stall_timer: asyncio.TimerHandle | None = None
        self._census: asyncio.Future[Census] | None = None

    @property
    def pid(self) -> int:
        return next(iter(self.group.pids), 0)

    @property
    def takes_calls(self) -> bool:
        return self.state in (State.SERVING, State.OUTGOING)

    @property
    def is_draining(self) -> bool:
        return self.state is State.DRAINING

    @property
    def is_stopping(self) -> bool:
        return self.state in (State.DRAINING, State.KILLED)

    @property
    def calls_ahead(self) -> int:
        """Those that it was handed early, which still count as queued."""
        if self._concurrent or len(self.batches) < 2:
            return 0
        return (len(self.batches) - 1) * len(self.batches[next(reversed(self.batches))].jobs)

    def status(self) -> WorkerStatus:
        group, state = self.group, SHOWN_AS[self.state]
        gpu = group.gpus[0] if group.gpus else None
        return WorkerStatus(
            str(self.number), self.name, state, self.pid, group.started_at, gpu, self.requests, is_warm=group.is_warm
        )

    # Moves, as state.py describes them

    def begin_serving(self, growth: Growth) -> None:
        self._move(State.SERVING, None)
        self.room, self.growth = self._usual_room, growth
        self._last_number = self.group.batches_sent
        self._processes = self.group.processes
        self._process = self._processes[0]
        self._process.on_frame, self._process.on_report = self._on_frame, self._on_report
        if len(self._processes) > 1:
            RankWatch(self.group, self.batches.__contains__, self._batch_is_stuck, self._tasks)
        self.group.first_reports(self._on_report)

    def await_successor(self, reason: StopReason) -> None:
        self._move(State.OUTGOING, reason)

    def drain(self, reason: StopReason) -> None:
        self._move(State.DRAINING, reason)
        if self._may_work_ahead and len(self.batches) > 1:
            self._recall()

    async def stop(self) -> None:
        """Hangs up, which lets the handler's exit functions run."""
        self._move(State.KILLED, self.stop_reason)
        await self.group.stop()

    def kill(self, reason: StopReason) -> None:
        """A worker that has been killed already keeps the reason that it had."""
        if self.state is not State.KILLED:
            self._move(State.KILLED, reason)
        self.group.kill()

    def mark_gone(self) -> None:
        self._move(State.GONE, self.stop_reason)

    def _move(self, state: State, reason: StopReason | None) -> None:
        if state not in MOVES[self.state]:
            raise IllegalMove(f"{self.name} cannot go from {self.state.name} to {state.name}")
        self.state, self.stop_reason, self.moved_at = state, reason, self._clock()
        if not self.takes_calls:
            self.room = 0
            if not self.stopped_taking_calls.done():
                self.stopped_taking_calls.set_result(None)

    # Memory

    def note_loading_size(self, size: int) -> None:
        self.peak = max(self.peak, size)

    def note_size(self, size: int, after_call: bool) -> bool:
        """True if the worker is larger than it has been at any earlier sample."""
        if after_call:
            self.sampled_at = self._clock()
        return self.growth.record(size, self._clock())

    # Batches

    def run(self, jobs: list[Job]) -> None:
        self._last_number = number = self._last_number + 1
        self.used_at = now = self._clock()
        calls, size = [], 0
        for job in jobs:
            call = job.call
            size += job.size
            calls.append((call.id, call.headers, call.inputs))
            if not job.stream:
                job.sent_at = now
        is_ahead = self._may_work_ahead and bool(self.batches)
        if is_ahead and not self._stall_timer:
            self._watch_for_stall()
        self.batches[number] = Batch(number, jobs, now)
        parts = (frames.batch_frame if size <= frames.BULK_ABOVE else frames.bulky_batch_frames)(number, calls)
        for process in self._processes:
            (process.send_soon if is_ahead else process.send)(*parts)
        if not self._deadline_timer:
            self._deadline_timer = self._loop.call_later(min(self._timeout, _LOOK_SECONDS), self._look_at_deadline)

    def give_up_batches(self) -> tuple[list[Batch], list[Job]]:
        """For a worker that is dead: the batches that it had started, and the jobs that it never saw."""
        for timer in (self._deadline_timer, self._stall_timer):
            if timer:
                timer.cancel()
        started = max(process.slots[page.STARTED] for process in self._processes)
        batches = list(self.batches.values())
        self.batches.clear()
        unseen = [job for batch in batches if batch.number > started for job in batch.jobs]
        return [batch for batch in batches if batch.number <= started], unseen

    async def take_census(self) -> Census | None:
        self._census = self._loop.create_future()
        self._process.send(frames.order_frame(TakeCensus()))
        endings: list[asyncio.Future[Census] | asyncio.Future[None]] = [self._census, self._process.ended]
        await asyncio.wait(endings, timeout=_CENSUS_PATIENCE, return_when=asyncio.FIRST_COMPLETED)
        return self._census.result() if self._census.done() else None

    # What the worker sends

    def _on_frame(self, kind: int, payload: bytes) -> None:
        if kind == frames.RESULTS:
            self._on_results(payload)
        elif kind == frames.METRICS:
            self._supervisor.measured(payload)
        elif kind == frames.SKIPPED and (batch := self.batches.pop(frames.read_skipped(payload), None)):
            self._supervisor.never_started(batch.jobs)

    def _on_results(self, payload: bytes) -> None:
        number, seconds, last, results = frames.read_results(payload)
        batch = self.batches.get(number)
        if batch is None:
            return  # a thread of the handler streams on after its batch has ended
        jobs = batch.jobs
        for index, more, status, head, body in results:
            if index >= len(jobs):
                raise frames.BrokenFrame("a result for no call")
            reply, job = Reply(body, status), jobs[index]
            if head == frames.JSON_HEAD:
                reply.headers = job.reply_headers = JSON_HEADERS
            elif head:
                reply.phrase, reply.headers = _, job.reply_headers = _read_head(head)
            job.deliver(reply, more, self._resume_if_read)
            self.requests += not more
        if not last:
            self._mind_streams(batch)
            return
        if batch.failed_calls < len(jobs):
            self.last_success = number
        self._finish(batch, seconds < FAST_SECONDS)
        self._supervisor.batch_served(self, batch, seconds)

    def _on_report(self, report: object) -> None:
        if isinstance(report, BatchFailed):
            batch = self.batches.get(report.batch)
            if report.index is None and self._may_work_ahead:
                # The worker skips what it holds until this is written. The supervisor may retire it first.
                self._process.slots[page.RECALLED] = self._last_number
            if batch and (report.index or 0) < len(batch.jobs):
                failed = len(batch.jobs) if report.index is None else 1
                batch.failed_calls += failed
                if report.reason != "reported":  # there the handler's own reply follows, and is counted
                    self.requests += failed
                if report.index is None:
                    self._finish(batch, was_fast=False)
                self._supervisor.batch_failed(self, batch, report)
        elif isinstance(report, Exiting):
            self.group.note_exit(report)
        elif isinstance(report, SharedFileCreated):
            self.group.shared_files.append(report.path)
        elif isinstance(report, Census):
            if self._census and not self._census.done():
                self._census.set_result(report)
        else:
            self._supervisor.reported(self, report)

    def _finish(self, batch: Batch, was_fast: bool) -> None:
        del self.batches[batch.number]
        self._freed_at = self._clock()
        if not was_fast or self._fast_streak < FAST_STREAK:
            self._fast_streak = self._fast_streak + 1 if was_fast else 0
            if self._may_work_ahead and self.room:
                self.room = batches_at_once(self._fast_streak)
        if self._paused:
            self._resume_if_read()

    # Streams

    def _mind_streams(self, batch: Batch) -> None:
        self._cancel_unwanted(batch)
        if not any(job.is_wanted for job in batch.jobs):
            return  # pieces for nobody do not put off the deadline, or an endless stream would hold the worker for ever
        batch.heard_at = self._clock()
        if not self._may_pause:
            self._supervisor.not_read(batch.jobs)
        elif not self._paused and self._unread_jobs():
            self._paused = True
            self._process.transport.pause_reading()
            self._stop_working_ahead()  # it could go on answering, but those answers would not be read

    def _unread_jobs(self) -> list[Job]:
        jobs = (job for batch in self.batches.values() for job in batch.jobs)
        return [job for job in jobs if job.stream and job.stream.buffered > HIGH_WATER and job.is_wanted]

    def _resume_if_read(self) -> None:
        if self._paused and not self._unread_jobs():
            self._paused = False
            self._freed_at = self._clock()  # the wait was not the handler's doing
            if not self._process.transport.is_closing():
                self._process.transport.resume_reading()

    def _cancel_unwanted(self, batch: Batch) -> None:
        """Makes `context.is_cancelled` true for each call that nobody waits for."""
        if len(self._processes) > 1:
            return  # a rank that stopped early would leave the others waiting for it
        if not self._concurrent:
            for index, job in enumerate(batch.jobs):
                if not job.is_wanted:
                    page.cancel(self._process.slots, batch.number, index)
        elif not (batch.is_cancelled or any(job.is_wanted for job in batch.jobs)):
            batch.is_cancelled = True
            self._process.send(frames.order_frame(Cancel(batch.number)))

    # Time

    def _look_at_deadline(self) -> None:
        """One timer for each worker, not one for each call, which would cost more than a fast call does."""
        self._deadline_timer = None
        if not self.batches:
            return
        if self._concurrent:
            for batch in self.batches.values():
                self._cancel_unwanted(batch)
            batch = min(self.batches.values(), key=lambda batch: batch.heard_at)
            left = batch.heard_at + self._timeout - self._clock()
        else:
            batch = next(iter(self.batches.values()))
            self._cancel_unwanted(batch)
            left = max(batch.heard_at, self._freed_at) + self._timeout - self._clock()
        if left <= 0:
            if self._paused:
                self._supervisor.not_read(self._unread_jobs(), timed_out=True)
                self._resume_if_read()
            elif self._concurrent and not batch.is_overdue:
                # If its loop still turns, this costs one call and spares the others.
                batch.is_overdue = True
                batch.heard_at = self._clock() + _TIME_OUT_GRACE - self._timeout
                self._process.send(frames.order_frame(TimeOut(batch.number)))
            else:
                self._supervisor.is_stuck(self, batch)
                return
        self._deadline_timer = self._loop.call_later(min(max(left, 0.001), _LOOK_SECONDS), self._look_at_deadline)

    def _batch_is_stuck(self, number: int) -> None:
        self._supervisor.is_stuck(self, self.batches[number])

    def _watch_for_stall(self) -> None:
        running = max(next(iter(self.batches)), self._process.slots[page.STARTED])
        self._stall_timer = self._loop.call_later(_STALL_SECONDS, self._look_for_stall, running)

    def _look_for_stall(self, running: int) -> None:
        """The page says whether the worker has moved on. Its replies cannot, as a busy front reads them late."""
        self._stall_timer = None
        if len(self.batches) < 2:
            return
        if running in self.batches and self._process.slots[page.STARTED] <= running < self._last_number:
            self._stop_working_ahead()
        else:
            self._watch_for_stall()

    def _stop_working_ahead(self) -> None:
        self._fast_streak, self.room = 0, min(self.room, 1)
        if self._may_work_ahead and len(self.batches) > 1:
            self._recall()

    def _recall(self) -> None:
        """Takes back the batches that wait behind a slow one.

        The worker writes STARTED and then reads RECALLED. We write RECALLED and, a moment later, read STARTED.
        So a batch above STARTED is sure to be skipped; one that is not will be answered or reported as skipped.
        """
        slots = self._process.slots
        slots[page.RECALLED] = max(slots[page.RECALLED], self._last_number)
        self._loop.call_later(_SETTLE_SECONDS, self._take_back, self._last_number)

    def _take_back(self, recalled: int) -> None:
        started = self._process.slots[page.STARTED]
        numbers = [number for number in self.batches if started < number <= recalled]
        if numbers:
            self._supervisor.never_started([job for number in numbers for job in self.batches.pop(number).jobs])
