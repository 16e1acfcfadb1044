"""Tells a typed handler from one of TorchServe's or MMS's, and finds it in its module.

Whatever those servers could run stays theirs: a module with a `handle` is never typed, whatever else it defines.
"""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stoker.wire.routes import METHODS
from stoker.worker.diagnostics.facts import NoEntryPoint

PREDICT, PREDICT_BATCH = "predict", "predict_batch"
_ENTRIES = (PREDICT, PREDICT_BATCH, *METHODS)
_CONTEXT = re.compile(r"(?i)_*(context|ctx)")
_MAY_BE_ROWS = re.compile(r"(?i)\b(list|sequence|iterable|any|object|optional|none|_empty)\b")
_PLAIN = ("int", "float", "bool", "str", "bytes")


class Unservable(NoEntryPoint):
    """A typed handler cannot be served as it is written. The operator reads both sentences as they are."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem} {fix}", typed_problem=problem, typed_fix=fix)


def typed_entry(module: ModuleType, handler: str) -> type | ModuleType | None:
    """The class, or the module itself, that holds the typed handler. None if `handler` is not a typed one."""
    file, _, name = handler.partition(":")
    if name:
        return _named(module, name)
    # Not `isinstance`, which would wake a lazy proxy.
    classes = [v for v in vars(module).values() if issubclass(type(v), type) and v.__module__ == module.__name__]
    if callable(getattr(module, "handle", None)) or any(map(_has_handle, classes)):
        return None
    typed = [found for found in dict.fromkeys(classes) if _entries(found)]
    typed = [found for found in typed if not any(found in other.__mro__[1:] for other in typed)]
    functions = [name for name in _entries(module) if inspect.isfunction(inspect.unwrap(getattr(module, name)))]
    own = [name for name in functions if getattr(module, name).__module__ == module.__name__]
    # One that needs arguments is a network or a helper, unless there is nothing else that the user could mean.
    typed = [found for found in typed if _takes(found, 0)] or ([] if functions else typed)
    if not classes and any(_takes_context(module, name) for name in functions):
        return None  # TorchServe's kind under a wrong name, which its own loader explains
    names = [found.__name__ for found in typed] + (own if typed else functions)[:1]
    if len(names) > 1:
        choices = " or ".join(f"{os.path.basename(file)}:{name}" for name in names)
        raise Unservable(f"Each of {', '.join(names)} could be the handler.", f"Name the one to serve, as {choices}.")
    return _checked(typed[0] if typed else module) if names else None


def _named(module: ModuleType, name: str) -> type | ModuleType | None:
    found = getattr(module, name, None)
    if isinstance(found, type):
        return _checked(found) if _entries(found) and not _has_handle(found) else None
    # TorchServe calls a function of any name with the batch and the context.
    return _checked(module) if name in _ENTRIES and callable(found) and not _may_take_rows(found) else None


def _checked(entry: type | ModuleType) -> type | ModuleType:
    """Refuses what looks like half of each kind, since serving it as a typed handler would skip some of it."""
    name, entries = entry.__name__, _entries(entry)
    if isinstance(entry, type) and hasattr(entry, "initialize") and not hasattr(entry, "load"):
        raise Unservable(
            f"The class {name} has initialize, as a TorchServe handler does, but has {entries[0]} and no handle.",
            "For a typed handler, rename initialize to load. For TorchServe's kind, add handle(self, batch, context).",
        )
    for method in entries:
        if _takes_context(entry, method):
            raise Unservable(
                f"{method} takes a context, as a TorchServe handler does, but the handler has no handle.",
                "Define handle(batch, context), or name this function as FILE.py:FUNCTION. "
                "A typed handler takes the context in load, and annotates each parameter of predict.",
            )
    if PREDICT in entries and PREDICT_BATCH in entries:
        raise Unservable(f"{name} has both predict and predict_batch.", "Keep the one to serve, and rename the other.")
    if isinstance(entry, type) and not _takes(entry, 0):
        raise Unservable(
            f"The class {name} cannot be made without arguments.",
            "Give each parameter of __init__ a default, and load the model in load.",
        )
    return entry


def _entries(holder: object) -> list[str]:
    return [name for name in _ENTRIES if callable(getattr(holder, name, None))]


def _has_handle(found: type) -> bool:
    return callable(getattr(found, "handle", None))


def _takes_context(entry: type | ModuleType, method: str) -> bool:
    return any(map(_is_context, _parameters(getattr(entry, method))[isinstance(entry, type) :][1:2]))


def _is_context(parameter: inspect.Parameter) -> bool:
    """Not by its name alone: a model that answers questions takes `context: str`."""
    written = _written(parameter)
    return written.endswith("Context") or (bool(_CONTEXT.fullmatch(parameter.name)) and written in ("_empty", "Any"))


def _may_take_rows(function: Callable[..., Any]) -> bool:
    if not _takes(function, 2):
        return False
    parameters = _parameters(function)
    if len(parameters) < 2 or _is_context(parameters[1]):
        return True
    return bool(_MAY_BE_ROWS.search(_written(parameters[0]))) and _written(parameters[1]) not in _PLAIN


def _written(parameter: inspect.Parameter) -> str:
    """An annotation as text, without evaluating it: TorchServe never does."""
    annotation = parameter.annotation
    return (annotation.__name__ if type(annotation) is type else str(annotation)).removeprefix("typing.")


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return []


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # it is written in C, and has no signature
        pass
    return True
