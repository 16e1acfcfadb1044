"""What KServe's protocols say about the server and its models, for REST and gRPC alike."""

from typing import Any

from stoker import __version__
from stoker.config.settings import Settings
from stoker.domain.backend import Backend
from stoker.domain.errors import ModelNotFound, VersionNotFound
from stoker.domain.status import Health


def is_offered(settings: Settings) -> bool:
    return settings.ts_open_inference_protocol or settings.service_envelope == "kservev2"


def is_model_ready(backend: Backend, name: str, version: str | None) -> bool:
    try:
        return backend.model_health(name, version) is Health.READY
    except (ModelNotFound, VersionNotFound):
        if backend.started.is_set():
            raise
        return False  # it may be a start-up model whose turn has not come


def is_typed(backend: Backend, name: str, version: str | None) -> bool:
    """False also until a worker of the model has loaded."""
    try:
        return backend.describe(name, version).spec.schema is not None
    except (ModelNotFound, VersionNotFound):
        return False


def server_metadata() -> dict[str, Any]:
    # Clients that were written for TorchServe may match on its name.
    return {"name": "Torchserve", "version": __version__, "extensions": ["binary_tensor_data"]}


def model_metadata(backend: Backend, name: str, version: str | None) -> dict[str, Any]:
    """Only a typed handler declares its tensors."""
    models = [backend.describe(name, version)] if version else backend.describe_versions(name)
    versions = [model.spec.version for model in models]
    shown = next((model for model in models if model.is_default), models[0])
    tensors = (shown.spec.schema or {}).get("tensors", {"inputs": [], "outputs": []})
    return {"name": name, "versions": versions, "platform": "", **tensors}
