"""What all gRPC methods have in common: keys, decoding, statuses and the access log."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from stoker.adapters.errors import Refused, bad_token, refusal_reason
from stoker.adapters.grpc.reader import MessageReader
from stoker.adapters.grpc.schema import POOL, Message, message_class
from stoker.adapters.grpc.statuses import Wording
from stoker.adapters.local_users import caller
from stoker.adapters.sizes import check_size
from stoker.adapters.tokens import Keys
from stoker.adapters.version_header import version_header
from stoker.domain.call import SMALL_BODY, Call, Reply
from stoker.domain.errors import BadRequest
from stoker.domain.secrets import headers_without_keys
from stoker.engine.engine import Engine

_OK, _CANCELLED, _DEADLINE_EXCEEDED = 0, 1, 4
_PREDICTIONS = ("Predictions", "StreamPredictions", "StreamPredictions2", "ModelInfer")

# Peer, method, status code, seconds, the model's version.
RpcServed = Callable[[str, str, int, float, str], None]
# Returns once the client has room for the message.
Send = Callable[[Message], Awaitable[None]]
# Takes the request, or an iterator of them. It gives the reply, unless it streams: then it also takes a `Send`.
Endpoint = Callable[..., Awaitable[Message]]


@dataclass(frozen=True)
class ServerParts:
    """The parts of the server that every gRPC service uses."""

    engine: Engine
    keys: Keys | None
    served: RpcServed
    trace_header_names: Collection[str] = ()

    @functools.cached_property
    def reader(self) -> MessageReader:
        return MessageReader(self.engine.bodies, self.engine.governor.room.limit, self.engine.settings.max_request_size)


# The caller's traceparent and its like, while traces are on. No other metadata reaches a handler.
trace_headers: ContextVar[Sequence[tuple[bytes, bytes]]] = ContextVar("trace_headers", default=())

# The versions that this RPC's calls went to. A two-way stream may reach several.
_versions: ContextVar[dict[str, None]] = ContextVar("versions")


def submit_call(engine: Engine, call: Call) -> asyncio.Future[Reply]:
    """Also notes the version, for the RPC's trailing metadata."""
    versions = _versions.get()
    if engine.limits.own:
        check_size(call.inputs, engine.limits.of(call.model, call.version))
    answer = engine.predict(call)
    if answer.done():  # whoever awaits it goes on before any callback runs
        versions[call.served_by] = None
    else:
        answer.add_done_callback(lambda _: versions.setdefault(call.served_by))
    return answer


def _version_trailers(versions: dict[str, None]) -> tuple[tuple[str, str], ...]:
    return tuple(version_header(version) for version in versions if version)


class Service:
    """Collects the methods of one service. Their shapes come from its descriptor."""

    def __init__(self, name: str, parts: ServerParts, key: str | None, wording: Wording) -> None:
        self.name = name
        self.handlers: dict[str, Any] = {}
        self.user_of_peer: Callable[[str], int | None] | None = None  # where other users of the machine are told apart
        self._parts, self._key, self._wording = parts, key, wording

    def on(self, name: str, early: bool = False, needs_key: bool = True) -> Callable[[Endpoint], Endpoint]:
        """Unless `early`, a call waits for the start-up models to be registered, lest one seem missing."""
        method = POOL.FindServiceByName(self.name).methods_by_name[name]
        # A prediction is declared as a stream of one, which is the same on the wire, so that we choose when to read it.
        takes_turns = self._key == "inference" and not (early or method.client_streaming)
        make_handler = {
            (False, False): grpc.unary_unary_rpc_method_handler,
            (False, True): grpc.unary_stream_rpc_method_handler,
            (True, False): grpc.stream_unary_rpc_method_handler,
            (True, True): grpc.stream_stream_rpc_method_handler,
        }[method.client_streaming or takes_turns, method.server_streaming]

        def add(endpoint: Endpoint) -> Endpoint:
            serve = self._guarded(method, endpoint, early, self._key if needs_key else None, takes_turns)
            encode = message_class(method.output_type.full_name).SerializeToString
            self.handlers[name] = make_handler(serve, response_serializer=encode if method.server_streaming else None)
            return endpoint

        return add

    def _guarded(self, method: Any, endpoint: Endpoint, early: bool, key: str | None, takes_turns: bool) -> Endpoint:
        parts, reader = self._parts, self._parts.reader
        engine, keys, served, traced = parts.engine, parts.keys, parts.served, parts.trace_header_names
        path, started, streams = f"{self.name}/{method.name}", engine.started, method.server_streaming
        decode, is_prediction = _decoder(method), method.name in _PREDICTIONS

        async def serve(encoded: Any, context: Any) -> Message:
            began, peer, code = monotonic(), context.peer(), _OK
            request = None
            versions: dict[str, None] = {}
            _versions.set(versions)
            try:
                if keys and key and not keys.allows(key, dict(context.invocation_metadata()).get("authorization")):
                    raise bad_token()
                if self.user_of_peer:
                    caller.set(functools.partial(self.user_of_peer, peer))
                if traced:
                    given = context.invocation_metadata()
                    headers = [(name.encode(), value.encode()) for name, value in given if name in traced]
                    trace_headers.set(headers_without_keys(headers))
                if not (early or started.is_set()):
                    await started.wait()
                request = decode(await reader.read(context) if takes_turns else encoded)
                if streams:
                    await endpoint(request, _sender(context))
                    context.set_trailing_metadata(_version_trailers(versions))
                    return None
                reply = (await endpoint(request)).SerializeToString()
                context.set_trailing_metadata(_version_trailers(versions))
                if len(reply) > SMALL_BODY:  # gRPC keeps it until the client has read it
                    holds = [engine.bodies.regardless(len(reply))]
                    context.add_done_callback(lambda _: holds.clear())
                return reply
            except _ClientLeft:
                code = _CANCELLED
                return None
            except Exception as error:
                if is_prediction and isinstance(error, Refused | BadRequest):
                    model, version = (getattr(request, name, "") or None for name in ("model_name", "model_version"))
                    engine.count_refusal(model, version, refusal_reason(error))
                status = self._wording.status(error)
                code = status.number
                error.__traceback__ = None
            except BaseException:  # gRPC cancels this task when the client leaves or its deadline passes
                code = _DEADLINE_EXCEEDED if context.time_remaining() == 0 else _CANCELLED
                raise
            finally:
                served(peer, path, code, monotonic() - began, ", ".join(filter(None, versions)))
                # gRPC keeps what this call raises in a cycle, and so this frame, until the garbage collector comes.
                request = encoded = reply = None
            await context.abort(status.code, status.details, status.trailers + _version_trailers(versions))

        return serve


class _ClientLeft(Exception):
    pass


def _sender(context: Any) -> Send:
    async def send(message: Message) -> None:
        try:
            await context.write(message)
        except grpc.aio.BaseError:  # a write can fail before the cancellation arrives
            raise _ClientLeft from None

    return send


def _decoder(method: Any) -> Callable[[Any], Any]:
    """Not left to gRPC, which would answer a garbled message with UNKNOWN and log a traceback."""
    parse = message_class(method.input_type.full_name).FromString

    def decode(encoded: bytes) -> Message:
        try:
            return parse(encoded)
        except DecodeError:
            raise BadRequest(f"The message is not a {method.input_type.name}.") from None

    async def decode_each(stream: AsyncIterator[bytes]) -> AsyncIterator[Message]:
        async for encoded in stream:
            yield decode(encoded)

    return decode_each if method.client_streaming else decode
