"""The parameters of a management call. One that would be dropped or misread is refused."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from stoker.domain.errors import BadRequest

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # JSON can spell these, but no path or frame can hold them
_WHOLE_NUMBER = re.compile(r"\s*([+-]?[0-9]{1,10})(?:\.0+)?\s*")
_UNSET = (-1, 0)  # what TorchServe's and MMS's clients send to ask for the default
# A name with one of these in it asks for something that a management call could have done.
_RELATED = re.compile(r"(?i)worker|replica|instance|batch|delay|timeout|name|version|url|handler|sync|preload|default")
_MOST_SHOWN = 80


class Parameters:
    """The values that a query, a JSON body or a gRPC message gives."""

    def __init__(self, values: Mapping[str, Any], from_json: bool = False) -> None:
        self.from_json = from_json
        self._values = values

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def allow_only(self, *known: str) -> None:
        for name in self.names():
            if name not in known:
                near = difflib.get_close_matches(_shown(name).lower(), known, n=1)
                advice = f"Did you mean {near[0]}?" if near else f"This call takes {', '.join(known)}."
                raise BadRequest(f'Unknown parameter "{_shown(name)}". {advice}')

    def refuse_near_misses(self, *known: str) -> None:
        """Lets a name pass that has nothing to do with the call. TorchServe's clients send some."""
        unrelated = {
            name
            for name in self.names()
            if not (_RELATED.search(name) or difflib.get_close_matches(_shown(name).lower(), known, n=1))
        }
        Parameters({name: value for name, value in self._values.items() if name not in unrelated}).allow_only(*known)

    def require_copy_of(self, unread: "Parameters", advice: str) -> None:
        """Refuses a call that has parameters where they are not read, unless they only repeat these."""
        for name in unread.names():
            if str(unread._values[name]).lower() != str(self._values.get(name)).lower():
                raise BadRequest(f'Parameter "{_shown(name)}" would be ignored. {advice}')

    def text(self, name: str) -> str | None:
        value = self._values.get(name)
        if isinstance(value, list | dict) or _NOT_TEXT.search(str(value)):
            raise BadRequest(f"Parameter {name} must be text.")
        return None if value in (None, "") else str(value)

    def required(self, name: str) -> str:
        if not (text := self.text(name)):
            raise BadRequest(f"Parameter {name} is required.")
        return text

    def number(self, name: str) -> int | None:
        if (text := self.text(name)) is None:
            return None
        if not (found := _WHOLE_NUMBER.fullmatch(text)) or abs(int(found[1])) >= 2**31:
            raise BadRequest(f'Parameter {name} must be a whole number below {2**31}, not "{_shown(text)}".')
        return int(found[1])

    def flag(self, name: str, default: bool) -> bool:
        if (text := self.text(name)) is None:
            return default
        if text.lower() not in ("true", "false"):
            raise BadRequest(f'Parameter {name} must be true or false, not "{_shown(text)}".')
        return text.lower() == "true"

    def at_least(self, name: str, least: int) -> int | None:
        number = self.number(name)
        if number is None or number >= least:
            return number
        if number in _UNSET:
            return None
        raise BadRequest(f"Parameter {name} must be at least {least}, not {number}.")

    def names(self) -> list[str]:
        """Without those that scripts add only to get past caches, such as jQuery's `_`."""
        return [name for name in self._values if not name.startswith("_")]


def each_once(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if values.setdefault(name, value) != value:
            raise BadRequest(f'Parameter "{_shown(name)}" is given twice, with different values.')
    return values


def _shown(text: str) -> str:
    return text[:_MOST_SHOWN].encode(errors="replace").decode()
