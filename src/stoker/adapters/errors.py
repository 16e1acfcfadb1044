"""The status, type and message that TorchServe gives for each error, with Stoker's additions beside them."""

from typing import Any

from stoker.domain import errors
from stoker.domain.errors import CallFailed, Failure, StokerError
from stoker.domain.incident import Kind
from stoker.domain.tasks import CannotServe
from stoker.policy.incident_text import as_json

_INTERNAL, _UNAVAILABLE = "InternalServerException", "ServiceUnavailableException"
_NO_WORKER = (
    'Model "{model}" has no worker to serve inference request. Please use scale workers API to add workers. '
    "If this is a sequence inference, please check if it is closed, or expired; or exceeds maxSequenceJobQueueSize"
)
_SHORT_OF_MEMORY = "The server is short of memory. Try again later."


class Refused(StokerError):
    """What an adapter turns down before the engine hears of it."""

    def __init__(self, status: int, kind: str, message: str, cause: str = "") -> None:
        super().__init__(message, cause)
        self.status, self.kind = status, kind


def not_found() -> Refused:
    return Refused(404, "ResourceNotFoundException", "Requested resource is not found, please refer to API document.")


def not_allowed(cause: str = "") -> Refused:
    message = "Requested method is not allowed, please refer to API document."
    return Refused(405, "MethodNotAllowedException", message, cause)


def bad_token() -> Refused:
    # TorchServe answers 400, not 401.
    message = "Token Authorization failed. Token either incorrect, expired, or not provided correctly"
    cause = "Send the header Authorization: Bearer KEY. Keys that the server made are in its key_file.json."
    return Refused(400, "InvalidKeyException", message, cause)


def too_large(limit: int) -> Refused:
    return Refused(413, "RequestTooLargeException", f"The request is larger than max_request_size ({limit} bytes).")


def no_room() -> Refused:
    return Refused(503, _UNAVAILABLE, _SHORT_OF_MEMORY, Failure.NO_ROOM_FOR_REQUEST.value)


def refusal_reason(error: Refused | errors.BadRequest) -> str:
    """The reason under which the dashboard counts a prediction that never reached its model."""
    if isinstance(error, errors.BadRequest):
        return "bad_request"
    reasons = {"InvalidKeyException": "wrong_or_expired_key", "RequestTooLargeException": "too_large"}
    return reasons.get(error.kind, f"status_{error.status}")


_ERRORS: dict[type[StokerError], tuple[int, str]] = {
    errors.BadRequest: (400, "BadRequestException"),
    errors.BadArchive: (400, "InvalidModelException"),
    CannotServe: (400, "InvalidModelException"),
    errors.DownloadFailed: (400, "DownloadArchiveException"),
    errors.InstallFailed: (400, "ModelException"),
    errors.DefaultVersionInUse: (403, "InvalidModelVersionException"),
    errors.ModelNotFound: (404, "ModelNotFoundException"),
    errors.ArchiveNotFound: (404, "ModelNotFoundException"),
    errors.VersionNotFound: (404, "ModelVersionNotFoundException"),
    errors.AlreadyRegistered: (409, "ConflictStatusException"),
    errors.VersionNotReady: (409, "ConflictStatusException"),
    errors.Conflict: (409, "ConflictStatusException"),
    errors.NoRoom: (507, _INTERNAL),
}

# Any other failure is a 503 that says that there is no worker.
_FAILURES = {
    # TorchServe answers 503, not 500, when a handler raises, and clients' retry rules depend on it.
    Failure.HANDLER_RAISED: (503, _INTERNAL, "Prediction failed"),
    Failure.NOT_A_LIST: (503, _INTERNAL, "Invalid model predict output"),
    Failure.WRONG_LENGTH: (503, _INTERNAL, "number of batch response mismatched"),
    Failure.UNSERIALISABLE: (503, _INTERNAL, "Unsupported model output data type."),
    Failure.RESPONSE_TOO_LARGE: (500, _INTERNAL, "Response size exceeds max_response_size."),
    Failure.OUT_OF_MEMORY: (507, _INTERNAL, "Out of resources"),
    Failure.GPU_ERROR: (507, _INTERNAL, "Out of resources"),
    Failure.KILLED_FOR_MEMORY: (507, _INTERNAL, "Worker died."),
    Failure.KILLED: (500, _INTERNAL, "Worker died."),
    Failure.CRASHED: (500, _INTERNAL, "Worker died."),
    Failure.TIMED_OUT: (500, _INTERNAL, "Worker died."),
    Failure.NO_ROOM_FOR_REQUEST: (503, _UNAVAILABLE, _SHORT_OF_MEMORY),
    Failure.NO_ROOM_FOR_REPLY: (503, _UNAVAILABLE, _SHORT_OF_MEMORY),
    Failure.NOT_TYPED: (400, "UnsupportedRouteException", "This model serves none of OpenAI's routes."),
    Failure.EXPIRED: (503, _UNAVAILABLE, "The request waited longer than clientTimeoutInMills."),
}


def describe_error(error: StokerError, in_detail: bool) -> dict[str, Any]:
    """Without `in_detail` nothing is shown that a handler wrote, since that can hold another caller's input."""
    status, kind, message = _in_torchserves_words(error)
    body: dict[str, Any] = {"code": status, "type": kind, "message": message}
    if isinstance(error, CallFailed) and error.fields:
        return {**body, "fields": [{"name": name, "message": text} for name, text in error.fields]}
    incident = error.incident
    if error.cause and (in_detail or not incident or isinstance(error, CallFailed)):
        body["cause"] = error.cause
    elif incident:
        body["cause"] = (Failure.OUT_OF_MEMORY if status == 507 else Failure.MODEL_FAILED).value
    if incident:
        body["incident"] = incident.id
        if in_detail:
            body["detail"] = as_json(incident)
    return body


def says_no_worker(error: CallFailed) -> bool:
    """Whether TorchServe's message for this failure is the one that there is no worker."""
    return error.failure is not Failure.REJECTED and error.failure not in _FAILURES


def _in_torchserves_words(error: StokerError) -> tuple[int, str, str]:
    if isinstance(error, Refused):
        return error.status, error.kind, error.message
    if isinstance(error, CallFailed):
        if error.kind:
            return error.status, error.kind, error.message
        if error.failure is Failure.REJECTED:
            return 507 if error.status == 413 else error.status, _INTERNAL, error.message  # TorchServe's oddity
        return _FAILURES.get(error.failure) or (503, _UNAVAILABLE, _NO_WORKER.format(model=error.model))
    if isinstance(error, errors.WorkersFailed) and error.incident and error.incident.kind is Kind.OUT_OF_MEMORY:
        return 507, _INTERNAL, error.message
    return (*_ERRORS.get(type(error), (500, _INTERNAL)), error.message)


def for_kserve_too(body: dict[str, Any], path: str) -> dict[str, Any]:
    """The clients of KServe and Triton read the key `error` alone."""
    if not path.startswith(("/v1/", "/v2/")):
        return body
    return {**body, "error": error_sentence(body)}


def error_sentence(body: dict[str, Any]) -> str:
    """All that one of `describe_error`'s errors says, for clients that show one string."""
    incident = f" (incident {body['incident']})" if "incident" in body else ""
    return f"{body['message']} {body.get('cause', '')}".strip() + incident
