"""Writes the settings and wanted models in TorchServe's snapshot format. config.sources reads them back."""

import contextlib
import json
import logging
import math
import re
import time
from collections import deque
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from stoker.config.settings import Settings
from stoker.config.sources import list_snapshots, snapshot_folder
from stoker.domain.errors import NotSaved
from stoker.domain.secrets import redact
from stoker.domain.spec import TUNING_KEYS, Registration, SavedModel
from stoker.store.urls import is_url, shown
from stoker.system.files import atomic_write, sync_folder

log = logging.getLogger(__name__)

KEPT = 100
_HEADING = "Stoker snapshot, format 1"
_SAVED_FIELDS = ("min_workers", "max_workers", "batch_size", "max_batch_delay", "response_timeout", "startup_timeout")


class _Text(NamedTuple):
    """One name's part of the snapshot, escaped for a properties file."""

    versions: tuple[SavedModel, ...]
    known: bytes
    unread: bytes  # the models whose version is not known, since their archives have never been read
    known_count: int
    is_secret: bool


class SnapshotWriter:
    """Owns the snapshots that this server and its predecessors wrote. Call it from one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._folder = snapshot_folder(settings.log_location)
        self._texts: dict[str, _Text] = {}  # so that a change to one model of a thousand encodes only that one
        self._head: bytes | None = None
        self._ours: deque[Path] = deque()

    def write(self, kind: str, models: Mapping[str, tuple[SavedModel, ...]]) -> None:
        """Blocks until it is on the disk. Raises NotSaved if it is not, and a restart would restore an older one."""
        earlier = list_snapshots(self._folder)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"{_next_stamp(earlier)}-{kind}.cfg"
            self._save(path, models, earlier)
        except OSError as error:
            reason = f"Cannot write a snapshot in {self._folder}: {error.strerror}."
            if earlier:
                raise NotSaved(reason) from None
            # There has never been one, as in a read-only container, so no restart can mistake old state for new.
            log.warning("%s A restart will not restore this state.", reason)
            return
        self._ours.append(path)
        while len(self._ours) > KEPT:
            if (old := self._ours.popleft()) != self._settings.config_file:
                with contextlib.suppress(OSError):
                    old.unlink()

    def _save(self, path: Path, models: Mapping[str, tuple[SavedModel, ...]], earlier: list[Path]) -> None:
        import javaproperties

        saved = {key: text for key, text in self._settings.saved.items() if key != "model_snapshot"}
        if self._head is None:
            self._head = javaproperties.dumps(saved, comments=_HEADING, timestamp=False).encode("ascii")
            self._ours.extend(filter(_is_ours, earlier))
        cached = self._texts
        self._texts = {
            name: text if (text := cached.get(name)) and text.versions is versions else _text(name, versions)
            for name, versions in models.items()
        }
        _, known, unread, counts, secrets = zip(*self._texts.values(), strict=True) if models else [()] * 5
        private = any(secrets) or any(
            re.search("pass|secret", key, re.IGNORECASE) or redact(text) != text for key, text in saved.items()
        )
        about = json.dumps({"name": path.name, "modelCount": sum(counts), "created": int(time.time() * 1000)})
        # A crash may leave the draft. TorchServe restores the latest file here, and fails on a name with no date.
        with atomic_write(path, private=private, sync=True, prefix="19700102000000000-") as file:
            # The models come last, so that a file that is cut off anywhere is seen to be incomplete.
            file.write(self._head + b"model_snapshot=" + _escaped(about[:-1] + ', "models": {'))
            file.write(b",".join(filter(None, known)) + b"}")
            if any(unread):
                file.write(_escaped(', "unread": [') + b",".join(filter(None, unread)) + b"]")
            file.write(b"}\n")
        sync_folder(self._folder)


def _text(name: str, versions: tuple[SavedModel, ...]) -> _Text:
    by_version = {model.version: snapshot_entry(model) for model in versions if model.version}
    known = json.dumps({name: by_version})[1:-1] if by_version else ""
    # TorchServe passes over keys that it does not know.
    unread = json.dumps([_unread_entry(model) for model in versions if not model.version])[1:-1]
    is_secret = redact(known + unread) != known + unread
    return _Text(versions, _escaped(known), _escaped(unread), len(by_version), is_secret)


def _escaped(text: str) -> bytes:
    import javaproperties

    return javaproperties.join_key_value("", text)[1:].encode("ascii")


def _unread_entry(model: SavedModel) -> dict[str, Any]:
    name = model.registration.name
    return {**({"modelName": name} if name else {}), **snapshot_entry(model)}


def snapshot_entry(model: SavedModel) -> dict[str, Any]:
    registration = model.registration
    # A model that could not be opened keeps what the last snapshot said of it.
    values = vars(model.tuning) if model.tuning else registration.pinned
    entry = {"defaultVersion": model.is_default, **_location(registration)}
    entry |= {TUNING_KEYS[field].name: values[field] for field in _SAVED_FIELDS if field in values}
    if entry.get("maxBatchDelay", 0) is None:
        entry |= {"maxBatchDelay": 0, "batchWhenBusy": True}
    for key in ("responseTimeout", "startupTimeout"):
        # TorchServe reads whole seconds, and would take 0 to mean that it should time out at once.
        if (seconds := entry.pop(key, None)) is not None:
            entry |= {key: math.ceil(seconds)} if seconds else {}
            entry |= {} if entry.get(key) == seconds else {f"{key}Seconds": seconds}
    extras = {
        "runtimeType": model.runtime or registration.runtime,
        "handler": registration.handler or None,
        TUNING_KEYS["preload_model"].name: registration.pinned.get("preload_model"),
        "previousDefault": model.was_default or None,
        "rollout": msgspec.to_builtins(model.rollout),
    }
    return entry | {key: value for key, value in extras.items() if value is not None}


def _location(registration: Registration) -> dict[str, Any]:
    """A download is restored from its copy in the store, since the URL may hold a secret or have expired."""
    url, origin = registration.url, registration.origin
    keys: dict[str, Any] = {"marName": origin.location if origin else url}
    if origin and origin.sha256:
        keys["downloadSha256"] = origin.sha256
        if is_url(url) and shown(url) == url:
            keys["downloadUrl"] = url
    if registration.s3_sse_kms:
        keys["s3SseKms"] = True
    return keys


def _is_ours(snapshot: Path) -> bool:
    """Those that TorchServe or a person wrote are never removed."""
    try:
        with snapshot.open("rb") as file:
            return file.readline(100).startswith(f"#{_HEADING}".encode())
    except OSError:
        return False


def _next_stamp(earlier: list[Path]) -> str:
    """The local time, but always after the newest snapshot's, even if the clock or the time zone went back."""
    now = int(datetime.now().strftime("%Y%m%d%H%M%S%f")[:17])
    return str(max(now, int(earlier[-1].name[:17]) + 1) if earlier else now)
