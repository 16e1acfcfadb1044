"""Takes the credentials out of a request that is to be stored."""

import re
from dataclasses import replace

from stoker.domain.capture import CapturedCall
from stoker.domain.secrets import HIDDEN, fields_without_keys, redact

_HIDDEN = HIDDEN.encode()
_SECRET_HEADER = re.compile(
    rb"(?i)auth(?!or(?![i]))|cookie|token(?!s|iz)|key(?!word)|secret|passw|credential|session|signature|jwt|oidc|assertion|cert"
)
_SECRET_VALUE = re.compile(rb"(?i:\b(?:bearer|basic)\s+\S{8})|\beyJ[\w-]{8,}\.|(?i:token|key|secret|password)=")
# Narrower than for headers, since "key" and "tokens" are as likely to be a model's input.
_FIELD = (
    rb"(?:[a-z0-9]{1,20}[_-]){0,3}"
    rb"(?:api[_-]?key|(?:access|auth|api|id|hf|refresh|session|security)[_-]?token|(?:secret|access|private)[_-]?key"
    rb"|secret|password|passwd|authorization|credentials?)"
)
_SECRET_FIELD = re.compile(rb"(?i)token|x-amz-signature|" + _FIELD)
_SECRET_JSON_KEY = re.compile(rb'(?i)"(' + _FIELD + rb')"\s{0,64}:\s{0,64}"')
_REST_OF_STRING = re.compile(rb'[^"\\]*(?:\\.[^"\\]*)*')
# A search holds the interpreter's lock, and so stalls the server's loop, for as long as it runs.
_SEARCHED_AT_ONCE, _LONGEST_KEY = 1 << 14, 256


def without_credentials(call: CapturedCall) -> CapturedCall:
    """Each value is replaced and its name stays, so a handler that only looks for the name behaves as it did."""
    hidden, headers, inputs = [], [], []
    for name, value in call.headers:
        text = value.decode("latin-1")
        if _SECRET_HEADER.search(name) or _SECRET_VALUE.search(value) or redact(text) != text:
            hidden.append(name.decode("latin-1"))
            value = _HIDDEN
        headers.append((name, value))
    for field, media_type, content in call.inputs:
        if _SECRET_FIELD.fullmatch(field.encode(errors="replace")):
            hidden.append(field)
            content = _HIDDEN
        elif content[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
            content, keys = _hidden_in_json(content)
            hidden += keys
        inputs.append((field, media_type, content))
    call = replace(call, headers=headers, inputs=inputs, hidden=list(dict.fromkeys(hidden)))
    if fields_without_keys(inputs) != inputs:
        return replace(call, inputs=[], omitted="it held one of the server's keys")
    return call


def _hidden_in_json(content: bytes) -> tuple[bytes, list[str]]:
    """The body is not parsed, since broken JSON is just what a handler may have failed on."""
    pieces, keys, copied, at = [], [], 0, 0
    while at < len(content):
        found = _SECRET_JSON_KEY.search(content, at, at + _SEARCHED_AT_ONCE + _LONGEST_KEY)
        if found and (value := _REST_OF_STRING.match(content, found.end())):
            pieces.append(content[copied : found.end()])
            keys.append(found[1].decode())
            copied = at = value.end()
        else:
            at += _SEARCHED_AT_ONCE
    return _HIDDEN.join([*pieces, content[copied:]]), keys
