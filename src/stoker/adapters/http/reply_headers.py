"""The headers of a reply: ours, and those of a handler."""

import re
from collections.abc import Iterable

from starlette.routing import BaseRoute, Route

from stoker.config.settings import Settings
from stoker.wire.orders import Header
from stoker.wire.routes import METHODS

_NAME = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL_CHARACTERS = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_THE_SERVERS = {b"content-length", b"transfer-encoding", b"connection", b"date"}
_ALLOWED_TO_PAGES = "Content-Type, Authorization"  # what a page needs to post JSON, with a key or without


def common_headers(settings: Settings) -> list[Header]:
    headers = {
        "pragma": "no-cache",
        "cache-control": "no-cache; no-store, must-revalidate, private",
        "expires": "Thu, 01 Jan 1970 00:00:00 UTC",
        "access-control-allow-origin": settings.cors_allowed_origin,
        "access-control-allow-methods": settings.cors_allowed_methods,
        "access-control-allow-headers": settings.cors_allowed_headers
        or (settings.cors_allowed_origin and _ALLOWED_TO_PAGES),
    }
    return merged([], encoded((name, value) for name, value in headers.items() if value))


def allow_header(routes: Iterable[BaseRoute], path: str, refused: str) -> Header:
    """For a 405: the methods that would do at this path."""
    matching = (route for route in routes if isinstance(route, Route) and route.path_regex.match(path))
    methods = {"OPTIONS"}.union(*(route.methods or () for route in matching)) - {refused}
    if path in METHODS.values():
        methods.add("POST")
    return b"allow", ", ".join(sorted(methods)).encode()


def encoded(headers: Iterable[tuple[str, str]]) -> list[Header]:
    return [(name.encode(errors="replace"), value.encode(errors="replace")) for name, value in headers]


def merged(ours: Iterable[Header], theirs: Iterable[Header]) -> list[Header]:
    """Theirs replace ours. Whatever they hold, they cannot add a line to the reply or change where it ends."""
    safe = {
        name.lower(): _CONTROL_CHARACTERS.sub(b" ", value).strip() for name, value in theirs if _NAME.fullmatch(name)
    }
    return [header for header in (dict(ours) | safe).items() if header[0] not in _THE_SERVERS]


def as_lines(headers: Iterable[Header]) -> bytes:
    return b"".join([b"%s: %s\r\n" % header for header in headers])
