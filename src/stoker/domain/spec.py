"""What a model is, and how it is to be run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

from stoker.domain.rollout import Plan
from stoker.wire.orders import Input

# Some of Tuning's fields, by name: what one source (a YAML file, a register call) has to say.
Overrides = Mapping[str, Any]


KindName = Literal[
    "boolean", "count", "delay", "files", "gpus", "mapping", "memory", "milliseconds", "positive", "seconds",
    "seconds_or_zero", "size", "text",
]  # fmt: skip


class KeyDeclaration(NamedTuple):
    """How one of Tuning's fields is written in a model's YAML, the `models` setting and snapshots."""

    name: str
    kind: KindName | tuple[str, ...]  # config/model_keys.py parses each; a tuple lists the choices
    help: str
    setting: str | None = None  # the server's setting that gives the default
    shown_default: str | None = None  # for the manual, where neither that nor the field's default says it all
    ours: bool = False  # TorchServe lacks it; it may be spelt in snake_case too


def _key(default: Any, name: str, kind: KindName | tuple[str, ...], help: str, **more: Any) -> Any:
    metadata = {"key": KeyDeclaration(name, kind, help, **more)}
    return (
        field(default_factory=dict, metadata=metadata) if default == {} else field(default=default, metadata=metadata)
    )


@dataclass(frozen=True)
class Tuning:
    """How one model is run. Each field is its setting's only declaration: parsing and the manual follow from it."""

    min_workers: int = _key(
        0,
        "minWorkers",
        "count",
        "How many workers to start. It is at least 1.",
        shown_default="`default_workers_per_model`",
    )
    max_workers: int = _key(
        0,
        "maxWorkers",
        "count",
        "The most workers that may run. With `autoscale`, Stoker adds workers up to this number.",
        shown_default="`minWorkers`",
    )
    threads: int = _key(
        0,
        "threads",
        "count",
        "The threads that each worker's numerical libraries use. It overrides `OMP_NUM_THREADS`.",
        shown_default="the worker's share of the CPUs",
        ours=True,
    )
    batch_size: int = _key(
        1,
        "batchSize",
        "positive",
        "The most requests in one call of the handler.",
        shown_default="1, or 8 for `predict_batch`",
    )
    # None is "auto": an idle worker never waits.
    max_batch_delay: int | None = _key(
        100,
        "maxBatchDelay",
        "delay",
        "How long a worker waits for a [batch](batching.md) to fill.",
        setting="default_max_batch_delay",
    )
    response_timeout: float = _key(
        120, "responseTimeout", "seconds", "How long the handler may take.", setting="default_response_timeout"
    )
    startup_timeout: float = _key(
        120,
        "startupTimeout",
        "seconds_or_zero",
        "How long a worker may take to load. 0 means no limit.",
        setting="default_startup_timeout",
    )
    job_queue_size: int = _key(
        100, "jobQueueSize", "positive", "How many requests may wait. Further ones get 503.", setting="job_queue_size"
    )
    use_job_ticket: bool = _key(
        False, "useJobTicket", "boolean", "Answer 503 when no worker is free, instead of queueing the request."
    )
    max_retry_timeout: float = _key(
        300,
        "maxRetryTimeoutInSec",
        "seconds_or_zero",
        "How long loads may keep failing before the model [counts as failed](readiness.md#failed-loads).",
    )
    client_timeout: int = _key(
        0,
        "clientTimeoutInMills",
        "milliseconds",
        "A request that waits in the queue for longer than this gets 503. 0 means no limit.",
    )
    device_type: str | None = _key(
        None,
        "deviceType",
        ("cpu", "gpu"),
        "Whether the model runs on the CPU or on a GPU.",
        shown_default="a GPU if there is one",
    )
    device_ids: tuple[int, ...] = _key(
        (), "deviceIds", "gpus", "The numbers of the GPUs that the model may use.", shown_default="all"
    )
    parallel_type: str = _key(
        "",
        "parallelType",
        ("pp", "tp", "pptp", "custom"),
        "Makes each worker a group of processes under torchrun. With `custom`, a worker is instead one process with "
        "several GPUs.",
    )
    parallel_level: int = _key(
        0, "parallelLevel", "count", "How many processes, or with `custom` how many GPUs, one such worker has."
    )
    torchrun: Mapping[str, Any] = _key(
        {}, "torchrun", "mapping", "Options for torchrun. `nproc-per-node` sets `parallelLevel`."
    )
    sequence_batching: bool = _key(
        False,
        "sequenceBatching",
        "boolean",
        "Send all requests of a [sequence](readiness.md#sequences) to one worker, in order.",
    )
    sequence_max_idle: int = _key(
        0, "sequenceMaxIdleMSec", "milliseconds", "End a sequence after this long without a request. 0 means never."
    )
    sequence_timeout: int = _key(
        0, "sequenceTimeoutMSec", "milliseconds", "End a sequence when it reaches this age. 0 means never."
    )
    max_num_sequence: int = _key(1, "maxNumSequence", "positive", "How many sequences may be open at once.")
    max_sequence_job_queue_size: int = _key(
        1, "maxSequenceJobQueueSize", "positive", "How many requests of one sequence may wait."
    )
    continuous_batching: bool = _key(
        False,
        "continuousBatching",
        "boolean",
        "Let requests join and leave a batch while it runs, as in text generation.",
    )
    async_communication: bool = _key(
        False,
        "asyncCommunication",
        "boolean",
        "If the handler is a coroutine, run several requests concurrently in each worker.",
    )
    use_venv: bool = _key(
        False, "useVenv", "boolean", "Install the model's requirements in a virtual environment of its own."
    )
    interpreter: str | None = _key(
        None,
        "pythonExecutable",
        "text",
        "The Python interpreter that runs the model's workers. It must be 3.9 or later.",
        shown_default="the server's",
        ours=True,
    )
    idempotent: bool = _key(
        False,
        "idempotent",
        "boolean",
        "Declares that the handler has no side effects, so Stoker may run a request again if its worker died or its "
        "batch failed.",
        setting="default_idempotent",
        shown_default="`default_idempotent`; `true` for the built-in handlers",
        ours=True,
    )
    autoscale: bool = _key(
        False,
        "autoscale",
        "boolean",
        "Let the number of workers follow demand, between `minWorkers` and `maxWorkers`.",
        setting="autoscale",
        ours=True,
    )
    autoscale_queue_delay: int = _key(
        100,
        "autoscaleQueueDelay",
        "milliseconds",
        "With `autoscale`, add workers when requests wait longer than this.",
        ours=True,
    )
    autoscale_down_seconds: float = _key(
        30,
        "autoscaleDownSeconds",
        "seconds",
        "With `autoscale`, how long demand must stay low before workers are stopped.",
        ours=True,
    )
    idle_unload_seconds: float = _key(
        0,
        "idleUnloadSeconds",
        "seconds_or_zero",
        "Stop all workers after this long without a request. 0 means never.",
        setting="idle_unload_seconds",
        ours=True,
    )
    preload_model: bool = _key(
        False,
        "preloadModel",
        "boolean",
        "Load the model once, and fork its workers from the loaded process.",
        setting="preload_model",
        ours=True,
    )
    pinned: bool = _key(
        False,
        "pinned",
        "boolean",
        "With `load_on_demand`, never unload this model to make room for another.",
        ours=True,
    )
    warm_start: bool = _key(
        True,
        "warmStart",
        "boolean",
        "Import the model's libraries once, and fork its workers.",
        setting="warm_start",
        ours=True,
    )
    share_weights: bool = _key(
        True,
        "shareWeights",
        "boolean",
        "Let workers share one copy of equal weights on the CPU.",
        setting="share_weights",
        ours=True,
    )
    max_requests_per_worker: int = _key(
        0,
        "maxRequestsPerWorker",
        "count",
        "Replace a worker after about this many requests.",
        setting="max_requests_per_worker",
        ours=True,
    )
    max_worker_memory: int = _key(
        0,
        "maxWorkerMemory",
        "memory",
        "Replace a worker before it grows past this size.",
        setting="max_worker_memory",
        ours=True,
    )
    max_request_size: int = _key(
        6553500,
        "maxRequestSize",
        "size",
        "The largest request body for this model.",
        setting="max_request_size",
        ours=True,
    )
    max_response_size: int = _key(
        6553500, "maxResponseSize", "size", "The largest reply of this model.", setting="max_response_size", ours=True
    )
    warmup: tuple[str, ...] = _key(
        (),
        "warmup",
        "files",
        "Sample requests, as files in the model's folder. Each worker [answers them before it is "
        "ready](readiness.md#warming-up).",
        ours=True,
    )


TUNING_KEYS: dict[str, KeyDeclaration] = {each.name: each.metadata["key"] for each in fields(Tuning)}  # by field


@dataclass(frozen=True)
class Origin:
    """Where a model's archive was found, which is where a restart looks for it."""

    location: str  # a path in the store, or an absolute one
    sha256: str = ""  # only of a download, whose copy in the store is at `location`


@dataclass(frozen=True)
class Registration:
    """A wish to serve what is at `url`."""

    url: str
    name: str | None = None
    handler: str | None = None
    runtime: str | None = None
    initial_workers: int | None = None
    batching: Overrides = field(default_factory=dict)  # beats the model's YAML
    timeouts: Overrides = field(default_factory=dict)  # yields to the YAML and the `models` setting
    pinned: Overrides = field(default_factory=dict)  # beats everything: a snapshot, a flag of `stoker serve`
    make_default: bool = False
    was_default: bool = False  # before the present default, so a rollback returns to it
    rollout: Plan | None = None  # that an earlier server had begun
    is_restored: bool = False  # this start does not name it, but a choice of default needs it
    at_startup: bool = False
    hidden: bool = False  # left out of listings, as a workflow's functions are
    transient: bool = False  # left out of snapshots, as a workflow's models are
    from_command_line: bool = False  # a path of the operator's own: relative to the working directory, `..` allowed
    s3_sse_kms: bool = False
    origin: Origin | None = None  # set by opening the model, or by a snapshot; None if `url` says it all
    version: str | None = None  # what a snapshot recorded; an archive that holds another is refused


class SavedModel(NamedTuple):
    """One version that a restart must bring back."""

    version: str  # empty if its archive has never been read
    registration: Registration
    tuning: Tuning | None  # None, like the runtime, while it is not open
    runtime: str | None
    is_default: bool
    was_default: bool = False
    rollout: Plan | None = None
    is_chosen: bool = False  # an operator picked this model's default while the server ran


class ChosenVersions(NamedTuple):
    """What operators chose for one model, for a restart that has no snapshot."""

    default: str
    previous: str | None
    candidate: str | None  # it was being rolled out, by `plan`
    plan: Plan | None
    named: Mapping[str, str]  # where the versions that the start named were, by version
    named_default: str | None  # which of those places the config file made the default, if any
    added: list[Registration]  # those of the three versions that were registered later


@dataclass(frozen=True)
class ModelSpec:
    """An opened model: its identity, its files and its handler."""

    name: str
    version: str
    handler: str
    runtime: str
    directory: Path
    manifest: dict[str, Any] | None
    model_yaml: dict[Any, Any]
    registration: Registration
    python: str  # the interpreter of its workers
    size: int = 0  # of its files, roughly
    import_paths: tuple[str, ...] = ()
    facts: Mapping[str, str] = field(default_factory=dict)  # about the archive, for diagnosis
    handler_api: str = "ts"
    warmup: tuple[Input, ...] = field(default=(), repr=False)  # each with its file's name
    unmet_requirements: str = ""  # a sentence about the pinned packages that its workers lack
    # What a typed handler takes and gives. None for any other handler, and until a worker has loaded.
    schema: Mapping[str, Any] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def hub_id_of(manifest: Mapping[str, Any] | None, url: str) -> str | None:
    """A model's id on the Hugging Face Hub. While it is being downloaded, only its URL tells."""
    if url.startswith("hf://"):
        return url.removeprefix("hf://").partition("@")[0]
    hub_id: str | None = ((manifest or {}).get("model") or {}).get("hubId")
    return hub_id
