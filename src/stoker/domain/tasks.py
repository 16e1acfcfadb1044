"""The tasks that Stoker serves with no code of the user's. Their handlers are in `stoker.tasks`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stoker.domain.errors import BadArchive

_MB = 1 << 20
_TRANSFORMERS = ("torch", "transformers.pipelines")
# For a task's workers, unless the server's environment has them. Progress bars would fill the log.
TASK_VARIABLES = dict.fromkeys(
    ("HF_HUB_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY"), "1"
)

PretrainedTask = Literal[
    "embeddings", "reranking", "text-classification", "token-classification", "image-classification", "speech-to-text",
    "text-generation",
]  # fmt: skip


class CannotServe(BadArchive):
    """A model without a handler is missing, or is of no known task. `cause` is the fix."""


@dataclass(frozen=True)
class Task:
    """What a kind of model needs, and how it is run unless the operator says otherwise."""

    name: str
    libraries: tuple[str, ...]  # the modules that it needs, which a template imports in advance
    tuning: Mapping[str, Any]  # some of Tuning's fields

    @property
    def handler(self) -> str:
        return f"stoker.tasks.{self.name.replace('-', '_')}"


def _batches(size: int, **more: Any) -> dict[str, Any]:
    return {"batch_size": size, "max_batch_delay": None, "job_queue_size": 1000, **more}


TASKS = {
    task.name: task
    for task in (
        # 2,048 long texts take minutes on a CPU, and their vectors up to 170 MB of JSON.
        Task(
            "embeddings",
            (*_TRANSFORMERS, "sentence_transformers"),
            _batches(16, response_timeout=600, max_request_size=32 * _MB, max_response_size=256 * _MB),
        ),
        Task(
            "reranking",
            (*_TRANSFORMERS, "sentence_transformers"),
            {"response_timeout": 600, "max_request_size": 32 * _MB, "max_response_size": 64 * _MB},
        ),
        Task("text-classification", _TRANSFORMERS, _batches(16)),
        Task("token-classification", _TRANSFORMERS, _batches(16)),
        Task("image-classification", (*_TRANSFORMERS, "PIL"), {"max_request_size": 26 * _MB}),
        # OpenAI takes a recording of 25 MB, and the form around it needs room too.
        Task("speech-to-text", (*_TRANSFORMERS, "av"), {"response_timeout": 600, "max_request_size": 26 * _MB}),
        Task("text-generation", _TRANSFORMERS, {"response_timeout": 600}),
        # Nothing says that the rows of these models are independent of each other, so requests are not joined.
        Task("onnx", ("onnxruntime",), {"max_request_size": 64 * _MB, "max_response_size": 64 * _MB}),
        Task("joblib", ("joblib", "sklearn.compose"), {}),
    )
}
_BY_HANDLER = {task.handler: task for task in TASKS.values()}


def task_with(handler: str) -> Task | None:
    return _BY_HANDLER.get(handler)
