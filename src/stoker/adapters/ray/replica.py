"""One replica of a model: an engine with a fixed number of workers, inside a Ray actor."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import ray
from ray import serve
from ray.exceptions import RayError

from stoker.adapters.descriptions import Json, describe_models
from stoker.adapters.errors import describe_error
from stoker.adapters.openai import error_event
from stoker.adapters.ray import archive_transfer
from stoker.adapters.ray.internals import keep_replica_on_loopback
from stoker.adapters.ray.plan import Planned
from stoker.adapters.ray.replica_table import REPORT_EVERY, Report
from stoker.config.policies import policies_of
from stoker.config.settings import Settings
from stoker.domain.call import Call, Reply
from stoker.domain.errors import CallFailed, StokerError
from stoker.domain.incident import Incident
from stoker.domain.status import Health, ModelState
from stoker.engine.engine import Engine
from stoker.engine.process.torchrun import rank_count
from stoker.policy.incident_text import headline
from stoker.store.journal import Journal
from stoker.store.scratch import Scratch
from stoker.system import processes
from stoker.telemetry.hub import Telemetry

_REPORT_PATIENCE = 10.0
_BETWEEN_REPORTS = 0.1  # a flood of incidents must not become one of reports


@dataclass(frozen=True)
class ReplyHead:
    """The first thing that a replica says to a call. The pieces of a stream follow it."""

    version: str  # while Ray replaces one version's replicas with another's, the gateway cannot know it
    reply: Reply | None = None
    streams: bool = False
    error: Json | None = None  # already worded for the client, so that no detail leaves the replica by this road


class _Outbox(Journal):
    """Takes the journal's place, since a node's own disk is lost with it."""

    def __init__(self) -> None:
        self.waiting: dict[str, Incident] = {}

    def append(self, incident: Incident) -> None:
        self.waiting[incident.id] = replace(incident)


class _Telemetry(Telemetry):
    on_incident: Callable[[Incident], None]

    def incident_seen(self, incident: Incident) -> None:
        super().incident_seen(incident)
        self.on_incident(incident)


class Replica:
    """Owns one engine with one model, and reports on it to the coordinator."""

    async def __init__(self, planned: Planned, settings: Settings, coordinator: Any) -> None:  # type: ignore[misc]
        """Returns once the model has loaded, since Ray sends requests from then on."""
        self._planned, self._coordinator = planned, coordinator
        context = ray.get_runtime_context()
        self._actor = context.current_actor
        replica = serve.get_replica_context().replica_id.unique_id
        self._blank = Report(
            replica, ray.util.get_node_ip_address(), context.get_node_id(), planned, ModelState.LOADING
        )
        self._unsent: dict[str, Incident] = {}
        self._outbox, self._news = _Outbox(), asyncio.Event()
        self._failure: Incident | None = None
        self._has_stopped = False

        keep_replica_on_loopback()
        _share_threads(planned)
        processes.raise_open_file_limit()
        await asyncio.to_thread(lambda: processes.kill_strays([str(path) for path in Scratch.clear_stale()]))
        self._scratch = Scratch.create()
        self._telemetry = _Telemetry(replace(settings, disable_system_metrics=True))
        self._telemetry.on_incident = self._note
        self._telemetry.start()
        self._engine = Engine(
            replace(settings, load_on_demand=False), policies_of(settings), self._scratch, self._telemetry, self._outbox
        )
        self._engine.on_failure = self._note_failure
        self._reporting = asyncio.create_task(self._keep_reporting())
        try:
            await self._load()
        except BaseException:
            await self.__del__()
            raise

    async def predict(self, call: Call) -> AsyncIterator[ReplyHead | bytes]:
        try:
            reply = await self._engine.predict(call)
        except StokerError as error:
            yield ReplyHead(self._planned.version, error=describe_error(error, self._engine.settings.debug_errors))
            return
        try:
            start = msgspec.structs.replace(reply, rest=None, hold=None)
            yield ReplyHead(self._planned.version, start, streams=bool(reply.rest))
            if reply.rest:
                async for piece in reply.rest:
                    yield piece
        except CallFailed as failed:
            if call.route:
                yield error_event(describe_error(failed, in_detail=False))
            raise RuntimeError(f"The stream was cut short. {failed.cause}") from None
        finally:
            if reply.rest:
                reply.rest.abandon()

    async def check_health(self) -> None:
        """A worker that dies is the engine's to replace. Ray replaces the replica only if the engine has given up."""
        if self._engine.health() is Health.FAILED:
            failure = self._failure
            raise RuntimeError(f"{headline(failure)}: {failure.cause}" if failure else "The model has failed.")

    async def __del__(self) -> None:
        """Ray awaits this, after the replica's requests have ended."""
        if getattr(self, "_reporting", None) is None or self._has_stopped:
            return
        self._has_stopped = True
        self._news.set()
        await self._reporting  # a report that came after the last would put this replica back in the table
        await self._report(is_last=True)
        await self._engine.stop(0)
        await asyncio.to_thread(processes.kill_strays, [str(self._scratch.path)])
        await asyncio.to_thread(self._scratch.close)
        self._telemetry.close()

    async def _load(self) -> None:
        archive = self._scratch.new_folder("archive") / "model.mar"
        await archive_transfer.fetch(self._coordinator, self._planned.archive_id, archive)
        await self._engine.start([replace(self._planned.registration, url=str(archive))])
        archive.unlink()
        while self._engine.health() is Health.LOADING:
            await asyncio.sleep(0.05)
        await self.check_health()
        await self._report()

    def _note(self, incident: Incident) -> None:
        self._unsent[incident.id] = incident
        self._news.set()

    def _note_failure(self, incident: Incident) -> None:
        self._failure = incident

    async def _keep_reporting(self) -> None:
        reaper = processes.OrphanReaper()
        while not self._has_stopped:
            reaper.reap()
            self._news.clear()
            await self._report()
            await asyncio.sleep(_BETWEEN_REPORTS)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._news.wait(), REPORT_EVERY)

    async def _report(self, is_last: bool = False) -> None:
        descriptions = await describe_models(self._engine.describe_all(), in_detail=True)
        states = {Health.READY: ModelState.READY, Health.FAILED: ModelState.FAILED}
        # While the archive is being fetched, the engine wants nothing yet and so calls itself ready.
        health = self._engine.health() if descriptions else Health.LOADING
        incidents, self._unsent = self._unsent, {}
        for_journal, self._outbox.waiting = self._outbox.waiting, {}
        report = replace(
            self._blank,
            state=states.get(health, ModelState.LOADING),
            description={**descriptions[0], "incidents": []} if descriptions else None,
            failure=self._failure,
            incidents=list(incidents.values()),
            for_journal=list(for_journal.values()),
            is_last=is_last,
        )
        try:
            await asyncio.wait_for(self._coordinator.hear.remote(report, self._actor), _REPORT_PATIENCE)
        except (RayError, asyncio.TimeoutError):  # the next report takes them along
            self._unsent, self._outbox.waiting = incidents | self._unsent, for_journal | self._outbox.waiting


def _share_threads(planned: Planned) -> None:
    """Ray sets OMP_NUM_THREADS to all of the replica's CPUs, and each of its workers would take that many."""
    cpus, count = max(1, int(planned.cpus)), planned.tuning.min_workers * max(1, rank_count(planned.tuning))
    if os.environ.get("OMP_NUM_THREADS", str(cpus)) == str(cpus):
        os.environ["OMP_NUM_THREADS"] = str(max(1, cpus // count))
