"""A typed handler, loaded."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stoker.wire.orders import Load, MetricSample, WireCall
from stoker.wire.protocols import KSERVE_V1, KSERVE_V2, PROTOCOL_HEADER, QUERY_HEADER
from stoker.worker.apis.protocol import Clients, Refusal
from stoker.worker.apis.typed import kserve
from stoker.worker.apis.typed.callers import Caller, Recipient, refusal_of
from stoker.worker.apis.typed.description import describe
from stoker.worker.apis.typed.entry import PREDICT, PREDICT_BATCH, Unservable
from stoker.worker.apis.typed.invocation import TypedInvocation
from stoker.worker.apis.typed.openai.routes import OpenAiRoutes
from stoker.worker.apis.typed.reading import Reader
from stoker.worker.apis.typed.signature import Signature
from stoker.worker.apis.typed.values import Reject
from stoker.worker.apis.typed.writing import Writer
from stoker.worker.event_loop import resolve

# With service_envelope, TorchServe speaks that protocol on every route.
_PROTOCOLS = {"": b"", "body": b"", "json": KSERVE_V1[1], "kserve": KSERVE_V1[1], "kservev2": KSERVE_V2[1]}


class TypedApi:
    """Owns a typed handler, and the readers and writers that its annotations call for."""

    handler: Any  # the instance or module that holds the handler's state
    function: Callable[..., Any]

    def __init__(self, order: Load, entry: type | ModuleType, context: Any) -> None:
        self.order, self._entry, self._context = order, entry, context
        if (order.envelope or "") not in _PROTOCOLS:
            raise Unservable(
                f"service_envelope is {order.envelope}, which can wrap only a TorchServe handler.",
                "Unset it. A typed handler speaks KServe's protocols on their routes without an envelope.",
            )
        self._protocol = _PROTOCOLS[order.envelope or ""]

    def initialize(self) -> None:
        self.handler = self._entry() if isinstance(self._entry, type) else self._entry
        if load := _own_load(self.handler):
            resolve(load(self._context) if _takes_context(load) else load())
        # Only now, so that `load` can set a function whose types depend on the model.
        name = PREDICT_BATCH if hasattr(self.handler, PREDICT_BATCH) else PREDICT
        self._predicts = hasattr(self.handler, name)
        self.function = getattr(self.handler, name, lambda: None)
        self.signature = signature = Signature(self.function, name)
        self.is_async = signature.is_async or self.order.concurrent
        self.openai = OpenAiRoutes(self.handler, has_loop=self.is_async)
        self.reader = Reader(signature)
        self.writer = Writer(signature.output) if signature.output else None
        self.piece_writer = Writer(signature.piece) if signature.piece else None

    def schema(self) -> dict[str, Any]:
        return describe(self.handler, self.function, self.signature if self._predicts else None)

    def roots(self) -> dict[str, object]:
        return {"handler": self.handler, "context": self._context}

    def invocation(self, calls: list[WireCall], clients: Clients) -> TypedInvocation:
        return TypedInvocation(self, calls, clients)

    def read(self, caller: Caller, call: WireCall) -> list[tuple[Recipient, Any]]:
        """The validated values in one request, each with whoever gets its result."""
        if not self._predicts:
            raise Reject("This model has no predict. It serves only OpenAI's routes.", 404)
        _, headers, inputs = call
        said = dict(headers)  # what the route says comes last, and wins
        if said.get(b"explain") == b"True":
            raise Reject("A typed handler gives predictions, and no explanations.", 404)
        if not inputs and b"describe" in said:
            caller.describe(self.schema())
            return []
        if QUERY_HEADER in said:
            self.reader.check_query(said[QUERY_HEADER])
        if protocol := said.get(PROTOCOL_HEADER, self._protocol):
            read = kserve.read_v2 if protocol == KSERVE_V2[1] else kserve.read_v1
            return read(self.reader, caller, call, self.order)
        return [(caller, self.reader.read(headers, inputs))]

    def refusal(self, outcome: object, is_shared: bool) -> Refusal | None:
        if not isinstance(outcome, Reject):
            return None
        return refusal_of(outcome)._replace(message=None) if is_shared else refusal_of(outcome)

    def take_metrics(self) -> list[MetricSample]:
        metrics = self._context.metrics
        return metrics.drain() if hasattr(metrics, "drain") else []


def _own_load(handler: Any) -> Callable[..., Any] | None:
    """Not the `load` of `from joblib import load`."""
    load = getattr(handler, "load", None)
    if isinstance(handler, ModuleType):
        home = getattr(getattr(handler, PREDICT, None) or getattr(handler, PREDICT_BATCH, None), "__module__", None)
        if getattr(load, "__module__", None) not in (handler.__name__, home or handler.__name__):
            return None
    return load if callable(load) else None


def _takes_context(load: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(load).parameters.values())
    required = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if parameters and parameters[0].name.lstrip("_") in ("context", "ctx") and required in ([], parameters[:1]):
        return True
    if required:
        raise Unservable(
            f"load takes {', '.join(parameter.name for parameter in required)}, which the server cannot give it.",
            "Let it take nothing, or one parameter named context. It runs in the model's folder.",
        )
    return False
