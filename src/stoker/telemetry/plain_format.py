"""The console of `stoker serve`: short lines for a person to read."""

import time
from math import floor

from stoker.telemetry import events, scrub
from stoker.telemetry.catalogue import Catalogue
from stoker.telemetry.events import ACCESS, REQUEST, Entry, Event

_DIM, _RED, _YELLOW = "2", "31", "33"
_LABELS = {events.DEBUG: ("debug: ", _DIM), events.WARN: ("warning: ", _YELLOW), events.ERROR: ("error: ", _RED)}
_INDENT = " " * len("12:00:00 ")


class PlainFormat:
    """Writes log entries for a person at a terminal."""

    def __init__(self, catalogue: Catalogue, colour: bool) -> None:
        self._catalogue, self._colour = catalogue, colour

    def __call__(self, batch: list[Event]) -> list[Entry]:
        entries: list[Entry] = []
        known: dict[object, Entry] = {}  # under load, most access lines of a second are repeats
        targets: dict[bytes, str] = {}
        since = until = 0.0
        now = ""
        for event in batch:
            if not since <= event[1] < until:
                since = event[1] // 1
                until = since + 1
                now = self._paint(time.strftime("%H:%M:%S ", time.localtime(since)), _DIM)
                known.clear()
            if event[0] != REQUEST:
                entries += self._other(now, event)
                continue
            _, _, _, method, target, _, status, seconds, served_by = event
            if (entry := known.get(key := (method, target, status, floor(seconds * 1e4), served_by))) is None:
                path = targets.get(target) or targets.setdefault(target, scrub.request_target(target))
                shown = self._paint(str(status), _RED if status >= 500 else _YELLOW) if status >= 400 else status
                line = f"{now}{scrub.one_line(method)} {path} {shown} {key[3] / 10} ms{self._version(served_by)}\n"
                entry = known[key] = (ACCESS, line)
            entries.append(entry)
        return entries

    def _other(self, now: str, event: Event) -> list[Entry]:
        match event:
            case events.RPC, _, _, method, status, seconds, served_by:
                name = scrub.one_line(method.rpartition("/")[2])
                shown = self._paint(str(status), _RED) if status else "OK"
                return [(ACCESS, f"{now}gRPC {name} {shown} {seconds * 1000:.1f} ms{self._version(served_by)}\n")]
            case events.OUTPUT, _, worker, stream, lines:
                head = now + self._paint(f"{scrub.one_line(worker)} | ", _DIM)
                topic = events.STDERR if stream == "stderr" else events.STDOUT
                return [(topic, head + f"\n{head}".join(scrub.each_line(lines)) + "\n")]
            case events.SAMPLES, _, model, samples:
                kept = [sample for sample in samples if self._catalogue.admit(model, sample)]
                texts = (f"{model} metric {name} {value:g} {unit}" for name, _, unit, value, _, _ in kept)
                return [(events.MODEL_METRICS, f"{now}{scrub.one_line(text)}\n") for text in texts]
            case events.MESSAGE, _, level, text:
                topic = events.topic_of(level)
                label = self._paint(*_LABELS[topic]) if topic in _LABELS else ""
                return [(topic, f"{now}{label}{scrub.message(text, _INDENT)}\n")]
            case events.SAID, _, text:
                return [(events.SPEECH, scrub.message(text, indent="") + "\n")]
        return []

    def _version(self, served_by: str) -> str:
        return served_by and self._paint(f" (version {scrub.one_line(served_by)})", _DIM)

    def _paint(self, text: str, code: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._colour else text
