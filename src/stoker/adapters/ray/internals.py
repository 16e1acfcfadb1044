"""Every use of Ray's private code. Each is guarded, and the `ray` extra allows only versions that have been tested."""

import importlib
from typing import Any

import ray

from stoker.domain.errors import ConfigError


def keep_replica_on_loopback() -> None:
    """For a replica's constructor. Serve then opens a port on every interface, and has no setting against that."""
    if (node := ray.util.get_node_ip_address()) in ("127.0.0.1", "::1"):
        module, name = "ray.serve._private.replica", "add_port_to_grpc_server"
        add_port = _private(module, name, "keep a replica's port on loopback")
        address = "[::1]:0" if ":" in node else f"{node}:0"
        setattr(importlib.import_module(module), name, lambda server, _: add_port(server, address))


def proxy_address() -> tuple[str, int]:
    """Where Serve listens, which is not where we asked if it was running already."""
    options = _private("ray.serve.context", "_get_global_client", "learn where Serve listens")().http_config
    return options.host, options.port


def _private(module: str, name: str, purpose: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise ConfigError(
            f"Stoker cannot {purpose} with Ray {ray.__version__}, which has no {module}.{name}.",
            "Install a version that Stoker supports: in Stoker's source folder, run pip install '.[ray]'.",
        ) from None
