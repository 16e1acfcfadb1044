"""What RFC 9110 and 9112 ask of a server, and what `stoker serve` does for clients of JSON."""

import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import parsedate_to_datetime

import pytest
from harness import PATIENCE, wait_for

from support.server import Stoker

ORIGIN = "http://localhost:5173"
AS_JSON = {"Content-Type": "application/json"}
HANDLER = """
import os, time
from ts.handler_utils.utils import send_intermediate_predict_response

def handle(batch, context):
    return batch and [answer(row["body"], index, context) for index, row in enumerate(batch)]

def answer(asked, index, context):
    if asked == b"{forgiven":
        return "forgiven"
    if asked.get("status"):
        context.set_response_status(asked["status"], "", index)
    for name, value in asked.get("headers", {}).items():
        context.set_response_header(index, name, value)
    if asked.get("stream"):
        send_intermediate_predict_response([{"a": 1}], context.request_ids, "", asked.get("status", 200), context)
    if asked.get("stream_alone"):
        send_intermediate_predict_response([{"a": 1}], {0: context.request_ids[index]}, "", 200, context)
    if "touch" in asked:
        open(asked["touch"], "w").close()
    while "until" in asked and not os.path.exists(asked["until"]):
        time.sleep(0.01)
    return asked["reply"]
"""


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        models = [server.add("m", HANDLER), server.add("pairs", HANDLER, {"batchSize": 2, "maxBatchDelay": 60_000})]
        server.serve(*(server.store / each for each in models), "--workers=1", f"--set=cors_allowed_origin={ORIGIN}")
        server.wait_healthy()
        yield server


def post(version="1.1", **asked):
    body = json.dumps(asked).encode()
    head = (
        f"POST /predictions/m HTTP/{version}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


def sent(server, data):
    connection = socket.create_connection(("127.0.0.1", server.inference.port), timeout=PATIENCE)
    connection.sendall(data)
    return connection


def all_of_the_answer(server, data):
    with sent(server, data) as connection, connection.makefile("rb") as stream:
        connection.shutdown(socket.SHUT_WR)
        return stream.read()


def queued(server):
    return server.management.get("/models/m").json()[0]["jobQueueStatus"]["pendingRequests"]


@pytest.mark.parametrize("data", [post(reply="x"), post(reply="x", headers={"Date": "soon"}), b"nonsense\r\n\r\n"])
def test_every_reply_has_one_date(server, data):
    with sent(server, data) as connection, http.client.HTTPResponse(connection) as reply:
        reply.begin()
        (date,) = reply.headers.get_all("date")
    assert abs(parsedate_to_datetime(date).timestamp() - time.time()) < PATIENCE


def test_a_405_lists_the_methods_of_every_route_at_its_path(server):
    assert server.inference.post("/live").headers["allow"] == "GET, HEAD, OPTIONS"
    assert server.management.post("/models/m").headers["allow"] == "DELETE, GET, HEAD, OPTIONS, PUT"
    assert server.management.post("/models?url=m.mar").headers["allow"] == "GET, HEAD, OPTIONS"  # the model API is off


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [204, 304])
def test_a_reply_that_has_no_body_has_no_framing(server, status, stream):
    head, _, body = all_of_the_answer(server, post(reply="x", status=status, stream=stream)).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d" % status)
    assert (b"content-length" in head, b"transfer-encoding" in head, body) == (False, False, b"")


@pytest.mark.parametrize(("version", "count"), [("1.0", 1), ("1.1", 1), ("1.1", 3)])
def test_a_client_that_half_closes_gets_every_reply(server, tmp_path, version, count):
    gate = tmp_path / "gate"
    data = post(version, reply="done", until=str(gate)) * count + b"POST /unfinished"
    with sent(server, data) as connection, connection.makefile("rb") as stream:
        connection.shutdown(socket.SHUT_WR)
        first = stream.read(1)  # the server has seen the end
        gate.touch()
        answer = first + stream.read()
    assert answer.startswith(b"HTTP/1.1 200 OK\r\n")
    assert (answer.count(b"HTTP/1.1 200 OK\r\n"), answer.count(b"\r\n\r\ndone")) == (count, count)


@pytest.mark.parametrize("half_closes_first", [False, True])
def test_a_client_that_has_left_is_dropped_from_the_queue(server, tmp_path, half_closes_first):
    busy, gate, computed = (tmp_path / name for name in ("busy", "gate", "computed"))
    with sent(server, post(reply="", touch=str(busy), until=str(gate))):
        wait_for(busy.exists, "the worker to be busy")
        with sent(server, post(reply="", touch=str(computed))) as leaving:
            wait_for(lambda: queued(server) == 1, "the request to be queued")
            if half_closes_first:
                leaving.shutdown(socket.SHUT_WR)
                leaving.recv(1, socket.MSG_PEEK)
        wait_for(lambda: queued(server) == 0, "the request to be dropped")
        gate.touch()
        assert server.predict("m", json={"reply": "next"}).text == "next"
    assert not computed.exists()


@pytest.mark.parametrize(
    ("codings", "status"),
    [
        ("Chunked", 200),
        ("gzip, chunked", 501),
        ("gzip\r\nTransfer-Encoding: chunked", 501),
        ("gzip", 400),
        ("chunked, gzip", 400),
    ],
)
def test_only_the_chunked_transfer_coding_is_taken(server, codings, status):
    head = f"POST /predictions/m HTTP/1.1\r\nContent-Type: application/json\r\nTransfer-Encoding: {codings}\r\n\r\n"
    answer = all_of_the_answer(server, head.encode() + b'b\r\n{"reply":1}\r\n0\r\n\r\n')
    assert (answer[:12], answer.count(b"HTTP/1.1")) == (b"HTTP/1.1 %d" % status, 1)


def test_an_allowed_origin_may_post_json(server):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "content-type"}
    reply = server.inference.request("OPTIONS", "/predictions/m", headers={"Origin": ORIGIN, **asked})
    assert reply.headers["access-control-allow-headers"] == "Content-Type, Authorization"
    assert server.predict("m", json={"reply": 1}, headers={"Origin": ORIGIN}).status_code == 200


@pytest.mark.parametrize(
    ("asked", "label"),
    [
        ({"reply": {"y": 1}}, "application/json"),
        ({"reply": 1, "status": 201}, "application/json"),
        ({"reply": [], "headers": {"Content-Type": "application/geo+json"}}, "application/geo+json"),
        ({"reply": "text"}, None),
        ({"reply": {}, "stream": True}, None),
    ],
)
def test_a_reply_is_labelled_if_it_was_written_as_json(server, asked, label):
    assert server.predict("m", json=asked).headers.get("content-type") == label


def test_a_reply_keeps_its_label_when_another_of_its_batch_is_streamed(server):
    bodies = {"reply": {}, "stream_alone": True}, {"reply": {}}
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda body: server.predict("pairs", json=body), bodies))
    assert [reply.headers.get("content-type") for reply in replies] == [None, "application/json"]


def test_broken_json_is_the_clients_mistake_only_if_the_handler_raises(server):
    reply = server.predict("m", data='{"reply": "a"', headers=AS_JSON)
    assert reply.status_code == 400
    assert reply.json()["message"].startswith("The body is not valid JSON: Expecting ',' delimiter: line 1 column 14")
    assert server.incidents("m") == []
    assert server.predict("m", data="{forgiven", headers=AS_JSON).text == "forgiven"
    assert server.predict("m", json={"no reply": 1}).status_code == 503


def test_only_the_sender_of_broken_json_in_a_batch_is_blamed(server):
    with ThreadPoolExecutor(2) as clients:
        replies = clients.map(lambda body: server.predict("pairs", data=body, headers=AS_JSON), ["{", '{"reply": 1}'])
        assert [reply.status_code for reply in replies] == [400, 503]
