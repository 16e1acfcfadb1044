"""What a worker tells the front, apart from replies. Each report crosses as JSON and is validated on arrival."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from stoker.wire.orders import ImportStep

# Why a batch, or one call of it, failed.
Reason = Literal[
    "raised",
    "rejected",  # with a status and message of the handler's own
    "reported",  # the handler set a 5xx status itself, and its reply follows
    "not_a_list",
    "wrong_length",
    "unserialisable",
    "too_large",
    "interrupted",  # it was overdue, and its task has been cancelled
    "left_running",  # it was overdue in mid-stream. Its task runs on, so the worker must be replaced.
]


@dataclass(frozen=True)
class StackFrame:
    """One line of a traceback."""

    file: str
    line: int
    function: str
    source: str = ""


@dataclass(frozen=True)
class Raised:
    """One exception of a chain."""

    type: str  # the class's bare name
    module: str
    message: str
    frames: list[StackFrame] = field(default_factory=list)  # outermost first, without Stoker's own


@dataclass(frozen=True)
class Trouble:
    """An exception, and what only the worker can find out about it."""

    chain: list[Raised]  # the one that was caught, then its causes
    facts: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Loaded:
    """`initialize` has returned."""

    is_template: bool = False  # this process will fork workers instead of serving
    schema: dict[str, Any] | None = None  # only of a typed handler


@dataclass(frozen=True)
class LoadFailed:
    """The import or `initialize` raised, and the worker is about to end."""

    trouble: Trouble


@dataclass(frozen=True)
class Exiting:
    """The handler called `sys.exit`, or raised something else that is meant to end a process."""

    trouble: Trouble


@dataclass(frozen=True)
class ThreadFailed:
    """An exception ended a thread of the handler's, during the load or later. The fact `thread` has its name."""

    trouble: Trouble


@dataclass(frozen=True)
class BatchFailed:
    """A batch, or one call of it, has no reply from the handler."""

    batch: int
    reason: Reason
    trouble: Trouble
    index: int | None = None  # the one call that failed, when the others get their replies
    status: int = 0  # of a PredictionException
    message: str = ""  # likewise
    is_withheld: bool = False  # the message is left out, since it may quote one call of the batch to the others
    kind: str = ""  # of a typed handler's refusal, the type in the error's body
    fields: list[tuple[str, str]] = field(default_factory=list)  # likewise, the wrong fields and what is wrong


@dataclass(frozen=True)
class Notice:
    """Something that the operator should know, though nothing failed. Logged once for each model."""

    topic: str
    text: str


@dataclass(frozen=True)
class GpuCheckBegan:
    """Sent before the first CUDA call, so that the front can put a deadline on it."""


@dataclass(frozen=True)
class TorchGpu:
    """What the torch build supports, and what it sees of the worker's GPU."""

    torch_version: str
    cuda_version: str | None  # None in a CPU build
    architectures: list[str]  # such as sm_80 and compute_90
    available: bool
    name: str = ""
    capability: tuple[int, int] | None = None
    complaint: str = ""  # torch's own warning or error when CUDA is not available


@dataclass(frozen=True)
class GpuCheckEnded:
    """The test kernel ran, or there was no device to run it on."""


@dataclass(frozen=True)
class WeightsShared:
    """The weights that this process now maps from files."""

    files: list[str]  # names in the weights folder that this process has mapped
    size: int  # bytes


@dataclass(frozen=True)
class SharedFileCreated:
    """The handler has created this file in /dev/shm since it loaded."""

    path: str


@dataclass(frozen=True)
class Holder:
    """One object that holds much memory."""

    path: str  # handler.frames
    description: str  # list of 61 ndarrays
    size: int  # bytes
    keeps_autograd_graph: bool = False


@dataclass(frozen=True)
class Census:
    """Who holds a worker's memory, biggest first. The model's weights are not among the holders."""

    holders: list[Holder]
    complete: bool  # False when the look ran into its bounds


@dataclass(frozen=True)
class ImportsMade:
    """What a load that worked has imported and changed."""

    steps: list[ImportStep]  # the imports of libraries that a template could make for it, if they were recorded
    stopped_at: str  # the first library that it could not
    own_files: list[str]  # the model's own modules
    changed: list[str]  # the names of variables, and sys.path
    modules: int  # how many it imported


@dataclass(frozen=True)
class LibrariesImported:
    """A template is ready to fork."""

    modules: int
    seconds: float
    asked: list[str]  # the top-level names that were looked for, found or not
    stamps: dict[str, tuple[int, int]]  # the time and size of what the libraries were imported from


@dataclass(frozen=True)
class ImportRefused:
    """One import of a template's list may not be made in advance. The process is about to end."""

    index: int
    reason: str  # a clause, such as "it holds a socket open"


@dataclass(frozen=True)
class Forked:
    """A template has forked a process, or has failed to if `pid` is 0."""

    pid: int
    errno: int = 0
