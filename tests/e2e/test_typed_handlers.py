"""Typed handlers on a real server. Their many forms are in tests/unit/worker/apis/typed."""

import io
import json
from functools import partial

import grpc
import numpy
import pytest
import tritonclient.grpc
import tritonclient.http
from harness import together, wait_for
from PIL import Image

from support.grpc_client import INFERENCE, call, channel, failure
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


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.add("churn", CHURN, {"scale": 100, "preloadModel": True})
        server.add("batched", CHURN, {"scale": 100, "batchSize": 4, "maxBatchDelay": 80_000})
        server.add("words", WORDS)
        server.add("concurrent", WORDS, {"asyncCommunication": True})
        server.add("media", MEDIA)
        server.start("churn", "batched", "words", "concurrent", "media", ts_open_inference_protocol="true")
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
        assert b"".join(piece.prediction for piece in pieces) == b"0 1 "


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
