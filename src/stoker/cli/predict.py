"""`stoker predict`."""

import codecs
import os
import sys
from collections.abc import Iterator
from json import dumps
from pathlib import Path
from time import monotonic
from typing import Annotated

from cyclopts import Parameter

from stoker.api.client import RequestFailed
from stoker.api.payloads import as_json_fields, encode, guess_type
from stoker.cli.connecting import HERE, Where, connect
from stoker.domain.errors import ConfigError, StokerError
from stoker.policy.incident_text import harmless
from stoker.wire.media_types import parse_media_type


def predict(
    model: str,
    file: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    /,
    *,
    data: Annotated[str | None, Parameter(alias="-d", allow_leading_hyphen=True)] = None,
    content_type: str | None = None,
    header: Annotated[list[str] | None, Parameter(alias="-H", json_list=False)] = None,
    json: bool = False,
    where: Where = HERE,
) -> int:
    """Send one request to a model, and print its answer as it arrives.

    Examples: `stoker predict resnet cat.jpg`, `stoker predict sentiment --data 'A fine film'`

    Parameters
    ----------
    model
        NAME or NAME/VERSION.
    file
        A file with the request's body. If you give neither this nor --data, the body is read from standard input.
    data
        The body, as text or JSON.
    content_type
        The body's content type. By default it is inferred from the file's name or from the body.
    header
        A header to send, as 'NAME: VALUE'. Can be repeated.
    json
        Print the status, time, headers and body as one object.
    """
    headers = dict(map(_split_header, header or ()))
    in_header = next((value for name, value in headers.items() if name.lower() == "content-type"), None)
    content, media_type = _body(file, data, in_header or content_type)
    with connect(where, "inference") as client:
        if not json:
            _write(client.stream(model, content, content_type=media_type, headers=headers))
            return 0
        began = monotonic()
        try:
            answer = client.predict(model, content, content_type=media_type, headers=headers)
            status, body, received = answer.status, answer.content, dict(answer.headers)
        except RequestFailed as failed:
            status, body, received = failed.status, failed.content, dict(failed.headers)
    seconds = round(monotonic() - began, 4)
    print(dumps({"status": status, "seconds": seconds, "headers": received, **as_json_fields(body)}, indent=2))
    return int(status >= 400)


def _body(file: Path | None, data: str | None, content_type: str | None) -> tuple[bytes, str]:
    if file is not None and data is not None:
        raise ConfigError("Give a file or --data, not both.")
    if file is not None and file != Path("-"):
        if not os.path.lexists(file):
            raise ConfigError(f"Cannot read {file}: No such file or directory.", "To send text, pass --data TEXT.")
        return encode(file, content_type)
    if data is None and file is None and sys.stdin.isatty():
        raise ConfigError("There is nothing to send.", "Name a file, or pass --data TEXT.")
    if data is not None and parse_media_type(content_type or "").charset:
        return encode(data, content_type)
    content = sys.stdin.buffer.read() if data is None else os.fsencode(data)
    return content, content_type or guess_type(content)


def _split_header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not (colon and name.strip()):
        raise ConfigError(f"--header takes 'NAME: VALUE', not {text!r}.")
    return name.strip(), value.strip()


def _write(pieces: Iterator[bytes]) -> None:
    """A file or a pipe gets the very bytes."""
    if not sys.stdout.isatty():
        for piece in pieces:
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
        return
    text = "\n"
    try:
        for text in codecs.iterdecode(pieces, "utf-8"):
            print(harmless(text.replace("\r\n", "\n")), end="", flush=True)
    except UnicodeDecodeError:
        raise StokerError("The answer is not text.", "Redirect it to a file: stoker predict ... > answer") from None
    finally:
        if not text.endswith("\n"):
            print()
