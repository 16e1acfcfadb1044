"""Finds the model for a call, also while the models that were named at start are still being opened."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from stoker.domain.call import SMALL_BODY, Call, Reply
from stoker.domain.errors import (
    CallFailed,
    Failure,
    ModelNotFound,
    VersionNotFound,
)
from stoker.engine.opener import Opener
from stoker.engine.registry import Entry, Registry
from stoker.engine.services import Services


class Front(Protocol):
    """Takes a model's calls: one of its versions, or something that deals them among several."""

    def submit(self, call: Call) -> asyncio.Future[Reply]: ...


# By name, what takes the calls that name no version in place of the default one. None makes them wait.
Fronts = dict[str, Front | None]


class Lookup:
    """Owns the count of the calls that wait for a model to be opened."""

    def __init__(self, registry: Registry, opener: Opener, services: Services, is_draining: Callable[[], bool]) -> None:
        self._registry, self._opener, self._services, self._is_draining = registry, opener, services, is_draining
        self.fronts: Fronts = {}
        self._early_calls = self._early_bytes = 0

    def entry_for(self, name: str, version: str | None) -> Entry | None:
        """None if it may turn out to be a model whose manifest has not been read yet."""
        try:
            return self._registry.find(name, version)
        except (ModelNotFound, VersionNotFound):
            if any(
                not entry.version and (entry.name == name or not entry.is_named) for entry in self._registry.opening()
            ):
                return None
            raise

    def model_for(self, name: str, version: str | None) -> Front | None:
        """None while it is being opened."""
        if self._is_draining():
            raise self._refusal(Failure.SHUTTING_DOWN, name, version)
        if self.fronts and version is None and name in self.fronts:
            return self.fronts[name]
        entry = (version is None and self._registry.default_of(name)) or self.entry_for(name, version)
        if entry and entry.incident:
            self._services.observer.call_ended(name, version, 0, 0, entry.version, Failure.MODEL_FAILED.name.lower())
            raise CallFailed(Failure.MODEL_FAILED, name, entry.incident)
        return entry.model if entry else None

    def count_refusal(self, name: str | None, version: str | None, problem: str) -> None:
        """A model that is not registered is left out, or clients could fill the tables with names."""
        with suppress(ModelNotFound, VersionNotFound):
            served_by = self._registry.find(name, version).version if name else ""
            self._services.observer.request_refused(name or "", served_by, problem)

    async def predict_once_open(self, call: Call) -> Reply:
        async def opened() -> Front:
            while not (model := self.model_for(call.model, call.version)):
                await self._opener.next_outcome()
            return model

        settings, size = self._services.settings, sum(len(content) for _, _, content in call.inputs)
        if self._early_calls >= settings.job_queue_size or 0 < self._early_bytes > settings.max_queued_bytes - size:
            raise self._refusal(Failure.STILL_LOADING, call.model, call.version)
        hold = None
        if size > SMALL_BODY and not (hold := self._services.bodies.for_request(size)):
            raise self._refusal(Failure.NO_ROOM_FOR_REQUEST, call.model, call.version)
        self._early_calls, self._early_bytes = self._early_calls + 1, self._early_bytes + size
        try:
            model = await asyncio.wait_for(opened(), settings.default_response_timeout)
        except asyncio.TimeoutError:
            raise self._refusal(Failure.STILL_LOADING, call.model, call.version) from None
        finally:
            self._early_calls, self._early_bytes = self._early_calls - 1, self._early_bytes - size
        del hold  # the job takes its own
        answer = model.submit(call)
        try:
            return await answer
        except asyncio.CancelledError:
            if not (answer.cancelled() or answer.exception()) and (rest := answer.result().rest):
                rest.abandon()  # the client left just as its stream began
            raise

    def _refusal(self, failure: Failure, name: str, version: str | None) -> CallFailed:
        self.count_refusal(name, version, failure.name.lower())
        return CallFailed(failure, name)
