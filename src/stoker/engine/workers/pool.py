"""Brings a model's workers to the number that is wanted, and keeps them there."""

import asyncio
import logging
from collections import Counter
from typing import Protocol

from stoker.domain.errors import Failure
from stoker.domain.incident import Fault, Incident
from stoker.domain.spec import Tuning
from stoker.domain.status import ModelState
from stoker.engine.incidents.recorder import Recorder
from stoker.engine.intake import OpenModel
from stoker.engine.process.launcher import Launcher
from stoker.engine.services import Services
from stoker.engine.workers.admitter import Admitter
from stoker.engine.workers.evictor import Evictor
from stoker.engine.workers.governor import Governor
from stoker.engine.workers.gpu_placement import GpuPlacement
from stoker.engine.workers.lifecycle import DRAIN_POLL, Lifecycle, ModelHooks
from stoker.engine.workers.load_history import LoadHistory
from stoker.engine.workers.state import Cause, State, StopReason
from stoker.engine.workers.worker import Supervisor, Worker
from stoker.policy.memory import MB, Footprint, Growth

log = logging.getLogger(__name__)


class Owner(Supervisor, ModelHooks, Protocol):
    """The model that a pool works for."""

    def has_calls_waiting(self) -> bool: ...
    def pool_changed(self) -> None: ...
    def review_memory(self) -> None: ...


class Pool:
    """Owns one model version's workers, and decides which of them start and stop."""

    def __init__(
        self,
        files: OpenModel,
        tuning: Tuning,
        launcher: Launcher,
        recorder: Recorder,
        governor: Governor,
        gpus: GpuPlacement,
        evictor: Evictor | None,
        services: Services,
        owner: Owner,
    ) -> None:
        self.workers: list[Worker] = []
        self.wanted = 0
        self.is_asleep = False  # unloaded while idle
        self.is_closed = False
        self.evictions = 0
        self._evictor = evictor  # None unless models load on demand
        self.refusal: Failure | None = Failure.NO_WORKERS  # why calls are refused at once, if they are
        self.loads = LoadHistory(tuning.max_retry_timeout, services.clock)
        self.gpus = gpus
        self.replacements: Counter[str] = Counter()
        self.review_memory = owner.review_memory
        self._files, self._tuning, self._launcher, self._recorder = files, tuning, launcher, recorder
        self._governor, self._services, self._owner, self._clock = governor, services, owner, services.clock
        self._lifecycle = Lifecycle(self, owner, tuning, recorder, governor, services)
        self.admitter = Admitter(self, launcher, recorder, governor, evictor, services.clock)
        self._sizing = self.admitter.sizing
        self._without_workers_since: float | None = None  # while some are wanted and none takes calls
        self._waiters: list[asyncio.Future[Incident | None]] = []
        self._timer: asyncio.TimerHandle | None = None

    @property
    def footprint(self) -> Footprint:
        return self._sizing.footprint(guess=2 * self._files.spec.size + 64 * MB)

    @property
    def is_serving(self) -> bool:
        return any(worker.takes_calls for worker in self.workers)

    @property
    def state(self) -> ModelState:
        if self.is_serving:
            return ModelState.READY
        if not self.wanted:
            if self.is_asleep and self.loads.is_given_up and self.loads.seconds_until_next:
                return ModelState.FAILED
            return ModelState.IDLE if self.is_asleep else ModelState.NO_WORKERS
        if self.loads.has_failed:
            return ModelState.FAILED
        # A call can wait for a replacement, so the model stays ready while that is going to plan.
        since = self._without_workers_since
        is_on_time = since is None or self._clock() - since < self.loads.usual_wait
        return ModelState.READY if self.loads.last_worked and is_on_time else ModelState.LOADING

    @property
    def is_draining(self) -> bool:
        """No workers are wanted any more, but what was accepted can still be served."""
        # On demand, a model is ready before its first load, and so has accepted calls that wait for that.
        may_load = self.loads.last_worked or (self._evictor is not None and self.loads.is_first_try)
        return (self.is_serving or may_load) and not (self.wanted or self.is_closed)

    def scale(self, least: int, most: int) -> None:
        self.loads.try_again_now()  # the operator has just asked, and may have mended something
        self._sizing.forget_kill()
        self.want(min(max(self.wanted, least), most) if least else 0)

    def want(self, workers: int) -> None:
        self.wanted, self.is_asleep = workers, False
        self.reconcile()

    def wake(self, workers: int) -> None:
        """A call has come for a model that is asleep."""
        if not (self.loads.is_given_up and self.loads.seconds_until_next):
            self.loads.try_again_now()
            self.want(workers)

    def sleep(self) -> None:
        self.wanted, self.is_asleep = 0, True
        self.reconcile()

    def reload(self) -> None:
        """The model's files have changed. Its workers serve on until the first new one has loaded."""
        self.loads.try_again_now()
        self._sizing.leak_step = self._sizing.first_use = 0
        self._files.note_change()
        for worker in list(self.workers):
            if worker.state is State.LOADING:
                worker.kill(StopReason(Cause.RELOAD))
            self.replace(worker, StopReason(Cause.RELOAD), at_once=False)
        self.reconcile()

    def settled(self) -> asyncio.Future[Incident | None]:
        """Done when the workers that are wanted and fit are ready and the rest are gone, or when a load fails."""
        waiter: asyncio.Future[Incident | None] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self.reconcile()
        return waiter

    def replace(self, worker: Worker, reason: StopReason, at_once: bool) -> None:
        """Unless `at_once`, the worker takes calls until its successor is ready."""
        if worker.state is State.SERVING:
            self.count_replacement(reason)
            (worker.drain if at_once else worker.await_successor)(reason)
        elif (worker.state is State.OUTGOING and at_once) or (worker.is_draining and reason.is_urgent):
            worker.drain(reason)
        else:
            return
        if reason.memory:
            self._sizing.leak_step = worker.growth.expected
        self.reconcile()

    def count_replacement(self, reason: StopReason) -> None:
        self.replacements[(reason.incident.kind if reason.incident else reason.cause).value] += 1

    def first_use_of(self, worker: Worker) -> int:
        """What the worker is still expected to keep from its first call."""
        return self._sizing.first_use if worker.takes_calls and not worker.requests else 0

    def note_step(self, worker: Worker) -> None:
        """The worker has kept memory from a call. If those that have had none cannot all do the same, some go."""
        self._sizing.note_step(worker.growth)
        unused = [each for each in self.workers if self.first_use_of(each) and not each.batches and each is not worker]
        while unused and self._governor.is_overcommitted():
            unused.pop().drain(StopReason(Cause.SURPLUS))

    def note_memory_kill(self) -> None:
        """A worker has died for lack of memory, so there were too many."""
        self._sizing.note_kill(survivors=sum(not worker.is_stopping for worker in self.workers))

    def count_as_failed_load(self, incident: Incident, attempts: int = 1) -> None:
        """Also for a worker that dies unasked right after loading, which would otherwise restart in a tight loop."""
        was_refusing = self._is_refusing_for_failure
        self.loads.failed(incident, attempts)
        if self._is_refusing_for_failure and not was_refusing:
            spec, pause = self._files.spec, self.loads.seconds_until_next
            log.error("%s has failed (incident %s). It is tried again in %.0f s.", spec, incident.id, pause)
            self._services.model_failed(incident)

    async def close(self) -> None:
        """Ends every process now. To let calls finish, scale to zero and wait first."""
        self.wanted, self.is_closed = 0, True
        if running := sum(len(batch.jobs) for worker in self.workers for batch in worker.batches.values()):
            limits = "drain_timeout, or unregister_model_timeout"
            log.warning("%s ran out of time to stop (%s); requests cut short: %d", self._files.spec, limits, running)
        for worker in self.workers:
            worker.kill(StopReason(Cause.CLOSED))
        await self._lifecycle.until_all_gone(patience=10)
        await self._launcher.release()
        if self._evictor:
            self._evictor.forget(self)
        self.reconcile()

    # For the evictor

    @property
    def disk_needed(self) -> int:
        """For its files, and as much again for the weights that its workers share."""
        return 2 * self._files.spec.size * self._files.is_from_archive

    @property
    def may_be_evicted(self) -> bool:
        return not (self._tuning.pinned or any(map(self._owner.has_sequences_on, self.workers)))

    @property
    def is_idle(self) -> bool:
        is_at_rest = all(worker.takes_calls and not worker.batches for worker in self.workers)
        return is_at_rest and not self._owner.has_calls_waiting()

    def evict(self, at_once: bool = False) -> None:
        """Calls that are waiting keep their place, and the model joins the line for room again."""
        self.evictions += 1
        log.info("Unloading %s to make room; the next request loads it again", self._files.spec)
        for worker in self.workers:
            if not worker.is_stopping:
                (worker.kill if at_once or worker.state is State.LOADING else worker.drain)(StopReason(Cause.EVICTED))
        if self._owner.has_calls_waiting():
            self.reconcile()
        else:
            self.sleep()

    def awaiting_template(self) -> list[Worker]:
        """For seconds these may have no process, while the model's first worker already serves."""
        loading = (worker for worker in self.workers if worker.state is State.LOADING and not worker.pid)
        return list(loading) if self._launcher.is_preparing_template else []

    def drop_others_templates(self) -> bool:
        return self._launcher.make_room()

    # Deciding which workers start and stop

    def reconcile(self) -> None:
        """Makes the workers match what is wanted. It is safe to call at any time, and as often as one likes."""
        staying = [worker for worker in self.workers if worker.state in (State.LOADING, State.SERVING)]
        if self._evictor and self.wanted and not (staying or self.is_serving) and self._has_nobody_to_load_for():
            self.wanted, self.is_asleep = 0, True
        target = self.wanted
        if self.is_draining and self._owner.has_calls_waiting():
            target = max(1, len(staying))
            self._look_again_in(DRAIN_POLL)
        staying.sort(key=lambda worker: (worker.state is State.SERVING, len(worker.batches), -worker.number))
        while len(staying) > target:
            surplus = staying.pop(0)
            (surplus.kill if surplus.state is State.LOADING else surplus.drain)(StopReason(Cause.SURPLUS))
        self._start_missing(target - len(staying))
        self._drain_outgoing(target)
        self._governor.mind(self, is_active=bool(self.workers or self.wanted))

        self.refusal = Failure.MODEL_FAILED if self._is_refusing_for_failure else None
        if not self.wanted:
            self.refusal = Failure.MODEL_FAILED if self.is_asleep and self.loads.is_given_up else Failure.NO_WORKERS
            if self._evictor and not target:
                self._evictor.leave_line(self)
        # On demand also while it waits for its next turn, since the model before it needs the memory and the disk.
        if not self.workers and (self._evictor or not self.wanted):
            self._clear_away()
        ready = sum(worker.takes_calls for worker in self.workers)
        self._without_workers_since = (
            (self._without_workers_since or self._clock()) if self.wanted and not ready else None
        )
        enough = target == self.wanted and (ready >= target or (ready and self.admitter.lacks_room))
        if ready == len(self.workers) and enough:
            self._answer_waiters(None)
        self._owner.pool_changed()

    def _clear_away(self) -> None:
        """What the last worker has left."""
        start, clearing = self._services.tasks.start, []
        if not (self.is_asleep or self.wanted):
            self._launcher.forget_libraries()
        if self._launcher.has_leftovers and not self.is_closed:
            clearing.append(start(self._launcher.release()))
        if self._evictor:
            if not (self.is_closed or self._files.is_packed):
                clearing.append(start(self._files.pack(unless=lambda: bool(self.workers))))
            for task in clearing:
                self._evictor.unloaded(self, task)

    @property
    def _is_refusing_for_failure(self) -> bool:
        return bool(self.wanted) and self.loads.is_given_up and not self.is_serving

    def _has_nobody_to_load_for(self) -> bool:
        """A model that loads on demand is not tried again in the background, where it would only push others out."""
        return self.loads.is_given_up or (not self.loads.is_first_try and not self._owner.has_calls_waiting())

    def _start_missing(self, missing: int) -> None:
        self.admitter.reconsider(self.wanted)
        if missing > 0 and (pause := self.loads.seconds_until_next):
            self._look_again_in(pause)
            return
        for _ in range(missing):
            # The first worker shows how much each takes, and a load that fails need not fail many times over.
            is_proven = self._sizing.loaded and self.loads.last_worked
            if not is_proven and any(worker.state is State.LOADING for worker in self.workers):
                return
            if (cards := self.admitter.cards_for_another(self.wanted)) is None:
                break
            self._start(cards)
        if self.admitter.is_waiting:
            self._look_again_in(0.1)
        self.admitter.tell_of_shortage(self.wanted)

    def _drain_outgoing(self, target: int) -> None:
        ready = sum(worker.takes_calls for worker in self.workers)
        must_make_room = self.admitter.lacks_room and not any(each.state is State.LOADING for each in self.workers)
        for worker in self.workers:
            if worker.state is State.OUTGOING and worker.stop_reason and (ready > target or must_make_room):
                ready -= 1
                worker.drain(worker.stop_reason)

    def _start(self, cards: list[int]) -> None:
        number, spec = next(self._services.worker_numbers), self._files.spec
        group = self._launcher.start(f"W-{number}-{spec.name}_{spec.version}", cards)
        worker = Worker(number, group, self._tuning, self._owner, self._services)
        self.gpus.started(worker, self.workers)
        self.workers.append(worker)
        self._governor.mind(self, is_active=True)
        self._lifecycle.follow(worker)

    # What the lifecycle reports

    def accept_loaded(self, worker: Worker) -> bool:
        """True if the worker begins to serve."""
        if worker.group.generation != self._files.generation and self.is_serving:
            worker.kill(StopReason(Cause.RELOAD))  # nobody can say which of the files it read were the new ones
            return False
        seconds, size = self._clock() - worker.born_at, self.admitter.loaded(worker)
        self.loads.worked(seconds)
        leak_step = self._sizing.leak_step
        worker.begin_serving(Growth(size, steps=[leak_step] if leak_step else []))
        log.info("%s has loaded in %.1f s (pid %d)", worker.name, seconds, worker.pid)
        self._services.observer.worker_loaded(worker.name, seconds)
        # All of them go at this moment, so that old and new code never take calls side by side.
        for other in self.workers:
            if other.takes_calls and other.group.generation != worker.group.generation:
                reason = other.stop_reason or StopReason(Cause.RELOAD)
                if other.state is State.SERVING:
                    self.count_replacement(reason)
                    log.info("Replacing %s, because the model's files have changed since it loaded", other.name)
                other.drain(reason)
        self.reconcile()
        return True

    def load_failed(self, worker: Worker, fault: Fault, attempts: int = 1) -> None:
        if self.admitter.can_get_more_room(worker, fault):
            worker.kill(StopReason(Cause.LOAD_FAILED))
            return
        incident = self._recorder.record(fault, worker.name)
        worker.kill(StopReason(Cause.LOAD_FAILED, incident=incident))
        if self.is_serving and self.admitter.was_one_too_many(worker, incident):
            return
        if self.loads.is_first_try and any(each.state is State.OUTGOING for each in self.workers):
            # A repeat is not logged again in full, and whoever has just saved a file is waiting to hear.
            spec = self._files.spec
            log.warning("%s keeps its old workers, as a new one failed to load (incident %s)", spec, incident.id)
        self.count_as_failed_load(incident, attempts)
        self._answer_waiters(incident)

    def worker_gone(self, worker: Worker) -> None:
        worker.mark_gone()
        self.workers.remove(worker)
        self.reconcile()

    def _answer_waiters(self, incident: Incident | None) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(incident)

    def _look_again_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(max(seconds, 0.001), self.reconcile)
