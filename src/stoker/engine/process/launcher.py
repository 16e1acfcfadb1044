"""Starts a worker's processes: a fork of a template, a fresh interpreter, or a torchrun group."""

import asyncio
import functools
import logging
import socket
import uuid
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any

from stoker.domain.errors import StokerError
from stoker.domain.incident import Diagnosis, Evidence, Kind, Outlook, Phase
from stoker.domain.spec import Tuning
from stoker.engine.incidents.recorder import Recorder
from stoker.engine.intake import OpenModel, fault_of
from stoker.engine.process.environment import BOOT_SCRIPT, load_order, worker_environment
from stoker.engine.process.group import ProcessGroup
from stoker.engine.process.library_templates import LibraryTemplate, LibraryTemplates, SetUp
from stoker.engine.process.loading import LoadAborted, Loading
from stoker.engine.process.process import Process, spawn
from stoker.engine.process.template import Template
from stoker.engine.process.torchrun import fork_ranks, rank_count, torchrun_command
from stoker.engine.process.warm_start import Plan, WarmStart
from stoker.engine.services import Services
from stoker.system import processes
from stoker.system.worker_sizes import usage_of
from stoker.wire import frames
from stoker.wire.orders import Load, WireCall
from stoker.wire.reports import Loaded, Notice

log = logging.getLogger(__name__)

_NEVER_FROM_FORKING = ("ModuleNotFoundError", "SyntaxError", "IndentationError", "NameError", "OutOfMemoryError")
_FOR_A_REPLACEMENT = 1.0  # seconds for which a dead worker's weight files stay, so that none is written again
_STAYS_SHARED = 0.9  # of a template's memory. Reference counts come to copy the rest.


class Launcher:
    """Owns what one model's workers have in common: a preloaded process, imports, and the helpers that they start."""

    def __init__(
        self,
        files: OpenModel,
        tuning: Tuning,
        recorder: Recorder,
        services: Services,
        templates: LibraryTemplates,
        warm: WarmStart | None = None,
    ) -> None:
        """`warm` is for a caller that loads the same files many times, and keeps what is known of their imports."""
        self.shared_size = 0  # of the weights that the last load moved onto files
        self._files, self._tuning, self._recorder, self._services = files, tuning, recorder, services
        self._may_preload = self._tuning.preload_model
        self._template: tuple[Process, Template, int] | None = None  # with the generation of the files that it loaded
        self._inherited = 0  # what the preloaded process shares with the template that it came from
        self._preloading = asyncio.Lock()
        self._templates = templates
        self._warm = warm or WarmStart(templates, services.tasks, tuning.startup_timeout)
        self._cpu_sharers = 0  # the most processes that were expected at any start
        self._is_failing_cold = False  # so a warm attempt would only run the handler twice for nothing
        self._mark: str | None = None  # in the environment of each process started since the last release

    @property
    def forks(self) -> bool:
        return self._template is not None and self._template[1].is_alive

    @property
    def is_preparing_template(self) -> bool:
        return self._warm.is_preparing

    @property
    def has_leftovers(self) -> bool:
        return self._mark is not None

    @property
    def warm_start_note(self) -> str:
        if not self._tuning.warm_start:
            return "warm_start is off."
        return "A torchrun group always starts cold." if rank_count(self._tuning) else self._warm.note

    def make_room(self) -> bool:
        """Ends the templates that other models keep and no worker shares. True if there were any."""
        return self._templates.make_room(sparing=self._warm)

    def forget_libraries(self) -> None:
        """For a model that will start no worker soon. Its template ends, unless another model uses it."""
        self._warm.release()
        self._cpu_sharers = 0

    def start(self, name: str, gpus: list[int]) -> ProcessGroup:
        """Returns at once. The caller awaits the group's `loading`, and ends the group however that goes."""
        return ProcessGroup(name, gpus, self._launch)

    def release(self) -> Coroutine[Any, Any, None]:
        """Ends the template, and whatever handlers started outside their process groups. Call it with no worker left.

        Not sooner, since several workers may use a helper that one of them started. Workers started after this call
        are spared, even before it is awaited.
        """

        async def end(template: Process | None, mark: str | None) -> None:
            if template:
                await template.stop()
            if mark:
                await asyncio.to_thread(processes.kill_marked, processes.MODEL_VARIABLE, [mark])

        template, mark, self._template, self._mark = self._template, self._mark, None, None
        return end(template[0] if template else None, mark)

    async def _launch(self, group: ProcessGroup) -> None:
        if self._may_preload and (group.gpus or rank_count(self._tuning)):
            self._may_preload = False
            reason = "a worker that has a GPU or is a torchrun group cannot be forked"
            self._recorder.notice(Notice("preload", f"preload_model is not used, and each worker loads: {reason}"))
        try:
            if rank_count(self._tuning):
                loadings = await self._start_ranks(group)
            elif self._may_preload:
                loadings = [await self._start_from_template(group)]
            else:
                loadings = [(await self._start_interpreter(group, preload=False))[0]]
            if self._files.spec.warmup:
                warming = loadings[0].warm_up(functools.partial(_send_to_every_rank, group))
                await _all_unless([warming], _mind_other_ranks(group, self._recorder))
            if not self.forks:
                await self._files.after_load()
            group.first_reports = loadings[0].hand_over
        except OSError as error:
            cause = f"A worker process could not be started with {self._files.spec.python}: {error.strerror or error}."
            raise self._not_started(cause, "Check the server's limits on open files, processes and memory.") from None
        except LoadAborted:
            raise
        except Exception as error:  # or the pool would try again at once, for ever, and answer nobody
            log.exception("Starting %s failed.", group.name)
            cause = f"Stoker failed while it started a worker: {error!r}."
            raise self._not_started(cause, "This is a bug in Stoker. Its log has the traceback to report.") from None

    def _not_started(self, cause: str, advice: str, rule: str = "cannot_start_process") -> LoadAborted:
        diagnosis = Diagnosis(Kind.LOAD_ERROR, cause, advice, Outlook.TRANSIENT, rule)
        return LoadAborted(self._recorder.fault(Kind.LOAD_ERROR, Phase.IMPORT, Evidence(), diagnosis))

    async def _check_files(self, group: ProcessGroup) -> None:
        try:
            await self._files.before_load()
        except StokerError as error:
            if self._files.is_packed:
                spec = self._files.spec
                raise LoadAborted(fault_of(error, spec.registration, spec.name, spec.version)) from None
            cause = f"The model's files were removed from the temporary folder, and cannot be restored: {error}"
            advice = "Put the archive back. Set TEMP to a folder that nothing cleans."
            raise self._not_started(cause, advice, "files_removed") from None
        if unmet := self._files.spec.unmet_requirements:
            self._recorder.notice(Notice("requirements", unmet))
        group.directory, group.generation = self._files.spec.directory, self._files.generation

    async def _start_interpreter(self, group: ProcessGroup, preload: bool) -> tuple[Loading, Loaded]:
        """Warm if that is safe, and cold if it is not or if it fails."""
        await self._check_files(group)
        spec, variables = self._files.spec, self._environment(group.gpus)
        gpu_id = None if not group.gpus else 0 if self._tuning.parallel_type else group.gpus[0]
        order = self._order(gpu_id, preload)
        set_up = SetUp((spec.python, BOOT_SCRIPT), frozenset(variables.items()), spec.import_paths, spec.handler_api)
        if not self._tuning.warm_start:
            return await self._start_cold(group, set_up, order)
        warm_failure = None
        while (plan := await self._warm.plan(set_up, order, group.generation)).template and not self._is_failing_cold:
            try:
                loading, loaded = await self._start_warm(group, plan.template, plan.order)
                if await self._learn(loading, group, plan):
                    return loading, loaded
            except OSError:
                break  # the template has just ended
            except LoadAborted as aborted:
                evidence = aborted.fault.evidence
                is_plain = evidence.exceptions and evidence.exceptions[0].type in _NEVER_FROM_FORKING
                if is_plain or evidence.signal == "SIGKILL" or aborted.fault.diagnosis:
                    raise
                warm_failure = evidence.exceptions[0].type if evidence.exceptions else aborted.fault.kind.value
                log.info("%s failed to load from a template (%s), and is tried cold", group.name, warm_failure)
                break
            await _clear(group)
        await _clear(group)
        self._is_failing_cold = bool(plan.template)
        try:
            loading, loaded = await self._start_cold(group, set_up, plan.order)
        except LoadAborted as aborted:
            aborted.attempts += bool(warm_failure)
            raise
        self._is_failing_cold = False
        if warm_failure:
            self._warm.give_up(f"A warm start failed ({warm_failure}) where a cold one worked.")
        elif not plan.template:
            await self._learn(loading, group, plan)
        return loading, loaded

    async def _start_warm(self, group: ProcessGroup, template: LibraryTemplate, order: Load) -> tuple[Loading, Loaded]:
        process = await self._add_process(group)
        loading = self._follow(process, group)
        self._templates.note_fork(template, process)
        await template.template.fork(process)
        group.is_warm, group.inherited = True, int(template.size * _STAYS_SHARED)
        return await self._load(loading, process, order)

    async def _start_cold(self, group: ProcessGroup, set_up: SetUp, order: Load) -> tuple[Loading, Loaded]:
        process = await self._add_process(group)
        spawn(process, list(set_up.command), dict(set_up.variables) | self._marked(), self._services.scratch.path)
        return await self._load(self._follow(process, group), process, order)

    async def _learn(self, loading: Loading, group: ProcessGroup, plan: Plan) -> bool:
        size = usage_of(group.pids[0]).anonymous - group.inherited
        return not loading.imports or await self._warm.learn(loading.imports, plan, size)

    def _environment(self, gpus: list[int]) -> dict[str, str]:
        """A template serves one thread count, so a replacement gets no more threads than its predecessors had."""
        self._cpu_sharers = max(self._cpu_sharers, self._services.expected_processes())
        return worker_environment(self._files.spec.handler, self._tuning, gpus, self._services, self._cpu_sharers)

    def _order(self, gpu_id: int | None, preload: bool) -> Load:
        order = load_order(self._files.spec, self._tuning, self._services, gpu_id, preload)
        return replace(order, mark=self._marked().popitem())

    def _marked(self) -> dict[str, str]:
        self._mark = self._mark or processes.new_mark()
        return {processes.MODEL_VARIABLE: self._mark}

    async def _start_from_template(self, group: ProcessGroup) -> Loading:
        async with self._preloading:
            await self._check_files(group)
            if self._template and not (self.forks and self._template[2] == group.generation):
                self._services.tasks.start(self._template[0].stop())
                self._template = None
            if not self._template:
                loading, loaded = await self._start_interpreter(group, preload=self._may_preload)
                if not loaded.is_template:
                    self._may_preload = False
                    return loading
                await self._files.after_load()
                parent, self._inherited = group.processes.pop(), group.inherited
                self._template = parent, Template(parent), group.generation
            process = await self._add_process(group)
            loading = self._follow(process, group)
            await self._template[1].fork(process)
            group.is_warm, group.inherited = True, self._inherited
        await loading.finish()
        return loading

    async def _start_ranks(self, group: ProcessGroup) -> list[Loading]:
        await self._check_files(group)
        spec, gpus = self._files.spec, group.gpus
        ranks = [await self._add_process(group) for _ in range(rank_count(self._tuning))]
        address = self._services.scratch.path / f"{uuid.uuid4().hex[:8]}.sock"
        agent = Process(functools.partial(self._services.observer.worker_printed, group.name))
        ranks[0].ended.add_done_callback(lambda _: agent.kill())
        loadings: dict[int, Loading] = {}

        async def mind_agent() -> None:
            await asyncio.shield(agent.ended)
            raise LoadAborted(self._recorder.fault(Kind.CRASH, Phase.IMPORT, agent.exit_evidence()))

        async def load(rank: int) -> None:
            order = self._order(rank % len(gpus) if gpus else None, preload=False)
            loadings[rank], _ = await self._load(self._follow(ranks[rank], group), ranks[rank], order)

        with socket.socket(socket.AF_UNIX) as listener:
            try:
                await agent.open()
                listener.bind(str(address))
                listener.listen()
                listener.setblocking(False)
                command = torchrun_command(spec.python, self._tuning, spec.name, address)
                variables = self._environment(gpus) | self._marked()
                spawn(agent, command, variables, self._services.scratch.path, by_number=False)
                await _all_unless([fork_ranks(listener, ranks, agent), *map(load, range(len(ranks)))], mind_agent())
            except BaseException:
                agent.kill()
                raise
            finally:
                address.unlink(missing_ok=True)
        return [loadings[rank] for rank in range(len(ranks))]

    async def _add_process(self, group: ProcessGroup) -> Process:
        process = Process(functools.partial(self._services.observer.worker_printed, group.name))
        group.processes.append(process)
        await process.open()
        return process

    def _follow(self, process: Process, group: ProcessGroup) -> Loading:
        return Loading(process, group, self._files.spec, self._tuning, self._recorder, self._services)

    async def _load(self, loading: Loading, process: Process, order: Load) -> tuple[Loading, Loaded]:
        weights, in_thread = self._services.weights, self._services.tasks.in_thread

        async def release() -> None:
            if process.returncode != 0:
                await asyncio.sleep(_FOR_A_REPLACEMENT)
            weights.release(process)
            in_thread(weights.sweep)

        weights.begin(process)
        process.ended.add_done_callback(lambda _: self._services.tasks.start(release()))
        process.send(frames.order_frame(order))
        loaded = await loading.finish()
        self._files.spec = replace(self._files.spec, schema=loaded.schema)
        if not process.ended.done():
            weights.claim(process, loading.shared.files if loading.shared else ())
        in_thread(weights.sweep)
        self.shared_size = loading.shared.size if loading.shared else 0
        return loading, loaded


NewLauncher = Callable[[OpenModel, Tuning, Recorder, Services, LibraryTemplates], Launcher]


async def _clear(group: ProcessGroup) -> None:
    """Ends an attempt, so that its memory is free before the next."""
    for process in group.processes:
        process.kill()
    await group.wait_until_ended(patience=5)
    group.processes.clear()
    group.is_warm, group.inherited, group.last_words = False, 0, None


def _send_to_every_rank(group: ProcessGroup, call: WireCall) -> None:
    group.batches_sent += 1
    for process in group.processes:
        process.send(*frames.batch_frame(group.batches_sent, [call]))


async def _mind_other_ranks(group: ProcessGroup, recorder: Recorder) -> None:
    """Raises if a rank other than the first dies. The first one's death is noticed by whoever waits for its answer."""
    dead = await group.first_to_end()
    if dead is group.processes[0]:
        await asyncio.Event().wait()
    raise LoadAborted(recorder.fault(Kind.CRASH, Phase.INITIALIZE, group.death_evidence(dead)))


async def _all_unless(work: Sequence[Coroutine[Any, Any, Any]], watchdog: Coroutine[Any, Any, None]) -> None:
    """Ends at the first exception: the other ranks would wait for the failed one for ever."""
    guard, *tasks = [asyncio.create_task(each) for each in (watchdog, *work)]
    try:
        for _, finished in zip(tasks, asyncio.as_completed([guard, *tasks]), strict=False):
            await finished
    finally:
        for task in (guard, *tasks):
            task.cancel()
        await asyncio.gather(guard, *tasks, return_exceptions=True)
