"""The gRPC status that TorchServe gives for each error, with Stoker's additions after it."""

import logging
from typing import NamedTuple
from urllib.parse import quote, unquote

from grpc import StatusCode

from stoker.adapters.errors import Refused, describe_error
from stoker.adapters.local_users import is_owner
from stoker.domain.errors import CallFailed, Failure, ModelNotFound, StokerError, VersionNotFound
from stoker.policy.incident_text import render

log = logging.getLogger(__name__)

_BY_HTTP_STATUS = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    409: StatusCode.ABORTED,
    413: StatusCode.RESOURCE_EXHAUSTED,
    416: StatusCode.OUT_OF_RANGE,
    429: StatusCode.RESOURCE_EXHAUSTED,
    499: StatusCode.CANCELLED,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
# TorchServe answers these with 503 over HTTP, but with INTERNAL here.
_NO_WORKER = {Failure.NO_WORKERS, Failure.QUEUE_FULL, Failure.NO_TICKET, Failure.NO_SEQUENCE_SLOT}

# Clients drop a status whose trailers pass 8 KiB in all, as they are on the wire.
_LONGEST_DETAILS, _LONGEST_MESSAGE, _LONGEST_NOTE = 5000, 2000, 1000
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))


class Status(NamedTuple):
    """An error as gRPC reports it."""

    code: StatusCode
    message: str
    kind: str  # the name of TorchServe's exception
    notes: dict[str, str]  # cause and incident
    detail: str

    @property
    def number(self) -> int:
        return int(self.code.value[0])

    @property
    def details(self) -> str:
        notes = (f"{name}: {text}" for name, text in self.notes.items())
        lines = [_shortened(self.message, _LONGEST_MESSAGE), self.kind, *notes, self.detail]
        return _shortened("\n".join(lines).rstrip(), _LONGEST_DETAILS)

    @property
    def trailers(self) -> tuple[tuple[str, str], ...]:
        return tuple((name, quote(text, _PRINTABLE)[:_LONGEST_NOTE]) for name, text in self.notes.items())


class Wording(NamedTuple):
    """How one service speaks of errors."""

    debug_errors: bool
    is_public: bool = True  # false where only operators come, who are told the real cause
    unknown_model: StatusCode = StatusCode.NOT_FOUND

    def status(self, error: Exception) -> Status:
        if not isinstance(error, StokerError):
            log.error("A gRPC call failed. This is a bug in Stoker.", exc_info=error)
            error = StokerError("Internal server error.")
        body = describe_error(error, self.debug_errors or (not self.is_public and is_owner()))
        notes: dict[str, str] = {name: _encodable(body[name]) for name in ("cause", "incident") if name in body}
        detail = _encodable(render(error.incident)) if self.debug_errors and error.incident else ""
        return Status(self._code(error, body["code"]), _encodable(body["message"]), body["type"], notes, detail)

    def _code(self, error: StokerError, http_status: int) -> StatusCode:
        if isinstance(error, ModelNotFound | VersionNotFound):
            return self.unknown_model
        if isinstance(error, Refused) and error.kind == "InvalidKeyException":
            return StatusCode.PERMISSION_DENIED
        if isinstance(error, CallFailed):
            if error.failure in _NO_WORKER:
                return StatusCode.INTERNAL
            if error.fields:
                return StatusCode.INVALID_ARGUMENT
            if error.failure is Failure.REJECTED:
                http_status = error.status
        otherwise = StatusCode.FAILED_PRECONDITION if 400 <= http_status < 500 else StatusCode.INTERNAL
        return _BY_HTTP_STATUS.get(http_status, otherwise)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _shortened(text: str, size: int) -> str:
    """To `size` bytes once gRPC has percent-encoded it."""
    encoded = quote(text[: size + 1], _PRINTABLE.replace("%", ""))
    return text if len(encoded) <= size else unquote(encoded[:size], errors="ignore") + "..."
