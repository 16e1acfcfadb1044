"""Sets top-level keys in a model's YAML file, and leaves every other byte of it as it is."""

import contextlib
import json
import os
import re
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from stoker.domain.errors import ConfigError
from stoker.store.documents import Unreadable, read_yaml
from stoker.system.files import atomic_write

Values = Mapping[str, int | str]


class _Layout(NamedTuple):
    """Where things are in the text of a YAML file, as offsets."""

    values: list[tuple[str, int, int]]  # each top-level key, with the start and end of its value
    end: int  # where further keys go
    indent: int
    is_flow: bool  # written in braces, like JSON


def check_editable(path: Path, values: Values) -> None:
    """Raises ConfigError if `set_keys` would. It changes nothing."""
    real = path.resolve()
    if not os.access(real.parent, os.W_OK) or (real.exists() and not os.access(real, os.W_OK)):
        raise ConfigError(f"Cannot write {path}: it or its folder is read-only.")
    _edited(real, values)


def set_keys(path: Path, values: Values) -> None:
    """Creates the file if there is none. A link stays a link, and the file keeps its mode and owner."""
    real = path.resolve()
    try:
        content, before = _edited(real, values), real.stat() if real.exists() else None
        with atomic_write(real, private=bool(before), sync=True) as file:
            file.write(content)
            if before:
                with contextlib.suppress(PermissionError):  # only root can give a file away
                    os.fchown(file.fileno(), before.st_uid, before.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None


def _edited(path: Path, values: Values) -> bytes:
    try:
        before, data = (read_yaml(path), path.read_bytes()) if path.exists() else ({}, b"")
    except Unreadable as error:
        raise ConfigError(error.cause) from None
    encoding = yaml.reader.Reader(data).encoding or "utf-8"
    with contextlib.suppress(yaml.YAMLError, Unreadable), tempfile.NamedTemporaryFile() as trial:
        trial.write(content := _with_values(data.decode(encoding), values).encode(encoding))
        trial.flush()
        if _comparable(read_yaml(Path(trial.name))) == _comparable(before | dict(values)):
            return content
    raise ConfigError(
        f"{path.name} cannot be edited without changing its other keys, as when they refer to an anchor.",
        f"Set {', '.join(values)} by hand.",
    )


def _comparable(document: Mapping[Any, Any]) -> dict[Any, str]:
    return {key: repr(value) for key, value in document.items()}  # NaN does not equal itself


def _with_values(text: str, values: Values) -> str:
    layout = _layout(re.sub(r"(?m)^\t+", lambda tabs: " " * len(tabs[0]), text))  # read_yaml takes tabs too
    missing = {key: value for key, value in values.items() if key not in {name for name, _, _ in layout.values}}
    head, tail = text[: layout.end], text[layout.end :]
    if layout.is_flow:
        pairs = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in missing.items()]
        head += ", ".join([""] * bool(layout.values) + pairs)
    elif missing:
        newline = found[0] if (found := re.search(r"\r\n?|\n", text)) else "\n"
        head += "" if head.strip("\ufeff") == "" or head.endswith(("\n", "\r")) else newline
        head += "".join(f"{' ' * layout.indent}{key}: {value}{newline}" for key, value in missing.items())
    for key, start, end in reversed(layout.values):
        if key in values:
            written = json.dumps(values[key]) if layout.is_flow else str(values[key])
            head = head[:start] + " " * (start == end) + written + head[end:]
    return head + tail


def _layout(text: str) -> _Layout:
    values, key, start, depth = list[tuple[str, int, int]](), None, 0, 0
    end, indent, is_flow = len(text), 0, False
    event: Any
    for event in yaml.parse(text, yaml.SafeLoader):  # the C parser counts offsets in another way
        first, last = event.start_mark, event.end_mark
        if depth == 1:
            start = first.index
        if isinstance(event, yaml.CollectionStartEvent):
            if not depth:
                end, indent, is_flow = last.index, first.column, bool(event.flow_style)
            depth += 1
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
            if not depth:
                return _Layout(values, end if is_flow else first.index, indent, is_flow)
        if depth == 1 and key is None:
            key = getattr(event, "value", "")
        elif depth == 1 and key is not None:
            end = last.index
            values.append((key, start, end))
            key = None
    return _Layout(values, end, indent, is_flow)
