"""A failure, its evidence, and what to do about it."""

from dataclasses import dataclass, field
from enum import Enum

from stoker.wire.reports import Holder, Raised, StackFrame


class Kind(str, Enum):
    """The sort of thing that went wrong."""

    BAD_ARCHIVE = "bad_archive"
    INSTALL_FAILED = "install_failed"
    LOAD_ERROR = "load_error"
    LOAD_TIMEOUT = "load_timeout"
    HANDLER_ERROR = "handler_error"
    BAD_OUTPUT = "bad_output"
    RESPONSE_TOO_LARGE = "response_too_large"
    TIMEOUT = "timeout"
    CRASH = "crash"
    GPU_ERROR = "gpu_error"
    OUT_OF_MEMORY = "out_of_memory"
    MEMORY_LEAK = "memory_leak"
    ROLLBACK = "rollback"


class Phase(str, Enum):
    """What a model or worker was doing when it went wrong."""

    UNPACK = "unpack"
    INSTALL = "install"
    IMPORT = "import"
    INITIALIZE = "initialize"
    REQUEST = "request"
    IDLE = "idle"


class Outlook(str, Enum):
    """Whether trying again can help."""

    PERMANENT = "permanent"  # the same archive and environment will fail the same way
    THIS_REQUEST = "this_request"  # the worker is fine
    TRANSIENT = "transient"
    POISONED = "poisoned"  # only a fresh process will do
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class MemoryFigures:
    """In bytes."""

    limit: int
    limit_source: str  # cgroup, host, memory_limit or learnt
    used: int
    workers: dict[str, int] = field(default_factory=dict)  # the last known size of each, by name
    growth_per_request: int = 0
    holders: list[Holder] = field(default_factory=list)
    oom_kill_count_rose: bool = False
    front: int = 0  # the size of the server's own process, if it is known


@dataclass(frozen=True)
class Evidence:
    """What was observed of a fault, without any interpretation."""

    exceptions: list[Raised] = field(default_factory=list)  # the one that was caught, then its causes
    signal: str | None = None  # SIGSEGV
    exit_code: int | None = None
    stack: list[StackFrame] = field(default_factory=list)  # where a worker stood or crashed, outermost first
    output: list[str] = field(default_factory=list)  # its last lines
    memory: MemoryFigures | None = None
    facts: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    """What a rule makes of the evidence: the cause, and the fix."""

    kind: Kind
    cause: str
    advice: str  # empty when the evidence supports none
    outlook: Outlook
    rule: str | None = None  # the name of the rule that matched


@dataclass(frozen=True)
class Fault:
    """What the engine saw. A diagnosis may refine `kind`: a SIGKILL can turn out to be a memory kill."""

    kind: Kind
    model: str
    version: str
    phase: Phase
    evidence: Evidence
    model_dir: str = ""
    diagnosis: Diagnosis | None = None  # when whoever saw the fault already knows the cause


@dataclass
class Incident:
    """A diagnosed fault as operators see it, with its repeats counted."""

    id: str
    kind: Kind
    model: str
    version: str
    phase: Phase
    cause: str
    advice: str
    outlook: Outlook
    rule: str | None
    evidence: Evidence
    fingerprint: str  # equal for repeats of one fault
    first_seen: float  # seconds since the epoch
    last_seen: float
    count: int = 1
