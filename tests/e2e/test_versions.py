"""Whatever a request leaves behind says which version of the model served it."""

import json
import re
import zipfile
from functools import partial

import grpc
import pytest
from harness import wait_for

import stoker
from support.commands import run, write
from support.grpc_client import INFERENCE, call, channel, failure
from support.server import ECHO, Stoker

HANDLER = """
from ts.handler_utils.utils import send_intermediate_predict_response

def handle(batch, context):
    if not batch:
        return None
    order = bytes(batch[0]["body"])
    if order == b"raise":
        raise ValueError("no")
    if order == b"stream":
        send_intermediate_predict_response(["first"], context.request_ids, "", 200, context)
    if order == b"header":
        context.set_response_header(0, "x-colour", "red")
    if order == b"own":
        context.set_response_header(0, "X-Model-Version", "the handler's")
    return ["done"]
"""


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.add("m", HANDLER)
        server.add("m", HANDLER, version="2 β", file="m_2.mar")
        server.serve(server.store)
        server.wait_healthy()
        yield server


@pytest.mark.parametrize(("body", "status"), [(b"plain", 200), (b"stream", 200), (b"header", 200), (b"raise", 503)])
def test_each_reply_names_its_version(server, body, status):
    for model, version in (("m", "1.0"), ("m/2 β", "2 %CE%B2")):
        reply = server.predict(model, data=body)
        assert (reply.status_code, reply.headers["x-model-version"]) == (status, version)


def test_a_reply_that_no_version_gave_names_none(server):
    for reply in (server.predict("absent"), server.predict("m/3.0"), server.inference.get("/ping")):
        assert "x-model-version" not in reply.headers


def test_a_handler_that_sets_the_header_itself_keeps_its_value(server):
    assert server.predict("m", data=b"own").headers["x-model-version"] == "the handler's"


def test_the_python_client_reads_it(server):
    with stoker.Client(server.inference.url) as client:
        assert [client.predict(model).version for model in ("m", "m/2 β")] == ["1.0", "2 β"]


def test_grpc_names_it_in_the_trailing_metadata(server):
    def versions(ended):
        return [value for name, value in ended.trailing_metadata() if name == "x-model-version"]

    with channel(server.grpc_inference_port) as over:
        failed = failure(over, INFERENCE, "Predictions", model_name="m", input={"body": b"raise"})
        stream = call(over, INFERENCE, "StreamPredictions", model_name="m", input={"body": b"stream"})
        assert len(list(stream)) == 2
        each = [{"model_name": "m", "sequence_id": "s", "input": {"body": b""}}] * 2
        talk = call(over, INFERENCE, "StreamPredictions2", each=[*each, {**each[0], "model_version": "2 β"}])
        assert len(list(talk)) == 3
        _, plain = over.unary_unary(f"/{INFERENCE}/Predictions").with_call(b"\n\x01m\x1a\x08\n\x04body\x12\x00")
        assert plain.code() is grpc.StatusCode.OK
    assert [versions(ended) for ended in (failed, stream, plain)] == [["1.0"]] * 3
    assert sorted(versions(talk)) == ["1.0", "2 %CE%B2"]


def test_access_lines_and_metrics_name_it(server):
    def count():
        line = r'stoker_version_request_duration_seconds_count{model="m",version="1.0"} (\S+)'
        return float(re.search(line, server.metrics.get("/metrics").text)[1])

    before = count()
    server.predict("m/1.0")
    with channel(server.grpc_inference_port) as over:
        call(over, INFERENCE, "Predictions", model_name="m", input={"body": b""})
    assert count() == before + 2
    for request in ("POST /predictions/m/1.0 200", "gRPC Predictions OK"):
        wait_for(partial(lambda line: re.search(line, server.console), rf"{request} \S+ ms \(version 1.0\)"), request)


def packed_versions(store):
    manifests = {path.name: zipfile.Path(path, "MAR-INF/MANIFEST.json").read_text() for path in store.iterdir()}
    return [(name, json.loads(manifests[name])["model"]["modelVersion"]) for name in sorted(manifests)]


def test_versions_lie_side_by_side_in_a_store_and_the_first_stays_first(tmp_path):
    def archive(version, *flags):
        return run(tmp_path, "archive", "m.py", "--model-version", version, "--output", "store", *flags)

    write(tmp_path, m_py=ECHO)
    assert archive("1.0").returncode == 0
    assert "Wrote store/m_2.0.mar: m 2.0" in archive("2.0").stdout
    assert "m_2.0.mar already exists" in archive("2.0").stderr
    assert archive("2.0", "--force").returncode == 0
    assert packed_versions(tmp_path / "store") == [("m.mar", "1.0"), ("m_2.0.mar", "2.0")]
