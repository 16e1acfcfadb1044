"""What `stoker serve` shows while models load, and once they have."""

import asyncio
import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from time import monotonic
from typing import Any
from urllib.parse import quote

from stoker.adapters.tokens import Keys
from stoker.config.settings import Settings
from stoker.domain.status import ModelState, ModelStatus, WorkerState
from stoker.engine.engine import Engine
from stoker.telemetry.hub import Telemetry

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_TICK = 0.1
_MOST_CURL_LINES = 5
_SAMPLE_TYPES = {".json": "application/json", ".txt": "text/plain", ".csv": "text/csv"}


async def welcome(engine: Engine, telemetry: Telemetry, keys: Keys | None) -> None:
    began = monotonic()
    try:
        while loading := _loading(engine):
            seconds = monotonic() - began
            spinner = _SPINNER[int(seconds / _TICK) % len(_SPINNER)]
            telemetry.set_status_line(f"{spinner} Loading {', '.join(loading)} ({seconds:.0f} s)")
            await asyncio.sleep(_TICK)
    finally:
        telemetry.set_status_line(None)
    models = [model for model in engine.describe_all() if model.is_default]
    ready = [model for model in models if model.state is ModelState.READY]
    if ready:
        lines = [f"  {_curl(model, engine.settings, keys)}" for model in ready[:_MOST_CURL_LINES]]
        count = f"{len(ready)} of {len(models)} models ready" if len(ready) < len(models) else "Ready"
        if any(model.spec.schema for model in ready) and engine.settings.inference_address.scheme != "unix":
            lines += ["", f"Or open {_base_url(engine.settings)}/docs"]
        telemetry.say("\n".join(["", f"{count}. Try:", "", *lines, ""]))


def about_defaults(models: list[ModelStatus]) -> Iterator[str]:
    """A sentence for each model that has more than one version."""
    for name, group in groupby((model for model in models if model.spec.version), lambda model: model.spec.name):
        versions = {model.spec.version: model.is_default for model in group}
        default = next((version for version, is_default in versions.items() if is_default), None)
        if default and len(versions) > 1:
            yield f"Model {name} has the versions {', '.join(versions)}. The default is {default}."


def _loading(engine: Engine) -> list[str]:
    def progress(model: ModelStatus) -> str:
        ready = sum(worker.state is WorkerState.READY for worker in model.workers)
        wanted = model.tuning.min_workers
        return f"{model.spec.name} ({ready} of {wanted} workers)" if wanted > 1 else model.spec.name

    return [progress(model) for model in engine.describe_all() if model.state is ModelState.LOADING or model.loading]


def _base_url(settings: Settings) -> str:
    address = settings.inference_address
    return str(replace(address, host="127.0.0.1") if address.host in ("0.0.0.0", "::") else address)


def _body_for(schema: Mapping[str, Any]) -> list[str]:
    """curl's words for a request that fits a typed handler's schema, or else for a guess."""
    if "input" not in schema or "example" in schema:
        return ["-H", "Content-Type: application/json", "-d", json.dumps(schema.get("example", {"text": "Hello"}))]
    if schema["inputTypes"][0] != "multipart/form-data":
        return ["-T", "FILE"]
    fields, words = schema["input"].get("properties", {}), []
    for name in schema["input"].get("required") or list(fields)[:1]:
        words += ["-F", f"{name}=@FILE" if '"binary"' in json.dumps(fields.get(name)) else f"{name}=VALUE"]
    return words


def _curl(model: ModelStatus, settings: Settings, keys: Keys | None) -> str:
    address = settings.inference_address
    path = f"/predictions/{quote(model.spec.name)}"
    if address.scheme == "unix":
        words = ["curl", "--unix-socket", address.path, f"http://localhost{path}"]
    else:
        words = ["curl", _base_url(settings) + path]
    samples = sorted(path for path in model.spec.directory.glob("sample*.*") if path.suffix != ".py")
    if samples:
        media_type = _SAMPLE_TYPES.get(samples[0].suffix, "application/octet-stream")
        words += ["-H", f"Content-Type: {media_type}", "--data-binary", f"@{samples[0]}"]
    else:
        words += _body_for(model.spec.schema or {})
    key = ' -H "Authorization: Bearer $KEY"' if keys else ""
    return (
        shlex.join(words) + key + (f"  # KEY is the inference key, from {keys.path.name} or your own" if keys else "")
    )
