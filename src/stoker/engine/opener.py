"""Opens the models that are named at start, and keeps trying those that fail."""

import asyncio
import itertools
from collections.abc import Callable, Sequence

from stoker.domain.errors import AlreadyRegistered, ArchiveNotFound, StokerError
from stoker.domain.incident import Outlook
from stoker.domain.spec import Registration
from stoker.engine.intake import Intake, OpenModel, fault_of
from stoker.engine.registry import Entry, Registry
from stoker.engine.services import Services
from stoker.policy import retry
from stoker.store.models import Package
from stoker.store.urls import is_url

_DOWNLOADS_AT_ONCE = 8
_INSTALLS_AT_ONCE = 4
_LOOK_FOR_MISSING_EVERY = 10.0  # seconds; looking costs next to nothing, unlike unpacking a damaged archive


class Opener:
    """Owns a task for each wanted model that is not open yet."""

    def __init__(
        self, registry: Registry, intake: Intake, services: Services, serve: Callable[[Entry, OpenModel], None]
    ) -> None:
        self._registry, self._intake, self._services, self._serve = registry, intake, services, serve
        # Local archives are read in order, so that of two with one name and version the first is always served.
        self._unpacking = asyncio.Lock()
        self._downloading = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        self._installing = asyncio.Semaphore(_INSTALLS_AT_ONCE)
        self._progress = asyncio.Event()

    def open_all(self, registrations: Sequence[Registration]) -> None:
        self._intake.models_at_startup = len(registrations)
        self.open_more(registrations)

    def open_more(self, registrations: Sequence[Registration]) -> None:
        for entry in [self._registry.want(registration) for registration in registrations]:
            self._services.tasks.start(self._keep_trying(entry))

    async def next_outcome(self) -> None:
        """Returns when any model has been identified or opened, has failed to be, or is no longer wanted."""
        await self._progress.wait()

    def announce(self) -> None:
        progress, self._progress = self._progress, asyncio.Event()
        progress.set()

    async def _keep_trying(self, entry: Entry) -> None:
        """The archive may be on a volume that is mounted late, or on a server that is not up yet."""
        failures: list[retry.LoadFailure] = []
        for attempt in itertools.count():
            try:
                if self._registry.holds(entry):
                    await self._open(entry)
            except StokerError as error:
                if self._services.scratch.stopping.is_set():
                    return
                self._failed(entry, error)
                now, fingerprint = self._services.clock(), entry.incident.fingerprint if entry.incident else ""
                failures = [*failures[-2:], retry.LoadFailure(now, fingerprint, Outlook.UNKNOWN)]
                pause = retry.next_load_at(failures, retry.FAILED_MODEL_DELAY) - now
                if isinstance(error, ArchiveNotFound):
                    pause = min(2.0 ** min(attempt, 10), _LOOK_FOR_MISSING_EVERY)
            else:
                pause = 1.0  # a repair has taken its place, and may yet be refused
            finally:
                self.announce()
            if entry.model or not self._registry.is_wanted(entry):
                return
            await asyncio.sleep(pause)

    async def _open(self, entry: Entry) -> None:
        registration = entry.registration
        async with self._downloading if is_url(registration.url) else self._unpacking:
            package = await self._intake.identify(registration)
            if not await self._take_name(entry, package):
                return
        self.announce()
        async with self._installing:
            files = await self._intake.prepare(registration, package)
        if self._registry.holds(entry) and not self._services.scratch.stopping.is_set():
            package.adopt()
            self._serve(entry, files)
        elif not self._services.scratch.stopping.is_set():
            await files.discard()

    async def _take_name(self, entry: Entry, package: Package) -> bool:
        is_taken = False
        try:
            if self._registry.holds(entry):
                self._registry.identify(entry, package.name, package.version)
                is_taken = True
        except AlreadyRegistered as error:
            fault = fault_of(error, entry.registration, package.name, package.version)
            error.incident = self._services.incidents.record(fault)
            holder = self._registry.find(package.name, package.version)
            if holder.order > entry.order and holder.registration.at_startup:
                raise  # one that was named later opened sooner, and has perhaps answered already
            self._registry.remove(entry)  # as in TorchServe, a second copy is passed over
        finally:
            if not is_taken:
                await asyncio.to_thread(package.discard)
        return is_taken

    def _failed(self, entry: Entry, error: StokerError) -> None:
        assert error.incident  # the intake records every failure of a model that is named at start
        is_news = not entry.incident
        self._registry.not_opened(entry, error.incident)
        if is_news and self._registry.holds(entry):
            self._services.model_failed(error.incident)
