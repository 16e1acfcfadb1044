"""The models that may have workers, from their registration until their last call has ended."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator

from stoker.engine.model.model import Model
from stoker.engine.observer import Observer
from stoker.engine.registry import Entry, Registry
from stoker.store.models import ModelStore

log = logging.getLogger(__name__)


class RunningModels:
    """Owns each model's start and stop. Unlike the registry, it keeps an unregistered model until that has stopped."""

    def __init__(
        self, registry: Registry, store: ModelStore, observer: Observer, save: Callable[[], Awaitable[None]]
    ) -> None:
        self._registry, self._store, self._observer, self._save = registry, store, observer, save
        self._models: set[Model] = set()
        self._closings: set[asyncio.Task[None]] = set()

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models)

    def start(self, model: Model) -> None:
        self._models.add(model)
        log.info("Model %s is registered", model.spec)
        model.begin()

    async def stop(self, model: Model, patience: float) -> None:
        """Its files stay."""
        await model.drain_and_stop(patience)
        self._models.remove(model)
        if model.spec.name not in self._registry:
            self._observer.model_removed(model.spec.name)
        log.info("Model %s is unregistered", model.spec)

    def close(self, entry: Entry, patience: float) -> Awaitable[None]:
        """For an entry that has left the registry. Its model stops even if the caller does not wait."""

        async def save_and_close() -> None:
            # In this order, since closing removes a download that the last snapshot still names.
            try:
                if (entry.is_confirmed or entry.repairs) and not entry.registration.transient:
                    await self._save()
                if not entry.model:
                    await asyncio.to_thread(self._store.remove_download, entry.registration.origin)
            finally:
                if entry.model:
                    await self.stop(entry.model, patience)
                    await entry.model.files.discard()

        if entry.model:
            entry.model.expect_no_more()
        closing = asyncio.create_task(save_and_close())
        self._closings.add(closing)
        closing.add_done_callback(self._closings.discard)
        return asyncio.shield(closing)

    async def stop_all(self, patience: float) -> None:
        await asyncio.gather(*(model.drain_and_stop(patience) for model in list(self._models)))
        await asyncio.gather(*self._closings, return_exceptions=True)
