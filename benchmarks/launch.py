"""How each server is started. Every setting that a server is given is here, or in a Model's config."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks import peers
from benchmarks.work import MODELS, Model

# "stoker" is `stoker serve`, and "stoker-torchserve" is Stoker's `torchserve` command.
SERVERS = ("stoker", "stoker-torchserve", "torchserve", "mms", "mosec", "litserve")
ALL_SERVERS = (*SERVERS, "infinity", "pytriton")  # these two take no TorchServe handler, and have a group each
JVM_SERVERS = ("torchserve", "mms")
OUR_BIN = Path(sys.executable).parent

_NO_TELEMETRY = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "INFINITY_ANONYMOUS_USAGE_STATS": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
}
_NOT_INHERITED = ("TS_", "MMS_", "STOKER_", "MOSEC_", "OMP_", "MKL_", "PYTHON", "LOG_LOCATION", "METRICS_LOCATION")


class Ports(NamedTuple):
    inference: int
    management: int
    metrics: int
    grpc_inference: int
    grpc_management: int


@dataclass(frozen=True)
class Setup:
    server: str
    models: Sequence[Model]
    settings: Mapping[str, str] = field(default_factory=dict)  # for `stoker serve --set`
    variables: Mapping[str, str] = field(default_factory=dict)
    grpc: bool = False  # `stoker serve` opens gRPC only when asked
    snapshots: bool = False  # for `torchserve`
    arguments: Sequence[str] = ()  # for `stoker serve` or Infinity, in place of `models`


def base_environment() -> dict[str, str]:
    """The caller's, less whatever would tune one server unseen. Models are downloaded beforehand."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    return {**inherited, **_NO_TELEMETRY, "HF_HUB_OFFLINE": "1"}


def environment(setup: Setup, folder: Path) -> dict[str, str]:
    path = f"{_bin_folder(setup.server)}{os.pathsep}{os.environ['PATH']}"
    # A temporary folder of its own keeps its pid file and sockets apart from the others'.
    return {**base_environment(), "PATH": path, "TMPDIR": str(folder), "TEMP": str(folder), **setup.variables}


def command(setup: Setup, folder: Path, ports: Ports) -> list[str]:
    """Writes what the server needs into `folder`, in which the command is to be run."""
    programs = _bin_folder(setup.server)
    if setup.server == "infinity":
        address = ["--host", "127.0.0.1", "--port", str(ports.inference), "--url-prefix", "/v1"]
        # It converts models into the Hub's cache, so it is given one of its own.
        return ["env", f"HF_HUB_CACHE={folder}", str(programs / "infinity_emb"), "v2", *address, *setup.arguments]
    if setup.server in ("mosec", "litserve", "ray", "pytriton"):
        list_models(setup.models, folder)
        app = [str(programs / "python"), str(MODELS / f"on_{setup.server}.py"), "--port", str(ports.inference)]
        if setup.server != "mosec":
            return app
        # Its default timeout, 3 s, would fail requests that wait behind a batch.
        return [*app, "--address", "127.0.0.1", "--path", str(folder / "sock"), "--timeout", "120000"]

    store = folder / "store"
    store.mkdir()
    archives = [model.pack(store) for model in setup.models]
    if setup.server == "stoker-ray":
        return [str(programs / "stoker"), "ray", "serve", "store", "--port", str(ports.inference)]
    keys = {
        "inference_address": f"http://127.0.0.1:{ports.inference}",
        "management_address": f"http://127.0.0.1:{ports.management}",
        "metrics_address": f"http://127.0.0.1:{ports.metrics}",
    }
    grpc_keys = {"grpc_inference_port": str(ports.grpc_inference), "grpc_management_port": str(ports.grpc_management)}
    if setup.server == "stoker":
        keys |= {**(grpc_keys if setup.grpc else {}), **setup.settings}
        flags = [word for key, value in keys.items() for word in ("--set", f"{key}={value}")]
        return [
            str(programs / "stoker"),
            "serve",
            *(f"store/{archive}" for archive in archives),
            *setup.arguments,
            *flags,
        ]

    if setup.server == "mms":
        keys["default_workers_per_model"] = "1"  # it reads no model YAML
        start = [str(programs / "multi-model-server")]
    else:
        keys |= grpc_keys
        start = [str(programs / "torchserve"), "--disable-token-auth", "--enable-model-api"]
        start += [] if setup.snapshots else ["--ncs"]
    (folder / "config.properties").write_text("".join(f"{key}={value}\n" for key, value in keys.items()))
    return [*start, "--start", "--foreground", "--model-store", str(store), "--models", *archives]


def list_models(models: Sequence[Model], folder: Path) -> None:
    """For models/entry_point.py, which stands in for archives where those are unknown."""
    listed = [{"name": model.name, "folder": str(model.copy_to(folder)), **model.config} for model in models]
    (folder / "models.json").write_text(json.dumps(listed))


def _bin_folder(server: str) -> Path:
    return peers.bin_folder(server) if server in peers.REQUIREMENTS else OUR_BIN
