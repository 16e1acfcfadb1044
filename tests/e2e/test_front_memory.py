"""The front in a small container, under more large requests and replies than fit."""

import gzip
import json
import selectors
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
import requests
from harness import PATIENCE, wait_for

from drills.cgroup import oom_kills
from support.cgroups import cgroup_or_skip
from support.grpc_client import INFERENCE, call, channel, failure
from support.server import Stoker

LARGE = 6_000_000
CLIENTS = 90  # fewer than the queue takes, so that only memory refuses any
HANDLER = """
import os, time
from ts.handler_utils.utils import send_intermediate_predict_response

def handle(batch, context):
    if not batch:
        return None
    asked = batch[0]["body"]
    if isinstance(asked, dict):
        if "until" in asked:
            open(asked["until"] + ".awaited", "w").close()
            while not os.path.exists(asked["until"]):
                time.sleep(0.01)
        if asked.get("stream"):
            send_intermediate_predict_response(["first"], context.request_ids, "", 200, context)
        return [b"x" * asked.get("size", 1)]
    return [str(len(asked))]
"""


@pytest.fixture(scope="module")
def confined():
    with ExitStack() as stack:
        group = stack.enter_context(cgroup_or_skip(500))
        server = stack.enter_context(Stoker())
        enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
        models = [server.store / server.add(name, HANDLER) for name in ("m", "other")]
        server.serve(*models, "--set=enable_grpc=true", wrapper=enter)
        server.wait_healthy()
        yield server, group


@pytest.fixture
def server(confined):
    """After each case nothing has been killed, and all the room has been given back."""
    server, group = confined
    yield server
    assert oom_kills(group) == 0
    wait_for(lambda: server.predict("m", json={"size": LARGE}).status_code == 200, "room for a large reply")
    with ThreadPoolExecutor(8) as clients:
        wait_for(lambda: set(clients.map(lambda _: plain(server), range(8))) == {200}, "room for several requests")
    assert "Traceback" not in server.console


def small_requests_pass(server):
    assert server.inference.get("/ping").status_code == 200
    assert server.predict("other", json={}).text == "x"
    with channel(server.grpc_inference_port) as over:
        assert call(over, INFERENCE, "Predictions", model_name="other", input={"body": b"abc"}).prediction == b"3"


BODY = bytes(LARGE)
ZIPPED = gzip.compress(BODY)


def sent(server, **options):
    reply = requests.post(f"{server.inference.url}/predictions/m", timeout=PATIENCE, **options)
    assert reply.text == str(LARGE) or "short of memory" in reply.json()["message"]
    return reply.status_code


def plain(server):
    return sent(server, data=BODY)


def chunked(server):
    return sent(server, data=(BODY[at : at + 100_000] for at in range(0, LARGE, 100_000)))


def compressed(server):
    return sent(server, data=ZIPPED, headers={"Content-Encoding": "gzip"})


def multipart(server):
    return sent(server, files={"body": BODY})


def over_grpc(server):
    with channel(server.grpc_inference_port) as over:
        try:
            reply = call(over, INFERENCE, "Predictions", model_name="m", input={"body": BODY})
        except grpc.RpcError as error:
            assert (error.code(), "short of memory" in error.details()) == (grpc.StatusCode.UNAVAILABLE, True)
            return 503
    assert reply.prediction == b"%d" % LARGE
    return 200


@pytest.mark.parametrize("send", [plain, chunked, compressed, multipart, over_grpc])
def test_requests_that_do_not_fit_are_refused_while_the_worker_is_busy(server, tmp_path, send):
    gate = tmp_path / "gate"
    with ThreadPoolExecutor(CLIENTS + 1) as clients:
        try:
            clients.submit(server.predict, "m", json={"until": str(gate)})
            wait_for((tmp_path / "gate.awaited").exists, "the worker to be busy")
            futures = [clients.submit(send, server) for _ in range(CLIENTS)]

            def queued():
                return server.describe("m")["jobQueueStatus"]["pendingRequests"]

            wait_for(lambda: sum(each.done() for each in futures) + queued() == CLIENTS, "each to wait or be refused")
            small_requests_pass(server)
        finally:
            gate.touch()
    statuses = [each.result() for each in futures]
    assert set(statuses) == {200, 503}
    assert statuses.count(200) >= 5


@pytest.mark.parametrize("stream", [False, True])
def test_replies_that_nobody_reads_are_bounded(server, stream):
    body = json.dumps({"size": LARGE, "stream": stream}).encode()
    head = b"POST /predictions/m HTTP/1.1\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
    statuses = set()
    with ExitStack() as clients:
        for _ in range(CLIENTS):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", server.inference.port), PATIENCE))
            client.sendall(head + body)
            statuses.add(client.recv(12, socket.MSG_WAITALL)[-3:])
        small_requests_pass(server)
    assert statuses == ({b"200"} if stream else {b"200", b"503"})  # a stream has its status, and is cut instead


@pytest.mark.parametrize("rest", [b"", b"content-length: 9\r\n\r\n"], ids=["in the head", "in the body"])
def test_unfinished_requests_with_large_heads_are_bounded(server, rest):
    head = b"POST /predictions/m HTTP/1.1\r\n" + b"".join(b"h%d: vv\r\n" % n for n in range(5500)) + rest
    with ExitStack() as stack, selectors.DefaultSelector() as clients:
        for _ in range(900):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", server.inference.port), PATIENCE))
            client.sendall(head)
            clients.register(client, selectors.EVENT_READ)
            if answered := clients.select(0):
                break
        reply = (answered or clients.select(PATIENCE))[0][0].fileobj.recv(1000)
        assert reply.startswith(b"HTTP/1.1 503") and b"short of memory" in reply
        assert server.inference.get("/ping").status_code == 200


def unknown_model_over_grpc(server):
    with channel(server.grpc_inference_port) as over:
        failure(over, INFERENCE, "Predictions", model_name="missing", input={"body": BODY})


def handler_error_over_grpc(server):
    with channel(server.grpc_inference_port) as over:
        failure(over, INFERENCE, "Predictions", model_name="m", input={"no body": BODY})


def unknown_model_compressed(server):
    assert server.predict("missing", data=ZIPPED, headers={"Content-Encoding": "gzip"}).status_code == 404


def broken_multipart(server):
    assert (
        server.predict("m", data=BODY, headers={"Content-Type": "multipart/form-data; boundary=b"}).status_code == 400
    )


def handler_error_multipart(server):
    assert not server.predict("m", files={"no body": BODY}).ok


@pytest.mark.parametrize(
    "fail",
    [
        unknown_model_over_grpc,
        handler_error_over_grpc,
        unknown_model_compressed,
        broken_multipart,
        handler_error_multipart,
    ],
)
def test_requests_that_fail_give_their_memory_back_at_once(server, fail):
    """Left to the garbage collector, they would pile up with nothing to count them."""
    before = server.front().memory_info().rss
    for _ in range(20):
        fail(server)
        assert server.front().memory_info().rss - before < 12 * LARGE
