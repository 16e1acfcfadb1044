"""The largest request and reply of each model."""

from collections.abc import Iterable
from typing import NamedTuple

from stoker.domain.spec import Tuning


class Sizes(NamedTuple):
    """In bytes."""

    request: int
    response: int


class SizeLimits:
    """Owns the limits of the models that have their own, so that a front knows one before it reads a body."""

    def __init__(self, request: int, response: int) -> None:
        self.usual = Sizes(request, response)
        self.own: dict[str, dict[str | None, Sizes]] = {}  # by name and version. None is the default version.
        self.largest_request = request  # for a route whose body says which model is meant

    def of(self, name: str, version: str | None) -> Sizes:
        return self.own.get(name, {}).get(version, self.usual)

    def note(self, name: str, versions: Iterable[tuple[str, bool, Tuning]]) -> None:
        """`versions` are all of that name that are open, each with whether it is the default."""
        found: dict[str | None, Sizes] = {}
        for version, is_default, tuning in versions:
            if (sizes := Sizes(tuning.max_request_size, tuning.max_response_size)) != self.usual:
                found.update(dict.fromkeys([version, None] if is_default else [version], sizes))
        if found == self.own.get(name, {}):
            return
        self.own = {key: each for key, each in {**self.own, name: found}.items() if each}
        requests = [sizes.request for each in self.own.values() for sizes in each.values()]
        self.largest_request = max([self.usual.request, *requests])
