"""A server from its first bind to its last log line."""

import asyncio
import contextlib
import logging
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import uvloop

from stoker import __version__
from stoker.adapters.http.app import App
from stoker.adapters.http.server.listener import Listener, bind, listen
from stoker.adapters.tls import server_context
from stoker.adapters.tokens import Keys
from stoker.config.addresses import Address
from stoker.config.notices import about_unused_tuning
from stoker.config.policies import policies_of
from stoker.config.settings import Profile, Settings
from stoker.config.startup import startup_registrations
from stoker.domain.errors import ConfigError
from stoker.domain.incident import Incident
from stoker.domain.spec import ChosenVersions, Registration
from stoker.engine.engine import Engine
from stoker.engine.tasks import Tasks
from stoker.policy.incident_text import headline
from stoker.policy.last_sample import incident_of
from stoker.server.apps import RouteMaker, roles_by_address
from stoker.server.grpc_ports import ClosePort, check_grpc, open_grpc
from stoker.server.reload import reload_on_change
from stoker.server.snapshots import Snapshots
from stoker.server.welcome import about_defaults, welcome
from stoker.store.chosen_versions import ChosenVersionsFile
from stoker.store.journal import Journal
from stoker.store.memory_log import MemoryLog, abandoned_samples
from stoker.store.scratch import Scratch
from stoker.store.server_record import announced
from stoker.store.snapshots import SnapshotWriter
from stoker.system import peers, processes
from stoker.system.descriptors import DescriptorWatch
from stoker.system.heap import trim_heap, tune_heap
from stoker.system.old_servers import find_old_server
from stoker.telemetry.hub import Telemetry

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LAST_REPLIES_SECONDS = 2.0
_THREADS = 64  # a download or an install holds one for minutes, and must not starve the rest
_TERMINATION_LOG_BYTES = 4096  # of a longer file, Kubernetes would keep the end and lose the headline


def run(
    settings: Settings,
    *,
    registrations: Sequence[Registration] | None = None,
    on_listening: Callable[[], None] | None = None,
    reload: bool = False,
) -> int:
    """Serves until SIGTERM or SIGINT, and gives the exit status. Raises ConfigError if it cannot start.

    `registrations` replace the models that the settings name.
    """
    processes.raise_open_file_limit()
    peers.prepare()
    with contextlib.ExitStack() as stack:
        telemetry = Telemetry(settings)
        named = {address: f"{roles[0]}_address" for address, roles in roles_by_address(settings).items()}
        sockets = {address: stack.enter_context(bind(address, setting)) for address, setting in named.items()}
        if settings.enable_grpc:
            check_grpc(settings)
        telemetry.start()
        stack.callback(telemetry.close)
        if old := find_old_server():
            log.warning("%s", old.message)
        for level, text in settings.messages:
            log.log(level, "%s", text)
        models = startup_registrations(settings) if registrations is None else registrations
        choices = ChosenVersionsFile(settings.journal_dir).read() if settings.profile is Profile.STOKER else {}
        early_signals: list[int] = []  # kept for the loop, as from here on there are files to clear away
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda number, _: early_signals.append(number))
        scratch = Scratch.create()
        stack.callback(scratch.close)
        stack.callback(processes.kill_strays, [str(scratch.path)])
        keys = None if settings.disable_token_authorization else Keys.create(settings, Path.cwd())
        if keys:
            stack.callback(keys.close)
        for address, setting in named.items():  # only now, as scripts wait for the port and then read the key file
            listen(sockets[address], address, setting)
        journal = Journal(settings.journal_dir)
        stack.callback(journal.close)
        earlier_deaths = abandoned_samples(settings.journal_dir, remove=True)
        memory_log = MemoryLog(settings.journal_dir)
        stack.callback(memory_log.close)

        async def serve() -> int:
            engine = Engine(settings, policies_of(settings), scratch, telemetry, journal)
            engine.governor.on_sample = memory_log.offer
            for id, sample in earlier_deaths.items():
                engine.incidents.adopt(incident_of(sample, id))
            server = _Server(engine, telemetry, keys, scratch, reload)
            server.heed_signals(early_signals)
            return await server.serve(sockets, models, choices, on_listening)

        return uvloop.run(serve())


class _Server:
    """Owns the listeners and the background work around one engine, and the order in which they start and stop."""

    def __init__(self, engine: Engine, telemetry: Telemetry, keys: Keys | None, scratch: Scratch, reload: bool) -> None:
        self._engine, self._telemetry, self._keys, self._scratch = engine, telemetry, keys, scratch
        self._settings = engine.settings
        self._reloads = reload
        self._tasks = Tasks()
        self._stopping = asyncio.Event()
        self._last_words: str | None = None
        self._hurrying = asyncio.Event()
        self._has_listened = False
        self._drain_ends_at = 0.0
        self._snapshots = None
        if self._settings.snapshots:
            self._snapshots = Snapshots(SnapshotWriter(self._settings), engine.saved_models)
        elif self._settings.profile is Profile.STOKER:
            self._snapshots = Snapshots(ChosenVersionsFile(self._settings.journal_dir), engine.saved_models)
        if self._snapshots:
            engine.save = self._snapshots.save

    def heed_signals(self, early: list[int]) -> None:
        for number in _STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._signalled, number)
        if early:
            self._signalled(early[0])

    async def serve(
        self,
        sockets: dict[Address, socket.socket],
        models: Sequence[Registration],
        choices: Mapping[str, ChosenVersions],
        on_listening: Callable[[], None] | None,
    ) -> int:
        loop, engine = asyncio.get_running_loop(), self._engine
        loop.set_default_executor(ThreadPoolExecutor(_THREADS, "stoker"))
        if self._settings.exit_on_failure:
            engine.on_failure = self._give_up
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._tasks.cancel_all)
            ports = await stack.enter_async_context(contextlib.AsyncExitStack())  # they close after the drain
            closers: list[ClosePort] = []
            ports.push_async_callback(self._close_ports, closers)
            listeners = self._listeners(sockets)
            ports.enter_context(announced(self._settings.journal_dir, self._control_path))
            stack.push_async_callback(self._drain)
            began_ns = time.time_ns()
            registering = self._tasks.start(self._announce_models(engine.start(models, choices), bool(models)))
            if self._settings.enable_grpc:
                await open_grpc(engine, self._telemetry, self._keys, closers.append)
            for listener in listeners:  # last, so that no probe passes while a gRPC port is closed
                await listener.start()
                closers.append(listener.stop)
            self._has_listened = True
            if on_listening:
                on_listening()
            registering.add_done_callback(self._announce)
            if self._reloads:
                self._tasks.start(reload_on_change(engine, self._scratch.path, began_ns))
            tune_heap()
            self._tasks.start(self._keep_house(closers.append))
            await self._stopping.wait()
        if self._last_words:
            _leave_last_words(self._settings.termination_log, self._last_words)
            log.error("%s", self._last_words)
        else:
            log.info("Model server stopped.")
        return 1 if self._last_words else 0

    def _listeners(self, sockets: dict[Address, socket.socket]) -> list[Listener]:
        engine, telemetry, listeners = self._engine, self._telemetry, []
        maker, settings = RouteMaker(engine, telemetry), self._settings
        tls = server_context(self._settings) if any(address.scheme == "https" for address in sockets) else None
        heads = engine.bodies.sibling()  # so that large bodies cannot crowd out small requests
        for address, roles in roles_by_address(self._settings).items():
            routes = maker.routes(roles, self._keys, is_public="inference" in roles)
            app = App(routes, engine, self._keys, telemetry.request_served)
            context = tls if address.scheme == "https" else None
            listeners.append(Listener(sockets[address], app, settings, heads.for_request, context))
            log.info("%s API bind to: %s", " and ".join(roles).capitalize(), address)
        self._control = App(
            maker.routes(["inference", "management"], None, is_public=False), engine, None, lambda *_: None
        )
        return [*listeners, self._control_listener()]

    @property
    def _control_path(self) -> Path:
        return self._scratch.path / "control.sock"

    def _control_listener(self) -> Listener:
        """For the commands of the server's own user. It needs no key, as nobody else can enter the folder."""
        bound = bind(Address("unix", path=str(self._control_path)), "below TEMP")
        bound.listen()
        return Listener(bound, self._control, self._settings, self._engine.bodies.sibling().for_request)

    async def _announce_models(self, opening: Awaitable[None], any_named: bool) -> None:
        engine, is_stoker = self._engine, self._settings.profile is Profile.STOKER
        if is_stoker:
            self._tasks.start(welcome(engine, self._telemetry, self._keys))
        await opening
        for line in about_defaults(engine.describe_all()):
            log.info("%s", line)
        for warning in about_unused_tuning(self._settings, {model.spec.name for model in engine.describe_all()}):
            log.warning("%s", warning)
        is_empty = not any(model.is_open for model in engine.describe_all())
        if is_stoker and any_named and is_empty and not self._settings.enable_model_api:
            causes = [
                f"{headline(incident)}: {incident.cause}" for incident in engine.incidents.recent() if incident.model
            ]
            self._last_words = self._last_words or "\n".join(["There is no model to serve.", *causes[:3]])
            self._stopping.set()
        elif self._snapshots and not self._stopping.is_set():
            await self._snapshots.mark("startup")

    def _announce(self, _: object) -> None:
        """Scripts wait for this line."""
        if not self._stopping.is_set():
            log.info("Model server started. This is Stoker %s.", __version__)

    async def _keep_house(self, close_later: Callable[[ClosePort], None]) -> None:
        reaper, descriptors = processes.OrphanReaper(), DescriptorWatch()
        await asyncio.to_thread(lambda: processes.kill_strays([str(path) for path in Scratch.clear_stale()]))
        while True:
            await asyncio.sleep(1)
            descriptors.check()
            reaper.reap()
            trim_heap()
            # A cleaner of temporary folders has been here. If the name is now another's, the next load says so.
            with contextlib.suppress(OSError, ConfigError):
                if not self._control_path.exists():
                    self._scratch.repair()
                    await (listener := self._control_listener()).start()
                    close_later(listener.stop)

    async def _drain(self) -> None:
        self._drain_ends_at = time.monotonic() + self._settings.drain_timeout
        await self._engine.stop(self._settings.drain_timeout)
        if self._snapshots and self._has_listened:  # a start that failed must not replace what a restart restores
            await self._snapshots.mark("shutdown")

    async def _close_ports(self, closers: Sequence[ClosePort]) -> None:
        """Replies that clients are still reading get what is left of drain_timeout."""
        patience = max(self._drain_ends_at - time.monotonic(), _LAST_REPLIES_SECONDS)
        closing = asyncio.gather(*(close(patience) for close in closers))
        hurrying = self._tasks.start(self._hurrying.wait())
        endings: list[asyncio.Future[Any]] = [closing, hurrying]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(closing, _LAST_REPLIES_SECONDS)

    def _signalled(self, number: int) -> None:
        if not self._stopping.is_set():
            log.info("%s: finishing the requests in flight, then stopping", signal.Signals(number).name)
            self._stopping.set()
        elif number == signal.SIGINT:  # a second Ctrl-C; supervisors repeat SIGTERM without meaning this
            self._hurrying.set()
            self._tasks.start(self._engine.stop(0))

    def _give_up(self, incident: Incident) -> None:
        if not self._stopping.is_set():
            lines = ["Stopping, because exit_on_failure is set.", headline(incident), incident.cause, incident.advice]
            self._last_words = "\n".join(filter(None, lines))
            self._stopping.set()


def _leave_last_words(path: Path | None, words: str) -> None:
    if path is None:
        return
    fitting = words.encode(errors="replace")[:_TERMINATION_LOG_BYTES].decode(errors="ignore")
    try:
        path.write_text(fitting, encoding="utf-8")  # in place: it is a mount, which a rename cannot replace
    except OSError as error:
        log.warning("Cannot write termination_log %s: %s.", path, error.strerror)
