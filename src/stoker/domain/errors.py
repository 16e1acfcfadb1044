"""Everything that Stoker refuses or fails to do on purpose. Adapters choose the status for each.

Messages are TorchServe's, since clients match on them. What TorchServe does not say goes in `cause`.
"""

from collections.abc import Sequence
from enum import Enum

from stoker.domain.incident import Incident
from stoker.domain.secrets import redact


class StokerError(Exception):
    """A refusal or failure whose message and cause are meant for users. Both are redacted."""

    def __init__(self, message: str, cause: str = "", incident: Incident | None = None) -> None:
        self.message, self.cause = redact(message), redact(cause)
        super().__init__(self.message)
        self.incident = incident

    def __str__(self) -> str:
        return f"{self.message} {self.cause}".strip()


class ConfigError(StokerError):
    """A setting, flag or file that the server cannot start with."""


class BadRequest(StokerError):
    """A parameter or body is missing or malformed."""


class ModelNotFound(StokerError):
    """No model of this name is registered."""

    def __init__(self, model: str) -> None:
        super().__init__(f"Model not found: {model}")


class VersionNotFound(StokerError):
    """The model is registered, but not in this version."""

    def __init__(self, model: str, version: str) -> None:
        super().__init__(f"Model version: {version} does not exist for model: {model}")


class ArchiveNotFound(StokerError):
    """Nothing is at the URL, or the URL is not allowed."""


class BadArchive(StokerError):
    """An archive or folder cannot be read as a model."""


class DownloadFailed(StokerError):
    """An archive could not be fetched from its URL."""


class ArchiveExists(StokerError):
    """A download's file name is taken in the store."""


class InstallFailed(StokerError):
    """A model's requirements could not be installed. `output` is the installer's."""

    def __init__(self, model: str, output: list[str]) -> None:
        super().__init__(f"Custom pip package installation failed for model {model}")
        self.output = output


class AlreadyRegistered(StokerError):
    """This name and version are taken."""

    def __init__(self, model: str, version: str) -> None:
        super().__init__(f"Model version {version} is already registered for model {model}")
        self.model = model


class DefaultVersionInUse(StokerError):
    """The default version cannot be removed while the model has others."""

    def __init__(self, model: str) -> None:
        super().__init__(f"Cannot remove default version for model {model}")


class VersionNotReady(StokerError):
    """The version has failed, or is still being registered."""

    def __init__(self, model: str, version: str, action: str, incident: Incident | None) -> None:
        state = "has failed" if incident else "is still being registered"
        message = f"Model {f'{model} {version}'.strip()} {state}, so it cannot be {action}."
        super().__init__(message, incident.cause if incident else "", incident)


class Conflict(StokerError):
    """A rollout or a rollback makes no sense as the model's versions now stand."""


class NotSaved(StokerError):
    """A change could not be written to a snapshot, so a restart would undo it."""

    def __init__(self, reason: str, outcome: str = "The change is in effect, but a restart would undo it.") -> None:
        super().__init__("The change could not be saved.", f"{reason} {outcome}")
        self.reason = reason


class WorkersFailed(StokerError):
    """A model's workers did not load."""

    def __init__(self, model: str, version: str, incident: Incident | None) -> None:
        cause = incident.cause if incident else "The model was unregistered, or the server stopped, while it loaded."
        super().__init__(f"Failed to start workers for model {model} version: {version}", cause, incident)


class NoRoom(StokerError):
    """Too little memory is free to try loading a model."""

    def __init__(self, model: str, resource: str = "memory", incident: Incident | None = None) -> None:
        cause = f"The server is too short of {resource} to load {model}. Unload another model."
        super().__init__("Out of resources", cause, incident)


class Failure(Enum):
    """Why a call got no reply from its handler. The values are all that an inference client is told."""

    HANDLER_RAISED = "The handler raised an exception."
    REJECTED = "The handler rejected the request."
    NOT_A_LIST = "The handler did not return a list."
    WRONG_LENGTH = "The handler did not return one item for each request of the batch."
    UNSERIALISABLE = "The handler's result cannot be written as JSON."
    RESPONSE_TOO_LARGE = "The reply is larger than max_response_size."
    OUT_OF_MEMORY = "The handler ran out of memory."
    GPU_ERROR = "The GPU reported an error."
    KILLED_FOR_MEMORY = "The worker ran out of memory and was killed."
    KILLED = "The worker was killed."
    CRASHED = "The worker crashed."
    TIMED_OUT = "The request timed out."
    EXPIRED = "The request timed out in the queue."
    SLOW_READER = "The client did not read the stream in time."
    STILL_LOADING = "The model is still loading."
    MODEL_FAILED = "The model failed to load."
    NO_WORKERS = "The model has no workers."
    QUEUE_FULL = "The model's queue is full."
    NO_ROOM_FOR_REQUEST = "Other large requests and replies take up the memory that is free."
    NO_ROOM_FOR_REPLY = "The handler answered, but other large requests and replies take up the memory that is free."
    NO_TICKET = "Every worker is busy."
    NO_SEQUENCE_SLOT = "The model has no room for another sequence."
    SEQUENCE_LOST = "The worker that held this sequence is gone."
    NOT_TYPED = "Its handler is written for TorchServe or MMS. Send its requests to /predictions."
    SHUTTING_DOWN = "The server is shutting down."


class CallFailed(StokerError):
    """`status` and `message` are set only by a handler's refusal, and `kind` and `fields` only by a typed one's."""

    kind = ""
    fields: Sequence[tuple[str, str]] = ()  # each wrong field's name, and what is wrong with it

    def __init__(
        self, failure: Failure, model: str, incident: Incident | None = None, status: int = 0, message: str = ""
    ) -> None:
        super().__init__(message, failure.value, incident)
        self.failure = failure
        self.model = model
        self.status = status
