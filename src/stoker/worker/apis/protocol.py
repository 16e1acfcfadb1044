"""What the rest of a worker needs of a handler API, and what it offers one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from stoker.wire.frames import Result
from stoker.wire.orders import MetricSample, WireCall
from stoker.wire.reports import Reason, Trouble


class Head(NamedTuple):
    """What a handler has set for one request's reply."""

    status: int
    phrase: str
    headers: dict[Any, Any]


class Refusal(NamedTuple):
    """A handler's own status and message for a request that it turns down."""

    status: int
    message: str | None  # None if several callers would read it, and it may quote one of them
    kind: str = ""  # the type in the error's body. Empty leaves that, and the status's oddities, to TorchServe's rules.
    fields: Sequence[tuple[str, str]] = ()  # each wrong field's name, and what is wrong with it


class Finished(NamedTuple):
    """The last replies of a batch whose API writes them itself. Any other request of it has been settled already."""

    results: list[Result]


class Clients(Protocol):
    """The callers of one batch, as a running handler can reach them. Any thread may call it, at any time."""

    def send_pieces(self, pieces: Iterable[tuple[str, Any]], error_status: int | None = None) -> None:
        """Streams each item to the request with that id. An item that nobody waits for is dropped."""

    def is_cancelled(self, request_id: str | None) -> bool:
        """Whether nobody waits for that request's reply any more."""

    def inputs_decoded(self) -> None:
        """The API calls it just before the handler, so that the time until now counts as decoding."""

    def result_encoded(self, began: float) -> None:
        """For an API that encodes results itself. The time since `began`, by `perf_counter`, counts as encoding."""

    # For an API that settles each request by itself, and knows it by its index.

    def has_left(self, index: int) -> bool: ...

    def send_results(self, results: list[Result]) -> None:
        """Sends whole replies or pieces now, while the batch goes on."""

    def fail(self, index: int, reason: Reason, trouble: Trouble) -> None: ...

    def refuse(self, index: int, refusal: Refusal, trouble: Trouble) -> None: ...


class Invocation(Protocol):
    """One run of a handler on one batch. It owns the state of that batch's requests, which it knows by index."""

    def run(self) -> Any:
        """Calls the handler. Gives a list with one item for each request, or `Finished`, or an awaitable of either."""

    def head(self, index: int) -> Head | None:
        """For an item of that list. None for a plain 200."""
        return None

    def has_more(self, index: int, item: Any) -> bool:
        """For continuous batching: whether the request stays in the batch after this item."""
        return False

    def describe_inputs(self, index: int) -> str:
        """The names and types of what the handler was given, for an incident. Never the values."""

    def take_metrics(self) -> list[MetricSample]: ...

    def close(self) -> None:
        """The batch has ended. Nothing that outlives it may keep its inputs in memory."""


class HandlerApi(Protocol):
    """One model's handler. It owns the handler's state, and knows how such a handler is loaded and called."""

    def initialize(self) -> None:
        """Loads the model."""

    def schema(self) -> dict[str, Any] | None:
        """What the handler declares of its requests and replies, as JSON."""

    def roots(self) -> dict[str, object]:
        """The objects, by name, from which a census of memory begins."""

    def invocation(self, calls: list[WireCall], clients: Clients) -> Invocation:
        """Runs none of the handler's code. Invocations overlap if the load order says `concurrent`."""

    def refusal(self, outcome: object, is_shared: bool) -> Refusal | None:
        """What the handler raised or returned, if that is a refusal. `is_shared` if it goes to several callers."""

    def take_metrics(self) -> list[MetricSample]:
        """Those recorded outside any batch."""


class ServerApi(HandlerApi, Protocol):
    """The API that a load order names. It imports the handler, and hands over its context if that is a typed one."""

    context: Any

    def import_handler(self) -> ModuleType: ...
