"""Writes a snapshot after each change, and lets changes that come together share one."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping

from stoker.domain.errors import NotSaved
from stoker.domain.spec import SavedModel
from stoker.store.chosen_versions import ChosenVersionsFile
from stoker.store.snapshots import SnapshotWriter

log = logging.getLogger(__name__)


class Snapshots:
    """Owns the order of snapshot writes. One runs at a time."""

    def __init__(
        self, writer: SnapshotWriter | ChosenVersionsFile, models: Callable[[], Mapping[str, tuple[SavedModel, ...]]]
    ) -> None:
        self._writer, self._models = writer, models
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[None] | None = None  # the write that has not yet read the models

    async def save(self) -> None:
        """Returns once the models as they are now are on disk. Raises NotSaved if a restart would undo a change."""
        self._next = self._next or asyncio.create_task(self._write_next())
        await asyncio.shield(self._next)

    async def mark(self, kind: str) -> None:
        """Writes the snapshot of the start or the stop. Nobody waits for these, so a failure is only logged."""
        async with self._turn:
            with contextlib.suppress(NotSaved):
                await self._write(kind)

    async def _write_next(self) -> None:
        async with self._turn:
            self._next = None
            await self._write("snapshot")

    async def _write(self, kind: str) -> None:
        try:
            await asyncio.to_thread(self._writer.write, kind, self._models())
        except NotSaved as error:
            log.warning("%s A restart would restore an older state.", error.reason)
            raise
