"""TorchServe's inference service."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable

from grpc import StatusCode

from stoker.adapters.grpc.methods import Send, ServerParts, Service, submit_call, trace_headers
from stoker.adapters.grpc.replies import each_piece, whole_body
from stoker.adapters.grpc.schema import Message, message_class
from stoker.adapters.grpc.statuses import Status, Wording
from stoker.adapters.open_inference import is_typed
from stoker.adapters.readiness import ping_outcome
from stoker.adapters.request_ids import request_ids
from stoker.domain.call import Call, Reply
from stoker.domain.errors import BadRequest, StokerError

_PACKAGE = "org.pytorch.serve.grpc.inference"
_Health = message_class(f"{_PACKAGE}.TorchServeHealthResponse")
_Response = message_class(f"{_PACKAGE}.PredictionResponse")
_ErrorInfo = message_class(f"{_PACKAGE}.ErrorInfo")
_MOST_UNANSWERED = 100  # requests of one two-way stream; beyond that it is not read


def inference_service(parts: ServerParts) -> Service:
    engine, settings, ids = parts.engine, parts.engine.settings, request_ids()
    sequence_header = settings.ts_header_key_sequence_id.encode()
    # TorchServe's oddity: an unknown model is NOT_FOUND only for management.
    wording = Wording(settings.debug_errors, unknown_model=StatusCode.INTERNAL)
    service = Service(f"{_PACKAGE}.InferenceAPIsService", parts, "inference", wording)

    def submit(request: Message) -> asyncio.Future[Reply]:
        if not (model := request.model_name):
            raise BadRequest("Parameter model_name is required.")
        headers = [(sequence_header, sequence.encode())] if (sequence := request.sequence_id) else []
        headers += trace_headers.get()
        given = request.input
        inputs = [(name, "", given[name]) for name in given]
        return submit_call(engine, Call(next(ids), model, request.model_version or None, headers, inputs))

    @service.on("Ping", early=True)
    async def ping(_: Message) -> Message:
        return _Health(health=json.dumps({"status": ping_outcome(engine).text}, indent=2) + "\n")

    @service.on("Predictions")
    async def predict(request: Message) -> Message:
        reply = await submit(request)
        limit = engine.limits.of(request.model_name, request.model_version or None).response if reply.rest else 0
        return _Response(prediction=await whole_body(reply, request.model_name, limit))

    @service.on("StreamPredictions")
    async def stream(request: Message, send: Send) -> None:
        async def relay(piece: bytes) -> None:
            # A generator's stream ends in an empty piece, which it never yielded.
            if piece or not is_typed(engine, request.model_name, request.model_version or None):
                await send(_Response(prediction=piece))

        await each_piece(await submit(request), relay)

    @service.on("StreamPredictions2")
    async def converse(requests: AsyncIterator[Message], send: Send) -> None:
        await _Conversation(submit, send, wording).run(requests)

    return service


class _Conversation:
    """One two-way stream. Its sequences run side by side, and each is answered in the order of its requests."""

    def __init__(self, submit: Callable[[Message], asyncio.Future[Reply]], send: Send, wording: Wording) -> None:
        self._submit, self._send, self._wording = submit, send, wording
        self._writing = asyncio.Lock()  # gRPC allows one write at a time
        self._unanswered: dict[asyncio.Task[None], asyncio.Future[Reply]] = {}
        self._latest: dict[str, asyncio.Task[None]] = {}

    async def run(self, requests: AsyncIterator[Message]) -> None:
        try:
            async for request in requests:
                sequence, answer = request.sequence_id, self._begin(request)
                task = asyncio.create_task(self._relay(sequence, answer, self._latest.get(sequence)))
                self._unanswered[task], self._latest[sequence] = answer, task
                await self._until_at_most(_MOST_UNANSWERED - 1)
            await self._until_at_most(0)
        finally:
            for task, answer in self._unanswered.items():
                task.cancel()
                _give_up(answer)
            await asyncio.gather(*self._unanswered, return_exceptions=True)

    def _begin(self, request: Message) -> asyncio.Future[Reply]:
        try:
            if not request.sequence_id:
                raise BadRequest("Parameter sequence_id is required.")
            return self._submit(request)
        except StokerError as error:
            refused: asyncio.Future[Reply] = asyncio.Future()
            refused.set_exception(error)
            return refused

    async def _until_at_most(self, count: int) -> None:
        while len(self._unanswered) > count:
            done, _ = await asyncio.wait(self._unanswered, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()

    async def _relay(self, sequence: str, answer: asyncio.Future[Reply], previous: asyncio.Task[None] | None) -> None:
        async def send(**fields: object) -> None:
            async with self._writing:
                await self._send(_Response(sequence_id=sequence, **fields))

        if previous:
            await previous
        try:
            await each_piece(await answer, lambda piece: send(prediction=piece))
        except StokerError as error:
            await send(status=_in_band(self._wording.status(error)))
        this = asyncio.current_task()
        assert this
        del self._unanswered[this]
        if self._latest[sequence] is this:
            del self._latest[sequence]


def _give_up(answer: asyncio.Future[Reply]) -> None:
    answer.cancel()
    if not (answer.cancelled() or answer.exception()) and (rest := answer.result().rest):
        rest.abandon()


def _in_band(status: Status) -> dict[str, object]:
    notes = {**status.notes, "detail": status.detail} if status.detail else status.notes
    info = _ErrorInfo(reason=status.kind, domain="stoker", metadata=notes)
    packed = {"type_url": "type.googleapis.com/google.rpc.ErrorInfo", "value": info.SerializeToString()}
    return {"code": status.number, "message": status.message, "details": [packed]}
