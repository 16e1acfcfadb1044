"""Stoker: a model server that replaces TorchServe and Multi Model Server."""

# Workers import this package on Python 3.9 with nothing installed, so the API is imported only when it is used.
import importlib
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "Answer",
    "Array",
    "Client",
    "File",
    "Incident",
    "Model",
    "Reject",
    "Request",
    "RequestFailed",
    "RolloutStatus",
    "Server",
    "StokerError",
    "Unreachable",
    "Worker",
    "serve",
]

if TYPE_CHECKING:
    from stoker.api.client import Answer, Client, Model, RequestFailed, Unreachable, Worker
    from stoker.api.server import Server, serve
    from stoker.domain.errors import StokerError
    from stoker.domain.incident import Incident
    from stoker.domain.rollout import RolloutStatus
    from stoker.worker.apis.typed.values import Array, File, Reject, Request
else:
    _HOMES = {
        "Server": "api.server",
        "serve": "api.server",
        "StokerError": "domain.errors",
        "Incident": "domain.incident",
        "RolloutStatus": "domain.rollout",
        **dict.fromkeys(("Array", "File", "Reject", "Request"), "worker.apis.typed.values"),
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'stoker' has no attribute {name!r}")
        return getattr(importlib.import_module(f"stoker.{_HOMES.get(name, 'api.client')}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
