"""Writes captures into a journal from a thread, and keeps them within their bounds."""

import contextlib
import logging
import queue
import threading
import time
from dataclasses import replace
from pathlib import Path

from stoker.domain.capture import Capture, CapturedCall, Inventory
from stoker.domain.spec import ModelSpec
from stoker.policy.credentials import without_credentials
from stoker.store.captures import capture_files, captures_folder, write_capture
from stoker.store.inventory import take_inventory
from stoker.system.files import DRAFTS

log = logging.getLogger(__name__)

MOST_INCIDENTS = 100
_MOST_WAITING = 32
_SHARE_OF_A_BATCH = 4  # one batch may take a quarter of the space, and as much may wait in memory
_PRUNE_EVERY_SECONDS = 60
_ABANDONED_AFTER_SECONDS = 600
_INVENTORY_LASTS_SECONDS = 5


class CaptureWriter:
    """Owns the journal's folder of captures, and the thread that fills and prunes it."""

    def __init__(self, journal: Path, most_bytes: int, most_seconds: float) -> None:
        self._journal, self._most_bytes, self._most_seconds = journal, most_bytes, most_seconds
        self._waiting: queue.SimpleQueue[tuple[Capture, ModelSpec, int] | None] = queue.SimpleQueue()
        self._bytes_offered = self._bytes_done = 0  # each has one thread that writes it
        self._inventory: tuple[ModelSpec, float, Inventory] | None = None
        self._has_warned = False
        self._thread = threading.Thread(target=self._write_until_closed, name="captures", daemon=True)
        self._thread.start()

    def offer(self, capture: Capture, spec: ModelSpec, slot: int) -> bool:
        """Never waits for the disk, and says no while too much does. It replaces the incident's capture in `slot`."""
        most = self._most_bytes // _SHARE_OF_A_BATCH
        capture = replace(capture, batches=[_within(batch, most) for batch in capture.batches])
        size = _size_of(capture)
        if self._waiting.qsize() >= _MOST_WAITING or self._bytes_offered - self._bytes_done + size > most:
            return False
        self._bytes_offered += size
        self._waiting.put((capture, spec, slot))
        return True

    def close(self) -> None:
        """Blocking. Writes what is waiting, unless the disk hangs."""
        self._waiting.put(None)
        self._thread.join(timeout=10)

    def _write_until_closed(self) -> None:
        while True:
            try:
                self._prune()
            except OSError as error:
                self._warn(error)
            with contextlib.suppress(queue.Empty):
                if not self._write_next():
                    return

    def _write_next(self) -> bool:
        item = self._waiting.get(timeout=min(_PRUNE_EVERY_SECONDS, self._most_seconds))
        if item is None:
            return False
        capture, spec, slot = item
        folder = captures_folder(self._journal)
        try:
            batches = [list(map(without_credentials, batch)) for batch in capture.batches]
            clean = replace(capture, batches=batches, inventory=self._inventory_of(spec))
            self._journal.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            write_capture(folder / f"{capture.incident.id}-{slot}.zip", clean)
        except OSError as error:
            self._warn(error)
        self._bytes_done += _size_of(capture)
        return True

    def _inventory_of(self, spec: ModelSpec) -> Inventory:
        """Taking one starts a process, so a burst of failures shares it."""
        if not (self._inventory and self._inventory[0] is spec and time.monotonic() < self._inventory[1]):
            inventory = take_inventory(spec)
            self._inventory = spec, time.monotonic() + _INVENTORY_LASTS_SECONDS, inventory
        return self._inventory[2]

    def _prune(self) -> None:
        now, size = time.time(), 0
        for count, paths in enumerate(capture_files(self._journal).values(), 1):
            for path in paths:
                with contextlib.suppress(FileNotFoundError):  # another server pruned it first
                    status = path.stat()
                    is_too_much = count > MOST_INCIDENTS or size + status.st_size > self._most_bytes
                    if is_too_much or status.st_mtime < now - self._most_seconds:
                        path.unlink()
                    else:
                        size += status.st_size
        for draft in captures_folder(self._journal).glob(DRAFTS):
            with contextlib.suppress(FileNotFoundError):
                if draft.stat().st_mtime < now - _ABANDONED_AFTER_SECONDS:
                    draft.unlink()

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            log.warning("Cannot keep failed requests in %s (%s).", captures_folder(self._journal), error)
        self._has_warned = True


def _within(batch: list[CapturedCall], most: int) -> list[CapturedCall]:
    """A request is kept whole or not at all, since a part of it would be another request."""
    kept = []
    for call in batch:
        size = sum(len(content) for _, _, content in call.inputs)
        if size > most:
            call = replace(call, inputs=[], omitted="its batch was larger than a quarter of capture_max_bytes")
        else:
            most -= size
        kept.append(call)
    return kept


def _size_of(capture: Capture) -> int:
    return sum(len(content) for batch in capture.batches for call in batch for _, _, content in call.inputs)
