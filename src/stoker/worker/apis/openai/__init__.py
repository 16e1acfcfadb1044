"""OpenAI's routes, for a typed handler that has methods named after them.

The front reads only a request's `model`. Everything else is done here: `methods` matches a request's fields with the
parameters of the handler's method, a module for each kind of route calls it and writes the reply, and `invocation` runs
a batch, in which ordinary predictions may stand too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from stoker.wire.orders import Load, MetricSample, WireCall
from stoker.wire.routes import METHODS, ROUTE_HEADER
from stoker.worker.apis.protocol import Clients, HandlerApi, Invocation, Refusal

if TYPE_CHECKING:
    from stoker.worker.apis.openai.methods import Method


class ApiWithHandler(HandlerApi, Protocol):
    """A handler API that shows its handler: an instance, or a module of functions."""

    @property
    def handler(self) -> object: ...


class WithOpenAiRoutes:
    """Owns a handler's methods for OpenAI's routes. It leaves every other call to the API that it wraps."""

    def __init__(self, order: Load, inner: ApiWithHandler) -> None:
        self._order, self._inner = order, inner
        self._methods: dict[str, Method] = {}

    def initialize(self) -> None:
        self._inner.initialize()
        for name in METHODS:
            if function := getattr(self._inner.handler, name, None):
                from stoker.worker.apis.openai.methods import Method

                self._methods[name] = Method(name, function)

    def invocation(self, calls: list[WireCall], clients: Clients) -> Invocation:
        for _, headers, _ in calls:
            if headers and headers[-1][0] == ROUTE_HEADER:
                from stoker.worker.apis.openai.invocation import RouteInvocation

                return RouteInvocation(self._order, self._inner, self._methods, calls, clients)
        return self._inner.invocation(calls, clients)

    def schema(self) -> dict[str, Any] | None:
        return self._inner.schema()

    def roots(self) -> dict[str, object]:
        return self._inner.roots()

    def refusal(self, outcome: object, is_shared: bool) -> Refusal | None:
        return self._inner.refusal(outcome, is_shared)

    def take_metrics(self) -> list[MetricSample]:
        return self._inner.take_metrics()
