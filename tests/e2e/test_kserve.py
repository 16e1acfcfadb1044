"""KServe's protocols; v2 through Triton's own clients."""

from functools import partial

import grpc
import numpy
import pytest
import tritonclient.grpc
import tritonclient.http
from harness import together
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support.grpc_client import OPEN_INFERENCE, call, channel, failure
from support.server import Stoker

MIRROR = """
import numpy
from tritonclient.utils import triton_to_np_dtype

def handle(tensors, context):
    if tensors and tensors[0]["name"] == "fail":
        raise ValueError("secret")
    if tensors and tensors[0]["name"] == "count":
        return [[tensor["data"][0], len(tensors)] for tensor in tensors]
    return tensors and [numpy.array(each["data"], triton_to_np_dtype(each["datatype"])) for each in tensors]
"""
NUMBERS = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905
every_form = pytest.mark.parametrize("form", ["json", "binary", "grpc"])


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.add("m", MIRROR)
        server.add("batched", MIRROR, {"batchSize": 3, "maxBatchDelay": 80_000})
        server.start("m", "batched", service_envelope="kservev2")
        server.load("idle", workers=0)
        yield server


def connect(server, form):
    if form == "grpc":
        return tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_inference_port}")
    return tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.inference.port}", network_timeout=90)


def infer(server, form, model, arrays, **options):
    library = tritonclient.grpc if form == "grpc" else tritonclient.http
    binary = {} if form == "grpc" else {"binary_data": form == "binary"}
    inputs = [library.InferInput(name, each.shape, np_to_triton_dtype(each.dtype)) for name, each in arrays.items()]
    for tensor, array in zip(inputs, arrays.values(), strict=True):
        tensor.set_data_from_numpy(array, **binary)
    outputs = [library.InferRequestedOutput(name, **binary) for name in arrays]
    with connect(server, form) as client:
        return client.infer(model, inputs, outputs=outputs, **options)


@every_form
def test_every_numeric_datatype_comes_back_unchanged(server, form):
    arrays = {dtype: numpy.array([[0, 1.5], [100, 3]]).astype(dtype) for dtype in NUMBERS}
    result = infer(server, form, "m", arrays, model_version="1.0")
    for name, array in arrays.items():
        assert (result.as_numpy(name).dtype, result.as_numpy(name).tolist()) == (array.dtype, array.ravel().tolist())


@pytest.mark.parametrize("form", ["binary", "grpc"])
def test_bytes_need_not_be_text(server, form):
    values = [b"\xff\x00", "é".encode(), b""]
    assert infer(server, form, "m", {"x": numpy.array(values, object)}).as_numpy("x").tolist() == values


def test_one_batch_answers_each_client_in_its_own_form(server):
    forms = enumerate(["json", "binary", "grpc"])
    results = together(*(partial(infer, server, form, "batched", {"count": numpy.array([n])}) for n, form in forms))
    assert [result.as_numpy("count").tolist() for result in results] == [[0, 3], [1, 3], [2, 3]]


@pytest.mark.parametrize("form", ["json", "grpc"])
def test_readiness_follows_the_workers(server, form):
    with connect(server, form) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("m", "1.0")
        assert not client.is_model_ready("idle")
        with pytest.raises(InferenceServerException, match="Model not found: absent"):
            client.get_model_metadata("absent")


@every_form
def test_a_failure_names_its_incident_and_not_its_exception(server, form):
    with pytest.raises(InferenceServerException, match="Prediction failed") as caught:
        infer(server, form, "m", {"fail": numpy.array([1])})
    assert server.incidents("m")[0]["id"] in str(caught.value) and "secret" not in str(caught.value)


def test_v1_lists_models_and_says_which_are_ready_on_both_listeners(server):
    for api in (server.inference, server.management):
        assert api.get("/v1/models").json()["models"] == ["batched", "idle", "m"]
        reply = api.get("/v1/models/idle")
        assert (reply.status_code, reply.json()["name"], reply.json()["ready"]) == (503, "idle", False)


def test_typed_contents_are_answered_in_kind_and_a_bad_tensor_is_named(server):
    tensor = {"name": "x", "datatype": "INT8", "shape": [2], "contents": {"int_contents": [1, -2]}}
    with channel(server.grpc_inference_port) as over:
        (output,) = call(over, OPEN_INFERENCE, "ModelInfer", model_name="m", inputs=[tensor]).outputs
        assert (output.datatype, output.contents.int_contents) == ("INT8", [1, -2])
        for flaw in [{"shape": [3]}, {"datatype": "FP32"}, {"datatype": "?"}, {"contents": {"int_contents": [1, 999]}}]:
            error = failure(over, OPEN_INFERENCE, "ModelInfer", model_name="m", inputs=[{**tensor, **flaw}])
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert error.details().startswith('Input "x" is malformed')


@pytest.mark.parametrize("form", ["binary", "grpc"])
def test_a_client_may_compress_its_request(server, form):
    option = "compression_algorithm" if form == "grpc" else "request_compression_algorithm"
    result = infer(server, form, "m", {"x": numpy.arange(1000)}, **{option: "gzip"})
    assert result.as_numpy("x").tolist() == list(range(1000))


def test_v1_gives_each_request_of_a_batch_its_own_share_or_its_own_error(fresh):
    source = "def handle(items, context):\n    return items and [[10 // item, len(items)] for item in items]"
    fresh.add("m", source, {"batchSize": 3, "maxBatchDelay": 80_000})
    fresh.start("m", service_envelope="kserve")

    def batch(*calls):
        return together(*(partial(fresh.inference.post, f"/v1/models/m:{verb}", json=body) for verb, body in calls))

    pair, explained, malformed = batch(
        ("predict", {"instances": [1, 2]}), ("explain", {"instances": [5]}), ("predict", {})
    )
    assert (pair.json(), explained.json()) == ({"predictions": [[10, 3], [5, 3]]}, {"explanations": [[2, 3]]})
    assert malformed.status_code == 400 and '"instances"' in malformed.json()["error"]
    for reply in batch(*[("predict", {"instances": [0]})] * 3):
        assert fresh.incidents("m")[0]["id"] in reply.json()["error"] and "division" not in reply.text
