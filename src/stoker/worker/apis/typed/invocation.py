"""One batch of a typed handler: validates each request alone, calls the handler, and hands out what it gives.

The steps are coroutines, so that plain and async handlers share them. For a plain handler no event loop runs and none
of them ever waits, which leaves the handler free to run a loop of its own.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

from stoker.wire.orders import MetricSample, WireCall
from stoker.wire.routes import ROUTE_HEADER
from stoker.worker.apis.protocol import Clients, Finished, Invocation
from stoker.worker.apis.typed.callers import Caller, Outbox, Recipient
from stoker.worker.apis.typed.values import Reject
from stoker.worker.apis.typed.writing import BadResult
from stoker.worker.event_loop import resolve, uncancelled

if TYPE_CHECKING:
    from stoker.worker.apis.typed.api import TypedApi

_ENDED = object()


class _Item(NamedTuple):
    """The arguments for one prediction, and who gets its result."""

    recipient: Recipient
    arguments: dict[str, Any]
    call: int  # the request's place in the batch
    number: int  # the item's place in its request


class TypedInvocation(Invocation):
    """Owns one batch's requests until each has its reply."""

    __slots__ = ("_api", "_calls", "_is_async", "_outbox")

    def __init__(self, api: TypedApi, calls: list[WireCall], clients: Clients) -> None:
        self._api, self._calls, self._is_async = api, calls, api.is_async
        self._outbox = Outbox(clients, api.order.max_response_size, api.order.model_dir)

    def run(self) -> Any:
        steps = self._serve()
        if self._is_async:
            return steps
        try:
            steps.send(None)
        except StopIteration as ended:
            return ended.value

    def describe_inputs(self, index: int) -> str:
        inputs = self._calls[index][2][:5]
        return ", ".join(f"{name[:40]} ({media_type[:80] or 'no media type'})" for name, media_type, _ in inputs)

    def take_metrics(self) -> list[MetricSample]:
        return self._api.take_metrics()

    def close(self) -> None:
        self._calls = []
        del self._outbox  # it refers to the batch, and the two would wait for the collector

    async def _serve(self) -> Finished:
        items: list[_Item] = []
        for_openai = []
        for index, call in enumerate(self._calls):
            caller = Caller(self._outbox, index, call[1])
            if ROUTE_HEADER in dict(call[1]):
                for_openai.append((caller, call))
                continue
            try:
                items += self._open(caller, index)
            except Exception as error:
                self._fail(caller, error)
        self._outbox.clients.inputs_decoded()
        if self._api.signature.is_batched:
            size = max(self._api.order.batch_size, len(self._calls))  # one of KServe's requests may hold many items
            for start in range(0, len(items), size):
                await self._predict_batch(items[start : start + size])
        elif len(items) == 1:
            await self._predict(items[0])
        else:
            await self._for_each(self._predict_and_send, items)
        if for_openai:
            await self._api.openai.serve(for_openai, self._outbox, is_alone=len(self._calls) == 1)
        return Finished(self._outbox.results)

    def _open(self, caller: Caller, index: int) -> list[_Item]:
        signature, call = self._api.signature, self._calls[index]
        items: list[_Item] = []
        for recipient, value in self._api.read(caller, call):
            items.append(_Item(recipient, signature.arguments(value), index, len(items)))
        if signature.request_name:
            request = caller.request(call[0])
            for item in items:
                item.arguments[signature.request_name] = request
        return items

    def _fail(self, recipient: Recipient, error: Exception) -> None:
        """An exception that is the whole batch's goes to the worker's loop, which guards against a poisoned process."""
        if len(self._calls) == 1 and not isinstance(error, (Reject, BadResult)):
            raise error
        recipient.fail(error)

    # One request at a time

    async def _predict(self, item: _Item) -> None:
        try:
            result = self._api.function(**item.arguments)
            if isinstance(result, Awaitable):  # hasattr is slow on a pydantic model
                result = await self._wait(result)
            if self._is_stream(result):
                await self._stream([(item.recipient, result)])
            else:
                self._answer(item.recipient, result)
        except Exception as error:
            self._fail(item.recipient, error)

    async def _predict_and_send(self, item: _Item) -> None:
        """A reply that is ready does not wait for the others, and is not lost if one of them ends the worker."""
        if item.recipient.is_waiting:
            await self._predict(item)
            self._outbox.flush()

    def _is_stream(self, result: Any) -> bool:
        return self._api.piece_writer is not None and isinstance(result, (Iterator, AsyncIterator))

    def _answer(self, recipient: Recipient, result: Any) -> None:
        if isinstance(result, Reject):
            recipient.fail(result)
        elif self._api.writer:
            began = perf_counter()
            recipient.answer(self._api.writer, result)
            self._outbox.clients.result_encoded(began)
        else:
            raise BadResult(f"It is of type {type(result).__name__}, and the annotation promises a stream.")

    # Whole batches

    async def _predict_batch(self, items: list[_Item]) -> None:
        self._outbox.flush()
        recipients = [item.recipient for item in items]
        try:
            results = self._api.function(**{name: [i.arguments[name] for i in items] for name in items[0].arguments})
            if hasattr(results, "__await__"):
                results = await self._wait(results)
            if self._api.signature.is_generator:
                return await self._stream_together(recipients, results)
            results = _one_for_each(results, len(items))
        except Reject as reject:
            if len(items) == 1:
                return recipients[0].fail(reject)
        except BadResult as error:
            for recipient in recipients:
                recipient.fail(error)
            return
        else:
            return await self._hand_out(recipients, results)
        # Nothing says whose request was refused, and the others must neither fail nor read the message.
        afresh: dict[int, list[_Item]] = {}  # the handler may have changed its arguments in place
        for item in items:
            try:
                if item.recipient.is_waiting:
                    if item.call not in afresh:
                        caller = Caller(self._outbox, item.call, self._calls[item.call][1])
                        afresh[item.call] = self._open(caller, item.call)
                    await self._predict_batch([afresh[item.call][item.number]._replace(recipient=item.recipient)])
            except Exception as error:
                self._fail(item.recipient, error)

    async def _hand_out(self, recipients: list[Recipient], results: list[Any]) -> None:
        streams = []
        for recipient, result in zip(recipients, results):
            try:
                if self._is_stream(result):
                    streams.append((recipient, result))
                else:
                    self._answer(recipient, result)
            except Exception as error:
                self._fail(recipient, error)
        if streams:
            self._outbox.flush()
            await self._stream(streams)

    # Streams

    async def _stream(self, streams: list[tuple[Recipient, Any]]) -> None:
        """Takes a piece from each in turn. Each is closed as soon as it is over, so that its `finally` runs."""
        running = list(streams)
        try:
            while running:
                recipient, pieces = stream = running.pop(0)
                running.append(stream)
                try:
                    if recipient.is_waiting and self._pass_on(recipient, await self._next(pieces)):
                        continue
                    await self._close(pieces)
                except Exception as error:
                    self._fail(recipient, error)
                    await self._close(pieces)
                running.pop()
                if running:
                    self._outbox.flush()
        finally:
            for _, pieces in running:
                await self._close(pieces)

    async def _stream_together(self, recipients: list[Recipient], steps: Any) -> None:
        """For a `predict_batch` that yields lists, in which None means that a request has no piece at this step."""
        has_begun = False
        try:
            while any(recipient.is_waiting for recipient in recipients):
                step = await self._next(steps)
                pieces = [_ENDED] * len(recipients) if step is _ENDED else _one_for_each(step, len(recipients))
                has_begun = True
                for recipient, piece in zip(recipients, pieces):
                    try:
                        if piece is not None and recipient.is_waiting:
                            self._pass_on(recipient, piece)
                    except BadResult as error:
                        recipient.fail(error)
        except Reject as reject:
            if not has_begun or len(recipients) == 1:
                raise
            raise BadResult("A Reject was raised in a shared stream. Yield it in its request's place.") from reject
        finally:
            await self._close(steps)

    def _pass_on(self, recipient: Recipient, piece: Any) -> bool:
        """False if that was the stream's end."""
        assert self._api.piece_writer
        if piece is _ENDED:
            recipient.end_stream(self._api.piece_writer)
        elif isinstance(piece, Reject):
            recipient.fail(piece)
        else:
            recipient.send_piece(self._api.piece_writer, piece)
            return True
        return False

    async def _next(self, pieces: Any) -> Any:
        if self._is_async:
            import asyncio

            await asyncio.sleep(0)  # a generator that never waits would keep the loop from hearing of a cancellation
        if not isinstance(pieces, AsyncIterator):
            return next(pieces, _ENDED)
        try:
            return await self._wait(pieces.__anext__())
        except StopAsyncIteration:
            return _ENDED

    async def _close(self, pieces: Any) -> None:
        if hasattr(pieces, "aclose"):
            await self._wait(pieces.aclose())
        elif hasattr(pieces, "close"):
            pieces.close()

    # With or without an event loop

    async def _wait(self, awaitable: Any) -> Any:
        if not self._is_async:
            return resolve(awaitable)
        return await (awaitable if self._api.order.concurrent else uncancelled(awaitable))

    async def _for_each(self, step: Callable[[_Item], Coroutine[Any, Any, None]], items: list[_Item]) -> None:
        if self._api.signature.is_async and len(self._calls) > 1:
            import asyncio

            await asyncio.gather(*map(step, items))
        else:
            for item in items:
                await step(item)


def _one_for_each(results: Any, count: int) -> list[Any]:
    if isinstance(results, Reject):
        raise results
    is_array = hasattr(results, "dtype") and len(getattr(results, "shape", ())) > 0
    # Not a tuple: in a batch of two, `return labels, scores` would give the first client everybody's labels.
    if not (is_array or isinstance(results, list)):
        raise BadResult(f"predict_batch must give a list, and gave {type(results).__name__}.")
    if len(results) != count:
        raise BadResult(f"predict_batch was given {count} requests, and gave {len(results)} results.")
    return list(results)
