"""Everything that an adapter may ask of the engine."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from stoker.config.settings import Settings
from stoker.domain.call import Call, Reply
from stoker.domain.errors import (
    BadRequest,
    CallFailed,
    Failure,
    NoRoom,
    NotSaved,
    StokerError,
    VersionNotReady,
    WorkersFailed,
)
from stoker.domain.incident import Incident
from stoker.domain.limits import SizeLimits
from stoker.domain.policies import Policies
from stoker.domain.spec import ChosenVersions, ModelSpec, Registration, SavedModel, Tuning
from stoker.domain.status import Health, ModelStatus
from stoker.engine import readiness
from stoker.engine.calls.budget import BodyBudget
from stoker.engine.incidents.capturer import Capturer
from stoker.engine.incidents.recorder import Recorder
from stoker.engine.incidents.store import IncidentStore
from stoker.engine.intake import Intake, OpenModel, presumed_name
from stoker.engine.lookup import Lookup
from stoker.engine.machine import Machine
from stoker.engine.model.model import Model
from stoker.engine.observer import Observer
from stoker.engine.opener import Opener
from stoker.engine.process.launcher import Launcher
from stoker.engine.process.library_templates import LibraryTemplates
from stoker.engine.process.torchrun import rank_count
from stoker.engine.registry import Entry, Registry
from stoker.engine.rollouts.restorer import Restorer
from stoker.engine.rollouts.rollouts import Rollouts
from stoker.engine.running import RunningModels
from stoker.engine.services import Services
from stoker.engine.tasks import Tasks
from stoker.engine.workers.evictor import Evictor
from stoker.engine.workers.governor import Governor
from stoker.engine.workers.gpu_budget import GpuBudget
from stoker.policy.exhaustion import exhausted_resource
from stoker.policy.scaling import workers_to_plan_for
from stoker.policy.stack_dump import parse_threads
from stoker.store.journal import Journal
from stoker.store.models import ModelStore
from stoker.store.scratch import Scratch
from stoker.store.weights import WeightsFolder
from stoker.system.cpus import usable_cpus
from stoker.system.gpus import visible_gpus
from stoker.wire.reports import StackFrame

_USUAL_OPENING_SECONDS = 3.0


async def _save_nothing() -> None:
    """For an engine that keeps no snapshots."""


class Engine:
    """Owns the registry, the governor and the incidents. Create it on a running event loop, and end it with `stop`."""

    def __init__(
        self,
        settings: Settings,
        policies: Policies,
        scratch: Scratch,
        observer: Observer,
        journal: Journal | None,
        machine: Machine | None = None,
    ) -> None:
        self._machine = machine = machine or Machine()
        self.settings = settings
        self._capturer = Capturer(settings, machine.clock) if journal else None
        self.incidents = IncidentStore(journal, observer, machine.clock, self._capturer)
        self.governor = Governor(machine.new_meter(settings.memory_limit), machine.clock)
        self.bodies = BodyBudget(lambda: self.governor.room, machine.clock)
        self._gpu_budget = GpuBudget(machine.read_card, machine.clock)
        self.store = ModelStore(
            settings.model_store,
            scratch,
            allowed_urls=settings.allowed_urls,
            max_unpacked_size=settings.max_unpacked_size,
            default_handler=settings.default_service_handler,
            paths_are_in_store=policies.paths_are_in_store,
        )
        # Awaited before a management call returns. It writes `saved_models` to disk, or raises NotSaved.
        self.save: Callable[[], Awaitable[None]] = _save_nothing
        self.on_failure: Callable[[Incident], None] = lambda incident: None  # a model has failed
        # Set once the models named at start are open, or some are so slow that listings should not wait for them.
        self.started = asyncio.Event()
        self.is_draining = False
        self.limits = SizeLimits(settings.max_request_size, settings.max_response_size)
        self._registry = Registry(self.limits)
        self._tasks = Tasks()
        self._running = RunningModels(self._registry, self.store, observer, lambda: self.save())
        self.services = Services(
            settings,
            policies,
            machine.clock,
            observer,
            self.incidents,
            self.bodies,
            WeightsFolder(scratch.path),
            self._tasks,
            scratch,
            visible_gpus()[: settings.number_of_gpu] if settings.number_of_gpu != 0 else [],
            usable_cpus(),
            itertools.count(settings.initial_worker_port),
            self._expected_processes,
            self._model_failed,
        )
        self._templates = self.governor.templates = LibraryTemplates(self.services, self.governor.has_spare)
        self._evictor = Evictor(self.governor, self._templates, self.services) if settings.load_on_demand else None
        self._intake = Intake(self.store, self.services)
        self._opener = Opener(self._registry, self._intake, self.services, self._serve_opened)
        self._lookup = Lookup(self._registry, self._opener, self.services, lambda: self.is_draining)
        self.rollouts = Rollouts(self._registry, self._lookup.fronts, self.services, lambda: self.save())
        self._tasks.start(self.governor.run())

    def start(
        self, registrations: Sequence[Registration], choices: Mapping[str, ChosenVersions] = {}
    ) -> Awaitable[None]:
        """The models are wanted from this moment. The result is done when each is open, or has failed to open once."""

        async def until_tried() -> None:
            timer = asyncio.get_running_loop().call_later(_USUAL_OPENING_SECONDS, self.started.set)
            restorer.settle()
            while self._registry.opening():
                await self._opener.next_outcome()
                restorer.settle()
            timer.cancel()
            self.started.set()

        self._opener.open_all(registrations)
        restorer = Restorer(choices, self._registry, self._opener, self.rollouts, self._lookup.fronts)
        for entry in self._registry:
            if entry.plan:
                self.rollouts.resume(entry)
        return self._tasks.start(until_tried())

    async def stop(self, patience: float) -> None:
        """Refuses new calls, gives those already accepted `patience` seconds, and ends every worker."""
        self.is_draining = True
        self.rollouts.stop()
        self.store.stop()
        self._opener.announce()
        await self._running.stop_all(patience)
        await self._templates.close()
        await self._tasks.cancel_all()
        if self._capturer:
            await self._capturer.close()

    # Inference

    def predict(self, call: Call) -> asyncio.Future[Reply]:
        """Cancel the future when the client leaves. It fails with CallFailed; an unknown model is raised at once."""
        model = self._lookup.model_for(call.model, call.version)
        return model.submit(call) if model else asyncio.ensure_future(self._lookup.predict_once_open(call))

    def count_refusal(self, name: str | None, version: str | None, problem: str) -> None:
        """For a prediction that an adapter has turned down. `name` is None if the model was not known by then."""
        self._lookup.count_refusal(name, version, problem)

    def health(self) -> Health:
        if self.is_draining:
            return Health.DRAINING
        return readiness.server_health(
            self._registry, self.services.policies.is_multi_tenant, self.settings.load_on_demand
        )

    def is_past_retry_time(self) -> bool:
        """Whether a model has had no worker, and failed every load, for longer than its retry time."""
        return any(model.pool.loads.has_failed_for_too_long and not model.pool.is_serving for model in self._running)

    def model_health(self, name: str, version: str | None = None) -> Health:
        entry = self._lookup.entry_for(name, version)
        if self.is_draining:
            return Health.DRAINING
        return readiness.model_health(entry) if entry else Health.LOADING

    def startup_models(self) -> list[str]:
        """Raises CallFailed while a name is not known."""
        if unnamed := next((entry for entry in self._registry.opening() if not entry.is_named), None):
            raise CallFailed(Failure.STILL_LOADING, unnamed.name)
        return list(dict.fromkeys(entry.name for entry in self._registry if entry.is_required))

    def names_of_hub_model(self, hub_id: str) -> list[str]:
        return [entry.name for entry in self._registry.defaults() if entry.hub_id == hub_id]

    # Management

    async def register(self, registration: Registration, wait: bool) -> ModelStatus:
        """With `wait`, a load that fails raises WorkersFailed. Whatever is raised, nothing stays registered."""
        try:
            return await self._register(registration, wait)
        except (StokerError, OSError) as error:
            # Only this answer makes a platform that shares the server among tenants unload another model.
            if self.services.policies.is_multi_tenant and (resource := exhausted_resource(error)):
                incident = error.incident if isinstance(error, StokerError) else None
                raise NoRoom(presumed_name(registration), resource, incident) from error
            raise

    async def _register(self, registration: Registration, wait: bool) -> ModelStatus:
        files = await self.prepare(registration)
        try:
            may_not_fit = wait and self.services.policies.is_multi_tenant and not self._evictor
            if may_not_fit and self.governor.is_too_full_for(files.spec.size):
                raise NoRoom(files.spec.name)  # trying anyway would risk a kill
            entry, model = self._add(files)
        except StokerError:
            await files.discard()
            raise
        try:
            if wait and ((incident := await model.pool.settled()) or model.is_leaving):
                raise WorkersFailed(entry.name, entry.version, incident)
            await self._confirm(entry)
        except BaseException:
            if self._registry.holds(entry):
                self._registry.refuse(entry)
                with contextlib.suppress(NotSaved):
                    await self._running.close(entry, patience=0)
            raise
        return self._status(entry)

    async def unregister(self, name: str, version: str | None = None) -> None:
        self._refuse_while_draining(name)
        entry = self._registry.find_removable(name, version)
        self._registry.remove(entry)
        self.rollouts.version_left(entry)
        self._opener.announce()
        await self._running.close(entry, self.settings.unregister_model_timeout)

    async def scale(self, name: str, version: str | None, least: int, most: int, wait: bool) -> ModelStatus:
        if most < least:
            raise BadRequest("max_worker cannot be less than min_worker.")
        if least < 0:
            raise BadRequest("min_worker cannot be negative.")
        entry = self._registry.find(name, version)
        self._refuse_while_draining(name)
        if not (model := entry.model):
            raise VersionNotReady(name, entry.version, "scaled", entry.incident)
        self._registry.scale(entry, least, most)
        settled = model.pool.settled() if wait else None
        await self.save()
        if settled and (incident := await settled):
            raise WorkersFailed(name, entry.version, incident)
        return self._status(entry)

    async def set_default(self, name: str, version: str) -> None:
        await self.rollouts.set_default(name, version)

    def saved_models(self) -> Mapping[str, tuple[SavedModel, ...]]:
        return self._registry.saved()

    def reload(self, folder: Path) -> None:
        """Gives fresh workers to the models that are served from this folder."""
        for model in self._registry.models():
            if model.spec.directory == folder:
                model.pool.reload()

    def describe(self, name: str, version: str | None = None) -> ModelStatus:
        return self._status(self._registry.find(name, version))

    def describe_versions(self, name: str) -> list[ModelStatus]:
        return [self._status(entry) for entry in self._registry.versions(name)]

    def describe_all(self) -> list[ModelStatus]:
        """Every version of every model, by name."""
        return [self._status(entry) for entry in self._registry]

    async def stacks(self, name: str, version: str | None = None) -> dict[str, dict[str, list[StackFrame]]]:
        """What each thread of each of a model's processes is doing."""
        model = self._registry.find(name, version).model
        processes = {
            worker.name + (f" rank {rank}" if len(worker.group.processes) > 1 else ""): process
            for worker in (model.pool.workers if model else ())
            for rank, process in enumerate(worker.group.processes)
        }
        dumps = await asyncio.gather(*(process.dump_stacks() for process in processes.values()))
        return dict(zip(processes, map(parse_threads, dumps), strict=True))

    # Trying a model out

    async def prepare(self, registration: Registration) -> OpenModel:
        """Fetches, unpacks and installs, but registers nothing."""
        package = await self._intake.identify(registration)
        try:
            self._registry.check_free(package.name, package.version)  # before an install that may take minutes
        except StokerError:
            await asyncio.to_thread(package.discard)
            raise
        return await self._intake.prepare(registration, package)

    @contextlib.asynccontextmanager
    async def trial(self, files: OpenModel, tuning: Tuning) -> AsyncIterator[Model]:
        """Serves a prepared model within the block, and keeps its files for the next trial. Raises WorkersFailed."""
        entry, model = self._add(files, tuning)
        try:
            if incident := await model.pool.settled():
                raise WorkersFailed(entry.name, entry.version, incident)
            yield model
        finally:
            self._registry.remove(entry)
            await self._running.stop(model, patience=0)

    # Adding and removing

    def _new_model(self, files: OpenModel, tuning: Tuning) -> Model:
        def new_launcher(recorder: Recorder) -> Launcher:
            return self._machine.new_launcher(files, tuning, recorder, self.services, self._templates)

        return Model(files, tuning, self.governor, self._gpu_budget, self._evictor, self.services, new_launcher)

    def _serve_opened(self, entry: Entry, files: OpenModel) -> None:
        model = self._new_model(files, files.tuning)
        self._registry.opened(entry, model)
        self._running.start(model)
        if self.started.is_set():
            self._tasks.start(self._save_late_opening())

    def _add(self, files: OpenModel, tuning: Tuning | None = None) -> tuple[Entry, Model]:
        self._refuse_while_draining(files.spec.name)
        model = self._new_model(files, tuning or files.tuning)
        entry = self._registry.add(model)
        self._running.start(model)
        return entry, model

    async def _confirm(self, entry: Entry) -> None:
        self._registry.confirm(entry)
        if entry.registration.transient:
            return
        try:
            await self.save()
        except NotSaved as error:
            raise NotSaved(error.reason, "The model was not registered.") from None
        self._registry.forget_repaired(entry)

    async def _save_late_opening(self) -> None:
        with contextlib.suppress(NotSaved):  # nobody waits for it, and the failure is logged
            await self.save()

    def _model_failed(self, incident: Incident) -> None:
        optional = ((entry.name, entry.version) for entry in self._registry if self._registry.is_optional(entry))
        if (incident.model, incident.version) not in optional:
            self.on_failure(incident)

    def _refuse_while_draining(self, model: str) -> None:
        if self.is_draining:
            raise CallFailed(Failure.SHUTTING_DOWN, model)

    def _status(self, entry: Entry) -> ModelStatus:
        is_default = self._registry.is_default(entry)
        if entry.model:
            status, rollout = entry.model.status(is_default), self.rollouts.status(entry.name)
            return replace(status, rollout=rollout) if rollout and rollout.version == entry.version else status
        wish = entry.registration
        spec = ModelSpec(entry.name, entry.version, wish.handler or "", "python", Path(), None, {}, wish, "")
        incidents = [entry.incident] if entry.incident else []
        tuning = replace(Tuning(), **wish.pinned)
        return ModelStatus(spec, tuning, entry.state, is_default, False, [], 0, {}, {}, incidents, is_open=False)

    def _expected_processes(self) -> int:
        each = [
            max(model.pool.wanted, workers_to_plan_for(model.tuning)) * max(1, rank_count(model.tuning))
            for model in self._registry.models()
        ]
        return sum(each) + len(self._registry.opening()) * max(each, default=1)
