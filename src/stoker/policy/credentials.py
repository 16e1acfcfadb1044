"""Takes the credentials out of a request that is to be stored."""

import re
from collections.abc import Callable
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
    rb"(?:[\w.\[\]-]{0,48}(?:[_.\[-]|(?-i:(?=[A-Z]))))?"
    rb"(?:(?:api|secret|access|private)[_-]?keys?|(?:access|auth|api|bearer|id|hf|refresh|session|security)[_-]?token"
    rb"|secrets?|passwords?|passwd|passphrase|authorization|credentials?|cookies?)\]?"
)
_PARAMETER = rb"token|sig|(?:x-amz-|x-goog-)?signature|" + _FIELD
_SECRET_FIELD = re.compile(rb"(?i)" + _PARAMETER)
_SECRET_JSON_KEY = re.compile(rb'(?i)"(' + _FIELD + rb')"\s{0,64}:\s{0,64}(?=["\[{\d-])')
_JSON_TOKEN = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?(?P<colon>\s*:)?|-?\d[\d.eE+-]*|[\[\]{}]', re.DOTALL)
# By what each is called. A pattern ends where the secret begins.
_SECRET_IN_TEXT = {
    "a URL's signature": re.compile(rb"(?i)(?:[?&]|\\u0026)(?:" + _PARAMETER + rb")=(?=[\w%+/-])"),
    "a URL's password": re.compile(rb":\\?/\\?/[^\s/:@\"']{0,64}:(?=[^\s/@\"']{1,128}@)"),
    "a token": re.compile(rb"Bearer (?=[\w.~+/-]{20})|hf_(?=[A-Za-z0-9]{30})|\.(?=eyJ[\w-]{8})"),
}
_REST_OF_SECRET = re.compile(rb"(?:[^\s\"'&@<>\\]|\\/)*")
_BINARY = re.compile(rb"[\x00-\x08]")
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
        else:
            content, names = _hidden_in_content(content)
            hidden += names
        inputs.append((field, media_type, content))
    call = replace(call, headers=headers, inputs=inputs, hidden=list(dict.fromkeys(hidden)))
    if fields_without_keys(inputs) != inputs:
        return replace(call, inputs=[], omitted="it held one of the server's keys")
    return call


def _hidden_in_content(content: bytes) -> tuple[bytes, list[str]]:
    """JSON is not parsed, since broken JSON is just what a handler may have failed on."""
    names = []
    is_json = content[:_SEARCHED_AT_ONCE].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"["))
    if is_json:
        content, keys = _hide_after(_SECRET_JSON_KEY, content, _hidden_json_value)
        names += [key[1].decode() for key in keys]
    if is_json or not _BINARY.search(content, 0, _SEARCHED_AT_ONCE):
        for name, start in _SECRET_IN_TEXT.items():
            content, found = _hide_after(start, content, _hidden_word)
            names += [name] if found else []
    return content, names


def _hide_after(
    start: re.Pattern[bytes], content: bytes, hide: Callable[[bytes, int], tuple[bytes, int]]
) -> tuple[bytes, list[re.Match[bytes]]]:
    """`hide` is given the place where a secret begins, and gives what stands in for it and where it ends."""
    pieces, matches, copied, at = [], [], 0, 0
    while at < len(content):
        if found := start.search(content, at, at + _SEARCHED_AT_ONCE + _LONGEST_KEY):
            stand_in, at = hide(content, found.end())
            pieces += [content[copied : found.end()], stand_in]
            matches.append(found)
            copied = at
        else:
            at += _SEARCHED_AT_ONCE
    return b"".join([*pieces, content[copied:]]), matches


def _hidden_word(content: bytes, at: int) -> tuple[bytes, int]:
    rest = _REST_OF_SECRET.match(content, at)
    return _HIDDEN, rest.end() if rest else at


def _hidden_json_value(content: bytes, at: int) -> tuple[bytes, int]:
    """It keeps its shape and its types: each string in it becomes ***, and each number 0."""
    stand_in, depth = bytearray(), 0
    for token in _JSON_TOKEN.finditer(content, at):
        text = token[0]
        depth += (text in b"[{") - (text in b"]}")
        if text[:1] == b'"' and not (depth and token["colon"]):
            text = b'"' + _HIDDEN + b'"' * text.endswith(b'"', 1)
        elif text[:1] in b"-0123456789":
            text = b"0"
        stand_in += content[at : token.start()] + text
        at = token.end()
        if not depth:
            break
    return bytes(stand_in), at
