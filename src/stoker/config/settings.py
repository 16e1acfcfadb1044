"""Every setting, declared once. docs/settings.md is generated from this file."""
# ruff: noqa: RUF009

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from stoker.config import kinds
from stoker.config.addresses import Address
from stoker.config.declaration import Declaration, Profile, setting
from stoker.config.kinds import BOOLEAN, COUNT, MEMORY, MILLISECONDS, PATH, PORT, POSITIVE, SECONDS, SIZE, TEXT

__all__ = ["DECLARATIONS", "NO_EFFECT", "SECTIONS", "TOKEN_VARIABLES", "Profile", "Settings"]

TOKEN_VARIABLES = {
    "inference": "STOKER_INFERENCE_TOKEN",
    "management": "STOKER_MANAGEMENT_TOKEN",
    "API": "STOKER_API_TOKEN",
}

# The manual's headings, by the key that each stands above.
SECTIONS = {
    "inference_address": "Listeners",
    "enable_grpc": "gRPC",
    "enable_model_api": "Access",
    "private_key_file": "TLS",
    "model_store": "Models",
    "default_workers_per_model": "Workers",
    "job_queue_size": "Requests",
    "default_response_timeout": "Timeouts and failures",
    "memory_limit": "Memory",
    "enable_metrics_api": "Metrics and logs",
    "enable_envvars_config": "Environment",
}


@dataclass(frozen=True)
class Settings:
    """`Settings()` has TorchServe's defaults. `load_settings` applies those of the other commands."""

    inference_address: Address = setting(
        Address("http", "127.0.0.1", 8080), kinds.address(80, 443), "The address on which predictions are served."
    )
    management_address: Address = setting(
        Address("http", "127.0.0.1", 8081),
        kinds.address(8081, 8444),
        "The address of the management API. If it equals `inference_address`, that one port has all routes.",
    )
    metrics_address: Address = setting(
        Address("http", "127.0.0.1", 8082),
        kinds.address(8082, 8445),
        "The address from which Prometheus scrapes metrics.",
    )
    cors_allowed_origin: str | None = setting(
        None, TEXT, "The origin whose pages may call the server. Sent as `Access-Control-Allow-Origin`."
    )
    cors_allowed_methods: str | None = setting(None, TEXT, "Sent as `Access-Control-Allow-Methods`.")
    cors_allowed_headers: str | None = setting(
        None,
        TEXT,
        "Sent as `Access-Control-Allow-Headers`. If an origin is set, the default is `Content-Type, Authorization`.",
    )
    ts_open_inference_protocol: bool = setting(
        False,
        BOOLEAN,
        "Serve KServe's v2 health routes and gRPC service. `TS_OPEN_INFERENCE_PROTOCOL=oip` also turns them on.",
    )

    enable_grpc: bool = setting(
        True,
        BOOLEAN,
        "Serve gRPC. Under `stoker serve`, setting any `grpc_*` key turns it on too.",
        mms=False,
        stoker=False,
    )
    grpc_inference_address: str = setting("127.0.0.1", TEXT, "The host for gRPC predictions, without a port.")
    grpc_inference_port: int = setting(7070, PORT, "The port for predictions.")
    grpc_second_inference_port: int | None = setting(
        None, PORT, "A second port for predictions. KServe's samples use both 7070 and 8081."
    )
    grpc_management_address: str = setting("127.0.0.1", TEXT, "The host for gRPC management, without a port.")
    grpc_management_port: int = setting(7071, PORT, "The port for management.")
    grpc_inference_max_connection_age_ms: int | None = setting(
        None, MILLISECONDS, "Close a connection to the inference port when it reaches this age."
    )
    grpc_inference_max_connection_age_grace_ms: int | None = setting(
        None, MILLISECONDS, "How long the calls on such a connection then get to finish."
    )
    grpc_management_max_connection_age_ms: int | None = setting(
        None, MILLISECONDS, "Close a connection to the management port when it reaches this age."
    )
    grpc_management_max_connection_age_grace_ms: int | None = setting(
        None, MILLISECONDS, "How long the calls on such a connection then get to finish."
    )
    enable_grpc_ssl: bool = setting(False, BOOLEAN, "Serve gRPC over TLS, with the same certificate as HTTPS.")

    enable_model_api: bool = setting(
        False, BOOLEAN, "Allow clients of the management API to register and unregister models.", mms=True
    )
    allowed_urls: tuple[str, ...] = setting(
        ("file://.*|http(s)?://.*",),
        kinds.PATTERNS,
        "A model's whole URL must match one of these patterns, ignoring case. An empty value allows no URL.",
        mms=("http(s)?://.*",),
        stoker=("file://.*",),
    )
    disable_token_authorization: bool = setting(
        False,
        BOOLEAN,
        "Serve without asking clients for [keys](#keys). The default becomes `false` if you supply keys, and under "
        "`stoker serve` also if the management API can be reached from other machines.",
        mms=True,
        stoker=True,
    )
    token_expiration_min: float = setting(
        60, kinds.MINUTES, "How long a key that Stoker has generated stays valid.", variable="TOKEN_EXPIRATION_TIME_MIN"
    )
    token_file: Path | None = setting(None, PATH, "A JSON file of [your own keys](#keys).")
    debug_errors: bool = setting(
        False,
        BOOLEAN,
        "Show the details of a failure to inference clients. The details can contain another caller's input.",
    )

    private_key_file: Path | None = setting(None, PATH, "The private key, as a PEM file: PKCS#8, PKCS#1 or EC.")
    certificate_file: Path | None = setting(None, PATH, "The certificate and its chain, as a PEM file.")
    keystore: Path | None = setting(
        None,
        PATH,
        "A PKCS#12 file with the key and the certificate. It takes precedence over the two PEM files. If you give "
        "neither, an `https` address gets a self-signed certificate.",
    )
    keystore_pass: str = setting(
        "changeit", kinds.PASSWORD, "The password of the key store, or of an encrypted PEM key.", secret=True
    )
    keystore_type: str = setting(
        "PKCS12", TEXT, "Stoker tells the type from the file's content. Convert a JKS store to PKCS#12."
    )

    model_store: Path | None = setting(None, PATH, "The folder that holds the model archives.")
    workflow_store: Path | None = setting(
        None, PATH, "The folder that holds the workflow archives. By default it is the model store."
    )
    load_models: tuple[str, ...] = setting((), kinds.NAMES, "Models to load at start: `[NAME=]LOCATION,...` or `all`.")
    models: Mapping[str, Any] = setting(
        {},
        kinds.MODELS,
        'Sets [model keys](#model-settings) from outside an archive: `{"NAME": {"VERSION": {"batchSize": 8}}}`. It '
        "does not load the models. Stoker warns at start about a name that matches no model.",
        variable=False,
    )
    model_snapshot: Mapping[str, Any] | None = setting(
        None,
        kinds.SNAPSHOT,
        "The models to load, in the form that a [snapshot](#snapshots) has. It replaces `load_models`.",
        variable=False,
    )
    default_service_handler: str | None = setting(None, TEXT, "The handler for a model whose archive names none.")
    service_envelope: str | None = setting(
        None,
        kinds.choice("body", "json", "kserve", "kservev2"),
        "The format that every model's requests are unwrapped from, and its replies wrapped in.",
    )
    install_py_dep_per_model: bool = setting(
        False, BOOLEAN, "Install the packages in each archive's requirements file."
    )
    max_unpacked_size: int = setting(256 * 2**30, SIZE, "The largest size that one archive may have when unpacked.")

    default_workers_per_model: int = setting(
        0,
        COUNT,
        "The number of workers for a model that does not set its own. With 0, Stoker [chooses a "
        "number](scaling.md#workers) for models that are loaded at start, and a model that is registered through the "
        "API gets no workers.",
    )
    autoscale: bool = setting(
        False,
        BOOLEAN,
        "Let the number of each model's workers [follow demand](scaling.md#workers-that-follow-demand), between "
        "`minWorkers` and `maxWorkers`.",
    )
    idle_unload_seconds: float = setting(
        0,
        kinds.SECONDS_OR_ZERO,
        "Stop a model's workers after this long without a request. The next request loads it again. 0 means never.",
    )
    load_on_demand: bool = setting(
        False, BOOLEAN, "Load each model at its first request, and [unload others to make room](on-demand.md)."
    )
    trust_remote_code: bool = setting(
        False, BOOLEAN, "Run the Python code that comes with a [model from the Hub](no-code.md#remote-code)."
    )
    truncate_texts: bool = setting(
        False,
        BOOLEAN,
        "For a model with no code, shorten [a text that is too long](no-code.md#long-texts) instead of refusing it.",
    )
    number_of_gpu: int | None = setting(None, COUNT, "How many GPUs to use. By default, all of them.")
    blacklist_env_vars: str | None = setting(
        None, kinds.PATTERN, "Environment variables whose names match this are hidden from workers."
    )
    limit_max_image_pixels: bool = setting(True, BOOLEAN, "Passed to handlers in `system_properties`.")
    ipex_enable: bool = setting(False, BOOLEAN, "Passed to workers as `TS_IPEX_ENABLE`.")
    ipex_gpu_enable: bool = setting(False, BOOLEAN, "Passed to workers as `TS_IPEX_GPU_ENABLE`.")
    initial_worker_port: int = setting(
        9000, PORT, "The first worker's id, as in `W-9000`. Despite the name, no port is opened."
    )

    job_queue_size: int = setting(
        100, POSITIVE, "How many requests may wait for one model version. Further ones get 503."
    )
    max_queued_bytes: int = setting(
        2**30,
        SIZE,
        "The total size of the requests that may wait for one model version. It also limits the unfinished uploads to"
        " one port.",
    )
    max_connections: int = setting(
        10_000,
        POSITIVE,
        "How many connections one HTTP or gRPC port accepts. It is capped at half the limit on open files.",
    )
    client_stall_timeout: float = setting(
        60,
        SECONDS,
        "How long a client may take to send its headers, and how long it may pause while sending or reading a body.",
    )
    max_request_size: int = setting(6553500, SIZE, "The largest request body or gRPC message.")
    max_response_size: int = setting(6553500, SIZE, "The largest reply.")
    default_max_batch_delay: int | None = setting(
        100,
        kinds.DELAY,
        "How long a worker waits for a [batch](batching.md) to fill. With `auto`, an idle worker never waits, and "
        "Stoker learns which requests are cheapest to run together.",
        stoker=None,
    )
    decode_input_request: bool = setting(
        True, BOOLEAN, "Parse JSON and decode text before the handler gets it. With `false`, the handler gets bytes."
    )
    ts_header_key_sequence_id: str = setting(
        "ts_request_sequence_id", TEXT, "The header that holds the id of a [sequence](readiness.md#sequences)."
    )
    ts_header_key_sequence_start: str = setting("ts_request_sequence_start", TEXT, "The header that starts a sequence.")
    ts_header_key_sequence_end: str = setting("ts_request_sequence_end", TEXT, "The header that ends a sequence.")

    default_response_timeout: float = setting(
        120, SECONDS, "How long a handler may take. **`multi-model-server` reads it as minutes**, as MMS does."
    )
    default_response_timeout_seconds: float | None = setting(
        None,
        SECONDS,
        "Under `multi-model-server` only: the same limit in seconds. It overrides `default_response_timeout`.",
    )
    default_startup_timeout: float = setting(
        120,
        kinds.SECONDS_OR_ZERO,
        "How long a worker may take to load. 0 means no limit, and is also the default under SageMaker.",
        mms=0,
        stoker=0,
    )
    unregister_model_timeout: float = setting(
        120, kinds.SECONDS_OR_ZERO, "How long an unregister call waits for the model's workers to finish."
    )
    drain_timeout: float = setting(25, kinds.SECONDS_OR_ZERO, "How long requests may take to finish after SIGTERM.")
    default_idempotent: bool = setting(
        False,
        BOOLEAN,
        "Declares that handlers have no side effects, so Stoker may run a request again if its worker died or its "
        "batch failed.",
    )
    capture_failures: bool = setting(
        False, BOOLEAN, "Keep the requests behind each incident in `journal_dir`, for [`stoker replay`](replay.md)."
    )
    capture_max_bytes: int = setting(256 * 2**20, SIZE, "The most disk space that captured requests may take.")
    capture_max_age: float = setting(7 * 86400, SECONDS, "How long captured requests are kept. The default is a week.")
    exit_on_failure: bool = setting(
        False, BOOLEAN, "Exit when a model has [failed to load](readiness.md#failed-loads)."
    )
    termination_log: Path | None = setting(
        None,
        PATH,
        "A file to which the server writes the cause when it exits with a failure, such as `/dev/termination-log`.",
    )
    ping_mode: str = setting(
        "strict",
        kinds.choice("strict", "legacy"),
        "With `strict`, `/ping` reports [readiness](readiness.md#probes). With `legacy` it answers as TorchServe's "
        "does, which suits a liveness probe.",
    )

    memory_limit: int = setting(
        0,
        MEMORY,
        "The [memory budget](memory.md#the-budget) for all models together. With 0, it is the container's limit, or "
        "else the host's memory.",
    )
    max_worker_memory: int = setting(0, MEMORY, "Replace a worker before it grows past this size. 0 means no limit.")
    max_requests_per_worker: int = setting(0, COUNT, "Replace a worker after about this many requests. 0 means never.")
    share_weights: bool = setting(
        True, BOOLEAN, "Let workers [share one copy](memory.md#shared-weights) of equal weights on the CPU."
    )
    warm_start: bool = setting(
        True, BOOLEAN, "Import a model's libraries once, and [fork its workers](warm-starts.md)."
    )
    preload_model: bool = setting(
        False,
        BOOLEAN,
        "Load each model once, and [fork its workers](memory.md#fork-after-load) from the loaded process.",
    )

    enable_metrics_api: bool = setting(True, BOOLEAN, "Serve `/metrics` at `metrics_address`.", mms=False)
    metrics_mode: str = setting(
        "log",
        kinds.METRICS_MODE,
        "Whether TorchServe's metrics and those of handlers go [to the log or to "
        "`/metrics`](observability.md#torchserves-metrics).",
        stoker="prometheus",
    )
    metrics_config: Path | None = setting(None, PATH, "A `metrics.yaml` that replaces the built-in list of metrics.")
    model_metrics_auto_detect: bool = setting(
        False, BOOLEAN, "Keep a handler's metrics even if `metrics.yaml` does not list them.", stoker=True
    )
    disable_system_metrics: bool = setting(False, BOOLEAN, "Do not sample the host's CPU, memory, disk and GPU use.")
    metric_time_interval: float = setting(60, SECONDS, "The time between samples of the host.", variable=False)
    system_metrics_cmd: str | None = setting(
        None, TEXT, "A Python script, with its arguments, that samples the host in place of Stoker.", variable=False
    )
    access_log: bool = setting(True, BOOLEAN, "Log each request.")
    log_format: str = setting("text", kinds.choice("text", "json"), "The format of the lines on the console.")
    journal_dir: Path = setting(
        Path("logs/stoker"),
        PATH,
        "The folder in which Stoker records failures, for `stoker why`. If `LOG_LOCATION` is set, the default is "
        "`stoker` in that folder.",
    )

    enable_envvars_config: bool = setting(
        False, BOOLEAN, "Also read settings from `TS_*` or `MMS_*` environment variables.", variable=False
    )
    use_env_allowed_urls: bool = setting(
        False, BOOLEAN, "With `enable_envvars_config`, also read `TS_ALLOWED_URLS`.", variable=False
    )

    # The rest are not keys.
    profile: Profile = Profile.TORCHSERVE
    handler_api: str = "ts"  # or mms
    log_location: Path = Path("logs")
    metrics_location: Path = Path("logs")
    log_config: Path | None = None
    snapshots: bool = False
    multi_model_endpoint: bool = False
    vertex_health_route: str | None = None
    vertex_predict_route: str | None = None
    config_file: Path | None = None  # the file or snapshot that was read
    supplied_tokens: Mapping[str, str] = field(default_factory=dict, repr=False)  # from TOKEN_VARIABLES, by kind
    saved: Mapping[str, str] = field(default_factory=dict, repr=False)  # what a snapshot keeps, as it was written
    messages: tuple[tuple[int, str], ...] = ()  # logging level and text, for the server to log at start


DECLARATIONS: dict[str, Declaration] = {
    each.name: each.metadata["declaration"] for each in fields(Settings) if each.metadata
}

# Accepted because real files and snapshots have them.
NO_EFFECT = {
    "There is no JVM to tune. Only a log configuration named in vmargs is read.": (
        "vmargs",
        "number_of_netty_threads",
        "netty_client_threads",
        "prefer_direct_buffer",
        "use_native_io",
        "io_ratio",
        "async_logging",
        "debug",
    ),
    "Java plug-ins are not supported.": ("plugins_path",),
    "The C++ backend is not supported.": ("cpp_log_config",),
    "Intel's CPU launcher is not used; each worker gets its share of the CPU threads.": (
        "cpu_launcher_enable",
        "cpu_launcher_args",
    ),
    "A torchrun group meets on a free port.": ("initial_distribution_port",),
    "TorchServe's own bookkeeping.": ("model_server_home", "python", "version", "tsConfigFile"),
}
