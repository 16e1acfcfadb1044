"""A captured request in the form that the harness sends, and the model and settings that it was captured with."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_type_hints

import msgspec

from stoker.config.load import load_settings
from stoker.config.settings import Profile, Settings
from stoker.domain.capture import CAPTURED_SETTINGS, CAPTURED_TUNING, Capture, CapturedCall
from stoker.domain.errors import ConfigError, StokerError
from stoker.domain.spec import TUNING_KEYS, Registration, Tuning
from stoker.store.targets import expand_target, split_function
from stoker.wire.orders import Header, Input


@dataclass(frozen=True)
class CapturedRequest:
    """A captured call, with a name for reports."""

    name: str
    call: CapturedCall

    async def as_sent(self) -> tuple[list[Header], list[Input]]:
        return list(self.call.headers), list(self.call.inputs)


def with_headers(call: CapturedCall, given: Sequence[Header]) -> CapturedCall:
    """A given header takes the place of a captured one, in the client's spelling, which is what a handler looks up."""
    spelt = {name.lower(): name for name, _ in call.headers}
    names = {name.lower() for name, _ in given}
    headers = [(spelt.get(name.lower(), name), value) for name, value in given]  # first, as a route's must stay last
    headers += [header for header in call.headers if header[0].lower() not in names]
    return replace(
        call,
        headers=headers,
        hidden=[name for name in call.hidden if name.lower().encode(errors="replace") not in names],
    )


def one_model(target: str, task: str | None = None) -> Registration:
    first, *others = expand_target(target, task)
    if others:
        raise ConfigError(f"{target} is a store of {len(others) + 1} models.", "Name one of them.")
    return first


def settings_of(capture: Capture, flags: Mapping[str, str]) -> Settings:
    """The server's at the time, apart from those in `flags`."""
    if capture.model.profile not in [profile.value for profile in Profile]:
        raise StokerError(f"The capture is from an unknown command, {capture.model.profile!r}.")
    settings = load_settings(Profile(capture.model.profile), flags=flags, serves=False)
    kept = [key for key in CAPTURED_SETTINGS if key not in flags]
    return replace(settings, **_fields(Settings, capture.model.settings, kept))


def registration_of(capture: Capture, target: str | None, flags: Mapping[str, str], may_fetch: bool) -> Registration:
    """The model as it is now. Where neither its YAML nor `flags` say otherwise, it is tuned as it was."""
    model = capture.model
    if target:
        wish = one_model(target)
    elif model.path and os.path.exists(split_function(model.path)[0]):
        wish = Registration(model.path, from_command_line=True, at_startup=True)
    elif model.url and may_fetch:
        wish = Registration(model.url, from_command_line=True, at_startup=True)
    else:
        download = (
            f"The model was downloaded from {model.url or 'a URL with a credential'}, and is not fetched unasked."
        )
        fact = f"The model was at {model.path}, which is not on this machine." if model.path else download
        raise StokerError(fact, "Name its handler, folder or archive as the second argument.")
    kept = [key for key in CAPTURED_TUNING if TUNING_KEYS[key].setting not in flags]
    return replace(
        wish,
        name=wish.name or capture.incident.model,
        handler=None if split_function(wish.url)[0].endswith(".py") else model.handler,
        timeouts=_fields(Tuning, model.tuning, kept),
        pinned=_fields(Tuning, model.overrides, kept),
    )


def _fields(owner: type, values: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    types = get_type_hints(owner)
    try:
        return {key: msgspec.convert(values[key], types[key]) for key in keys if key in values}
    except msgspec.ValidationError as error:
        raise StokerError("The capture is damaged.", f"One of its settings is not valid: {error}.") from None
