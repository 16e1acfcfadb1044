"""What a task is told about its model, and how it tells the server the types that it has found there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Source:
    """Where a model's files are, and what the operator has allowed."""

    folder: str
    file: str  # of an ONNX or joblib model
    device: str
    trust_remote_code: bool
    truncate: bool  # whether a text that is too long is cut, where the request does not say

    @classmethod
    def of(cls, context: Any) -> "Source":
        folder, gpu = context.system_properties["model_dir"], context.system_properties["gpu_id"]
        settings = context.model_yaml_config
        return cls(
            folder,
            f"{folder}/{context.manifest['model'].get('serializedFile', '')}",
            "cpu" if gpu is None else f"cuda:{gpu}",
            settings.get("trustRemoteCode") is True,
            settings.get("truncate") is True,
        )


def with_types(method: Callable[[Any], Any], request_type: Any, reply_type: Any) -> Callable[..., Any]:
    """To take the place of a `predict` whose types are known only once the model has loaded."""

    def predict(request: Any) -> Any:
        return method(request)

    predict.__doc__, predict.__annotations__ = method.__doc__, {"request": request_type, "return": reply_type}
    return predict
