"""The open inference protocol (KServe v2) over gRPC."""

from stoker.adapters.errors import Refused
from stoker.adapters.grpc import tensors
from stoker.adapters.grpc.methods import ServerParts, Service, submit_call, trace_headers
from stoker.adapters.grpc.replies import whole_body
from stoker.adapters.grpc.schema import Message, message_class
from stoker.adapters.grpc.statuses import Wording
from stoker.adapters.open_inference import is_model_ready, is_typed, model_metadata, server_metadata
from stoker.adapters.request_ids import request_ids
from stoker.adapters.sizes import check_size
from stoker.domain.call import Call, Reply
from stoker.domain.status import Health
from stoker.wire.protocols import KSERVE_V2

PACKAGES = ("inference", "org.pytorch.serve.grpc.openinference")  # the standard one, and TorchServe's
_JSON_LENGTH = "inference-header-content-length"


def open_inference_service(parts: ServerParts, package: str) -> Service:
    engine, settings, ids = parts.engine, parts.engine.settings, request_ids()
    service = Service(f"{package}.GRPCInferenceService", parts, "inference", Wording(settings.debug_errors))

    @service.on("ServerLive", early=True, needs_key=False)
    async def live(_: Message) -> Message:
        return _reply("ServerLive", live=True)

    @service.on("ServerReady", early=True, needs_key=False)
    async def ready(_: Message) -> Message:
        return _reply("ServerReady", ready=engine.health() is Health.READY)

    @service.on("ModelReady", early=True, needs_key=False)
    async def model_ready(request: Message) -> Message:
        return _reply("ModelReady", ready=is_model_ready(engine, request.name, request.version or None))

    @service.on("ServerMetadata", early=True)
    async def describe_server(_: Message) -> Message:
        return _reply("ServerMetadata", **server_metadata())

    @service.on("ModelMetadata")
    async def describe_model(request: Message) -> Message:
        return _reply("ModelMetadata", **model_metadata(engine, request.name, request.version or None))

    @service.on("ModelInfer")
    async def infer(request: Message) -> Message:
        model, version = request.model_name, request.model_version or None
        # Only in the binary form can BYTES hold what is not text.
        has_bytes = not request.raw_input_contents and any(each.datatype == "BYTES" for each in request.inputs)
        binary = settings.service_envelope == "kservev2" or (has_bytes and is_typed(engine, model, version))
        document, raw = tensors.request_body(request, binary)
        headers = [(b"explain", b"False"), (_JSON_LENGTH.encode(), b"%d" % len(document)), *trace_headers.get()]
        headers.append(KSERVE_V2)
        body = ("body", "application/octet-stream" if raw else "application/json", b"".join([document, *raw]))
        sizes = engine.limits.of(model, version)
        if sizes.request < engine.limits.usual.request:
            check_size([body], sizes)
        reply = await submit_call(engine, Call(next(ids), model, version, headers, [body]))
        reply.body = await whole_body(reply, model, sizes.response)
        return _infer_response(reply, raw=bool(request.raw_input_contents))

    return service


def _reply(method: str, /, **fields: object) -> Message:
    return message_class(f"inference.{method}Response")(**fields)


def _infer_response(reply: Reply, raw: bool) -> Message:
    headers = {name.lower(): value for name, value in reply.headers}
    try:
        return tensors.response_message(reply.body, int(headers.get(_JSON_LENGTH, len(reply.body))), raw)
    except tensors.MALFORMED:
        message = "The model's reply is not in the form of the open inference protocol."
        raise Refused(500, "InternalServerException", message, "ModelInfer needs service_envelope=kservev2.") from None
