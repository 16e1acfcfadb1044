"""The requests behind an incident, with what it takes to run them again."""

from dataclasses import dataclass, field
from typing import Any

from stoker.domain.incident import Incident
from stoker.wire.orders import Header, Input

# The settings, and the fields of Tuning, that decide what a handler is given and whether its answer counts.
CAPTURED_SETTINGS = (
    "blacklist_env_vars", "decode_input_request", "default_service_handler", "install_py_dep_per_model",
    "limit_max_image_pixels", "memory_limit", "service_envelope", "ts_header_key_sequence_end",
    "ts_header_key_sequence_id", "ts_header_key_sequence_start",
)  # fmt: skip
CAPTURED_TUNING = (
    "async_communication", "batch_size", "continuous_batching", "max_num_sequence", "max_response_size",
    "response_timeout", "sequence_batching", "share_weights", "startup_timeout",
)  # fmt: skip


@dataclass(frozen=True)
class CapturedCall:
    """One request, as its handler got it."""

    id: str
    headers: list[Header]
    inputs: list[Input]
    hidden: list[str] = field(default_factory=list)  # the headers and fields whose values were credentials
    omitted: str = ""  # why the inputs are not here, as a clause that can follow "because"


@dataclass(frozen=True)
class CapturedModel:
    """Where the model was, and what shaped its answers apart from its own files."""

    path: str  # absolute; empty for a download of which no copy was kept
    url: str  # empty if there is none, or if it held a credential
    handler: str | None  # only if the registration chose it
    profile: str
    settings: dict[str, Any]  # CAPTURED_SETTINGS
    tuning: dict[str, Any]  # CAPTURED_TUNING, as they were in effect
    overrides: dict[str, Any]  # those of them that beat the model's YAML


@dataclass(frozen=True)
class Inventory:
    """What the model ran on. A part that could not be read is empty."""

    python: str = ""
    packages: dict[str, str] = field(default_factory=dict)  # versions, by normalised name
    code: str = ""  # a digest of the model's source files and YAML
    files: str = ""  # a digest of the size and the start of each of its files, such as weights


@dataclass(frozen=True)
class Capture:
    """An incident as the journal has it, and batches that failed with it, the latest first."""

    incident: Incident
    model: CapturedModel
    batches: list[list[CapturedCall]]
    inventory: Inventory = field(default_factory=Inventory)
