"""Chooses the failed batches that `capture_failures` keeps, and notes how their model was run."""

import asyncio
import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace

from stoker.config.settings import Settings
from stoker.domain.call import Call
from stoker.domain.capture import CAPTURED_SETTINGS, CAPTURED_TUNING, Capture, CapturedCall, CapturedModel
from stoker.domain.incident import Incident
from stoker.domain.secrets import redact_url
from stoker.domain.spec import ModelSpec, Registration, Tuning
from stoker.engine.clock import Clock
from stoker.store.capture_writer import CaptureWriter
from stoker.store.captures import captures_folder
from stoker.store.urls import is_url

BATCHES_PER_INCIDENT = 3
_RENEW_AFTER_SECONDS = 60
_INCIDENTS_REMEMBERED = 1000


class Capturer:
    """Owns the writer of captures, and the count of those that each incident has had."""

    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._settings, self._clock = settings, clock
        self._taken: OrderedDict[str, tuple[int, float]] = OrderedDict()  # how many, and when last, by incident
        self._writer = None
        # What an earlier server kept must expire even though capturing has been turned off since.
        if settings.capture_failures or os.path.isdir(captures_folder(settings.journal_dir)):
            self._writer = CaptureWriter(settings.journal_dir, settings.capture_max_bytes, settings.capture_max_age)

    def offer(self, incident: Incident, spec: ModelSpec, tuning: Tuning, calls: Sequence[Call]) -> None:
        """An incident's first batches are kept. After those, one a minute replaces the oldest."""
        if not (self._writer and self._settings.capture_failures):
            return
        count, last = self._taken.get(incident.id, (0, 0.0))
        if count >= BATCHES_PER_INCIDENT and self._clock() < last + _RENEW_AFTER_SECONDS:
            return
        capture = Capture(replace(incident), self._model(spec, tuning), [[_captured(call, tuning) for call in calls]])
        if self._writer.offer(capture, spec, count % BATCHES_PER_INCIDENT + 1):
            self._taken[incident.id] = count + 1, self._clock()
            if len(self._taken) > _INCIDENTS_REMEMBERED:
                self._taken.popitem(last=False)

    async def close(self) -> None:
        if self._writer:
            await asyncio.to_thread(self._writer.close)

    def _model(self, spec: ModelSpec, tuning: Tuning) -> CapturedModel:
        wish, settings = spec.registration, self._settings
        location = wish.origin.location if wish.origin else wish.url
        url = location if is_url(location) else wish.url  # of a model on the Hub, the origin names the commit
        return CapturedModel(
            path="" if is_url(location) else self._path_of(location, wish),
            url=url if is_url(url) and redact_url(url) == url else "",
            handler=wish.handler,
            profile=settings.profile.value,
            settings={key: getattr(settings, key) for key in CAPTURED_SETTINGS},
            tuning={key: getattr(tuning, key) for key in CAPTURED_TUNING},
            overrides={key: value for key, value in {**wish.batching, **wish.pinned}.items() if key in CAPTURED_TUNING},
        )

    def _path_of(self, location: str, wish: Registration) -> str:
        if wish.from_command_line or not (store := self._settings.model_store):
            return os.path.abspath(os.path.expanduser(location))
        return os.path.abspath(store / (location if wish.origin else location.lstrip("/")))


def _captured(call: Call, tuning: Tuning) -> CapturedCall:
    is_spent = tuning.continuous_batching and not call.inputs
    omitted = "a continuous batch keeps no inputs after its first step" if is_spent else ""
    return CapturedCall(call.id, list(call.headers), list(call.inputs), omitted=omitted)
