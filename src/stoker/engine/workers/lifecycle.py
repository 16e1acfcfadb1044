"""Follows each worker from its start to its end, and tells its pool what becomes of it."""

import asyncio
from typing import Any, Protocol

from stoker.domain.incident import Fault, Phase
from stoker.domain.spec import Tuning
from stoker.engine.incidents.recorder import Recorder
from stoker.engine.process.loading import LoadAborted
from stoker.engine.process.process import Process
from stoker.engine.services import Services
from stoker.engine.workers.governor import Governor
from stoker.engine.workers.gpu_placement import GpuPlacement
from stoker.engine.workers.state import Cause, State, StopReason
from stoker.engine.workers.worker import Worker

DRAIN_POLL = 0.02


class ModelHooks(Protocol):
    """What a worker's lifecycle needs of the model."""

    def has_sequences_on(self, worker: Worker) -> bool: ...
    async def before_stop(self, worker: Worker) -> None: ...
    def worker_lost(self, worker: Worker, process: Process) -> None: ...


class PoolHooks(Protocol):
    """What a worker's lifecycle needs of the pool."""

    gpus: GpuPlacement

    def accept_loaded(self, worker: Worker) -> bool: ...
    def load_failed(self, worker: Worker, fault: Fault, attempts: int = 1) -> None: ...
    def worker_gone(self, worker: Worker) -> None: ...
    def reconcile(self) -> None: ...


class Lifecycle:
    """Owns a task for each worker of one pool. The task waits for the worker's load, its drain and its exit."""

    def __init__(
        self,
        pool: PoolHooks,
        model: ModelHooks,
        tuning: Tuning,
        recorder: Recorder,
        governor: Governor,
        services: Services,
    ) -> None:
        self._pool, self._model, self._tuning = pool, model, tuning
        self._recorder, self._governor, self._services = recorder, governor, services
        self._tasks: dict[Worker, asyncio.Task[None]] = {}

    def follow(self, worker: Worker) -> None:
        self._tasks[worker] = self._services.tasks.start(self._live(worker))

    async def until_all_gone(self, patience: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks.values(), timeout=patience)

    async def _live(self, worker: Worker) -> None:
        try:
            if await self._load(worker):
                await self._serve(worker)
        finally:
            worker.kill(StopReason(Cause.CLOSED))
            await worker.group.wait_until_ended(patience=5)
            self._governor.release(worker)
            self._pool.gpus.budget.ended(worker)
            await self._governor.population_changed()
            del self._tasks[worker]
            self._pool.worker_gone(worker)

    async def _load(self, worker: Worker) -> bool:
        """True if the worker has begun to serve."""
        loading = worker.group.loading
        await asyncio.wait([loading])
        error = None if loading.cancelled() else loading.exception()
        if not error and worker.state is State.LOADING:
            await self._governor.population_changed()
        if reason := worker.stop_reason:
            if reason.cause is Cause.NO_MEMORY:
                self._pool.load_failed(worker, self._governor.fault_of_stop(worker, Phase.INITIALIZE, self._recorder))
        elif isinstance(error, LoadAborted):
            self._pool.load_failed(worker, self._governor.with_memory_figures(error.fault, worker), error.attempts)
        else:
            loading.result()
            return self._pool.accept_loaded(worker)
        return False

    async def _serve(self, worker: Worker) -> None:
        ended = worker.group.first_to_end()
        endings: list[asyncio.Future[Any]] = [ended, worker.stopped_taking_calls]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        while worker.is_draining and not ended.done() and self._is_still_needed(worker):
            await asyncio.wait([ended], timeout=DRAIN_POLL)
        if worker.is_draining and not ended.done():
            await self._model.before_stop(worker)
        if worker.is_draining and not ended.done():
            await worker.stop()
        process = await ended
        worker.kill(StopReason(Cause.DIED))
        self._model.worker_lost(worker, process)
        self._pool.reconcile()

    def _is_still_needed(self, worker: Worker) -> bool:
        assert worker.stop_reason
        if worker.stop_reason.cause is Cause.EVICTED and worker.batches:
            return True  # no stream is cut short for another model's sake
        # Each call has its own timeout, but a stream or a sequence can go on for ever.
        since, patience = worker.moved_at, self._services.settings.unregister_model_timeout
        has_sequences = not worker.stop_reason.is_urgent and self._model.has_sequences_on(worker)
        if has_sequences and worker.stop_reason.cause is not Cause.SURPLUS:
            # Nobody asked for this stop or waits for it, so only a sequence that has gone silent is given up.
            since, patience = max(since, worker.used_at), max(patience, self._tuning.sequence_max_idle / 1000)
        is_in_time = self._services.clock() - since < max(patience, self._tuning.response_timeout)
        return is_in_time and (has_sequences or bool(worker.batches))
