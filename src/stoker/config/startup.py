"""The models that the settings ask for at start."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from stoker.config.model_keys import read_model_keys
from stoker.config.settings import Settings
from stoker.config.sources import SNAPSHOT_NAME
from stoker.domain.errors import ConfigError
from stoker.domain.rollout import Plan
from stoker.domain.spec import Origin, Registration

log = logging.getLogger(__name__)

_ARCHIVE_SUFFIXES = (".mar", ".model", ".tar.gz")
_NOT_MODELS = {"__MACOSX", "__pycache__", "lost+found"}


def startup_registrations(settings: Settings) -> list[Registration]:
    """Raises ConfigError if `all` is asked for and there is no store to list."""
    if (snapshot := settings.model_snapshot) is not None:
        # A server records each model's real version. TorchServe does not check the ones that people write by hand.
        is_recorded = bool(settings.config_file and SNAPSHOT_NAME.fullmatch(settings.config_file.name))
        known = [
            from_snapshot(name, version if is_recorded else None, entry)
            for name, versions in snapshot["models"].items()
            for version, entry in versions.items()
        ]
        return known + [from_snapshot(entry.get("modelName"), None, entry) for entry in snapshot.get("unread", ())]
    words = [item.lower() for item in settings.load_models]
    if words == ["standalone"]:  # TorchServe's word for none
        return []
    if words == ["all"]:
        return [Registration(url, at_startup=True) for url in _whole_store(settings.model_store)]
    return [_from_item(item) for item in settings.load_models]


def _from_item(item: str) -> Registration:
    name, equals, url = item.partition("=")
    if not equals or "/" in name:  # any "=" is part of a path or a query
        name, url = "", item
    url = url.strip()
    return Registration(url if "://" in url else url.replace("\\", "/"), name.strip() or None, at_startup=True)


def _whole_store(store: Path | None) -> list[str]:
    if store is None:
        raise ConfigError("load_models is all, but there is no model store. Pass --model-store, or set model_store.")
    try:
        names = sorted(os.listdir(store))
    except OSError as error:
        raise ConfigError(
            f"load_models is all, but the model store {store} cannot be listed: {error.strerror}."
        ) from None
    return [
        name
        for name in names
        if not name.startswith(".")
        and name not in _NOT_MODELS
        and (name.lower().endswith(_ARCHIVE_SUFFIXES) or os.path.isdir(store / name))
    ]


def _plan(name: str | None, fields: object) -> Plan | None:
    try:
        return None if fields is None else msgspec.convert(fields, Plan)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The stored rollout of {name} is damaged: {error}.") from None


def from_snapshot(name: str | None, version: str | None, entry: Mapping[str, Any]) -> Registration:
    timeouts = {"responseTimeoutSeconds": "responseTimeout", "startupTimeoutSeconds": "startupTimeout"}
    keys = {key: value for key, value in entry.items() if key not in timeouts}
    keys |= {whole: entry[exact] for exact, whole in timeouts.items() if exact in entry}
    pinned, warnings = read_model_keys(keys, f"model_snapshot's entry for {name}")
    for warning in warnings:
        log.warning("%s", warning)
    if entry.get("batchWhenBusy") is True:
        pinned["max_batch_delay"] = None
    text = {key: value for key, value in entry.items() if isinstance(value, str)}
    origin = Origin(entry["marName"], text["downloadSha256"]) if text.get("downloadSha256") else None
    return Registration(
        (origin and text.get("downloadUrl")) or entry["marName"],
        name,
        handler=text.get("handler"),
        runtime=text.get("runtimeType"),
        pinned=pinned,
        make_default=str(entry.get("defaultVersion")).lower() == "true",
        was_default=entry.get("previousDefault") is True,
        rollout=_plan(name, entry.get("rollout")),
        at_startup=True,
        s3_sse_kms=entry.get("s3SseKms") is True,
        origin=origin,
        version=version,
    )
