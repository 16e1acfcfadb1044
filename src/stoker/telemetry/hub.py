"""Logs and metrics, as the rest of the server sees them.

The hooks run on the event loop for every request, so they only bump numbers and queue a tuple.
"""

import logging
import socket
from bisect import bisect_left
from collections.abc import Collection, Sequence
from time import time
from typing import TYPE_CHECKING

from stoker.config.settings import Profile, Settings
from stoker.domain import secrets
from stoker.domain.incident import Incident
from stoker.domain.status import Health, ModelStatus
from stoker.engine.observer import Observer
from stoker.policy.memory import Room
from stoker.telemetry import events, scrub
from stoker.telemetry.bridge import LoggingBridge
from stoker.telemetry.catalogue import LEGACY_PAGE, catalogue_of
from stoker.telemetry.console import Console
from stoker.telemetry.events import BATCH, CALL, REQUEST
from stoker.telemetry.handler_series import HandlerSeries
from stoker.telemetry.history import History
from stoker.telemetry.host import HostSampler, Reading
from stoker.telemetry.routing import log_config_of, plan_routes
from stoker.telemetry.sampler import Sampler
from stoker.telemetry.tally import BATCH_SIZES, Tally, remember
from stoker.telemetry.tracing import start_tracing
from stoker.telemetry.writer import ROOM_FOR_HANDLERS, ROOM_FOR_MESSAGES, Writer
from stoker.wire.orders import MetricSample

if TYPE_CHECKING:
    from stoker.telemetry.spans import CallTracer

CLOSE_SECONDS = 4
_LAST_SPANS_SECONDS = 3
_MOST_UNSETTLED = 256
_DASHBOARDS_POLL = b"/ui/state?"  # every two seconds, which would bury the rest of the log

log = logging.getLogger("stoker")


class Telemetry(Observer):
    """Owns the logs, metrics and traces, and turns the engine's events into them."""

    def __init__(self, settings: Settings, console_fd: int = 1) -> None:
        secrets.protect(settings.supplied_tokens)  # a replica on Ray checks no keys, and so learns of them only here
        self._hostname = socket.gethostname()
        self._prometheus = settings.metrics_mode == "prometheus"
        self._counts_versions = settings.metrics_mode != "log"
        self._catalogue = catalogue_of(settings)
        self.declared_metrics = self._catalogue.declared
        self._tally = Tally()
        self.history = History(self._tally)
        self.history_sampler = Sampler(self.history)
        self._tracer: CallTracer | None = None
        self.trace_header_names: Collection[str] = ()
        self._handlers = HandlerSeries(self._catalogue, {*self._catalogue.server, "PredictionTime"})

        self._log_config = log_config_of(settings)
        self._console = Console(console_fd)
        log_metrics = not self._prometheus
        routes = plan_routes(settings, self._log_config, self._catalogue, self._console, self._hostname, log_metrics)
        self._writer = Writer(routes)
        self._put = self._writer.put

        topics = {topic for route in routes for topic in route.topics}
        topics |= {topic for topic, brief in events.BRIEF.items() if brief in topics}
        self._logs_server_metrics = log_metrics and events.SERVER_METRICS in topics
        self._logs_model_metrics = log_metrics and events.MODEL_METRICS in topics
        self._logs_requests = events.ACCESS in topics or self._logs_server_metrics
        self._logs_calls = self._logs_server_metrics and settings.profile is not Profile.MMS
        self._logs_batches = self._logs_calls or (self._logs_model_metrics and settings.profile is not Profile.STOKER)
        self._bridge = LoggingBridge(self._writer, logging.DEBUG if events.DEBUG in topics else logging.INFO)
        self._sampler = None
        if not settings.disable_system_metrics and (self._prometheus or self._logs_server_metrics):
            self._sampler = HostSampler(settings.metric_time_interval, settings.system_metrics_cmd, self._host_measured)

    def start(self) -> None:
        self._writer.start()
        self._bridge.attach()
        for warning in self._log_config.warnings:
            log.warning("%s", warning)
        if self._sampler:
            self._sampler.start()
        self._tracer = start_tracing()
        if self._tracer:
            self.trace, self.trace_header_names = self._tracer.begin, self._tracer.header_names

    def close(self) -> None:
        """Writes what waits, unless a blocked stdout or disk would make that take more than a few seconds."""
        if self._sampler:
            self._sampler.stop()
        if self._tracer:
            self._tracer.close(_LAST_SPANS_SECONDS)
        self._bridge.detach()
        self._writer.close(CLOSE_SECONDS)

    def say(self, text: str) -> None:
        """Prints plain text on the console, in order with the log."""
        self._put((events.SAID, time(), text), len(text) + 256, ROOM_FOR_MESSAGES)

    def set_status_line(self, text: str | None) -> None:
        """Keeps one transient line at the bottom of a terminal. Does nothing elsewhere."""
        self._console.set_status(scrub.one_line(text or ""))

    def request_served(
        self,
        client: tuple[str, int] | None,
        method: str,
        target: bytes,
        http_version: str,
        status: int,
        seconds: float,
        served_by: str = "",
    ) -> None:
        self._tally.statuses[status // 100 if status < 600 else 5] += 1
        if self._logs_requests and not (method == "GET" and status == 200 and target.startswith(_DASHBOARDS_POLL)):
            event = (REQUEST, time(), client, method, target, http_version, status, seconds, served_by)
            self._put(event, len(target) + 256)

    def rpc_served(self, peer: str, method: str, status: int, seconds: float, served_by: str = "") -> None:
        """`status` is gRPC's numeric code. As in TorchServe, it does not count in Requests2XX and its like."""
        self._tally.grpc_codes[status] += 1
        if self._logs_requests:
            self._put((events.RPC, time(), peer, method, status, seconds, served_by), len(method) + 256)

    def call_ended(
        self, model: str, version: str | None, queue_seconds: float, total_seconds: float, served_by: str, problem: str
    ) -> None:
        tally = self._tally
        tally.ended[model, version, served_by, problem] += queue_seconds, total_seconds
        tally.last_wait = queue_seconds
        tally.unsettled += 1
        if tally.unsettled > _MOST_UNSETTLED:
            tally.settle()
        if self._logs_calls:
            self._put((CALL, time(), model, version, queue_seconds, total_seconds))

    def copy_ended(self, model: str, served_by: str, total_seconds: float, problem: str) -> None:
        self._tally.count_copy(model, served_by, total_seconds, problem)

    def request_refused(self, model: str, served_by: str, problem: str) -> None:
        if self._tally.outcomes is not None:
            self._tally.outcomes[model][served_by].problems[problem] += 1

    def batch_served(
        self, model: str, request_ids: Sequence[str], handler_seconds: float, worker_seconds: float
    ) -> None:
        tally = self._tally.models.get(model) or self._tally.add_model(model)
        size = len(request_ids)
        tally.batches[bisect_left(BATCH_SIZES, size) if size > 1 else 0] += 1
        tally.batched_calls += size
        if self._prometheus:
            tally.handler_seconds = handler_seconds
            self._tally.last_overhead = worker_seconds - handler_seconds
        elif self._logs_batches:
            self._put((BATCH, time(), model, request_ids, handler_seconds, worker_seconds), 256 + 96 * size)

    def handler_measured(self, model: str, samples: Sequence[MetricSample]) -> None:
        if self._prometheus:
            self._handlers.record(model, samples)
        elif self._logs_model_metrics:
            size = 0
            for name, _, unit, _, dimensions, ids in samples:
                size += 256 + len(name) + len(unit) + len(ids)
                for dimension, value in dimensions:
                    size += 128 + len(dimension) + len(value)
            self._put((events.SAMPLES, time(), model, samples), size, ROOM_FOR_HANDLERS, len(samples))

    def worker_loaded(self, worker: str, seconds: float) -> None:
        if self._prometheus:
            remember(self._tally.load_seconds, worker, seconds)
        elif self._logs_server_metrics:
            self._put((events.READING, time(), "WorkerLoadTime", (worker, "Host"), float(round(seconds * 1000))))

    def worker_printed(self, worker: str, stream: str, lines: Sequence[str]) -> None:
        if lines:
            size = sum(map(len, lines)) + 64 * len(lines)
            self._put((events.OUTPUT, time(), worker, stream, lines), size, ROOM_FOR_HANDLERS, len(lines))

    def incident_seen(self, incident: Incident) -> None:
        tally = self._tally.models.get(incident.model) or self._tally.add_model(incident.model)
        tally.incidents[incident.kind.value] = tally.incidents.get(incident.kind.value, 0) + 1

    def model_removed(self, model: str) -> None:
        self._tally.settle()
        self._tally.models.pop(model, None)
        self._handlers.forget(model)

    def settle(self) -> None:
        """Brings the counts up to date. Call it on the event loop, before `exposition`."""
        self._tally.settle()

    def exposition(
        self, names: Collection[str], models: Sequence[ModelStatus], server: tuple[Health, Room] | None = None
    ) -> bytes:
        """Prometheus text, with only the metrics in `names` if there are any. Call it off the event loop."""
        from stoker.telemetry import exposition

        families = [
            *exposition.traffic_families(self._tally, models, self._writer.lines_lost),
            *exposition.version_families(self._tally, models),
            *exposition.model_families(models),
            *(exposition.server_families(*server) if server else ()),
        ]
        if self._prometheus:
            families += exposition.torchserve_families(self._catalogue, self._tally, models, self._hostname)
            families += exposition.handler_families(self._handlers, self._hostname)
        elif self._counts_versions:
            theirs = exposition.torchserve_families(self._catalogue, self._tally, models, self._hostname)
            families += [family for family in theirs if family.name in LEGACY_PAGE]
        return exposition.render(families, names)

    def _host_measured(self, readings: list[Reading]) -> None:
        readings = [reading for reading in readings if self._catalogue.keeps(*reading[:2])]
        if self._prometheus:
            self._tally.host = readings
        else:
            for reading in readings:
                self._put((events.READING, time(), *reading))
