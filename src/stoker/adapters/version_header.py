"""The header that says which version of a model a request went to, for HTTP and gRPC alike."""

import functools
from urllib.parse import quote

NAME = "x-model-version"
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F))).replace("%", "")


@functools.lru_cache(maxsize=1024)
def version_header(version: str) -> tuple[str, str]:
    """A version may have any printable character, and a header only those of ASCII."""
    return NAME, quote(version, _PRINTABLE).strip()
