"""One batch in a worker: what the front is told of the handler's pieces, results and errors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

from stoker.wire import frames, page
from stoker.wire.orders import Load, WireCall
from stoker.wire.reports import BatchFailed, Notice, Reason, Trouble
from stoker.worker import codec
from stoker.worker.apis.protocol import Finished, HandlerApi, Refusal
from stoker.worker.channel import Sender
from stoker.worker.diagnostics import evidence

_LATE_PIECE = Notice(
    "late_piece",
    "The handler streamed to a request that is not in its running batch, and the piece was dropped. "
    "A thread that streams must end before `handle` returns.",
)
_JSON_LABEL = {"content-type": "application/json"}


@dataclass
class Service:
    """Holds what every batch needs: the loaded handler, and the ways to reach the front."""

    order: Load
    api: HandlerApi
    channel: Sender
    slots: memoryview
    has_reported_late_piece: bool = False


class Batch:
    """Owns one batch from its start to the frames that end it. To the handler it is that batch's `Clients`.

    A client's leaving never raises in the handler. An exception would skip its clean-up, and whatever it had left in
    a shared queue or streamer would go to the next client.
    """

    __slots__ = (
        "_began",
        "_calls",
        "_decoded",
        "_encoding",
        "_invocation",
        "_number",
        "_service",
        "_streamed",
        "has_streamed",
        "is_abandoned",
    )

    def __init__(self, service: Service, number: int, calls: list[WireCall]) -> None:
        self.is_abandoned = False  # an order has said that nobody waits for any of it
        self.has_streamed = False
        self._streamed: tuple[int, ...] = ()  # the indexes of the calls that have had a piece
        self._service = service
        self._number = number
        self._calls = calls
        self._began = self._decoded = perf_counter()
        self._encoding = 0.0
        self._invocation = service.api.invocation(calls, self)

    def start(self) -> Any:
        """Calls the handler, and gives what it returned."""
        return self._invocation.run()

    def close(self) -> None:
        """A thread of the handler may still hold the batch. From now on it reaches nobody."""
        self._calls = []
        self._invocation.close()

    def inputs_decoded(self) -> None:
        self._decoded = perf_counter()

    def result_encoded(self, began: float) -> None:
        self._encoding += perf_counter() - began

    # What the handler calls

    def is_cancelled(self, request_id: str | None) -> bool:
        index = self._indexes().get(request_id)
        return index is None or self._is_cancelled(index)

    def send_pieces(self, pieces: Iterable[tuple[str, Any]], error_status: int | None = None) -> None:
        self.has_streamed = True
        service, indexes, results = self._service, self._indexes(), []
        for request_id, item in pieces:  # by id, because micro-batches and envelopes number the requests anew
            index = indexes.get(request_id)
            if index is None:
                if not service.has_reported_late_piece:
                    service.has_reported_late_piece = True
                    service.channel.report(_LATE_PIECE)
            elif not self._is_cancelled(index) and (result := self._result(index, item, True)):
                if index not in self._streamed:
                    self._streamed += (index,)
                results.append((index, True, error_status, *result[3:]) if error_status else result)
        if results:
            service.channel.send(frames.results_frame(self._number, 0.0, False, results))

    def has_left(self, index: int) -> bool:
        return not self._calls or self._is_cancelled(index)

    def send_results(self, results: list[frames.Result]) -> None:
        self.has_streamed = True
        self._service.channel.send(frames.results_frame(self._number, 0.0, False, results))

    def fail(self, index: int, reason: Reason, trouble: Trouble) -> None:
        self._service.channel.send(self.failed(reason, trouble, index))

    def refuse(self, index: int, refusal: Refusal, trouble: Trouble) -> None:
        self._service.channel.send(self.failed("rejected", trouble, index, *refusal))

    def _indexes(self) -> dict[str | None, int]:
        return {call[0]: index for index, call in enumerate(self._calls)}

    def _is_cancelled(self, index: int) -> bool:
        return self.is_abandoned or page.is_cancelled(self._service.slots, self._number, index)

    # How it ends

    def answered(self, items: Any) -> bytes:
        """The frames that end the batch, given the handler's return value."""
        handled = perf_counter()
        if not isinstance(items, list):
            if isinstance(items, Finished):
                return self._ending(items.results, handled)
            return self.failed("not_a_list", Trouble([], {"returned_type": type(items).__name__}))
        if len(items) != len(self._calls):
            # SageMaker's toolkits answer an exception in a batch with one traceback for all of it.
            if len(items) == 1 and isinstance(items[0], str) and (trouble := evidence.reported(items[0])).chain:
                return self.failed("raised", trouble)
            return self.failed("wrong_length", Trouble([], {"returned_length": str(len(items))}))
        continuous, results = self._service.order.continuous, []
        for index, item in enumerate(items):
            result = self._result(index, item, continuous and self._invocation.has_more(index, item))
            if result:
                results.append(result)
        return self._ending(results, handled)

    def _ending(self, results: list[frames.Result], handled: float) -> bytes:
        ending = self._metrics() + frames.results_frame(self._number, handled - self._began, True, results)
        slots, weight = self._service.slots, 1e6 * len(self._calls)
        handled -= self._encoding
        slots[page.DECODE_MICROSECONDS] += round((self._decoded - self._began) * weight)
        slots[page.HANDLER_MICROSECONDS] += round((handled - self._decoded) * weight)
        slots[page.ENCODE_MICROSECONDS] += round((perf_counter() - handled) * weight)
        return ending

    def raised(self, error: BaseException, reason: Reason = "raised") -> bytes:
        """The frames that end the batch, given the handler's exception."""
        if refusal := self._service.api.refusal(error, is_shared=len(self._calls) > 1):
            return self._refused(refusal, error)
        order, refusals = self._service.order, []
        trouble = evidence.capture(error, order.model_dir)
        if order.minds_json and reason == "raised":
            for index, (_, _, inputs) in enumerate(self._calls):
                if mistake := codec.json_mistake(inputs):
                    if len(self._calls) == 1:
                        return self.failed("rejected", trouble, None, 400, mistake)
                    refusals.append(self.failed("rejected", Trouble([]), index, 400, mistake))
        return b"".join(refusals) + self.failed(reason, trouble)

    def failed(
        self,
        reason: Reason,
        trouble: Trouble,
        index: int | None = None,
        status: int = 0,
        message: str | None = "",
        kind: str = "",
        fields: Sequence[tuple[str, str]] = (),
    ) -> bytes:
        """The frames that fail one request or, without `index`, the batch."""
        facts = dict(trouble.facts)
        if self._calls:
            facts.update(batch_size=str(len(self._calls)), input_types=self._invocation.describe_inputs(index or 0))
        trouble = replace(trouble, facts=facts)
        report = BatchFailed(
            self._number, reason, trouble, index, status, message or "", message is None, kind, [*fields]
        )
        return self._metrics() + frames.report_frame(report)

    def _result(self, index: int, item: Any, more: bool) -> frames.Result | None:
        """None for an item that cannot be sent, once the front has been told: its batch-mates are not to blame."""
        send, limit = self._service.channel.send, self._service.order.max_response_size
        try:
            body = codec.encode(item)
        except (TypeError, ValueError, RecursionError) as error:
            if refusal := self._service.api.refusal(item, is_shared=False):
                send(self._refused(refusal, item, index))
            else:
                send(self.failed("unserialisable", evidence.unserialisable(error, item), index))
            return None
        if len(body) > limit:
            send(self.failed("too_large", Trouble([], {"size": str(len(body)), "limit": str(limit)}), index))
            return None
        head = self._invocation.head(index)
        order = self._service.order
        # The pieces of a stream are no JSON document together.
        is_piece = more or index in self._streamed or order.continuous
        is_json = order.minds_json and not is_piece and codec.is_written_as_json(item)
        if head is None:
            return index, more, 200, frames.JSON_HEAD if is_json else b"", body
        if is_json and not any(str(name).lower() == "content-type" for name in head.headers):
            head = head._replace(headers={**head.headers, **_JSON_LABEL})
        if head.status >= 500:
            trouble = evidence.reported(body[-65536:].decode(errors="replace"))
            send(self.failed("reported", trouble, index, head.status))
        return index, more, head.status, frames.pack_head(head.phrase, head.headers), body

    def _refused(self, refusal: Refusal, error: BaseException, index: int | None = None) -> bytes:
        # A toolkit wraps whatever goes wrong in a 400, so what lies beneath may be the server's fault.
        worth_a_look = refusal.message is None or refusal.status >= 500 or error.__cause__ or error.__context__
        trouble = evidence.capture(error, self._service.order.model_dir) if worth_a_look else Trouble([])
        return self.failed("rejected", trouble, index, *refusal)

    def _metrics(self) -> bytes:
        samples = self._invocation.take_metrics()
        return frames.metrics_frame(samples) if samples else b""
