"""From a registration to a model that is ready for its workers: fetch, unpack, tune, install."""

import asyncio
import contextlib
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.config.tuning import resolve_tuning
from stoker.domain.errors import BadArchive, DownloadFailed, InstallFailed, StokerError
from stoker.domain.incident import Evidence, Fault, Kind, Phase
from stoker.domain.spec import ModelSpec, Registration, Tuning
from stoker.domain.tasks import CannotServe, task_with
from stoker.engine.services import Services
from stoker.store.environment import Environment, prepare_environment
from stoker.store.hub import is_on_hub
from stoker.store.models import ModelStore, Package
from stoker.store.pretrained import require
from stoker.store.scratch import remove_tree
from stoker.store.stamps import every_stamp_in, stamps_in, stamps_of
from stoker.store.targets import without_suffix
from stoker.store.urls import shown
from stoker.store.warmup import read_samples

log = logging.getLogger(__name__)

_LONGEST_NAME = 255
_CODE_AND_WEIGHTS = (
    *(".py", ".so", ".pt", ".pth", ".pt2", ".bin", ".safetensors", ".onnx", ".ckpt"),
    *(".pkl", ".pickle", ".joblib", ".npy", ".npz", ".h5", ".keras", ".pb", ".gguf", ".params"),
)


def presumed_name(registration: Registration) -> str:
    """For a model whose manifest has not been read."""
    if registration.name:
        return shown(registration.name)[:_LONGEST_NAME]  # it may be what was refused
    location = registration.url.partition("@")[0] if is_on_hub(registration.url) else registration.url
    return without_suffix(os.path.basename(shown(location).partition("?")[0].rstrip("/")))[:_LONGEST_NAME]


class OpenModel:
    """Owns a model's files and installed packages, and notices when they change or vanish under its workers.

    `generation` rises with each change. Workers of different generations may not run the same code.
    """

    def __init__(
        self, package: Package, spec: ModelSpec, tuning: Tuning, installed: Path | None, intake: "Intake"
    ) -> None:
        """Blocking. `installed` is the folder of the model's own packages, if it has one."""
        self.spec, self.tuning, self._installed = spec, tuning, installed
        self.generation = 0
        self.cleanup = contextlib.ExitStack()  # closing it removes the files, and blocks
        self.cleanup.callback(package.discard)
        self.is_packed = False  # its files have been removed, or were never unpacked in full, until the next load
        self._archive = package.archive
        self._restored = self.cleanup.enter_context(contextlib.ExitStack())
        self._outline = self._outline_now()
        self._intake = intake
        self._checking = asyncio.Lock()
        self._changed_by_loads: Counter[str] = Counter()
        self._look_afresh()

    @property
    def is_from_archive(self) -> bool:
        return self._archive is not None

    async def before_load(self) -> None:
        """Unpacks and installs the model again if its files were removed. Raises StokerError if that fails."""
        async with self._checking:
            await asyncio.to_thread(self._intake.repair_folders)
            if self.is_packed and self._archive:
                await _to_its_end(self._unpack)
            self.is_packed = False
            changed = await asyncio.to_thread(self._changed)
            if removed := next(filter(self._intake.owns, changed), None):
                log.warning("%s: %s was removed. The model is opened again.", self.spec, removed)
                await _to_its_end(self._restore)
            if changed:
                self.note_change()
                await asyncio.to_thread(self._look_afresh)

    async def after_load(self) -> None:
        async with self._checking:
            changed = await asyncio.to_thread(self._changed)
            self._changed_by_loads.update(changed)
            # A handler may remove or rewrite files of its own each time it loads. That is no new version of it.
            own = [path for path in changed if self._intake.owns(path) or self._changed_by_loads[path] > 1]
            for path in own:
                del self._stamps[path]
            if len(changed) > len(own):
                self.note_change()
                await asyncio.to_thread(self._look_afresh)

    async def pack(self, unless: Callable[[], bool]) -> None:
        """Removes what was unpacked and installed. The archive stays, and `before_load` opens it again."""
        async with self._checking:
            if not (self.is_packed or unless()):
                self.is_packed = True
                if self._archive:
                    await _to_its_end(self._restored.close)

    def note_change(self) -> None:
        self.generation += 1

    async def discard(self) -> None:
        async with self._checking:
            await asyncio.to_thread(self.cleanup.close)

    def _look_afresh(self) -> None:
        folder = self.spec.directory
        stamps = every_stamp_in(folder) if self._intake.owns(str(folder)) else stamps_in(folder, _CODE_AND_WEIGHTS)
        if self._installed:
            stamps |= every_stamp_in(self._installed)
        self._stamps = {path: stamp for path, stamp in stamps.items() if self._changed_by_loads[path] < 2}

    def _changed(self) -> list[str]:
        now = stamps_of(self._stamps)
        changed = (path for path, stamp in self._stamps.items() if now.get(path) != stamp)
        # Only a cleaner has any business in the temporary folder, and it only removes.
        return [path for path in changed if path not in now or not self._intake.owns(path)]

    def _outline_now(self) -> object:
        """It differs, as a rule, if the archive has been packed anew."""
        folder = self.spec.directory
        sources = stamps_in(folder, (".py",)) if self._archive else {}
        return self.spec.manifest, {os.path.relpath(path, folder): size for path, (_, size) in sources.items()}

    def _unpack(self) -> None:
        # From the file that is here, so that a download is neither fetched nor hashed again.
        is_here = self._archive and self._archive.exists()
        self._restore(**{"url": str(self._archive), "from_command_line": True, "origin": None} if is_here else {})
        self.is_packed = False
        before, self._outline = self._outline, self._outline_now()
        self.generation += before != self._outline
        self._changed_by_loads.clear()
        self._look_afresh()

    def _restore(self, **instead: Any) -> None:
        spec = self.spec
        fresh = self._intake.open_again(replace(spec.registration, name=spec.name, version=spec.version, **instead))
        self._restored.push(fresh.cleanup)
        self.spec, self._installed = replace(fresh.spec, registration=spec.registration), fresh._installed


async def _to_its_end(work: Callable[[], None]) -> None:
    """Runs it in a thread. A caller that is cancelled still waits, so that its lock is held while the files change."""
    running = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        await asyncio.shield(running)
    finally:
        if not running.done():
            await asyncio.gather(running, return_exceptions=True)


class Intake:
    """Opens models. A failure that is not the caller's mistake leaves it with an incident."""

    def __init__(self, store: ModelStore, services: Services) -> None:
        self._store, self._services = store, services
        self.models_at_startup = 1
        self._stays_packed = services.settings.load_on_demand

    async def identify(self, registration: Registration) -> Package:
        """Fetches and unpacks, which gives the name and version. Pass the result to `prepare`, or discard it."""
        with self._recording(registration, presumed_name(registration), registration.version or ""):
            return await asyncio.to_thread(self._identify, registration, self._stays_packed)

    async def prepare(self, registration: Registration, package: Package) -> OpenModel:
        """Tunes and installs, which may take minutes. If that fails, the package is discarded."""
        with self._recording(registration, package.name, package.version):
            return await asyncio.to_thread(
                self._prepare, registration, package, self._stays_packed and bool(package.archive)
            )

    def open_again(self, registration: Registration) -> OpenModel:
        """Blocking."""
        return self._prepare(registration, self._identify(registration, hollow=False), is_hollow=False, is_quiet=True)

    def owns(self, path: str) -> bool:
        return Path(path).is_relative_to(self._services.scratch.path)

    def repair_folders(self) -> None:
        """Blocking."""
        self._services.scratch.repair()
        self._services.weights.repair()

    def _identify(self, registration: Registration, hollow: bool) -> Package:
        package = self._store.open(registration, hollow, remote_code=self._services.settings.trust_remote_code)
        if registration.version not in (None, package.version):
            package.discard()
            raise BadArchive(
                f"{shown(registration.url)} no longer holds version {registration.version} of {package.name}.",
                f"{shown(registration.url)} was registered as version {registration.version} of {package.name}, and "
                f"now holds version {package.version}. Put the archive back, or unregister version "
                f"{registration.version} and register this one.",
            )
        return package

    def _prepare(
        self, registration: Registration, package: Package, is_hollow: bool, is_quiet: bool = False
    ) -> OpenModel:
        services, settings = self._services, self._services.settings
        name, version, directory = package.name, package.version, package.directory
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(package.discard)
            gpus, share = len(services.gpus), services.cpus // max(1, self.models_at_startup)
            tuning, warnings = resolve_tuning(
                *(settings, registration, name, version, package.handler, package.model_yaml),
                natural_workers=gpus or services.cpus,
                gpus=gpus,
                cpu_share=share,
                directory=directory,
            )
            for warning in () if is_quiet else warnings:
                log.warning("%s %s: %s", name, version, warning)
            warmup = () if is_hollow else read_samples(directory, tuning.warmup, tuning.max_request_size)
            installs = settings.install_py_dep_per_model
            if is_hollow:
                environment = Environment(sys.executable)
            else:
                environment = prepare_environment(package, tuning, services.scratch, install=installs)
            on_failure.callback(environment.discard)
            model_yaml = package.model_yaml
            if task := task_with(package.handler):
                if environment.python == sys.executable and not environment.import_paths and not is_hollow:
                    require(task.libraries, name)
                if not is_quiet:
                    log.info("%s %s is served by Stoker's own handler for %s", name, version, task.name)
                # Only the operator can allow remote code, so whatever the model's own YAML says of it is replaced.
                model_yaml = {"truncate": settings.truncate_texts, **model_yaml}
                model_yaml["trustRemoteCode"] = settings.trust_remote_code
            spec = ModelSpec(
                name,
                version,
                package.handler,
                package.runtime,
                directory,
                package.manifest,
                model_yaml,
                replace(registration, origin=package.origin),
                environment.python,
                sum(size for _, size in stamps_in(directory).values()),
                environment.import_paths,
                {**package.facts, "install_py_dep_per_model": str(installs).lower()},
                services.policies.handler_api,
                warmup,
                environment.unmet,
            )
            opened = OpenModel(package, spec, tuning, environment.folder, self)
            opened.cleanup.callback(environment.discard)
            opened.is_packed = self._stays_packed
            if is_hollow:
                remove_tree(directory)
            on_failure.pop_all()
            return opened

    @contextlib.contextmanager
    def _recording(self, registration: Registration, name: str, version: str) -> Iterator[None]:
        try:
            yield
        except StokerError as error:
            # A wrong name in an API call is answered, and that is all. At start-up nobody else would hear of it.
            if registration.at_startup or isinstance(error, BadArchive | DownloadFailed | InstallFailed):
                error.incident = self._services.incidents.record(fault_of(error, registration, name, version))
            raise


def fault_of(error: StokerError, registration: Registration, name: str, version: str) -> Fault:
    facts = {"url": shown(registration.url), "error": error.cause or error.message}
    if isinstance(error, CannotServe):
        facts |= {"error": error.message, "fix": error.cause}
    if isinstance(error, InstallFailed):
        return Fault(Kind.INSTALL_FAILED, name, version, Phase.INSTALL, Evidence(output=error.output, facts=facts))
    return Fault(Kind.BAD_ARCHIVE, name, version, Phase.UNPACK, Evidence(facts=facts))
