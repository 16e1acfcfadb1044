"""One version of one model: joins its queue to its workers."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from time import time

from stoker.domain.call import SMALL_BODY, Call, Reply
from stoker.domain.errors import CallFailed, Failure
from stoker.domain.incident import Phase
from stoker.domain.spec import ModelSpec, Tuning
from stoker.domain.status import ModelStatus
from stoker.engine.calls.job import Job
from stoker.engine.calls.stream import HIGH_WATER
from stoker.engine.clock import NEVER
from stoker.engine.incidents.recorder import Recorder
from stoker.engine.intake import OpenModel
from stoker.engine.model.autoscaler import Autoscaler
from stoker.engine.model.cold_waits import ColdWaits
from stoker.engine.model.dispatcher import Dispatcher
from stoker.engine.model.failures import FailureHandler
from stoker.engine.model.gpu_recycler import GpuRecycler
from stoker.engine.model.recycler import Recycler
from stoker.engine.model.sequences import SequenceDispatcher
from stoker.engine.model.stages import StageTotals
from stoker.engine.process.launcher import Launcher
from stoker.engine.process.loading import read_samples
from stoker.engine.process.process import Process
from stoker.engine.services import Services
from stoker.engine.workers.evictor import Evictor
from stoker.engine.workers.governor import Governor
from stoker.engine.workers.gpu_budget import GpuBudget
from stoker.engine.workers.gpu_placement import GpuPlacement
from stoker.engine.workers.pool import Pool
from stoker.engine.workers.state import State
from stoker.engine.workers.worker import Batch, Worker
from stoker.policy.batch_learning import BatchLearner
from stoker.wire.reports import BatchFailed, Notice, ThreadFailed

_INCIDENTS_SHOWN = 5


class Model:
    """Owns a version's files, queue and pool, and passes each one's events to the others."""

    def __init__(
        self,
        files: OpenModel,
        tuning: Tuning,
        governor: Governor,
        gpu_budget: GpuBudget,
        evictor: Evictor | None,
        services: Services,
        new_launcher: Callable[[Recorder], Launcher],
    ) -> None:
        self.files, self.tuning = files, tuning
        self.is_leaving = False  # unregistered, or the server is stopping
        self.on_batch: Callable[[Batch, float], None] | None = None  # a rollout's; it is given the handler's seconds
        self.on_retry: Callable[[list[Job]], None] | None = None  # likewise, for the calls of a failed batch
        self.bodies_of_copies = services.bodies.sibling()  # so that a shadow's cannot crowd out those of clients
        self._name = name = files.spec.name
        self._version = files.spec.version
        self._services, self._observer, self._clock = services, services.observer, services.clock
        self._registered_at = time()
        self._new_future = asyncio.get_running_loop().create_future
        self._recorder = recorder = Recorder(lambda: files.spec, services.incidents)
        if files.spec.unmet_requirements:
            recorder.notice(Notice("requirements", files.spec.unmet_requirements))
        self._launcher = launcher = new_launcher(recorder)
        gpus = GpuPlacement(tuning, len(services.gpus), gpu_budget, governor.workers, recorder)
        self.pool = Pool(files, tuning, launcher, recorder, governor, gpus, evictor, services, self)
        most_bytes = services.settings.max_queued_bytes
        parts = (name, tuning, most_bytes, self.pool.workers, governor.admit_call, self._patience, services.clock)
        if tuning.sequence_batching:
            headers, lost = services.policies.sequence_headers, services.lost_sequences
            self._dispatcher: Dispatcher = SequenceDispatcher(headers, lost, self._version, *parts)
        else:
            self._dispatcher = Dispatcher(*parts)
        self._failures = FailureHandler(
            name, tuning, self.pool, self._dispatcher, recorder, governor, services.clock, self._retrying
        )
        self._recycler = Recycler(tuning, self.pool, governor, recorder, services.clock)
        self._gpu_recycler = GpuRecycler(self.pool, recorder, services.clock) if gpus.allowed else None
        self._autoscaler: Autoscaler | None = None
        self.stages = StageTotals()
        self._had_openai_calls = False
        self._cold_waits = ColdWaits(services.clock) if evictor else None

    @property
    def spec(self) -> ModelSpec:
        return self.files.spec

    @property
    def learner(self) -> BatchLearner | None:
        return self._dispatcher.learner

    def resize_batches(self, batch_size: int) -> None:
        """For a trial of `stoker tune`. The workers are not told."""
        self._dispatcher.follow(replace(self.tuning, batch_size=batch_size))

    def begin(self) -> None:
        """Starts the workers, unless they start on demand."""
        if self.tuning.autoscale or self.tuning.idle_unload_seconds:
            self._autoscaler = Autoscaler(self.spec, lambda: self.tuning, self.pool, self._dispatcher, self._clock)
        if self._cold_waits and self.tuning.min_workers:
            self.pool.sleep()
        else:
            self.pool.scale(self.tuning.min_workers, self.tuning.max_workers)

    def submit(self, call: Call) -> asyncio.Future[Reply]:
        call.served_by = self._version
        bodies = self.bodies_of_copies if call.is_copy else self._services.bodies
        job = Job(call, self._new_future(), self._observer, self._clock, bodies)
        if self.tuning.client_timeout:
            job.expires_at = job.queued_at + self.tuning.client_timeout / 1000
        if self.pool.is_asleep:
            self.pool.wake(self.tuning.min_workers)
        try:
            if self.pool.refusal:
                raise CallFailed(self.pool.refusal, self._name, self.pool.loads.incident)
            if call.route:
                if self._is_known_not_typed():
                    raise CallFailed(Failure.NOT_TYPED, self._name)
                self._had_openai_calls = True
            if job.size > SMALL_BODY:
                job.take_room()
            self._dispatcher.submit(job)
            if self._cold_waits and not self.pool.is_serving:
                self._cold_waits.began()
        except CallFailed as refusal:
            job.on_end = None
            job.fail(refusal.with_traceback(None))  # through this frame, it would keep the body in a cycle
        return job.answer

    def has_sequence_of(self, call: Call) -> bool:
        """Whether the call goes on with a sequence that is open here."""
        return isinstance(self._dispatcher, SequenceDispatcher) and self._dispatcher.has_sequence_of(call)

    def give_back_lent_calls(self) -> None:
        """Refuses those of a canary's calls that still wait, and so moves them to the old version."""
        self._dispatcher.fail_calls(lambda call: call.is_lent, CallFailed(Failure.NO_WORKERS, self._name))

    def scale(self, least: int, most: int) -> None:
        self.tuning = replace(self.tuning, min_workers=least, max_workers=most)
        self.pool.scale(least, most)

    def expect_no_more(self) -> None:
        self._dispatcher.expect_no_more()

    async def drain_and_stop(self, patience: float) -> None:
        """Serves what it has accepted, for up to `patience` seconds."""
        self.is_leaving = True
        self.pool.want(0)
        settling = asyncio.ensure_future(self._until_empty())
        await asyncio.wait([settling], timeout=patience)
        settling.cancel()
        self._dispatcher.fail_all(CallFailed(Failure.SHUTTING_DOWN, self._name))
        await self.pool.close()

    def status(self, is_default: bool) -> ModelStatus:
        incidents = self._services.incidents.recent(self._name, self.spec.version)
        return ModelStatus(
            self.spec,
            self.tuning,
            self.pool.state,
            is_default,
            uses_gpu=bool(self.pool.gpus.allowed),
            workers=[
                replace(worker.status(), gpu_memory=self.pool.gpus.size_of(worker))
                for worker in self.pool.workers
                if worker.pid
            ],
            pending=self._dispatcher.pending,
            replacements=dict(self.pool.replacements),
            notices=dict(self._recorder.notices),
            incidents=[each for each in incidents if each.last_seen >= self._registered_at][:_INCIDENTS_SHOWN],
            loading=sum(worker.state is State.LOADING for worker in self.pool.workers),
            awaiting_template=tuple(worker.status() for worker in self.pool.awaiting_template()),
            on_demand=self._cold_waits.figures(self.pool.admitter.cold_loads, self.pool.evictions)
            if self._cold_waits
            else None,
            stages=self.stages.read(),
            warm_start_note=self._launcher.warm_start_note,
            batching_note=self._dispatcher.learner.summary() if self._dispatcher.learner else "",
        )

    async def _until_empty(self) -> None:
        while await self.pool.settled():  # a replacement may fail to load meanwhile
            pass

    def _is_known_not_typed(self) -> bool:
        """Such a handler would take a call to one of OpenAI's routes for a prediction."""
        return self.spec.schema is None and self.pool.is_serving

    def _retrying(self, jobs: list[Job]) -> None:
        if self.on_retry:
            self.on_retry(jobs)

    def _patience(self) -> float:
        # On demand, a call waits for as long as its model's turn and load take.
        if self._cold_waits or any(worker.takes_calls or worker.batches for worker in self.pool.workers):
            return NEVER
        return self.tuning.response_timeout + self.pool.loads.usual_wait

    # What the workers report

    def batch_served(self, worker: Worker, batch: Batch, seconds: float) -> None:
        request_ids, unfinished, stages, now = [], [], self.stages, self._clock()
        for job in batch.jobs:
            request_ids.append(job.call.id)
            if job.is_over:
                stages.requests += 1
                stages.queue_seconds += job.sent_at - job.queued_at
                stages.total_seconds += now - job.queued_at
            elif job.is_wanted:
                unfinished.append(job)
            else:
                job.end()
        if self.on_batch:
            self.on_batch(batch, seconds)
            request_ids = [job.call.id for job in batch.jobs if not job.call.is_copy]
        if request_ids:
            self._observer.batch_served(self._name, request_ids, seconds, now - batch.sent_at)
        self._recycler.after_batch(worker, seconds)
        if self._gpu_recycler:
            self._gpu_recycler.after_batch(worker)
        if unfinished:
            self.not_read(unfinished)
            self._dispatcher.carry_on(worker, unfinished)
        self._dispatcher.pump()
        if self._dispatcher.learner:  # last, so that the worker does not wait for a fit
            self._dispatcher.learn_from(batch.jobs, seconds)

    def batch_failed(self, worker: Worker, batch: Batch, report: BatchFailed) -> None:
        self._failures.batch_failed(worker, batch, report)
        if report.index is None:
            self._recycler.after_batch(worker, self._clock() - batch.sent_at)
            if self._gpu_recycler:
                self._gpu_recycler.after_batch(worker)
            self._dispatcher.pump()

    def never_started(self, jobs: list[Job]) -> None:
        self._dispatcher.take_back(jobs)
        self.pool_changed()

    def not_read(self, jobs: list[Job], timed_out: bool = False) -> None:
        most = max(HIGH_WATER, self.tuning.max_response_size)
        for job in jobs:
            if job.stream and (timed_out or job.stream.buffered > most):
                job.fail(CallFailed(Failure.SLOW_READER, self._name))

    def is_stuck(self, worker: Worker, batch: Batch) -> None:
        self._services.tasks.start(self._failures.time_out(worker, batch))

    def reported(self, worker: Worker, report: object) -> None:
        if isinstance(report, Notice):
            self._recorder.notice(report)
        elif isinstance(report, ThreadFailed):
            self._recorder.thread_failed(report.trouble, Phase.REQUEST if worker.batches else Phase.IDLE, worker.name)

    def measured(self, payload: bytes) -> None:
        self._observer.handler_measured(self._name, read_samples(payload))

    # What the pool asks and reports

    def has_calls_waiting(self) -> bool:
        return not self._dispatcher.is_empty or any(worker.calls_ahead for worker in self.pool.workers)

    def has_sequences_on(self, worker: Worker) -> bool:
        """A model that is leaving gets no more calls, so its sequences cannot go on."""
        return not self.is_leaving and self._dispatcher.holds(worker)

    def pool_changed(self) -> None:
        self.stages.follow(self.pool.workers)
        if self._autoscaler:
            self._autoscaler.pool_changed()
        if self._cold_waits and (self.pool.is_serving or self.pool.refusal):
            self._cold_waits.all_ended()
        refusal = self.pool.refusal
        if refusal is Failure.MODEL_FAILED or (refusal and not self.pool.is_draining):
            failure = Failure.SHUTTING_DOWN if self.is_leaving else refusal
            self._dispatcher.fail_all(CallFailed(failure, self._name, self.pool.loads.incident))
        if self._had_openai_calls and self._is_known_not_typed():  # they came before a worker had loaded
            self._had_openai_calls = False
            self._dispatcher.fail_calls(lambda call: bool(call.route), CallFailed(Failure.NOT_TYPED, self._name))
        self._dispatcher.pump()

    async def before_stop(self, worker: Worker) -> None:
        await self._recycler.say_what_grew(worker)

    def worker_lost(self, worker: Worker, process: Process) -> None:
        self._failures.worker_lost(worker, process)

    def review_memory(self) -> None:
        self._recycler.review()
