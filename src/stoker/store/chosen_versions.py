"""`versions.json`: the default versions and rollouts that operators chose, for a server that keeps no snapshots.

A version has the keys that it has in a snapshot. One that the start named also has `namedAs`, and is served again only
if the next start names it too.
"""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.config.startup import from_snapshot
from stoker.domain.errors import ConfigError, NotSaved
from stoker.domain.spec import ChosenVersions, Registration, SavedModel
from stoker.store.snapshots import snapshot_entry
from stoker.store.urls import shown
from stoker.system.files import atomic_write, sync_folder

log = logging.getLogger(__name__)

FORMAT = 1
_FILE = "versions.json"
_ROLES = ("defaultVersion", "previousDefault", "rollout")


class ChosenVersionsFile:
    """Owns the file. What it says of other models is kept, as other servers may start in the same folder."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self._written: dict[str, Any] = {}
        # By name and version. One that is unregistered stays here, since the next start will name it again.
        self._named: dict[str, dict[str, Registration]] = {}

    def read(self) -> dict[str, ChosenVersions]:
        """Raises ConfigError if the file is damaged, since another version would then answer in the default's place."""
        try:
            return {name: _choice(name, versions) for name, versions in self._models().items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError, ConfigError) as error:
            reason = error.strerror if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
            advice = "It says which versions are the defaults. To start without it, remove it."
            raise ConfigError(f"Cannot read {self._path} ({reason}).", advice) from None

    def write(self, kind: str, models: Mapping[str, tuple[SavedModel, ...]]) -> None:
        """Blocks until it is on the disk. Raises NotSaved if it is not, and a restart would restore an older choice."""
        for name, versions in models.items():
            for model in filter(_is_named, versions):
                self._named.setdefault(name, {})[model.version] = model.registration
        # A model that the start did not name is gone after a restart, with all its versions.
        kept = (name for name in self._named if any(model.is_chosen for model in models.get(name, ())))
        chosen = {name: _record(models[name], self._named[name]) for name in kept}
        # Once every archive has been read, a choice that was not restored has been dropped.
        dropped = self._written.keys() | (models.keys() if kind == "startup" else ())
        if chosen == self._written and kind != "startup":
            return
        try:
            before = self._models()
            after = {name: record for name, record in before.items() if name not in dropped} | chosen
            if after != before:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with atomic_write(self._path, private=True, sync=True) as file:
                    file.write(json.dumps({"format": FORMAT, "models": after}, indent=2).encode() + b"\n")
                sync_folder(self._path.parent)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"Cannot write {self._path}: {error.strerror if isinstance(error, OSError) else 'it is damaged'}."
            if os.path.exists(self._path):
                raise NotSaved(reason) from None
            log.warning("%s A restart will not restore the default version.", reason)  # as in a read-only container
        self._written = chosen

    def _models(self) -> dict[str, Any]:
        if not os.path.exists(self._path):
            return {}
        document = json.loads(self._path.read_bytes())
        if document["format"] != FORMAT:
            raise ValueError(f"it has format {document['format']}, and this release reads format {FORMAT}")
        return dict(document["models"])


def _is_named(model: SavedModel) -> bool:
    return bool(model.version) and model.registration.at_startup and not model.registration.is_restored


def _record(versions: tuple[SavedModel, ...], named: Mapping[str, Registration]) -> dict[str, Any]:
    record = {version: {"namedAs": shown(w.url), "namedAsDefault": w.make_default} for version, w in named.items()}
    for model in versions:
        entry = snapshot_entry(model)
        if model.version in named:
            record[model.version] |= {key: entry[key] for key in _ROLES if key in entry}
        elif model.is_default or model.was_default or model.rollout:
            record[model.version] = entry
    return record


def _choice(name: str, versions: dict[str, Any]) -> ChosenVersions:
    wishes = {}
    for version, entry in versions.items():
        located: dict[str, Any] = {"marName": entry.get("namedAs")} | entry
        wishes[version] = from_snapshot(name, version, located)
    named = {version: entry["namedAs"] for version, entry in versions.items() if "namedAs" in entry}
    (default,) = (version for version, wish in wishes.items() if wish.make_default)
    candidate = next((version for version, wish in wishes.items() if wish.rollout), None)
    return ChosenVersions(
        default,
        next((version for version, wish in wishes.items() if wish.was_default), None),
        candidate,
        wishes[candidate].rollout if candidate else None,
        named,
        next((url for version, url in named.items() if versions[version].get("namedAsDefault")), None),
        [
            replace(wish, make_default=False, was_default=False, rollout=None, is_restored=True)
            for version, wish in wishes.items()
            if version not in named
        ],
    )
