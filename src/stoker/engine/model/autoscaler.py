"""Lets a model's workers follow demand: between its least and most, and down to none while it is idle."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

from stoker.domain.spec import ModelSpec, Tuning
from stoker.engine.clock import Clock
from stoker.engine.model.dispatcher import Dispatcher
from stoker.engine.workers.pool import Pool
from stoker.engine.workers.state import State
from stoker.engine.workers.worker import Worker
from stoker.policy.scaling import PRESSED_FOR, Demand, allowed_delay, follow_demand

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 0.1


class Autoscaler:
    """Owns the recent samples of a model's demand, and tells its pool how many workers to want."""

    def __init__(
        self, spec: ModelSpec, tuning: Callable[[], Tuning], pool: Pool, dispatcher: Dispatcher, clock: Clock
    ) -> None:
        self._clock = clock
        self._spec, self._tuning, self._pool, self._dispatcher = spec, tuning, pool, dispatcher
        self._samples: deque[Demand] = deque()
        self._used_at = self._clock()
        self._timer: asyncio.TimerHandle | None = None
        now = tuning()
        if now.autoscale and 0 < now.min_workers == now.max_workers:
            log.warning("%s: autoscale does nothing until maxWorkers is above minWorkers (%d)", spec, now.min_workers)

    def pool_changed(self) -> None:
        """Samples are taken only while the model has workers, so that a thousand idle models cost nothing."""
        workers = self._pool.workers
        if not workers or not self._pool.wanted or any(worker.state is State.LOADING for worker in workers):
            if self._timer:
                self._timer.cancel()
            self._timer = None
        elif not self._timer:
            self._samples.clear()
            self._used_at = self._clock()
            self._sample_later()

    def _sample_later(self) -> None:
        tuning = self._tuning()
        pause = _SAMPLE_SECONDS if tuning.autoscale else max(_SAMPLE_SECONDS, tuning.idle_unload_seconds / 10)
        self._timer = asyncio.get_running_loop().call_later(pause, self._sample)

    def _sample(self) -> None:
        self._sample_later()
        tuning = self._tuning()
        if tuning.autoscale:
            self._follow_demand(tuning)
        if tuning.idle_unload_seconds and self._timer:
            self._unload_if_idle(tuning.idle_unload_seconds)

    def _follow_demand(self, tuning: Tuning) -> None:
        pool, now, samples = self._pool, self._clock(), self._samples
        busy = sum(map(_serves_clients, pool.workers))
        samples.append(Demand(now, busy, self._dispatcher.delay > allowed_delay(tuning)))
        while len(samples) > 1 and now - samples[1].at > max(tuning.autoscale_down_seconds, PRESSED_FOR):
            samples.popleft()
        target = follow_demand(samples, min(pool.wanted, len(pool.workers)), pool.wanted, tuning)
        if target != pool.wanted:
            log.info("Scaling %s from %d to %d workers (autoscale)", self._spec, pool.wanted, target)
            samples.clear()
            pool.want(target)

    def _unload_if_idle(self, seconds: float) -> None:
        workers, now = self._pool.workers, self._clock()
        if not self._dispatcher.is_empty or any(w.batches or self._dispatcher.holds(w) for w in workers):
            self._used_at = now
        self._used_at = max(self._used_at, *(worker.used_at for worker in workers))
        if now - self._used_at >= seconds:
            log.info("Unloading %s after %g s without a request; the next one loads it again", self._spec, seconds)
            self._pool.sleep()


def _serves_clients(worker: Worker) -> bool:
    return any(not job.call.is_copy for batch in worker.batches.values() for job in batch.jobs)
