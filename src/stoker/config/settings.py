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
        Address("http", "127.0.0.1", 8080), kinds.address(80, 443), "Where predictions are served."
    )
    management_address: Address = setting(
        Address("http", "127.0.0.1", 8081),
        kinds.address(8081, 8444),
        "Where models are managed. If it equals `inference_address`, one listener has all routes.",
    )
    metrics_address: Address = setting(
        Address("http", "127.0.0.1", 8082), kinds.address(8082, 8445), "Where Prometheus scrapes."
    )
    cors_allowed_origin: str | None = setting(
        None, TEXT, "The origin whose pages may call the server. Sent as `Access-Control-Allow-Origin`."
    )
    cors_allowed_methods: str | None = setting(None, TEXT, "Sent as `Access-Control-Allow-Methods`.")
    cors_allowed_headers: str | None = setting(
        None, TEXT, "Sent as `Access-Control-Allow-Headers`. With an origin, by default `Content-Type, Authorization`."
    )
    ts_open_inference_protocol: bool = setting(
        False, BOOLEAN, "Serve KServe's v2 health routes and gRPC service. `TS_OPEN_INFERENCE_PROTOCOL=oip` does too."
    )

    enable_grpc: bool = setting(
        True, BOOLEAN, "Under `stoker serve`, giving any `grpc_*` key turns it on.", mms=False, stoker=False
    )
    grpc_inference_address: str = setting("127.0.0.1", TEXT, "The host, without a port.")
    grpc_inference_port: int = setting(7070, PORT, "The port for predictions.")
    grpc_second_inference_port: int | None = setting(
        None, PORT, "Another port with the same services. KServe's samples use both 7070 and 8081."
    )
    grpc_management_address: str = setting("127.0.0.1", TEXT, "The host, without a port.")
    grpc_management_port: int = setting(7071, PORT, "The port for management.")
    grpc_inference_max_connection_age_ms: int | None = setting(None, MILLISECONDS, "Close older connections.")
    grpc_inference_max_connection_age_grace_ms: int | None = setting(None, MILLISECONDS, "Time for their calls to end.")
    grpc_management_max_connection_age_ms: int | None = setting(None, MILLISECONDS, "Close older connections.")
    grpc_management_max_connection_age_grace_ms: int | None = setting(
        None, MILLISECONDS, "Time for their calls to end."
    )
    enable_grpc_ssl: bool = setting(False, BOOLEAN, "Serve gRPC over TLS, with the same certificate as HTTPS.")

    enable_model_api: bool = setting(False, BOOLEAN, "Allow models to be registered and unregistered.", mms=True)
    allowed_urls: tuple[str, ...] = setting(
        ("file://.*|http(s)?://.*",),
        kinds.PATTERNS,
        "A model's URL must match one of these, whole and in any case. An empty value allows none.",
        mms=("http(s)?://.*",),
        stoker=("file://.*",),
    )
    disable_token_authorization: bool = setting(
        False,
        BOOLEAN,
        "Ask for no keys. The default turns to `false` when keys are supplied, and under `stoker serve` "
        "when management is off loopback.",
        mms=True,
        stoker=True,
    )
    token_expiration_min: float = setting(
        60, kinds.MINUTES, "How long a generated key lasts.", variable="TOKEN_EXPIRATION_TIME_MIN"
    )
    token_file: Path | None = setting(None, PATH, "A JSON file of [your own keys](#keys).")
    debug_errors: bool = setting(
        False, BOOLEAN, "Show an incident's detail to inference clients. It can hold another caller's input."
    )

    private_key_file: Path | None = setting(None, PATH, "PEM: PKCS#8, PKCS#1 or EC.")
    certificate_file: Path | None = setting(None, PATH, "PEM: the certificate and its chain.")
    keystore: Path | None = setting(
        None, PATH, "A PKCS#12 file, used before the PEM pair. With neither, `https` uses a self-signed certificate."
    )
    keystore_pass: str = setting(
        "changeit", kinds.PASSWORD, "The password of the key store, or of an encrypted PEM key.", secret=True
    )
    keystore_type: str = setting("PKCS12", TEXT, "The file's content decides. A JKS store must be converted.")

    model_store: Path | None = setting(None, PATH, "The folder of archives.")
    workflow_store: Path | None = setting(None, PATH, "The folder of workflow archives; the model store if unset.")
    load_models: tuple[str, ...] = setting((), kinds.NAMES, "Models to load at start: `[NAME=]LOCATION,...` or `all`.")
    models: Mapping[str, Any] = setting(
        {},
        kinds.MODELS,
        'Tunes models and loads none: `{"NAME": {"VERSION": {"batchSize": 8}}}`. '
        "A name that no model has at start gets a warning.",
        variable=False,
    )
    model_snapshot: Mapping[str, Any] | None = setting(
        None, kinds.SNAPSHOT, "Models to load in place of `load_models`, as in a snapshot.", variable=False
    )
    default_service_handler: str | None = setting(None, TEXT, "The handler of a model that names none.")
    service_envelope: str | None = setting(
        None, kinds.choice("body", "json", "kserve", "kservev2"), "Unwraps requests and wraps replies, for every model."
    )
    install_py_dep_per_model: bool = setting(False, BOOLEAN, "Install each archive's requirements file.")
    max_unpacked_size: int = setting(256 * 2**30, SIZE, "The most that one archive may unpack to.")

    default_workers_per_model: int = setting(
        0,
        COUNT,
        "With 0, a model registered through the API gets none, and one loaded at start gets one for each GPU, "
        "else for each CPU. `stoker serve` divides the CPUs among those models, and gives each up to four.",
    )
    autoscale: bool = setting(False, BOOLEAN, "Let each model's workers follow demand, from its least to its most.")
    idle_unload_seconds: float = setting(
        0, kinds.SECONDS_OR_ZERO, "Stop an idle model's workers; the next request loads it again. 0 is never."
    )
    load_on_demand: bool = setting(
        False, BOOLEAN, "Load each model at its first request, and [unload others to make room](on-demand.md)."
    )
    trust_remote_code: bool = setting(
        False, BOOLEAN, "Run the Python code that comes with a [model from the Hub](no-code.md#remote-code)."
    )
    truncate_texts: bool = setting(
        False, BOOLEAN, "Cut [a text that is too long](no-code.md#long-texts) for a model with no code, and answer."
    )
    number_of_gpu: int | None = setting(None, COUNT, "How many GPUs to use; all if unset.")
    blacklist_env_vars: str | None = setting(None, kinds.PATTERN, "Hide variables whose name matches from workers.")
    limit_max_image_pixels: bool = setting(True, BOOLEAN, "Passed to handlers in `system_properties`.")
    ipex_enable: bool = setting(False, BOOLEAN, "Passed to workers as `TS_IPEX_ENABLE`.")
    ipex_gpu_enable: bool = setting(False, BOOLEAN, "Passed to workers as `TS_IPEX_GPU_ENABLE`.")
    initial_worker_port: int = setting(9000, PORT, "Worker ids count up from this. No port is opened.")

    job_queue_size: int = setting(100, POSITIVE, "Requests that may wait for one model version.")
    max_queued_bytes: int = setting(
        2**30, SIZE, "Bytes of requests that may wait for one model version, or be on their way to one listener."
    )
    max_connections: int = setting(
        10_000, POSITIVE, "Open connections of one HTTP or gRPC port; at most half the limit on open files."
    )
    client_stall_timeout: float = setting(
        60, SECONDS, "How long a client may take over its headers, or send or read nothing of a body."
    )
    max_request_size: int = setting(6553500, SIZE, "The largest request body or gRPC message.")
    max_response_size: int = setting(6553500, SIZE, "The largest reply.")
    default_max_batch_delay: int | None = setting(
        100,
        kinds.DELAY,
        "How long a batch waits to fill. With `auto`, an idle worker never waits, and Stoker learns which requests"
        " are cheapest to run together.",
        stoker=None,
    )
    decode_input_request: bool = setting(True, BOOLEAN, "Give handlers JSON and text decoded, not as bytes.")
    ts_header_key_sequence_id: str = setting("ts_request_sequence_id", TEXT, "The header that names a sequence.")
    ts_header_key_sequence_start: str = setting("ts_request_sequence_start", TEXT, "The header that starts one.")
    ts_header_key_sequence_end: str = setting("ts_request_sequence_end", TEXT, "The header that ends one.")

    default_response_timeout: float = setting(
        120, SECONDS, "How long a handler may take. **`multi-model-server` reads it as minutes**, as MMS does."
    )
    default_response_timeout_seconds: float | None = setting(
        None, SECONDS, "Under `multi-model-server` only: replaces `default_response_timeout`."
    )
    default_startup_timeout: float = setting(
        120,
        kinds.SECONDS_OR_ZERO,
        "How long a worker may take to load. 0 is no limit, and the default under SageMaker too.",
        mms=0,
        stoker=0,
    )
    unregister_model_timeout: float = setting(
        120, kinds.SECONDS_OR_ZERO, "How long unregistering waits for a model's workers."
    )
    drain_timeout: float = setting(25, kinds.SECONDS_OR_ZERO, "How long requests may take to finish after SIGTERM.")
    default_idempotent: bool = setting(False, BOOLEAN, "A request whose worker died may be run again.")
    capture_failures: bool = setting(
        False, BOOLEAN, "Keep the requests behind each incident in `journal_dir`, for [`stoker replay`](replay.md)."
    )
    capture_max_bytes: int = setting(256 * 2**20, SIZE, "The most that those requests may take on disk.")
    capture_max_age: float = setting(7 * 86400, SECONDS, "How long they are kept. The default is a week.")
    exit_on_failure: bool = setting(False, BOOLEAN, "End the server when a model has failed to load.")
    termination_log: Path | None = setting(
        None, PATH, "A file that is given the cause when the server gives up, such as `/dev/termination-log`."
    )
    ping_mode: str = setting(
        "strict", kinds.choice("strict", "legacy"), "`legacy` is for those who use `/ping` as a liveness probe."
    )

    memory_limit: int = setting(0, MEMORY, "The budget for all models. With 0 it is the cgroup's, else the host's.")
    max_worker_memory: int = setting(0, MEMORY, "Replace a worker that grows past this. 0 is no limit.")
    max_requests_per_worker: int = setting(0, COUNT, "Replace a worker after about this many requests. 0 is never.")
    share_weights: bool = setting(True, BOOLEAN, "Hold equal CPU weights once for all workers.")
    warm_start: bool = setting(
        True, BOOLEAN, "Import a model's libraries once, and [fork its workers](warm-starts.md)."
    )
    preload_model: bool = setting(False, BOOLEAN, "Load each model once and fork its workers.")

    enable_metrics_api: bool = setting(True, BOOLEAN, "Open the metrics listener.", mms=False)
    metrics_mode: str = setting("log", kinds.METRICS_MODE, "Where metrics go.", stoker="prometheus")
    metrics_config: Path | None = setting(None, PATH, "A `metrics.yaml` that replaces the built-in list of metrics.")
    model_metrics_auto_detect: bool = setting(
        False, BOOLEAN, "Keep a handler's metrics even if they are not listed.", stoker=True
    )
    disable_system_metrics: bool = setting(False, BOOLEAN, "Take no samples of the host and its GPUs.")
    metric_time_interval: float = setting(60, SECONDS, "The time between those samples.", variable=False)
    system_metrics_cmd: str | None = setting(
        None, TEXT, "A Python script, with its arguments, that takes those samples.", variable=False
    )
    access_log: bool = setting(True, BOOLEAN, "Log each request.")
    log_format: str = setting("text", kinds.choice("text", "json"), "The form of the console's lines.")
    journal_dir: Path = setting(
        Path("logs/stoker"), PATH, "Where incidents are kept for `stoker why`. The default follows `LOG_LOCATION`."
    )

    enable_envvars_config: bool = setting(False, BOOLEAN, "Read `TS_*` or `MMS_*` variables.", variable=False)
    use_env_allowed_urls: bool = setting(False, BOOLEAN, "Read `TS_ALLOWED_URLS` too.", variable=False)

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
