"""Reads a request's body, and cuts it into a handler's inputs. What is in them is left to the worker."""

import asyncio
import json
import logging
import re
import zlib
from typing import Any
from urllib.parse import unquote_to_bytes

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.types import Receive

from stoker.adapters.errors import Refused, no_room, too_large
from stoker.adapters.http.server.asgi import BodyTooLarge, NoRoomForBody
from stoker.domain.errors import BadRequest
from stoker.wire.media_types import JSON, MediaType, parse_media_type
from stoker.wire.orders import Header, Input

MOST_FIELDS = 10_000
_FORM = "application/x-www-form-urlencoded"
_THREAD_ABOVE = 1 << 16  # work on a body that is not linear and fast goes to a thread above this size
_THREAD_ABOVE_PARTS = 32
_ESCAPES_AT_ONCE = 1 << 16  # unquote_to_bytes takes 70 times its input in memory
_INFLATED = (b"gzip", b"x-gzip", b"deflate")
_STILL_COMPRESSED = re.compile(rb"(?i)\b(br|zstd|compress)\b|(gzip|deflate)\s*,|,\s*(x-)?(gzip|deflate)")
# A name as a form encoder writes it or a person types it. A long run is base64 that ends in padding.
_FIELD_START = re.compile(rb"[\w%+.~*:$@\[\]\x80-\xff-]{1,128}=")
# A lone field that no form encoder wrote: text with a bare space in it, or padded base64 that is no word.
_MAY_BE_TEXT = re.compile(rb"[^&=]+=[^&\s]*\s[^&]*|(?![a-z_]+=$)(?:[\w+-]{4})*(?:[\w+-]{2}==|[\w+-]{3}=)")
# People type `curl -d 'text=a fine film'`, and no text of theirs begins so by chance.
_USUAL_FIELD = re.compile(rb"(?i)(data|body|text|input|prompt|query|question|sentence|message|content)s?=")
_MOST_SHOWN = 80
_LONGEST_NAME, _MOST_FILE_NAMES = 255, 100  # they go in a header, whose size no budget counts

# It warns of each broken body, which is the client's to hear.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


class ClientLeft(Exception):
    """The client hung up before its reply."""


async def read_body(receive: Receive, headers: dict[bytes, bytes], limit: int) -> bytes:
    if float(headers.get(b"content-length", 0)) > limit:  # int refuses thousands of leading zeros
        raise too_large(limit)
    chunks, size = [], 0
    while True:
        try:
            message = await receive()
        except BodyTooLarge as error:
            raise too_large(error.limit) from None
        except NoRoomForBody:
            raise no_room() from None
        if message["type"] != "http.request":
            raise ClientLeft
        chunks.append(message["body"])
        size += len(chunks[-1])
        if size > limit:
            raise too_large(limit)
        if not message["more_body"]:
            break
    body = b"".join(chunks)
    if b"content-encoding" in headers and headers[b"content-encoding"].lower() in _INFLATED:
        return await asyncio.to_thread(_inflate, body, limit)
    return body


def as_inflated(headers: list[Header], body: bytes) -> list[Header]:
    """The headers that fit what `read_body` gave, lest a handler that looks for gzip inflate it again."""
    kept = [
        header for header in headers if header[0].lower() != b"content-encoding" or header[1].lower() not in _INFLATED
    ]
    if len(kept) == len(headers):
        return headers
    return [(name, b"%d" % len(body) if name.lower() == b"content-length" else value) for name, value in kept]


def looks_like_json(body: bytes) -> bool:
    start = body[:256]
    return start.decode(json.detect_encoding(start), "ignore").lstrip().startswith(("{", "["))


async def split_body(
    body: bytes,
    content_type: str,
    content_encoding: bytes = b"",
    decodes: bool = True,
    file_names: dict[str, str] | None = None,
) -> list[Input]:
    """Fills `file_names` with the names of a form's files, by field."""
    if _STILL_COMPRESSED.search(content_encoding):  # only the handler can undo it, so the type does not apply yet
        return [("body", "application/octet-stream", body)]
    kind = parse_media_type(content_type)
    if kind.name == "multipart/form-data":
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise BadRequest("Invalid multipart body.", "Its Content-Type names no boundary.")
        is_slow = len(body) > _THREAD_ABOVE and body.count(b"--" + boundary) > _THREAD_ABOVE_PARTS
        names = {} if file_names is None else file_names
        return await asyncio.to_thread(_parts, body, boundary, names) if is_slow else _parts(body, boundary, names)
    if kind.name == _FORM:  # `curl -d` and urllib label everything as a form
        if looks_like_json(body):
            return [whole_body(JSON + content_type.lstrip()[len(_FORM) :], body, decodes)]
        if _FIELD_START.match(body.lstrip(b"&")):
            return await asyncio.to_thread(_form, body, kind) if len(body) > _THREAD_ABOVE else _form(body, kind)
        return [("body", content_type, _as_utf8("body", kind, body))]
    return [whole_body(content_type, body, decodes)]


def whole_body(content_type: str, content: bytes, decodes: bool) -> Input:
    """Unless the server `decodes`, the handler gets the bytes and the header, and the charset is its business."""
    return _checked_input("body", content_type, content) if decodes else ("body", content_type, content)


def _checked_input(name: str, content_type: str, content: bytes) -> Input:
    """Refuses text that is not in the charset that it declares. The worker decodes it later."""
    kind = parse_media_type(content_type)
    if kind.charset and kind.is_text and not (kind.codec == "utf_8" and content.isascii()):
        _text(name, kind, content)
    return name, content_type, content


def form_fields(query: bytes) -> list[Input]:
    """The fields of a query, as inputs."""
    return _each_once([(_name(name), "", value) for name, value in map(_pair, _fields(query))])


def _form(body: bytes, kind: MediaType) -> list[Input]:
    """Of fields with one name the last wins, as in TorchServe."""
    fields = _fields(body)
    if not all(b"=" in field for field in fields):
        raise BadRequest(
            'The body is labelled as a form, but one of its fields has no "=".',
            'Write an "&" within a value as %26. To send plain text, add the header Content-Type: text/plain.',
        )
    if _MAY_BE_TEXT.fullmatch(body.strip()) and not _USUAL_FIELD.match(body):
        raise BadRequest(
            "The body is labelled as a form, but may as well be plain text.",
            "To send text, add the header Content-Type: text/plain. To send a field, encode it, as curl's "
            "--data-urlencode does.",
        )
    named = ((_name(_as_utf8("form", kind, name)), value) for name, value in map(_pair, fields))
    return [(name, "", _as_utf8(name, kind, value)) for name, value in named]


def _fields(text: bytes) -> list[bytes]:
    if text.count(b"&") >= MOST_FIELDS:
        raise _too_many()
    return [field for field in text.split(b"&") if field.strip()]


def _pair(field: bytes) -> tuple[bytes, bytes]:
    name, _, value = field.replace(b"+", b" ").partition(b"=")
    return _unescape(name), _unescape(value)


def _name(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        raise BadRequest("The name of a field is not UTF-8.") from None


def _each_once(inputs: list[Input]) -> list[Input]:
    """A handler gets one value for each name, so the others would be lost."""
    seen: dict[str, bytes] = {}
    for name, file_type, content in inputs:
        if name in seen and (file_type or seen[name] != content):
            raise BadRequest(
                f'The field "{name[:_MOST_SHOWN]}" is sent more than once.',
                "A handler gets one value for each name. Give each its own name, or send a request for each.",
            )
        seen[name] = content
    return inputs


def _as_utf8(name: str, kind: MediaType, content: bytes) -> bytes:
    """A field reaches the handler as bytes with no word of their charset, and handlers take those for UTF-8."""
    return content if kind.codec == "utf_8" else _text(name, kind, content).encode(errors="surrogatepass")


def _text(name: str, kind: MediaType, content: bytes) -> str:
    charset = kind.charset[:_MOST_SHOWN]
    try:
        return kind.text_of(content)
    except LookupError:
        message = f'The charset "{charset}" is not supported.'
        raise Refused(415, "UnsupportedMediaTypeException", message, "Send the text as UTF-8.") from None
    except UnicodeDecodeError as error:
        raise BadRequest(
            f'The input "{name[:_MOST_SHOWN]}" is not in the charset "{charset}" that its Content-Type declares.',
            f"The byte at offset {error.start} does not fit. Declare the charset that the text is in.",
        ) from None


def _unescape(text: bytes) -> bytes:
    pieces, start = [], 0
    while (stop := text.find(b"%", start + _ESCAPES_AT_ONCE)) != -1:
        pieces.append(unquote_to_bytes(text[start:stop]))
        start = stop
    return b"".join([*pieces, unquote_to_bytes(text[start:])])


def _too_many() -> Refused:
    return Refused(413, "RequestTooLargeException", f"The request has more than {MOST_FIELDS} fields.")


def _inflate(body: bytes, limit: int) -> bytes:
    # .NET's DeflateStream, among others, leaves out the zlib header that "deflate" calls for.
    has_header = body.startswith(b"\x1f\x8b") or (
        body[:1] and body[0] & 0x0F == 8 and int.from_bytes(body[:2], "big") % 31 == 0
    )
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32 if has_header else -zlib.MAX_WBITS)
    try:
        inflated = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise BadRequest("The body is not compressed as its Content-Encoding says.", str(error)) from None
    if len(inflated) > limit:
        raise too_large(limit)
    if body and (not inflater.eof or inflater.unused_data):
        raise BadRequest("The body is not compressed as its Content-Encoding says.", "It is not one whole stream.")
    return inflated


def _with_crlf(body: bytes, boundary: bytes) -> bytes:
    """TorchServe takes a body whose lines end in a bare line feed, as one written by hand does."""
    first = body.find(b"--" + boundary)
    if first == -1 or not body.startswith(b"\n", first + 2 + len(boundary)):
        return body
    *parts, last = (b"\n" + body[first:]).split(b"\n--" + boundary, MOST_FIELDS + 2)[1:]
    halves = (part.partition(b"\n\n") for part in parts)
    mended = [(head + gap).replace(b"\n", b"\r\n") + content for head, gap, content in halves]
    return (b"\r\n--" + boundary).join([b"", *mended, last.replace(b"\n", b"\r\n", 1)])[2:]


def _without_preamble(body: bytes, boundary: bytes) -> bytes:
    """The releases of python-multipart that run on Python 3.10 refuse one."""
    return body if body.startswith(b"--" + boundary) else body[body.find(b"\n--" + boundary) + 1 :]


def _file_name(sent: bytes) -> str:
    """Without its folders, so that a handler that saves a file under its name stays in the folder that it chose."""
    name = sent.replace(b"\\", b"/").rpartition(b"/")[2][-_LONGEST_NAME:]
    name = re.sub(rb"[\x00-\x1f\x7f]", b"", name)
    return "" if name in (b".", b"..") else name.decode(errors="replace")


def _parts(body: bytes, boundary: bytes, file_names: dict[str, str]) -> list[Input]:
    inputs: list[Input] = []
    head: list[bytearray] = []  # names and values in turn
    content: list[bytes] = []
    is_whole = False

    def begin_part() -> None:
        if len(inputs) >= MOST_FIELDS:
            raise _too_many()
        head.clear()
        content.clear()

    def end_part() -> None:
        fields = {bytes(name).lower(): bytes(value) for name, value in zip(head[::2], head[1::2], strict=True)}
        disposition = fields.get(b"content-disposition", b"")
        _, options = parse_options_header(disposition)
        name, value = _name(options.get(b"name", b"")), b"".join(content)
        content_type = fields.get(b"content-type", b"application/octet-stream").decode("latin-1")
        # As in TorchServe, only a file is decoded by its type.
        if b"filename" in options or re.search(rb"(?i);\s*filename\*=", disposition):
            inputs.append(_checked_input(name, content_type, value))
            if len(name) <= _LONGEST_NAME and len(file_names) < _MOST_FILE_NAMES:
                file_names[name] = _file_name(options.get(b"filename", b""))
        else:
            kind = parse_media_type(content_type)
            inputs.append((name, "", _as_utf8(name, kind, value) if kind.is_text else value))

    def end() -> None:
        nonlocal is_whole
        is_whole = True

    callbacks: Any = {
        "on_part_begin": begin_part,
        "on_header_begin": lambda: head.extend((bytearray(), bytearray())),
        "on_header_field": lambda data, start, stop: head[-2].extend(data[start:stop]),
        "on_header_value": lambda data, start, stop: head[-1].extend(data[start:stop]),
        "on_part_data": lambda data, start, stop: content.append(data[start:stop]),
        "on_part_end": end_part,
        "on_end": end,
    }
    try:
        MultipartParser(boundary, callbacks).write(_without_preamble(_with_crlf(body, boundary), boundary))
    except (FormParserError, ValueError) as error:
        raise BadRequest("Invalid multipart body.", str(error)[:200]) from None
    if not is_whole:
        raise BadRequest("Invalid multipart body.", "It ends before its last boundary.")
    return _each_once(inputs)
