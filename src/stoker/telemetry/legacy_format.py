"""The log lines of TorchServe and MMS, which existing parsers read.

A request makes eight lines, so nothing that repeats is formatted twice. The access and metric lines of one
millisecond are gathered without their times, and one `join` then puts the time on them all.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from math import floor, isfinite

from stoker.config.metrics_yaml import Metric
from stoker.telemetry import events, scrub
from stoker.telemetry.catalogue import Catalogue
from stoker.telemetry.events import ACCESS, BRIEF, MODEL_METRICS, SERVER_METRICS, Entry, Event

_LEVEL_NAMES = {events.DEBUG: "DEBUG", events.INFO: "INFO ", events.WARN: "WARN ", events.ERROR: "ERROR"}
# Parsers expect a thread's name. This is the one under which both originals serve connections.
_THREAD = "epollEventLoopGroup-3-1"


def java_double(value: float) -> str:
    if 1e-3 <= abs(value) < 1e7 or value == 0:
        return repr(float(value))
    if not isfinite(value):
        return str(Decimal(value))
    digits, _, exponent = f"{Decimal(repr(value)).normalize():E}".partition("E")
    return f"{digits if '.' in digits else digits + '.0'}E{int(exponent)}"


def python_number(value: float) -> str:
    return repr(value).removesuffix(".0")


@dataclass(frozen=True)
class Dialect:
    """The names that differ between TorchServe's logs and MMS's."""

    prefix: str  # of the files' names
    server_logger: str
    output_logger: str
    number: Callable[[float], str]

    @property
    def loggers(self) -> dict[int, tuple[str, int]]:
        """The logger and level of each topic."""
        return {
            ACCESS: ("ACCESS_LOG", logging.INFO),
            SERVER_METRICS: (f"{self.prefix.upper()}_METRICS", logging.INFO),
            MODEL_METRICS: ("MODEL_METRICS", logging.INFO),
            events.STDOUT: (self.output_logger, logging.INFO),
            events.STDERR: (self.output_logger, logging.WARNING),
            events.DEBUG: (self.server_logger, logging.DEBUG),
            events.INFO: (self.server_logger, logging.INFO),
            events.WARN: (self.server_logger, logging.WARNING),
            events.ERROR: (self.server_logger, logging.ERROR),
        }


TORCHSERVE = Dialect("ts", "org.pytorch.serve.ModelServer", "MODEL_LOG", java_double)
MMS = Dialect("mms", "com.amazonaws.ml.mms.ModelServer", "com.amazonaws.ml.mms.wlm.WorkerLifeCycle", python_number)

# A metric's line up to its value, and from there to the host's name.
Frame = tuple[str, str]


class LegacyFormat:
    """Writes log entries as TorchServe or MMS does."""

    def __init__(self, dialect: Dialect, catalogue: Catalogue, hostname: str, log_metrics: bool) -> None:
        self._dialect, self._catalogue, self._hostname = dialect, catalogue, hostname
        self._metrics = catalogue.server if log_metrics else {}
        self._heads = {topic: f" [INFO ] {_THREAD} {dialect.loggers[topic][0]} - " for topic in BRIEF}
        self._status_counts = [self._count(f"Requests{digit}XX", "Host") for digit in "222245"]
        self._queue_time = self._server_frame("QueueTime", "Host")
        self._thread_time = self._server_frame("WorkerThreadTime", "Host")
        self._renderers = {
            events.REQUEST: self._request,
            events.RPC: self._rpc,
            events.CALL: self._call,
            events.BATCH: self._batch,
            events.SAMPLES: self._samples,
            events.READING: self._reading,
            events.OUTPUT: self._output,
            events.MESSAGE: self._message,
            events.SAID: self._said,
        }
        self._second = 0
        self._date = self._time = self._tail = ""
        self._begin()

    def __call__(self, batch: list[Event]) -> list[Entry]:
        renderers = self._renderers
        since = until = 0.0
        try:
            for event in batch:
                if not since <= event[1] < until:
                    self._stamp()
                    since = self._set_clock(event[1])
                    until = since + 0.001
                renderers[event[0]](event)
            self._stamp()
            return self._entries
        finally:
            self._begin()

    def _begin(self) -> None:
        """The caches last for one batch of events, which is bound enough."""
        self._entries: list[Entry] = []
        self._access: list[str] = []
        self._server_metrics: list[str] = []
        self._model_metrics: list[str] = []
        self._targets: dict[bytes, str] = {}
        self._access_lines: dict[object, str] = {}
        self._queue_lines: dict[int, str] = {}
        self._thread_lines: dict[int, str] = {}
        self._call_frames: dict[object, tuple[str, Frame | None, Frame | None]] = {}
        self._model_frames: dict[object, Frame | None] = {}

    def _stamp(self) -> None:
        now = self._time
        for topic, lines, end in (
            (MODEL_METRICS, self._model_metrics, self._tail),
            (ACCESS, self._access, "\n"),
            (SERVER_METRICS, self._server_metrics, self._tail),
        ):
            if lines:
                for layout, start in ((topic, now + self._heads[topic]), (BRIEF[topic], now + " - ")):
                    self._entries.append((layout, f"{start}{(end + start).join(lines)}{end}"))
                lines.clear()

    def _set_clock(self, at: float) -> float:
        milliseconds = int(at * 1000)
        second, fraction = divmod(milliseconds, 1000)
        if second != self._second:
            self._second = second
            self._date = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(second))
            self._tail = f",timestamp:{second}\n"
        self._time = f"{self._date},{fraction:03}"
        return milliseconds / 1000

    def _request(self, event: Event) -> None:
        _, _, client, method, target, version, status, seconds, _ = event  # parsers expect the milliseconds last
        if (line := self._access_lines.get(key := (client, method, target, version, status))) is None:
            sender = f"/{client[0]}:{client[1]}" if client else "0.0.0.0"
            path = self._targets.get(target) or self._targets.setdefault(target, scrub.request_target(target))
            line = self._access_lines[key] = scrub.escaped(f'{sender} "{method} {path} HTTP/{version}" {status} ')
        self._access.append(f"{line}{floor(seconds * 1e3)}")
        if count := self._status_counts[status // 100 if status < 600 else 5]:
            self._server_metrics.append(count)

    def _rpc(self, event: Event) -> None:
        _, _, peer, method, status, seconds, _ = event
        line = f'/{scrub.grpc_peer(peer)} "gRPC {scrub.one_line(method.lstrip("/"))} HTTP/2.0" {status}'
        self._access.append(f"{line} {floor(seconds * 1e3)}")

    def _call(self, event: Event) -> None:
        _, _, model, version, queued, total = event
        if (frames := self._call_frames.get(key := (model, version))) is None:
            values = (model, version or "default")
            frames = self._call_frames[key] = (
                self._count("ts_inference_requests_total", *values),
                self._server_frame("ts_inference_latency_microseconds", *values),
                self._server_frame("ts_queue_latency_microseconds", *values),
            )
        count, latency, waiting = frames
        lines = self._server_metrics
        if count:
            lines.append(count)
        if latency:
            lines.append(f"{latency[0]}{floor(total * 1e6)}.0{latency[1]}")
        if waiting:
            lines.append(f"{waiting[0]}{floor(queued * 1e6)}.0{waiting[1]}")
        if self._queue_time:
            if (line := self._queue_lines.get(milliseconds := floor(queued * 1e3))) is None:
                line = self._queue_lines[milliseconds] = f"{milliseconds}.0".join(self._queue_time)
            lines.append(line)

    def _batch(self, event: Event) -> None:
        _, _, model, ids, in_handler, in_worker = event
        if metric := self._catalogue.prediction_time:
            if (frame := self._model_frames.get(model)) is None:
                frame = self._model_frames[model] = self._frame(metric, (model, "Model"))
            requests = scrub.request_ids(",".join(ids))
            self._model_metrics.append(f"{frame[0]}{in_handler * 1e3:.2f}{frame[1]},requestID:{requests}")
        if self._thread_time:
            if (line := self._thread_lines.get(overhead := floor((in_worker - in_handler) * 1e3))) is None:
                line = self._thread_lines[overhead] = f"{max(overhead, 0)}.0".join(self._thread_time)
            self._server_metrics.append(line)

    def _samples(self, event: Event) -> None:
        _, _, model, samples = event
        for sample in samples:
            name, type, unit, value, dimensions, ids = sample
            if (key := (name, type, unit, *dimensions)) not in self._model_frames:
                admitted = self._catalogue.admit(model, sample)
                self._model_frames[key] = admitted and self._frame(*admitted)
            if frame := self._model_frames[key]:
                request = f",requestID:{scrub.request_ids(ids)}" if ids else ""
                self._model_metrics.append(self._dialect.number(value).join(frame) + request)

    def _reading(self, event: Event) -> None:
        _, _, name, values, value = event
        frame = self._server_frame(name, *values)
        if self._dialect is MMS and name == "WorkerLoadTime":  # MMS names this metric after the worker
            frame = self._frame(Metric(values[0], "gauge", "ms", ("Level",)), values[1:])
        if frame:
            self._server_metrics.append(self._dialect.number(value).join(frame))

    def _output(self, event: Event) -> None:
        _, _, worker, stream, lines = event
        topic, level = (events.STDERR, "WARN ") if stream == "stderr" else (events.STDOUT, "INFO ")
        head = f"{self._time} [{level}] {scrub.one_line(worker)}-{stream} {self._dialect.output_logger} - "
        self._entries.append((topic, head + f"\n{head}".join(scrub.each_line(lines)) + "\n"))

    def _message(self, event: Event) -> None:
        _, _, level, text = event
        self._stamp()
        topic = events.topic_of(level)
        head = f"{self._time} [{_LEVEL_NAMES[topic]}] main {self._dialect.server_logger} - "
        self._entries.append((topic, f"{head}{scrub.message(text)}\n"))

    def _said(self, event: Event) -> None:
        self._stamp()
        self._entries.append((events.SPEECH, scrub.message(event[2], indent="") + "\n"))

    def _count(self, name: str, *values: str) -> str:
        """The line for one more of a counter, without its times. Empty if the metric is not kept."""
        frame = self._server_frame(name, *values)
        return self._dialect.number(1.0).join(frame) if frame else ""

    def _server_frame(self, name: str, *values: str) -> Frame | None:
        metric = self._metrics.get(name)
        return self._frame(metric, values) if metric else None

    def _frame(self, metric: Metric, values: Sequence[str]) -> Frame:
        field = scrub.metric_field
        # A server metric has one more dimension, the host's name, which has a place of its own.
        pairs = ",".join(
            f"{field(name)}:{field(value)}" for name, value in zip(metric.dimensions, values, strict=False)
        )
        label = field(f"{metric.name}.{metric.unit}").replace(":", "_")
        return f"{label}:", f"|#{pairs}|#hostname:{self._hostname}"
