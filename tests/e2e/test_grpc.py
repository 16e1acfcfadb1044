import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, suppress

import grpc
import psutil
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode as Code
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from harness import PATIENCE, listening, together, wait_for

from stoker.adapters.grpc.schema import PROTOS, message_class
from support.grpc_client import HEALTH, INFERENCE, MANAGEMENT, OPEN_INFERENCE, call, channel, failure
from support.server import Stoker

HANDLER = """
import os, pathlib, time
from ts.handler_utils.utils import send_intermediate_predict_response
from ts.utils.util import PredictionException

def handle(batch, context):
    if not batch:
        return None
    (row,) = batch
    if "fail" in row:
        raise ValueError("secret")
    if "reject" in row:
        raise PredictionException("é" * 50_000, 413)
    if "status" in row:
        context.set_response_status(int(row["status"]), "Not Today", 0)
        if "pieces" not in row:
            return ["no"]
    if "crash" in row:
        os.abort()
    if "hold" in row:
        gate = pathlib.Path(row["hold"].decode())
        gate.touch()
        while gate.exists():
            time.sleep(0.02)
        return ["released"]
    if "touch" in row:
        pathlib.Path(row["touch"].decode()).touch()
        return ["touched"]
    if "break" in row:
        send_intermediate_predict_response([b"first"], context.request_ids, "", 200, context)
        raise ValueError("secret")
    if "pieces" in row:
        for piece in row["pieces"].split():
            send_intermediate_predict_response([piece], context.request_ids, "", 200, context)
        return ["."]
    if "environment" in row:
        return [{name: value for name, value in os.environ.items() if name.startswith("GRPC_")}]
    try:
        while "endless" in row and not context.is_cancelled(0):
            send_intermediate_predict_response([b"x" * 10_000], context.request_ids, "", 200, context)
    finally:
        if "endless" in row:
            pathlib.Path(row["endless"].decode()).touch()
    return [row["body"]]
"""
BATCHED = """
def handle(batch, context):
    return batch and [f"{row['body'].decode()} of {len(batch)}" for row in batch]
"""
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000 04 00 00000000")
SETTINGS_ACK = bytes.fromhex("000000 04 01 00000000")


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.add("m", HANDLER)
        server.pack(
            "sums",
            handler="running_total.py",
            config={"sequenceBatching": True, "maxNumSequence": 2, "maxSequenceJobQueueSize": 5},
        )
        server.add("batched", BATCHED, {"batchSize": 3, "maxBatchDelay": 80_000})
        server.start("m", "sums", "batched", max_request_size=100_000)
        with channel(server.grpc_inference_port) as server.rpc, channel(server.grpc_management_port) as server.admin:
            yield server


@pytest.mark.parametrize(("status", "code"), [(b"422", Code.FAILED_PRECONDITION), (b"500", Code.INTERNAL)])
@pytest.mark.parametrize("streamed", [{}, {"pieces": b"no more"}])
def test_a_failing_status_that_the_handler_sets_fails_the_call(server, status, code, streamed):
    request = {"model_name": "m", "input": {"status": status, **streamed}}
    unary = failure(server.rpc, INFERENCE, "Predictions", **request)
    with pytest.raises(grpc.RpcError) as stream:
        next(call(server.rpc, INFERENCE, "StreamPredictions", **request))
    for error in (unary, stream.value):
        assert (error.code(), error.details().splitlines()[0]) == (code, "Not Today: no")
    (message,) = call(server.rpc, INFERENCE, "StreamPredictions2", each=[{**request, "sequence_id": "s"}])
    assert (message.status.code, message.status.message) == (code.value[0], "Not Today: no")


def test_a_status_of_success_that_the_handler_sets_does_not(server):
    assert call(server.rpc, INFERENCE, "Predictions", model_name="m", input={"status": b"201"}).prediction == b"no"


def test_the_descriptors_are_those_of_the_proto_files(tmp_path):
    """If this fails, stoker/adapters/grpc/schema.py has the command that renews them."""
    names = sorted(path.name for path in PROTOS.glob("*.proto"))
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path / 'new'}", *names]
    subprocess.run(command, cwd=PROTOS, check=True)
    new, kept = (FileDescriptorSet.FromString(p.read_bytes()) for p in (tmp_path / "new", PROTOS / "descriptors.binpb"))
    assert {f.name: f for f in new.file} == {f.name: f for f in kept.file if f.name in names}


def test_reflection_describes_the_services_of_its_own_port(server):
    call(server.rpc, INFERENCE, "Ping")
    database = ProtoReflectionDescriptorDatabase(server.rpc)
    assert set(database.get_services()) == {INFERENCE, HEALTH, "grpc.reflection.v1alpha.ServerReflection"}
    # As grpcurl does: a call made from nothing but what the server has told of itself.
    method = DescriptorPool(database).FindServiceByName(INFERENCE).methods_by_name["Predictions"]
    request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    predict = server.rpc.unary_unary(f"/{INFERENCE}/Predictions", request.SerializeToString, reply.FromString)
    assert predict(request(model_name="m", input={"body": b"hi"})).prediction == b"hi"
    assert MANAGEMENT in ProtoReflectionDescriptorDatabase(server.admin).get_services()


def test_health_follows_a_model_that_is_scaled_to_zero(server):
    server.load("brief")
    assert call(server.rpc, HEALTH, "Check").status == 1
    watch = call(server.rpc, HEALTH, "Watch", service="brief")
    assert next(watch).status == 1
    call(server.admin, MANAGEMENT, "ScaleWorker", model_name="brief", min_worker=0, synchronous=True)
    assert next(watch).status == 2
    watch.cancel()
    assert failure(server.rpc, HEALTH, "Check", service="absent").code() == Code.NOT_FOUND
    assert failure(server.rpc, INFERENCE, "Predictions", model_name="brief").code() == Code.INTERNAL


def test_a_list_needs_no_limit(server):
    assert json.loads(call(server.admin, MANAGEMENT, "ListModels").msg) == server.management.get("/models").json()


def test_a_failure_names_its_cause_and_incident_but_not_its_exception(server):
    error = failure(server.rpc, INFERENCE, "Predictions", model_name="m", input={"fail": b""})
    notes = {"cause": "The handler raised an exception.", "incident": server.incidents("m")[0]["id"]}
    assert dict(error.trailing_metadata()) == {**notes, "x-model-version": "1.0"}
    lines = ["Prediction failed", "InternalServerException", *(f"{name}: {text}" for name, text in notes.items())]
    assert error.details().splitlines() == lines


def test_a_crash_names_its_incident_and_the_next_call_is_answered(server):
    error = failure(server.rpc, INFERENCE, "Predictions", model_name="m", input={"crash": b""})
    incident = server.incidents("m")[0]
    assert (error.code(), error.details().splitlines()[0], incident["kind"]) == (Code.INTERNAL, "Worker died.", "crash")
    assert dict(error.trailing_metadata())["incident"] == incident["id"]
    assert call(server.rpc, INFERENCE, "Predictions", model_name="m", input={"body": b"hi"}).prediction == b"hi"


def test_a_failure_in_mid_stream_follows_the_pieces_before_it(server):
    replies = call(server.rpc, INFERENCE, "StreamPredictions", model_name="m", input={"break": b""})
    assert next(replies).prediction == b"first"
    with pytest.raises(grpc.RpcError) as caught:
        next(replies)
    assert dict(caught.value.trailing_metadata())["incident"] == server.incidents("m")[0]["id"]


def test_a_two_way_stream_carries_the_incident_as_googles_error_info(server):
    each = [{"model_name": "m", "sequence_id": "s", "input": {name: b"hi"}} for name in ("fail", "body")]
    failed, answered = call(server.rpc, INFERENCE, "StreamPredictions2", each)
    status, info = status_pb2.Status.FromString(failed.status.SerializeToString()), error_details_pb2.ErrorInfo()
    assert status.details[0].Unpack(info) and info.metadata["incident"] == server.incidents("m")[0]["id"]
    assert "secret" not in str(failed) and answered.prediction == b"hi"


def test_an_operator_is_told_why_a_register_failed_and_nothing_stays(server):
    url = server.add("broken", "import absent_module")
    error = failure(server.admin, MANAGEMENT, "RegisterModel", url=url, initial_workers=1, synchronous=True)
    assert "absent_module" in error.details() and server.incidents("broken")[0]["id"] in error.details()
    assert "broken" not in server.names()


def test_grpc_and_http_calls_share_a_batch_and_each_gets_its_own_answer(server):
    def over_grpc(body):
        return call(server.rpc, INFERENCE, "Predictions", model_name="batched", input={"body": body}).prediction

    replies = together(
        lambda: over_grpc(b"a"), lambda: over_grpc(b"b"), lambda: server.predict("batched", data=b"c").content
    )
    assert replies == [b"a of 3", b"b of 3", b"c of 3"]


def test_a_call_that_passes_its_deadline_in_the_queue_never_runs(server, tmp_path):
    gate, ran = tmp_path / "gate", tmp_path / "ran"
    holder = call(server.rpc, INFERENCE, "StreamPredictions", model_name="m", input={"hold": bytes(gate)})
    try:
        wait_for(gate.exists, "the worker to be busy")
        # Long enough to get there: gRPC drops, unseen and unlogged, a call that expires before the front takes it.
        error = failure(server.rpc, INFERENCE, "Predictions", timeout=4, model_name="m", input={"touch": bytes(ran)})
        assert error.code() == Code.DEADLINE_EXCEEDED
        gave_up = r'/Predictions HTTP/2.0" [14] '  # the client's cancellation races the server's own timer
        wait_for(lambda: re.search(gave_up, server.read("logs/access_log.log")), "the server to notice")
    finally:
        gate.unlink(missing_ok=True)
    assert next(holder).prediction == b"released"
    call(server.rpc, INFERENCE, "Predictions", model_name="m", input={"body": b"later"})
    assert not ran.exists()


def test_a_register_goes_on_when_its_client_leaves(server, tmp_path):
    gate = tmp_path / "gate"
    source = f"import os, time\nopen({str(gate)!r}, 'w').close()\nwhile os.path.exists({str(gate)!r}): time.sleep(0.02)"
    request = message_class("org.pytorch.serve.grpc.management.RegisterModelRequest")(
        url=server.add("left", source + BATCHED), initial_workers=1, synchronous=True
    )
    pending = server.admin.unary_unary(f"/{MANAGEMENT}/RegisterModel").future(request.SerializeToString())
    wait_for(gate.exists, "the load to begin")
    pending.cancel()
    wait_for(lambda: 'RegisterModel HTTP/2.0" 1 ' in server.read("logs/access_log.log"), "the server to notice")
    gate.unlink()
    server.wait_ready("left")


def test_a_two_way_stream_may_send_far_more_than_the_queue_holds(server):
    bodies = [b"%d" % number for number in range(500)]
    each = [{"model_name": "m", "sequence_id": "s", "input": {"body": body}} for body in bodies]
    assert [reply.prediction for reply in call(server.rpc, INFERENCE, "StreamPredictions2", each)] == bodies


def test_a_unary_call_joins_the_pieces_of_a_stream(server):
    assert call(server.rpc, INFERENCE, "Predictions", model_name="m", input={"pieces": b"a b"}).prediction == b"ab."


def test_a_huge_error_message_keeps_its_status(server):
    error = failure(server.rpc, INFERENCE, "Predictions", model_name="m", input={"reject": b""})
    assert error.code() == Code.RESOURCE_EXHAUSTED and error.details().startswith("éé")


def test_bad_messages_are_refused_without_a_traceback(server):
    error = failure(server.rpc, INFERENCE, "Predictions", model_name="m", input={"body": bytes(100_001)})
    assert error.code() == Code.RESOURCE_EXHAUSTED
    error = failure(server.rpc, INFERENCE, "Ping", metadata=[("padding", "x" * 17_000)])
    assert error.code() == Code.RESOURCE_EXHAUSTED
    with pytest.raises(grpc.RpcError, match="not a PredictionsRequest"):
        server.rpc.unary_unary(f"/{INFERENCE}/Predictions")(b"\xff")
    assert "bug in Stoker" not in server.console


def test_a_handler_that_does_not_stream_gives_one_message(server):
    replies = call(server.rpc, INFERENCE, "StreamPredictions", model_name="m", input={"body": b"hi"})
    assert [reply.prediction for reply in replies] == [b"hi"]


@pytest.mark.parametrize("method", ["StreamPredictions", "StreamPredictions2"])
def test_cancelling_a_stream_stops_its_handler(server, tmp_path, method):
    server.wait_ready("m")
    stopped, pids = tmp_path / "stopped", server.pids("m")
    request = {"model_name": "m", "sequence_id": "s", "input": {"endless": bytes(stopped)}}
    replies = call(server.rpc, INFERENCE, method, [request] if method.endswith("2") else None, **request)
    next(replies)
    replies.cancel()
    wait_for(stopped.exists, "the handler to stop")
    wait_for(lambda: f'{method} HTTP/2.0" 1 ' in server.read("logs/access_log.log"), "the access log")
    assert server.pids("m") == pids


def test_sequences_that_share_a_stream_are_each_answered_in_order(server):
    each = [{"model_name": "sums", "sequence_id": id, "input": {"n": b"%d" % n}} for n in (1, 2, 3) for id in "ab"]
    replies = list(call(server.rpc, INFERENCE, "StreamPredictions2", each))
    for id in "ab":
        assert [json.loads(reply.prediction)["total"] for reply in replies if reply.sequence_id == id] == [1, 3, 6]


def test_workers_do_not_inherit_the_fronts_grpc_variables(server):
    call(server.rpc, INFERENCE, "Ping")
    server.load("late", HANDLER)
    reply = call(server.rpc, INFERENCE, "Predictions", model_name="late", input={"environment": b""})
    assert json.loads(reply.prediction) == {k: v for k, v in server.env.items() if k.startswith("GRPC_")}


def test_it_listens_on_loopback_only(server):
    call(server.admin, MANAGEMENT, "ListModels")
    sockets = psutil.Process(int(server.pid_file.read_text())).net_connections()
    bound = {each.laddr.port: each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}
    assert bound[server.grpc_inference_port] == bound[server.grpc_management_port] == "127.0.0.1"


def start_with_tls(server, **settings):
    """Gives the credentials that trust it."""
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "k.pem", "-out", "c.pem"]
    subprocess.run(command + subject, cwd=server.root, check=True, capture_output=True)
    server.add("m", HANDLER)
    server.start("m", enable_grpc_ssl="true", private_key_file="k.pem", certificate_file="c.pem", **settings)
    return grpc.ssl_channel_credentials(server.read("c.pem").encode())


def test_tls_and_debug_errors(fresh):
    trust = start_with_tls(fresh, debug_errors="true")
    with grpc.secure_channel(f"127.0.0.1:{fresh.grpc_inference_port}", trust, [("grpc.enable_http_proxy", 0)]) as over:
        assert "secret" in failure(over, INFERENCE, "Predictions", model_name="m", input={"fail": b""}).details()
    with grpc.secure_channel(f"127.0.0.1:{fresh.grpc_management_port}", trust, [("grpc.enable_http_proxy", 0)]) as over:
        assert json.loads(call(over, MANAGEMENT, "ListModels").msg)["models"][0]["modelName"] == "m"
    with channel(fresh.grpc_inference_port) as plain, pytest.raises(grpc.RpcError) as caught:
        plain.unary_unary(f"/{INFERENCE}/Ping")(b"", timeout=PATIENCE)
    assert caught.value.code() == Code.UNAVAILABLE


def connect(port):
    return socket.create_connection(("127.0.0.1", port), PATIENCE)


def is_greeted(client):
    with suppress(ConnectionError):
        client.sendall(HTTP2_PREFACE)
        return bool(client.recv(9))
    return False


def test_a_port_takes_max_connections_and_has_room_again_when_one_closes(fresh):
    fresh.start(max_connections=3)
    fresh.wait_healthy()  # both gRPC ports are open by then
    port = fresh.grpc_inference_port
    with channel(port) as over, ExitStack() as stack:

        def is_there_room(port):
            return is_greeted(stack.enter_context(connect(port)))

        call(over, INFERENCE, "Ping")
        with connect(port) as second:
            assert is_greeted(second) and is_there_room(port)
            assert not is_there_room(port)
            assert is_there_room(fresh.grpc_management_port)
            assert "Healthy" in call(over, INFERENCE, "Ping").health
        wait_for(lambda: is_there_room(port), "the place to be free")


def test_stalled_clients_are_cut_while_an_older_quiet_call_goes_on(fresh):
    trust, port = start_with_tls(fresh, client_stall_timeout=4), fresh.grpc_inference_port
    tls, gate = ssl.create_default_context(cafile=fresh.root / "c.pem"), fresh.root / "gate"
    tls.set_alpn_protocols(["h2"])
    with grpc.secure_channel(f"127.0.0.1:{port}", trust, [("grpc.enable_http_proxy", 0)]) as over:
        held = call(over, INFERENCE, "StreamPredictions", model_name="m", input={"hold": bytes(gate)})
        wait_for(gate.exists, "the call to begin")
        with connect(port) as no_handshake, tls.wrap_socket(connect(port), server_hostname="127.0.0.1") as deaf:
            assert is_greeted(deaf)
            deaf.sendall(SETTINGS_ACK)
            for client in (no_handshake, deaf):
                with suppress(ConnectionError):  # but not TimeoutError
                    while client.recv(1 << 16):
                        pass
        gate.unlink()
        assert [each.prediction for each in held] == [b"released"]


def test_probes_need_no_key_and_follow_the_server_from_loading_to_stopping(fresh):
    gate = fresh.write("gate", "")
    fresh.add("m", f"import os, time\nwhile os.path.exists({str(gate)!r}): time.sleep(0.02)\n{HANDLER}")
    fresh.start(flags=["--ncs"], load_models="m.mar", ts_open_inference_protocol="true")
    with channel(fresh.grpc_inference_port) as over:

        def readiness():
            return [
                call(over, OPEN_INFERENCE, "ServerReady").ready,
                call(over, OPEN_INFERENCE, "ModelReady", name="m").ready,
                fresh.inference.get("/v2/health/ready").json()["ready"],
                fresh.inference.get("/v2/models/m/versions/1.0/ready").ok,
            ]

        watch = health_pb2_grpc.HealthStub(over).Watch(HealthCheckRequest(), timeout=PATIENCE, wait_for_ready=True)
        assert next(watch).status == HealthCheckResponse.NOT_SERVING
        assert call(over, OPEN_INFERENCE, "ServerLive").live and readiness() == [False] * 4
        gate.unlink()
        assert next(watch).status == HealthCheckResponse.SERVING
        assert readiness() == [True] * 4

        assert failure(over, OPEN_INFERENCE, "ModelInfer", model_name="m").code() == Code.PERMISSION_DENIED
        assert fresh.inference.get("/v2/models/m").json()["type"] == "InvalidKeyException"
        key = [("authorization", f"Bearer {json.loads(fresh.read('key_file.json'))['inference']['key']}")]
        held = call(over, INFERENCE, "StreamPredictions", metadata=key, model_name="m", input={"hold": bytes(gate)})
        wait_for(gate.exists, "the call to begin")
        os.kill(int(fresh.pid_file.read_text()), signal.SIGTERM)
        assert [each.status for each in watch] == [HealthCheckResponse.NOT_SERVING]
        gate.unlink()
        assert [each.prediction for each in held] == [b"released"]
    assert fresh.process.wait(PATIENCE) == 0 and "Traceback" not in fresh.console


def test_a_taken_port_stops_the_start(fresh):
    fresh.configure()
    with socket.create_server(("127.0.0.1", fresh.grpc_management_port), reuse_port=True):
        done = fresh.run("torchserve", "--start", "--foreground", "--ncs", "--model-store", "store")
    assert done.returncode == 1 and "(grpc_management_port): the address is already in use" in done.stdout
    assert not listening(fresh.inference.port)
