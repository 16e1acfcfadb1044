"""Runs a batch in which some calls are for OpenAI's routes."""

from __future__ import annotations

import contextlib
from collections.abc import Coroutine, Iterator, Mapping
from typing import Any

from stoker.wire.orders import Load, MetricSample, WireCall
from stoker.wire.routes import METHODS, ROUTE_HEADER
from stoker.worker.apis.openai import completions, embeddings, rerank, transcriptions
from stoker.worker.apis.openai.methods import Method
from stoker.worker.apis.openai.request import Invalid, Request
from stoker.worker.apis.protocol import Clients, HandlerApi, Head

_ONE_BY_ONE = {
    "v1_audio_transcriptions": transcriptions.answer,
    "v1_chat_completions": completions.answer,
    "v1_completions": completions.answer,
    "v1_rerank": rerank.answer,
}


class RouteInvocation:
    """Owns a batch's requests to OpenAI's routes, and an invocation of the wrapped API for its other calls."""

    def __init__(
        self, order: Load, api: HandlerApi, methods: Mapping[str, Method], calls: list[WireCall], clients: Clients
    ) -> None:
        self._api, self._methods = api, methods
        self._places: list[Request | int] = []  # a number is a call's index in the wrapped API's invocation
        others: list[WireCall] = []
        for call in calls:
            if call[1] and call[1][-1][0] == ROUTE_HEADER:
                self._places.append(Request(call, order, clients))
            else:
                self._places.append(len(others))
                others.append(call)
        self._others = api.invocation(others, clients)
        self._has_others, self._is_concurrent = bool(others), order.concurrent

    def run(self) -> Any:
        predictions = self._others.run() if self._has_others else []
        work = self._run(predictions)
        is_async = any(method.is_async for method in self._methods.values())
        if is_async or self._is_concurrent or hasattr(predictions, "__await__"):
            return work
        return _without_a_loop(work)

    async def _run(self, predictions: Any) -> Any:
        if hasattr(predictions, "__await__"):
            predictions = await predictions
        if not isinstance(predictions, list) or len(predictions) != sum(type(place) is int for place in self._places):
            return predictions if not isinstance(predictions, list) else []  # the batch fails, and says why
        to_embed = []
        for request in self._places:
            if isinstance(request, Request) and await request.is_wanted():
                with self._refusing(request):
                    request.read()
                    method = self._method_for(request)
                    if request.route in _ONE_BY_ONE:
                        await _ONE_BY_ONE[request.route](request, method)
                    else:
                        to_embed.append(embeddings.read(request, method))
        for group in embeddings.grouped(to_embed):
            await self._embed(group)
        return [place.reply if isinstance(place, Request) else predictions[place] for place in self._places]

    async def _embed(self, group: list[embeddings.Wanted]) -> None:
        method = self._methods["v1_embeddings"]
        if len(group) > 1:
            try:
                return await embeddings.answer(group, method)
            except Exception as error:
                if not self._api.refusal(error, is_shared=True):
                    raise
        # A refusal is meant for one request, and may quote it.
        for each in group:
            with self._refusing(each.request):
                await embeddings.answer([each], method)

    def _method_for(self, request: Request) -> Method:
        if method := self._methods.get(request.route):
            return method
        served = " and ".join(METHODS[name] for name in self._methods) or "none of OpenAI's routes"
        message = f"The model {request.model} does not serve {METHODS[request.route]}. It serves {served}."
        raise Invalid(message, "model", "unsupported_route")

    @contextlib.contextmanager
    def _refusing(self, request: Request) -> Iterator[None]:
        """Makes the client's mistake, or the handler's refusal, the reply to this request alone."""
        try:
            yield
        except Invalid as invalid:
            request.refuse(400, invalid.message, invalid.param, invalid.code)
        except Exception as error:
            if not (refusal := self._api.refusal(error, is_shared=False)):
                raise
            if refusal.status >= 500 or request.is_streaming:
                request.reply = error  # the front records the incident, or ends the stream with the error
            else:
                request.refuse(refusal.status, refusal.message or "")

    def head(self, index: int) -> Head | None:
        place = self._places[index]
        return place.head if isinstance(place, Request) else self._others.head(place)

    def has_more(self, index: int, item: Any) -> bool:
        place = self._places[index]
        return not isinstance(place, Request) and self._others.has_more(place, item)

    def describe_inputs(self, index: int) -> str:
        place = self._places[index]
        if isinstance(place, Request):
            return f"a request to {METHODS[place.route]}"
        return self._others.describe_inputs(place)

    def take_metrics(self) -> list[MetricSample]:
        return self._others.take_metrics()

    def close(self) -> None:
        self._places = []
        self._others.close()


def _without_a_loop(work: Coroutine[Any, Any, Any]) -> Any:
    """Runs a coroutine that never waits. A handler that is not async may then start an event loop of its own."""
    try:
        work.send(None)
    except StopIteration as done:
        return done.value
    work.close()
    raise TypeError("A method that waits for something must be declared with `async def`.")
