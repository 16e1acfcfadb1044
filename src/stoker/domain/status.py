"""How models and workers stand at one moment."""

from dataclasses import dataclass, field
from enum import Enum

from stoker.domain.incident import Incident
from stoker.domain.rollout import RolloutStatus
from stoker.domain.spec import ModelSpec, Tuning


class Health(Enum):
    """Whether the server, or one model, would serve a request."""

    READY = "ready"
    LOADING = "loading"
    DRAINING = "draining"
    FAILED = "failed"


class ModelState(str, Enum):
    """The state of one model version, as operators see it."""

    NO_WORKERS = "no_workers"  # none was asked for
    LOADING = "loading"
    READY = "ready"  # has a loaded worker, or is replacing one and has not failed to
    IDLE = "idle"  # unloaded for lack of requests; the next one loads it
    FAILED = "failed"


class WorkerState(str, Enum):
    """The state of a worker, in TorchServe's words."""

    LOADING = "LOADING"
    READY = "READY"
    UNLOADING = "UNLOADING"  # finishing its calls before it stops


@dataclass(frozen=True)
class ProcessMemory:
    """In bytes."""

    rss: int = 0
    pss: int = 0
    private: int = 0
    shared: int = 0


@dataclass(frozen=True)
class WorkerStatus:
    """One worker at one moment, for descriptions and metrics."""

    id: str
    name: str  # W-9000-model_1.0
    state: WorkerState
    pid: int
    started_at: float  # seconds since the epoch
    gpu_id: int | None
    requests: int
    gpu_memory: int | None = None  # bytes, as the GPU's budget has worked them out
    is_warm: bool = field(default=False, kw_only=True)  # it was forked from a template


@dataclass(frozen=True)
class OnDemandFigures:
    """How often a model that loads on demand has come and gone."""

    loads: int
    evictions: int
    cold_waits: int  # calls that found it without a worker
    cold_wait_seconds: float


@dataclass(frozen=True)
class StageSeconds:
    """Running totals of where the requests that a handler has answered spent their time.

    A request waits for its whole batch, so a batch's time counts for each request, and the stages add up to latency.
    """

    requests: int = 0
    queue: float = 0.0
    decode: float = 0.0
    handler: float = 0.0
    encode: float = 0.0
    transfer: float = 0.0  # to the worker and back, with any wait in its socket

    def by_stage(self) -> dict[str, float]:
        return {stage: seconds for stage, seconds in vars(self).items() if stage != "requests"}


@dataclass(frozen=True)
class ModelStatus:
    """One model version at one moment, for descriptions and metrics."""

    spec: ModelSpec
    tuning: Tuning
    state: ModelState
    is_default: bool
    uses_gpu: bool
    workers: list[WorkerStatus]
    pending: int  # calls that wait
    replacements: dict[str, int]  # workers replaced, by reason
    notices: dict[str, str]  # by topic
    incidents: list[Incident]  # the latest first
    loading: int = 0  # workers, even those that have no process yet and so are not listed
    awaiting_template: tuple[WorkerStatus, ...] = ()  # those of them that wait for their libraries
    on_demand: OnDemandFigures | None = None
    stages: StageSeconds | None = None  # None where this process runs no worker of the model
    warm_start_note: str = ""  # why workers start cold, or import some libraries themselves
    batching_note: str = ""  # what was learnt about the cost of its batches
    rollout: RolloutStatus | None = None  # the model's running or latest one, if that is of this version
    is_open: bool = True  # False while its archive is being opened, or cannot be; little of `spec` is known then
