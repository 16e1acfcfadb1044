"""A span for each call, with one child for its wait in the queue and one for its handler."""

import os
import threading
from collections.abc import Callable, Sequence
from importlib.metadata import entry_points
from time import time_ns

from opentelemetry import propagate
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, set_span_in_context

from stoker import __version__
from stoker.domain.call import Call
from stoker.domain.errors import CallFailed, Failure

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_BEFORE_THE_HANDLER = {
    Failure.EXPIRED,
    Failure.STILL_LOADING,
    Failure.MODEL_FAILED,
    Failure.NO_WORKERS,
    Failure.QUEUE_FULL,
    Failure.NO_TICKET,
    Failure.NO_SEQUENCE_SLOT,
}


class _Ids(RandomIdGenerator):
    """A handler is told its span's id before the call is queued, but the span's start is known only afterwards."""

    promised = 0

    def generate_span_id(self) -> int:
        promised, self.promised = self.promised, 0
        return promised or super().generate_span_id()


class CallTracer:
    """For the event loop's thread only. Spans are encoded and sent by the SDK's own thread, from a bounded queue."""

    def __init__(self, exporters: Sequence[str]) -> None:
        self._ids = _Ids()
        self.header_names = frozenset(name.lower() for name in propagate.get_global_textmap().fields)
        self._provider = TracerProvider(resource=_resource(), id_generator=self._ids, shutdown_on_exit=False)
        for exporter in [_exporter(name) for name in exporters]:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("stoker", __version__)

    def begin(self, call: Call) -> Callable[[float, float, CallFailed | None], None]:
        began, callers = time_ns(), self._callers_context(call)
        attributes = {"stoker.model": call.model, "stoker.model_version": call.served_by, "stoker.request_id": call.id}
        span = self._tracer.start_span(f"predict {call.model}", callers, SpanKind.SERVER, attributes, start_time=began)
        own, handlers_id = span.get_span_context(), self._ids.generate_span_id()
        handlers = SpanContext(own.trace_id, handlers_id, False, own.trace_flags, own.trace_state)
        self._tell_handler(call, set_span_in_context(NonRecordingSpan(handlers), callers))

        def end(queue_seconds: float, total_seconds: float, failed: CallFailed | None) -> None:
            if not span.is_recording():
                return
            parent, ended = set_span_in_context(span, callers), began + int(total_seconds * 1e9)
            last = self._tracer.start_span("queue", parent, start_time=began)
            if 0 < queue_seconds < total_seconds and not (failed and failed.failure in _BEFORE_THE_HANDLER):
                sent = began + int(queue_seconds * 1e9)
                last.end(sent)
                self._ids.promised = handlers_id
                last = self._tracer.start_span("handler", parent, start_time=sent)
            for each in (last, span):
                if failed:
                    _blame(each, failed)
                each.end(ended)

        return end

    def close(self, patience: float) -> None:
        """Sends what waits, unless the collector takes more than `patience` seconds."""
        closing = threading.Thread(target=self._provider.shutdown, name="stoker-traces", daemon=True)
        closing.start()
        closing.join(patience)

    def _callers_context(self, call: Call) -> Context:
        carrier: dict[str, list[str]] = {}
        for name, value in call.headers:
            carrier.setdefault(name.decode("latin-1").lower(), []).append(value.decode("latin-1"))
        return propagate.extract(carrier, Context())

    def _tell_handler(self, call: Call, context: Context) -> None:
        carrier: dict[str, str] = {}
        propagate.inject(carrier, context)
        # A new list, since the nodes of a workflow share the old one.
        call.headers = [
            header for header in call.headers if header[0].decode("latin-1").lower() not in self.header_names
        ]
        call.headers += [(name.encode(), value.encode()) for name, value in carrier.items()]


def _blame(span: Span, failed: CallFailed) -> None:
    """Only what an inference client is told: an exception's text can hold another caller's input."""
    span.set_attribute("error.type", failed.failure.name.lower())
    if failed.incident:
        span.set_attribute("stoker.incident", failed.incident.id)
    if not (failed.failure is Failure.REJECTED and failed.status < 500):
        span.set_status(StatusCode.ERROR, failed.failure.value)


def _resource() -> Resource:
    configured = Resource.create()
    if str(configured.attributes.get("service.name")).startswith("unknown_service"):
        return configured.merge(Resource({"service.name": "stoker", "service.version": __version__}))
    return configured


def _exporter(name: str) -> SpanExporter:
    if name == "otlp":
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        name = _OTLP_EXPORTERS.get((protocol or "http/protobuf").strip().lower(), "")
        if not name:
            raise ValueError(f'The OTLP protocol must be http/protobuf or grpc, not "{protocol}".')
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise ValueError(f'No exporter named "{name}" is installed.')
