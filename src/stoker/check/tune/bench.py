"""Loads one model under one setting after another, and measures each."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from time import monotonic

from stoker.check.answers import Outcome, Sample, duration
from stoker.check.harness import Harness
from stoker.check.tune.keys import keys_of, may_read_batch_size
from stoker.check.tune.reference import Reference, spread
from stoker.check.tune.traffic import Prepared, Run, keep_busy, send_batch, send_staggered
from stoker.check.tune.usage import cpu_seconds_wanted, memory_of
from stoker.check.variants import leaves_second_unread
from stoker.config.settings import Settings
from stoker.domain.errors import StokerError, WorkersFailed
from stoker.domain.incident import Kind
from stoker.domain.spec import Registration, Tuning
from stoker.engine.incidents.recorder import Recorder
from stoker.engine.intake import OpenModel
from stoker.engine.machine import Machine
from stoker.engine.model.model import Model
from stoker.engine.process.launcher import Launcher
from stoker.engine.process.library_templates import LibraryTemplates
from stoker.engine.process.warm_start import WarmStart
from stoker.engine.services import Services
from stoker.policy.batch_learning import BatchLearner
from stoker.policy.differences import Tolerance
from stoker.policy.incident_text import render
from stoker.policy.tuning.space import Probe, Purpose, Rejection, Result, Setting

SECONDS = {Purpose.SCOUT: 1.0, Purpose.CONFIRM: 3.0}
_ROUNDS = {Purpose.SCOUT: 2, Purpose.CONFIRM: 4}  # the least requests from each client
_MOST_SAMPLES = 256
_FEWEST_SAMPLES = 4  # however long they take
_ENOUGH_SAMPLES = ((_FEWEST_SAMPLES, 15.0), (96, 2.0))  # so many, once so many seconds have passed
_REPEAT_SECONDS = 0.5
_WARM_UP_BATCH_SIZE = 4
_LEARNING_BATCHES, _LEARNING_SECONDS = 40, 5.0
_UNEVEN = 1.25  # among requests whose sizes are closer, there is nothing to learn
_FULL_BATCH_DELAY = 50  # ms


class _AnswersChanged(Exception):
    """Ends a measurement in which an answer differed from its reference."""

    def __init__(self, run: Run) -> None:
        self.run = run


class _KeptWarmStart(WarmStart):
    """Owns a template for longer than one load, so that the next setting need not import the libraries again."""

    def release(self) -> None:
        """The harness ends all templates when it stops."""


class _Launchers:
    """Owns one warm start for each thread count, since libraries read that count as they are imported."""

    def __init__(self) -> None:
        self._warm: dict[int, WarmStart] = {}

    def new(
        self, files: OpenModel, tuning: Tuning, recorder: Recorder, services: Services, templates: LibraryTemplates
    ) -> Launcher:
        if tuning.threads not in self._warm:
            self._warm[tuning.threads] = _KeptWarmStart(templates, services.tasks, tuning.startup_timeout)
        return Launcher(files, tuning, recorder, services, templates, self._warm[tuning.threads])

    async def settled(self) -> None:
        """A template that is being made takes CPU time that a measurement needs."""
        while any(warm.is_preparing for warm in self._warm.values()):
            await asyncio.sleep(0.05)


class Bench:
    """Owns the model that is being tuned, its workers under the latest setting, and its reference answers."""

    reference: Reference
    _requests: list[Prepared]
    _alone: Setting  # the one under which the reference answers were taken

    def __init__(self, harness: Harness, launchers: _Launchers, stack: contextlib.AsyncExitStack) -> None:
        self.harness, self._launchers, self._stack = harness, launchers, stack
        self._loaded: tuple[Setting, Model] | None = None
        self._is_as_saved = False  # whether the loaded handler has read the YAML file as it is now
        self._is_resized = False  # whether the workers were loaded with a smaller batch size than they have now
        self._may_resize = not may_read_batch_size(harness.spec)
        self._learners: dict[tuple[int, int], BatchLearner] = {}  # the latest, by workers and threads
        self._slowest: float | None = None  # of the reference answers

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, settings: Settings, registration: Registration) -> AsyncIterator["Bench"]:
        launchers = _Launchers()
        async with (
            Harness.running(settings, Machine(new_launcher=launchers.new)) as harness,
            contextlib.AsyncExitStack() as stack,
        ):
            await harness.open(registration)
            yield cls(harness, launchers, stack)

    async def take_reference(self, samples: Sequence[Sample], threads: int, tolerance: Tolerance) -> Model:
        """Answers as many samples as time allows. Gives the model, with its one worker. Raises StokerError."""
        chosen, outcomes = spread(samples)[:_MOST_SAMPLES], list[Outcome]()
        self._alone = Setting(1, threads, 1)
        await self._load_or_explain(self._alone)
        began = monotonic()
        for sample in chosen:
            if any(len(outcomes) >= count and monotonic() - began > seconds for count, seconds in _ENOUGH_SAMPLES):
                break
            outcomes.append(await self._answer_or_explain(sample))
        self.reference = Reference(chosen[: len(outcomes)], outcomes, tolerance)
        self._requests = [await Prepared.of(sample) for sample in self.reference.samples]
        self._slowest = max(outcome.seconds for outcome in outcomes)
        # In a new worker, so that a process id or the time of the load is seen to vary too.
        await self.unload()
        model = await self._load_or_explain(self._alone)
        deadline = monotonic() + _REPEAT_SECONDS
        for turn in range(max(len(outcomes), _FEWEST_SAMPLES)):
            if turn >= _FEWEST_SAMPLES and monotonic() > deadline:
                break
            index = turn % len(outcomes)
            self.reference.note_repeat(index, await self._answer_or_explain(chosen[index]))
        return model

    async def measure(self, probe: Probe) -> Result:
        try:
            result = await self._measure(probe)
        except WorkersFailed as failed:
            incident = failed.incident
            is_memory = incident and incident.kind is Kind.OUT_OF_MEMORY
            reason = f"The model does not load. {incident.cause if incident else ''}".strip()
            result = Result(rejection=Rejection.NO_ROOM if is_memory else Rejection.FAILS, reason=reason)
        if result.rejection:
            await self.unload()
        return result

    async def unload(self) -> None:
        self._loaded, self._is_resized = None, False
        await self._stack.aclose()

    async def _measure(self, probe: Probe) -> Result:
        while True:
            try:
                if probe.purpose is Purpose.VERIFY:
                    return await self._verify(probe.setting)
                return await self._time_without_loading(probe) or await self._time(probe)
            except _AnswersChanged as changed:
                if reason := await self._lasting_change(changed.run):
                    return Result(rejection=Rejection.ANSWERS, reason=reason)

    async def _time_without_loading(self, probe: Probe) -> Result | None:
        """A short measurement of a larger batch size keeps the workers. A smaller one would inherit their peak memory.

        A library may have read the old size, so no setting wins on those workers, and one that fails is loaded afresh.
        """
        if self._loaded and self._may_resize and probe.purpose is Purpose.SCOUT and not self._is_as_saved:
            (loaded, model), setting = self._loaded, probe.setting
            is_larger = setting == loaded._replace(batch_size=setting.batch_size) and setting > loaded
            if is_larger:
                model.resize_batches(setting.batch_size)
                self._loaded, self._is_resized = (setting, model), True
            if self._is_resized and self._has_loaded(setting):
                with contextlib.suppress(_AnswersChanged):
                    result = await self._time(probe, is_new=is_larger)
                    if not result.rejection:
                        return result
        if self._is_resized:
            await self.unload()
        return None

    async def _lasting_change(self, run: Run) -> str | None:
        """Says how an answer has changed, unless the same parts now differ under the reference's own setting too.

        The first repeats come too soon to show a time in whole seconds or minutes, or what a handler says from a cache.
        """
        reference = self.reference
        await self.unload()
        while change := await asyncio.to_thread(reference.first_change, run.answers):
            await self._load(self._alone, as_saved=True)
            for _ in range(2):
                if (outcome := await self.harness.ask(reference.samples[change.sample])).is_good:
                    reference.note_repeat(change.sample, outcome)
            if lasting := reference.first_change([(change.sample, change.answer)]):
                return lasting.text
        return None

    async def _time(self, probe: Probe, is_new: bool = False) -> Result:
        setting, is_new = probe.setting, is_new or not self._has_loaded(probe.setting)
        model = await self._load(setting)
        if (serving := sum(worker.takes_calls for worker in model.pool.workers)) < setting.workers:
            return Result(rejection=Rejection.NO_ROOM, reason=f"Only {serving} of the workers fit in memory.")
        if is_new and (fault := await self._warm_up(probe, model)):
            return fault
        least = _ROUNDS[probe.purpose] * probe.clients
        pids = [pid for worker in model.pool.workers for pid in worker.group.pids]
        cpu_before = cpu_seconds_wanted(pids)
        run = await keep_busy(self.harness, self._requests, probe.clients, SECONDS[probe.purpose], least)
        rate, busy_cpus = len(run.latencies) / run.seconds, (cpu_seconds_wanted(pids) - cpu_before) / run.seconds
        memory = await asyncio.to_thread(memory_of, pids)
        return await self._fault_in(run) or Result(rate, run.quantile(0.5), run.quantile(0.99), memory, busy_cpus)

    async def _warm_up(self, probe: Probe, model: Model) -> Result | None:
        """A worker's first batches are slow. And a short measurement must not be spent on learning what a batch costs,
        which a server does once, so that is learnt here from small batches, and kept for later loads."""
        setting, learner = probe.setting, model.learner
        is_prepared = bool(learner and self._pass_on_learning(probe, learner))
        if is_prepared and self._is_resized:
            return None
        clients, sent = min(setting.batch_size, _WARM_UP_BATCH_SIZE) * setting.workers, 0
        seconds, deadline = SECONDS[Purpose.SCOUT] / 4, monotonic() + _LEARNING_SECONDS
        sizes = [len(sample.content) for sample in self.reference.samples]
        while True:
            run = await keep_busy(self.harness, self._requests, clients, seconds, 2 * clients, sent)
            sent += len(run.latencies)
            if fault := await self._fault_in(run):
                return fault
            is_learning = learner and learner.batches_seen and not _has_learnt(learner)
            if not (is_learning and max(sizes) > _UNEVEN * min(sizes) and monotonic() < deadline):
                return None

    def _pass_on_learning(self, probe: Probe, learner: BatchLearner) -> bool:
        """Gives whether there is nothing left to learn.

        Other workers and threads mostly scale a batch's cost, which leaves the same batches the cheapest. That is
        close enough for a short measurement.
        """
        arrangement = probe.setting[:2]
        lender = next(filter(_has_learnt, self._learners.values()), None)
        if lender and probe.purpose is Purpose.SCOUT and arrangement not in self._learners:
            learner.take_over(lender, learns=False)
            return True
        if earlier := self._learners.get(arrangement):
            learner.take_over(earlier)
        self._learners[arrangement] = learner
        return _has_learnt(learner)

    async def _verify(self, setting: Setting) -> Result:
        """Under load, batches may never have been full, or never anything else."""
        await self._load(setting._replace(workers=1, delay=_FULL_BATCH_DELAY))
        size, run, deadline = setting.batch_size, Run(), monotonic() + SECONDS[Purpose.SCOUT]
        for _ in range(0, len(self._requests), size):
            await send_batch(self.harness, self._requests, size, run)
            if monotonic() > deadline:
                break
        for smaller in sorted({1, size - 1}):
            await send_batch(self.harness, self._requests, smaller, run)
        if self.harness.tuning.continuous_batching:  # clients whose answers are equally long stay in step
            quickest = min(outcome.seconds for outcome in self.reference.outcomes)
            await send_staggered(self.harness, self._requests, size, quickest, run)
        if fault := await self._fault_in(run):
            return fault
        reference = self.reference
        if not reference.tells_samples_apart:
            sample, answer = reference.samples[0], reference.outcomes[0]
            is_unread = await leaves_second_unread(self.harness, sample, answer, self._patience(setting))
            await self.unload()  # the empty body that this sends may have harmed the worker
            if is_unread:
                reason = "Every request of a batch gets the first one's answer, as if the handler read only data[0]."
                return Result(rejection=Rejection.ANSWERS, reason=reason)
        return Result()

    async def _fault_in(self, run: Run) -> Result | None:
        """Raises _AnswersChanged, since only another load can tell whether the setting is to blame for that."""
        if run.failed:
            index, outcome = run.failed
            cause = outcome.incident.cause if outcome.incident else str(outcome)
            return Result(rejection=Rejection.FAILS, reason=f"{self.reference.samples[index].name} fails. {cause}")
        if await asyncio.to_thread(self.reference.first_change, run.answers):
            raise _AnswersChanged(run)
        return None

    def _has_loaded(self, setting: Setting, as_saved: bool = False) -> bool:
        return bool(self._loaded and self._loaded[0] == setting and self._is_as_saved == as_saved)

    async def _load(self, setting: Setting, as_saved: bool = False) -> Model:
        """Some handlers size their batches or pools by the YAML, so a trial's handler reads what would be written."""
        if not (self._loaded and self._has_loaded(setting, as_saved)):
            await self.unload()
            self._is_as_saved = as_saved
            self.harness.show_in_yaml({} if as_saved else keys_of(setting, self.harness.tuning))
            loading = self.harness.loaded(
                min_workers=setting.workers,
                max_workers=setting.workers,
                threads=setting.threads,
                batch_size=setting.batch_size,
                max_batch_delay=setting.delay,
                job_queue_size=1_000_000,
                preload_model=self.harness.tuning.preload_model,
                response_timeout=self._patience(setting),
            )
            self._loaded = setting, await self._stack.enter_async_context(loading)
            await self._launchers.settled()
        return self._loaded[1]

    def _patience(self, setting: Setting) -> float:
        """A setting under which the handler hangs must not take up the whole search."""
        usual = self.harness.tuning.response_timeout
        if self._slowest is None or self.harness.tuning.async_communication:
            return usual
        return min(usual, 30 + 20 * setting.batch_size * self._slowest)

    async def _load_or_explain(self, setting: Setting) -> Model:
        try:
            return await self._load(setting, as_saved=True)
        except WorkersFailed as failed:
            explanation = f"\n{render(failed.incident)}" if failed.incident else ""
            raise StokerError(f"{self.harness.spec} does not load, so it cannot be tuned.{explanation}") from None

    async def _answer_or_explain(self, sample: Sample) -> Outcome:
        outcome = await self.harness.ask(sample)
        if not outcome.is_good:
            explanation = render(outcome.incident) if outcome.incident else str(outcome)
            raise StokerError(
                f"{sample.name}, sent as {sample.media_type}, fails. Tuning needs inputs that the model answers."
                f"\n{explanation}"
            )
        if outcome.is_cut:
            raise StokerError(
                f"The answer to {sample.name} is a stream that had not ended after {duration(outcome.seconds)}.",
                "Tuning needs inputs whose answers end.",
            )
        return outcome


def _has_learnt(learner: BatchLearner) -> bool:
    return learner.groups_by_size or learner.batches_seen >= _LEARNING_BATCHES
