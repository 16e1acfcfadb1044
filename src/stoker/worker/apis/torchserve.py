"""TorchServe's handlers: a function or a class that takes rows and a context."""

from __future__ import annotations

import copy
import functools
import operator
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from stoker.wire.orders import Header, Input, Load, MetricSample, WireCall
from stoker.worker import codec, importer
from stoker.worker.apis.protocol import Clients, Head, Refusal
from stoker.worker.diagnostics.facts import NoEntryPoint
from stoker.worker.event_loop import resolve
from ts import _load_checks
from ts._context import RequestProcessor
from ts._envelopes import wrap_in_envelope
from ts._errors import PredictionException
from ts._literals import is_literal
from ts.context import Context
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
from ts.metrics.metric_type_enum import MetricTypes
from ts.version import __version__

Handle = Callable[[Any, Any], Any]
_NAME_AND_TYPE = operator.itemgetter(0, 1)


class TorchServeApi:
    """Owns a handler, and the context that it keeps for as long as the worker lives."""

    handle: Handle
    _module: ModuleType
    _handler: object  # the instance or module that holds the handler's state

    def __init__(self, order: Load, context: Any = None) -> None:
        self.order = order
        self.context = context or self._new_context()

    def import_handler(self) -> ModuleType:
        self._module = importer.import_handler(self.order, built_ins="ts.torch_handler")
        return self._module

    def initialize(self) -> None:
        name = self.order.handler.partition(":")[2] or "handle"
        found = getattr(self._module, name, None)
        if callable(found) and not isinstance(found, type):
            resolve(found(None, self.context))
            self._handler, handle = self._module, found
        else:
            self._handler = self._instantiate(found if isinstance(found, type) else _only_class(self._module, name))
            handle = self._handler.handle  # looked up only now: micro-batching replaces it during `initialize`
        _load_checks.run()  # BaseHandler leaves them until all of `initialize` has run
        self.handle = wrap_in_envelope(self.order.envelope, handle) if self.order.envelope else handle

    def schema(self) -> None:
        """Such a handler declares nothing."""

    def roots(self) -> dict[str, object]:
        return {"handler": self._handler, "context": self.context}

    def invocation(self, calls: list[WireCall], clients: Clients) -> _Invocation:
        context = self.context
        if self.order.concurrent:
            context = copy.copy(context)
            context.metrics = copy.copy(context.metrics)
        context.cl_socket = clients
        return _Invocation(self, context, calls)

    def refusal(self, outcome: object, is_shared: bool) -> Refusal | None:
        if not isinstance(outcome, PredictionException):
            return None
        message = str(getattr(outcome, "message", outcome))
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(outcome.__traceback__))
        may_be_sent = not is_shared or is_literal(message, files)
        return Refusal(_http_status(getattr(outcome, "error_code", 500)), message if may_be_sent else None)

    def take_metrics(self) -> list[MetricSample]:
        return _take_metrics(self.context)

    def _new_context(self) -> Any:
        order, metrics = self.order, MetricsCacheYamlImpl()
        metrics.model_name = order.model_name
        metrics.connect()
        for name, kind, unit, dimension_names in order.declared_metrics:
            metrics.declare(name, unit, dimension_names, MetricTypes(kind))
        model = (order.model_name, order.model_dir, order.manifest, order.batch_size, order.gpu_id)
        return Context(*model, __version__, order.limit_max_image_pixels, metrics, order.model_yaml)

    def _instantiate(self, handler_class: type) -> Any:
        if not hasattr(handler_class, "handle"):
            raise NoEntryPoint(f"Expect handle method in class {handler_class}", handler_class=handler_class.__name__)
        handler = handler_class()
        if hasattr(handler, "initialize"):
            resolve(handler.initialize(self.context))
        return handler


class _Request(RequestProcessor):
    """Decodes its headers when they are first asked for, which most handlers never do."""

    def __init__(self, headers: list[Header], inputs: list[Input]) -> None:
        self._headers, self._response_header = headers, {}
        self._media_types = list(map(_NAME_AND_TYPE, inputs))  # not the inputs, as the context outlives the batch

    @functools.cached_property
    def _request_header(self) -> dict[str, Any]:  # type: ignore[override]
        return codec.read_headers(self._headers, self._media_types)


class _Invocation:
    """Owns the headers of one batch's requests and replies, and lends them to the context."""

    __slots__ = ("_api", "_calls", "_context", "_processors")

    def __init__(self, api: TorchServeApi, context: Any, calls: list[WireCall]) -> None:
        self._api, self._context, self._calls = api, context, calls
        self._processors: list[RequestProcessor] = []

    def run(self) -> Any:
        api, context, processors = self._api, self._context, self._processors
        rows, request_ids = [], {}
        for index, (request_id, headers, inputs) in enumerate(self._calls):
            request_ids[index] = request_id
            processors.append(_Request(headers, inputs))
            if api.order.decode_input:
                rows.append({name: codec.decode(media_type, content) for name, media_type, content in inputs})
            else:
                rows.append({name: codec.as_bytearray(content) for name, _, content in inputs})
        context.request_ids = context.metrics.request_ids = request_ids
        context.request_processor = processors
        context.cl_socket.inputs_decoded()
        return api.handle(rows, context)

    def head(self, index: int) -> Head | None:
        processor = self._processors[index]
        code, headers = processor._status_code, processor._response_header  # the getters would slow every request
        if code is None and not headers:
            return None
        return Head(_http_status(code or 200), str(processor._reason_phrase or ""), headers)

    def has_more(self, index: int, item: Any) -> bool:
        criteria = self._context.stopping_criteria
        finished = criteria[index](item) if criteria else None
        return finished is not None and not finished

    def describe_inputs(self, index: int) -> str:
        described = []
        for name, media_type, content in self._calls[index][2][:5]:
            # Decoding again is the price of keeping no reference to the rows; a large body is not worth it.
            decoded = self._api.order.decode_input and len(content) < 1 << 20
            kind = type(codec.decode(media_type, content)).__name__ if decoded else "bytearray"
            described.append(f"{name[:40]}: {kind} ({media_type[:80] or 'no media type'})")
        return ", ".join(described)

    def take_metrics(self) -> list[MetricSample]:
        return _take_metrics(self._context)

    def close(self) -> None:
        # A context that was copied for this batch refers to it, and the two would wait for the collector.
        self._calls, self._context = [], self._api.context


def _only_class(module: ModuleType, function: str) -> type:
    classes = {v for v in vars(module).values() if isinstance(v, type) and v.__module__ == module.__name__}
    # TorchServe refuses any second class, even a request's type or the network itself.
    candidates = {found for found in classes if hasattr(found, "handle")} or classes
    if len(candidates) == 1:
        return next(iter(candidates))
    names = sorted(found.__name__ for found in classes)
    message = f"Expected only one class in custom service code or a function entry point {names}"
    raise ValueError(message) if classes else NoEntryPoint(message, function=function)


def _take_metrics(context: Any) -> list[MetricSample]:
    # A handler may have put a store of its own in the context.
    return context.metrics.drain() if hasattr(context.metrics, "drain") else []


def _http_status(code: Any) -> int:
    try:
        status = int(code)
    except (TypeError, ValueError):
        return 500
    return status if 200 <= status <= 599 else 500
