"""Typed handlers on a real server. Their many forms are in tests/unit/worker/apis/typed."""

import io
import json
import re
import socket
from functools import partial
from pathlib import Path

import grpc
import numpy
import pytest
import schemathesis
import tritonclient.grpc
import tritonclient.http
from harness import together, wait_for
from PIL import Image

from support.browser import chromium
from support.grpc_client import INFERENCE, OPEN_INFERENCE, call, channel, failure
from support.server import Stoker

CHURN = '''
import os, sys
from pydantic import BaseModel, Field
import stoker

class Customer(BaseModel):
    age: int = Field(ge=18, examples=[41])

class Score(BaseModel):
    risk: float
    batch: int

class Churn:
    """Says who may leave."""

    def load(self, context):
        self.scale = context.model_yaml_config["scale"]
        assert not [name for name in sys.modules if name.startswith(("stoker.api", "stoker.domain"))]

    def predict_batch(self, customers: list[Customer]) -> list[Score | stoker.Reject]:
        too_old = stoker.Reject("Too old.", 413)
        risks = {99: float("nan")}
        return [
            too_old if c.age > 150 else Score(risk=risks.get(c.age, c.age / self.scale), batch=len(customers))
            for c in customers
        ]
'''
WORDS = """
import asyncio, itertools, pathlib
from collections.abc import AsyncIterator

async def predict(count: int, closed: str = "") -> AsyncIterator[str]:
    try:
        for number in range(count) if count >= 0 else itertools.count():
            yield f"{number} "
            await asyncio.sleep(0.01)
    finally:
        if closed:
            pathlib.Path(closed).touch()
"""
MEDIA = """
import numpy as np
from PIL import Image

def predict(picture: Image.Image | None = None, x: np.ndarray | None = None, angle: int = 90):
    return picture.rotate(angle, expand=True) if picture else {"y": x.T, "angle": angle}
"""
UPLOAD = """
import stoker

def predict(file: stoker.File, request: stoker.Request):
    return [file.name, [name for name in request.headers if ":" in name]]
"""
OLD_KIND = """
def handle(batch, context):
    return batch and [[name for name in context.get_all_request_header(0) if ":" in name]]
"""


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.add("churn", CHURN, {"scale": 100, "preloadModel": True})
        server.add("batched", CHURN, {"scale": 100, "batchSize": 4, "maxBatchDelay": 80_000})
        server.add("words", WORDS, {"maxRequestSize": 500})
        server.add("concurrent", WORDS, {"asyncCommunication": True})
        server.add("media", MEDIA, {"maxRequestSize": "8MB", "maxResponseSize": 2000})
        server.add("upload", UPLOAD)
        server.add("old", OLD_KIND)
        server.start(
            "churn", "batched", "words", "concurrent", "media", "upload", "old", ts_open_inference_protocol="true"
        )
        server.wait_healthy()
        yield server


def test_each_request_of_a_batch_has_its_own_outcome_and_none_is_an_incident(server):
    asking = (partial(server.predict, "batched", json={"age": age}) for age in (20, 3, 200, 50))
    first, invalid, rejected, last = together(*asking)
    assert (first.content, first.headers["content-type"]) == (b'{"risk":0.2,"batch":3}', "application/json")
    assert last.json()["risk"] == 0.5
    assert (invalid.status_code, invalid.json()["type"]) == (422, "ValidationException")
    assert invalid.json()["fields"] == [{"name": "age", "message": "Input should be greater than or equal to 18"}]
    assert (rejected.status_code, rejected.json()["message"]) == (413, "Too old.")
    assert not server.incidents("batched")


def test_predict_batch_gets_batches_unasked(server):
    assert [server.describe(model)["batchSize"] for model in ("churn", "batched", "words")] == [8, 4, 1]


def test_a_field_in_the_query_is_refused_and_not_ignored(server):
    assert server.inference.post("/predictions/media?trace=1", json={"x": [1]}).status_code == 200
    refused = server.inference.post("/predictions/media?trace=1&angle=5", json={"x": [1]})
    assert refused.json()["message"] == "angle: Send the field in the body, and not in the query."


@pytest.mark.parametrize(
    "sent, name", [("é 1.csv", "é 1.csv"), ("../../a.csv", "a.csv"), ("C:\\data\\a.csv", "a.csv"), ("..", "")]
)
def test_an_upload_has_its_name_without_its_folders(server, sent, name):
    assert server.inference.post("/predictions/upload?a=1", files={"file": (sent, b"1")}).json() == [name, []]


@pytest.mark.parametrize("path", ["/predictions/old?a=1", "/v1/models/old:predict", "/v2/models/old/infer"])
def test_a_torchserve_handler_sees_none_of_the_fronts_own_headers(server, path):
    assert server.inference.post(path, files={"data": ("a.txt", b"1")}).json() == []


@pytest.mark.parametrize("line", [b":protocol: kserve", b" :route: v1_rerank", b':files: {"file": "/a"}'])
def test_a_client_cannot_send_the_fronts_own_headers(server, line):
    with socket.create_connection(("127.0.0.1", server.inference.port)) as client:
        client.sendall(
            b"POST /predictions/upload HTTP/1.1\r\n%s\r\nHost: localhost\r\nContent-Length: 1\r\n\r\n1" % line
        )
        assert client.recv(100).startswith(b"HTTP/1.1 400 ")


def test_nan_is_an_incident_that_names_its_place(server):
    assert server.predict("churn", json={"age": 99}).status_code == 503
    assert "result['risk']" in server.incidents("churn")[0]["cause"]


def test_the_description_has_the_schema_and_an_example_that_works(server):
    schema = server.describe("churn")["schema"]
    assert (schema["description"], schema["example"]) == ("Says who may leave.", {"age": 41})
    assert schema["input"]["required"] == ["age"] and schema["output"]["required"] == ["risk", "batch"]
    assert server.predict("churn", json=schema["example"]).json()["risk"] == 0.41


@pytest.mark.parametrize("model", ["words", "concurrent"])
def test_a_generator_streams_and_is_closed_when_its_client_leaves(server, model, tmp_path):
    pids = server.pids(model)
    assert server.predict(model, json={"count": 3}).text == "0 1 2 "
    body, headers = {"count": -1, "closed": str(tmp_path / "closed")}, {"Accept": "text/event-stream"}
    with server.predict(model, json=body, headers=headers, stream=True) as reply:
        assert reply.headers["content-type"] == "text/event-stream"
        assert next(reply.iter_lines(None)) == b'data: "0 "'
    wait_for((tmp_path / "closed").exists, "the generator to be closed")
    assert server.predict(model, json={"count": 0}).text == ""
    assert server.pids(model) == pids and not server.incidents(model)


def test_a_picture_is_uploaded_with_a_field_and_one_comes_back(server):
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "JPEG")
    reply = server.predict("media", files={"picture": ("a.jpg", file.getvalue())}, data={"angle": 270})
    assert reply.headers["content-type"] == "image/png" and Image.open(io.BytesIO(reply.content)).size == (2, 3)


def test_grpc_takes_a_body_or_fields_and_streams(server):
    with channel(server.grpc_inference_port) as over:
        for given in ({"data": b'{"age": 20}'}, {"age": b"20"}):
            reply = call(over, INFERENCE, "Predictions", model_name="churn", input=given)
            assert json.loads(reply.prediction)["risk"] == 0.2
        refused = failure(over, INFERENCE, "Predictions", model_name="churn", input={"age": b"2"})
        assert refused.code() is grpc.StatusCode.INVALID_ARGUMENT and refused.details().startswith("age: ")
        pieces = call(over, INFERENCE, "StreamPredictions", model_name="words", input={"count": b"2"})
        assert [piece.prediction for piece in pieces] == [b"0 ", b"1 "]


def test_kserves_first_protocol_needs_no_envelope(server):
    reply = server.inference.post("/v1/models/churn:predict", json={"instances": [{"age": 20}, {"age": 30}]})
    assert [each["risk"] for each in reply.json()["predictions"]] == [0.2, 0.3]
    reply = server.inference.post("/v1/models/churn:predict", json={"instances": [{"age": 20}, {}]})
    assert reply.status_code == 422 and reply.json()["error"] == "instances.1.age: Field required."


@pytest.mark.parametrize("form", ["json", "binary", "grpc"])
def test_tritons_clients_get_outputs_in_their_shapes(server, form):
    library, binary = (
        (tritonclient.grpc, {}) if form == "grpc" else (tritonclient.http, {"binary_data": form != "json"})
    )
    x, tensor = numpy.arange(6, dtype="float32").reshape(2, 3), library.InferInput("x", [2, 3], "FP32")
    tensor.set_data_from_numpy(x, **binary)
    port = server.grpc_inference_port if form == "grpc" else server.inference.port
    with library.InferenceServerClient(f"127.0.0.1:{port}") as client:
        result = client.infer("media", [tensor], outputs=[library.InferRequestedOutput("y", **binary)])
    assert result.as_numpy("y").dtype == x.dtype and result.as_numpy("y").tolist() == x.T.tolist()


def test_kserves_metadata_has_the_tensors_and_bytes_need_not_be_text(server):
    metadata = server.inference.get("/v2/models/churn").json()
    assert metadata["inputs"] == [{"name": "age", "datatype": "INT64", "shape": [1]}]
    assert [(each["name"], each["datatype"]) for each in metadata["outputs"]] == [("risk", "FP64"), ("batch", "INT64")]
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "PNG")
    picture = {"name": "picture", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [file.getvalue()]}}
    with channel(server.grpc_inference_port) as over:
        reply = call(over, OPEN_INFERENCE, "ModelInfer", model_name="media", inputs=[picture])
    assert Image.open(io.BytesIO(reply.outputs[0].contents.bytes_contents[0])).size == (2, 3)


def test_each_model_has_its_own_limits(server):
    def status(path, size, body):
        padded = json.dumps(body).encode().ljust(size)
        sizes = [padded, iter([padded])]  # with a length, and in chunks
        return {server.inference.post(path, data=data).status_code for data in sizes}

    for path in ("/predictions/{}", "/predictions/{}/1.0", "/invocations?model_name={}"):
        assert status(path.format("media"), 7_000_000, {"x": [1]}) == {200}
        assert status(path.format("churn"), 7_000_000, {"age": 20}) == {413}
        assert status(path.format("words"), 500, {"count": 1}) == {200}
        assert status(path.format("words"), 600, {"count": 1}) == {413}
    with channel(server.grpc_inference_port) as over:
        refused = failure(over, INFERENCE, "Predictions", model_name="words", input={"count": b"1".ljust(600)})
    assert "500 bytes" in refused.details()
    assert server.predict("media", json={"x": [1] * 1000}).status_code == 500
    assert "The limit is 2000" in server.incidents("media")[0]["cause"]


def test_the_openapi_document_is_valid_and_its_examples_get_the_replies_that_it_describes(server):
    document = server.inference.get("/openapi.json").json()
    schema = schemathesis.openapi.from_dict(document)
    schema.validate()
    content = document["paths"]["/predictions/churn"]["post"]["requestBody"]["content"]["application/json"]
    assert content["schema"]["properties"]["age"]["minimum"] == 18
    for body, status in [(content["example"], 200), ({}, 422)]:
        reply = server.predict("churn", json=body)
        assert reply.status_code == status
        schema["/predictions/churn"]["POST"].validate_response(reply)
    streamed = document["paths"]["/predictions/words"]["post"]["responses"]["200"]["content"]
    assert [*streamed] == ["text/plain", "text/event-stream"]


def test_the_docs_page_asks_for_the_key_and_then_tries_a_model():
    with Stoker() as server, chromium() as browser:

        def element(selector):
            return wait_for(lambda: browser.find_elements("css selector", selector), selector)[0]

        server.add("churn", CHURN, {"scale": 100})
        server.start(flags=("--models", "churn.mar"))
        key = json.loads(server.read("key_file.json"))["inference"]["key"]
        keyed = partial(server.inference.get, "/openapi.json", headers={"Authorization": f"Bearer {key}"})
        wait_for(lambda: "Customer" in keyed().text, "the model to load")
        assert "churn" not in server.inference.get("/openapi.json").text
        assert server.inference.get("/openapi.json", headers={"Authorization": "Bearer a"}).status_code == 400
        browser.get(f"{server.inference.url}/docs/")
        element("button.authorize").click()
        element(".modal-ux input").send_keys(key)
        element(".modal-ux button.authorize").click()
        element(".modal-ux .btn-done").click()
        element("#operations-Models-predict_churn .opblock-summary-control").click()
        element("button.execute").click()
        assert '"risk": 0.41' in element(".live-responses-table .highlight-code").text
        assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]


def test_the_manuals_example_gives_what_it_shows(server):
    page = (Path(__file__).parents[2] / "docs" / "typed-handlers.md").read_text()
    assert server.load("manual", page.partition("```python\n")[2].partition("```")[0]).ok
    shown = re.findall(r"^\$ curl .* -d '(.*)'\n([^$`]*)", page, re.MULTILINE)
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    replies = [server.predict("manual", data=body, headers=form).text.strip() for body, _ in shown]
    assert replies == [reply.strip() for _, reply in shown] and len(shown) == 2
