"""Reads the keys of a model's YAML file, which the `models` setting and snapshots use too."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from stoker.config import kinds
from stoker.config.kinds import COUNT, Kind
from stoker.config.notices import nearest
from stoker.domain.spec import TUNING_KEYS, KeyDeclaration, KindName


@dataclass(frozen=True)
class ModelKey:
    """One of Tuning's declarations, with the parser for its values."""

    field: str
    kind: Kind
    declared: KeyDeclaration


def _device_ids(text: str) -> tuple[int, ...]:
    try:
        return tuple(COUNT.parse(part) for part in text.strip("[]").split(",") if part.strip())
    except ValueError:
        raise ValueError("expected a list of GPU numbers, such as [0, 1]") from None


_MAPPING = Kind("mapping", lambda _: None)
_FILES = Kind("list", lambda _: None)

_KINDS: dict[KindName, Kind] = {
    "boolean": kinds.BOOLEAN,
    "count": COUNT,
    "delay": kinds.DELAY,
    "files": _FILES,
    "gpus": Kind("list", _device_ids),
    "mapping": _MAPPING,
    "memory": kinds.MEMORY,
    "milliseconds": kinds.MILLISECONDS,
    "positive": kinds.POSITIVE,
    "seconds": kinds.SECONDS,
    "seconds_or_zero": kinds.SECONDS_OR_ZERO,
    "size": kinds.SIZE,
    "text": kinds.TEXT,
}

MODEL_KEYS = {
    key.name: ModelKey(field, kinds.choice(*key.kind) if isinstance(key.kind, tuple) else _KINDS[key.kind], key)
    for field, key in TUNING_KEYS.items()
}
_SPELLINGS = MODEL_KEYS | {
    re.sub("([A-Z])", r"_\1", name).lower(): key for name, key in MODEL_KEYS.items() if key.declared.ours
}
_MOST_KEYS_CHECKED = 200


def read_model_keys(values: Mapping[Any, Any], origin: str) -> tuple[dict[str, Any], list[str]]:
    """Tuning's fields, and warnings. As in TorchServe, a value of the wrong type is ignored."""
    overrides, warnings = {}, []
    for position, (name, value) in enumerate(values.items()):
        if key := _SPELLINGS.get(name):
            try:
                if value not in (None, ""):
                    overrides[key.field] = _convert(key.kind, value)
            except ValueError as error:
                warnings.append(f"In {origin}, {name} is {_brief(value)}: {error}. It is ignored.")
        # Any other key is the handler's, so only a near miss is worth a word.
        elif position < _MOST_KEYS_CHECKED and (meant := nearest(str(name), MODEL_KEYS, cutoff=0.88)):
            warnings.append(f"In {origin}, the server does not read {str(name)!r}. Did you mean {meant}?")
    if "interpreter" in overrides:
        overrides["interpreter"] = os.path.expanduser(overrides["interpreter"])
    return overrides, warnings


def _convert(kind: Kind, value: Any) -> Any:
    if kind is _MAPPING:
        if not isinstance(value, Mapping):
            raise ValueError("expected keys and values")
        return dict(value)
    if kind is _FILES:
        # A handler may have a `warmup` key of its own, with a flag or a count.
        names = [value] if isinstance(value, str) and "." in value else value
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise ValueError("expected a list of files, such as [sample.json]")
        return tuple(name.replace("\\", "/") for name in names)
    if isinstance(value, list) and kind.parse is _device_ids:
        return _device_ids(",".join(map(_brief, value)))
    if not isinstance(value, str | int | float):
        raise ValueError("expected a single value")
    return kind.parse(str(value))


def _brief(value: Any) -> str:
    # Never the repr of a collection, which YAML aliases can make enormous.
    return repr(value)[:100] if isinstance(value, str | int | float) else f"a {type(value).__name__}"
