"""Logs as one JSON object a line: the console under `log_format=json`, and a log configuration's JSON layout."""

import re
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from stoker.telemetry import events, scrub
from stoker.telemetry.catalogue import Catalogue
from stoker.telemetry.events import Entry, Event, Renderer

_LEVELS = {events.DEBUG: "debug", events.WARN: "warning", events.STDERR: "warning", events.ERROR: "error"}
# A line of TorchServe's form, with the indented lines that continue it.
_RECORD = re.compile(r"(?m)^(\S+) \[(\w+) *\] (.*?) (\S+) - (.*(?:\n[ \t].*)*)")


class JsonLayout:
    """Gives TorchServe's lines as log4j2's JSON layouts do: the same text, with what came before it as fields."""

    def __init__(self, legacy: Renderer) -> None:
        self._legacy = legacy

    def __call__(self, batch: list[Event]) -> list[Entry]:
        entries = []
        for topic, text in self._legacy(batch):
            if topic == events.SPEECH:
                records = [(time.strftime("%Y-%m-%dT%H:%M:%S,000"), "INFO", "main", "", text.strip())]
            else:
                records = [] if topic in events.BRIEF.values() else _RECORD.findall(text)
            for stamp, level, thread, logger, message in records:
                fields = {"level": level, "time": stamp, "thread": thread, "loggerName": logger, "message": message}
                entries.append((topic, msgspec.json.encode(fields).decode() + "\n"))
        return entries


class JsonFormat:
    """Writes log entries as JSON lines."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue

    def __call__(self, batch: list[Event]) -> list[Entry]:
        entries = []
        second, date = 0, ""
        for event in batch:
            if (whole := int(event[1])) != second:
                second, date = whole, time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(whole))
            for topic, fields in self._records(event):
                stamp = f"{date}.{int((event[1] - second) * 1000):03}Z"
                record = {"time": stamp, "level": _LEVELS.get(topic, "info"), **fields}
                entries.append((topic, msgspec.json.encode(record).decode() + "\n"))
        return entries

    def _records(self, event: Event) -> Iterator[tuple[int, dict[str, Any]]]:
        match event:
            case events.REQUEST, _, client, method, target, version, status, seconds, served_by:
                sender = client and scrub.one_line(f"{client[0]}:{client[1]}")
                path = scrub.request_target(target)
                yield _access(sender, f"HTTP/{version}", method, path, status, seconds, served_by)
            case events.RPC, _, peer, method, status, seconds, served_by:
                yield _access(scrub.grpc_peer(peer), "gRPC", "POST", scrub.one_line(method), status, seconds, served_by)
            case events.OUTPUT, _, worker, stream, lines:
                topic = events.STDERR if stream == "stderr" else events.STDOUT
                for line in scrub.each_line(lines):
                    yield topic, {"logger": "model", "worker": worker, "stream": stream, "message": line}
            case events.SAMPLES, _, model, samples:
                for sample in samples:
                    if admitted := self._catalogue.admit(model, sample):
                        metric, values = admitted
                        names, values = scrub.each_line(metric.dimensions), tuple(scrub.each_line(values))
                        fields = {
                            "logger": "metric",
                            "model": model,
                            "name": scrub.one_line(metric.name),
                            "value": sample[3],
                            "unit": scrub.one_line(metric.unit),
                            "dimensions": dict(zip(names, values, strict=True)),
                            "request_id": scrub.one_line(sample[5]),
                        }
                        yield events.MODEL_METRICS, fields
            case events.MESSAGE, _, level, text:
                yield events.topic_of(level), {"logger": "server", "message": scrub.message(text, indent="")}
            case events.SAID, _, text if text.strip():
                yield events.SPEECH, {"logger": "server", "message": scrub.message(text, indent="")}


def _access(
    client: str | None, protocol: str, method: str, target: str, status: int, seconds: float, served_by: str
) -> tuple[int, dict[str, Any]]:
    return events.ACCESS, {
        "logger": "access",
        "client": client,
        "protocol": protocol,
        "method": method,
        "target": target,
        "status": status,
        "duration_ms": int(seconds * 1e6) / 1000,
        **({"model_version": served_by} if served_by else {}),
    }
