"""What a task is told about its model, and how it refuses one."""

from dataclasses import dataclass
from typing import Any


class ModelRefused(Exception):
    """The model's files would give wrong answers, or none. An incident shows both sentences as they are."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{' '.join(problem.split())}\n{fix}")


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
