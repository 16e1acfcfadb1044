"""What a typed handler imports from `stoker`. None of it needs anything installed until a request is validated."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


class Reject(Exception):
    """Refuses one request, with a message for its client. Raise it, or return it in that request's place."""

    def __init__(self, message: str, status: int = 400) -> None:
        if not isinstance(status, int) or not 400 <= status <= 599:
            raise ValueError(f"The status of a Reject must be from 400 to 599, not {status!r}.")
        super().__init__(message, status)
        self.message, self.status = str(message), int(status)

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class File:
    """Bytes with their media type: a file that a client sent, or a reply."""

    content: bytes = field(repr=False)
    media_type: str = "application/octet-stream"
    name: str = ""  # of a file in a form, without its folders; of a reply, the name to save it under


@dataclass(frozen=True)
class Request:
    """What a parameter of this type learns of the request in hand, apart from its body."""

    id: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # by lower-case name
    is_cancelled: Callable[[], bool] = field(default=lambda: False, repr=False)  # whether the client has left


@dataclass(frozen=True)
class Array:
    """Narrows a numpy array, as in `Annotated[np.ndarray, Array("float32", (None, 4))]`. None is any size."""

    dtype: Any = None
    shape: tuple[int | None, ...] | None = None

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from stoker.worker.apis.typed.media import array_schema

        return array_schema(self, source)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        from stoker.worker.apis.typed.media import array_json_schema

        return array_json_schema(schema)
