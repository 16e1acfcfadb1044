"""ONNX and joblib files, beside the answers of ONNX Runtime and scikit-learn."""

import joblib
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import sklearn.base
from harness import wait_for
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from support.server import Stoker

IRIS = load_iris()
CUSTOMERS = pd.DataFrame(
    {"monthly fee": [20.0, 80, 55, 10], "plan": ["a", "b", "b", "a"], "region": [1, 2, 3, 1], "json": [1.0, 9, 4, 2]}
)
CHURN = make_pipeline(
    make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["monthly fee"]),
        (OneHotEncoder(handle_unknown="ignore"), ["plan", "region"]),
        (StandardScaler(), ["json"]),
    ),
    LogisticRegression(),
).fit(CUSTOMERS, ["stays", "leaves", "leaves", "stays"])
PETALS = LinearRegression().fit(IRIS.data[:, :3], IRIS.data[:, 3])
SPAM = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(["win money", "see you at lunch"], [1, 0])
ROW = {"json": 3, "region": 2, "plan": "b", "monthly fee": 70}
TOKENS = {"input_ids": [[101, 7592, 102]], "attention_mask": [[1, 1, 1]], "token_type_ids": [[0, 0, 0]]}
WEIGHTS = np.arange(6, dtype="float32").reshape(3, 2)


def save_linear(path):
    """Its weights are in a second file, as torch's exporter writes them."""
    tensors = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", size])] for name, size in (("x:0", 3), ("y", 2))
    ]
    nodes = [helper.make_node("MatMul", ["x:0", "w"], ["y"])]
    graph = helper.make_graph(nodes, "linear", *tensors, [numpy_helper.from_array(WEIGHTS, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data", size_threshold=0)


@pytest.fixture(scope="module")
def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="module")
def server(minilm):
    with Stoker() as server:
        models = {"churn": CHURN, "petals": PETALS, "spam": SPAM, "unfitted": LinearRegression(), "bundle": {"m": SPAM}}
        for name, model in models.items():
            joblib.dump(model, server.root / f"{name}.joblib")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sklearn.base, "__version__", "1.0.2")
            joblib.dump(PETALS, server.root / "old.joblib")
        save_linear(server.root / "linear.onnx")
        assert server.run("stoker", "archive", "linear.onnx").returncode == 0
        server.serve(
            *server.root.glob("*.joblib"), "linear.mar", f"minilm={minilm}", "--set=ts_open_inference_protocol=true"
        )
        for name in ("churn", "petals", "spam", "linear", "minilm"):
            server.wait_ready(name)
        yield server
        assert {incident["model"] for incident in server.incidents()} <= {"unfitted", "bundle", "old"}


def test_columns_go_by_their_names_in_any_order(server):
    rows = [ROW, dict(sorted(ROW.items())) | {"monthly fee": None, "plan": "a"}]
    table = pd.DataFrame(rows)[CUSTOMERS.columns]
    assert server.predict("churn", json={"rows": rows}).json() == {
        "predictions": CHURN.predict(table).tolist(),
        "classes": ["leaves", "stays"],
        "probabilities": pytest.approx(CHURN.predict_proba(table)),
    }


def test_a_model_without_names_takes_lists_and_one_for_text_takes_texts(server):
    rows, texts = IRIS.data[:5, :3], ["win", "lunch?"]
    assert server.predict("petals", json={"rows": rows.tolist()}).json() == {
        "predictions": pytest.approx(PETALS.predict(rows))
    }
    assert server.predict("spam", json={"rows": texts}).json()["probabilities"] == pytest.approx(
        SPAM.predict_proba(texts)
    )


def test_outputs_equal_those_of_onnx_runtime(server, minilm):
    [expected] = onnxruntime.InferenceSession(minilm).run(None, {name: np.array(ids) for name, ids in TOKENS.items()})
    np.testing.assert_allclose(server.predict("minilm", json=TOKENS).json()["last_hidden_state"], expected, atol=1e-5)
    assert server.predict("linear", json={"x:0": [[1, 2, 3]]}).json() == {"y": ([[1, 2, 3]] @ WEIGHTS).tolist()}


def test_the_models_own_names_and_shapes_are_its_schema(server):
    assert server.inference.get("/v2/models/linear").json()["inputs"] == [
        {"name": "x:0", "datatype": "FP32", "shape": [-1, 3]}
    ]
    tensor = {"name": "x:0", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}
    [output] = server.inference.post("/v2/models/linear/infer", json={"inputs": [tensor]}).json()["outputs"]
    assert (output["name"], output["shape"], output["data"]) == ("y", [1, 2], [16, 22])
    assert '"monthly fee"' in server.inference.get("/openapi.json").text


@pytest.mark.parametrize(
    ("model", "body", "named"),
    [
        ("churn", {"rows": [[70, "b", 2, 3]]}, "rows.0"),
        ("churn", {"rows": [ROW | {"region": "2"}]}, "rows.0.region"),
        ("churn", {"rows": [ROW | {"plan": 1}]}, "rows.0.plan"),
        ("churn", {"rows": [ROW | {"age": 1}]}, "rows.0.age"),
        ("churn", {"rows": [{"plan": "a"}]}, "rows.0.monthly fee"),
        ("churn", {"rows": [ROW | {"json": None}]}, "NaN"),
        ("churn", {"rows": []}, "rows"),
        ("petals", {"rows": [[1, 2]]}, "rows.0"),
        ("petals", {"rows": [[1, 2, "3"]]}, "rows.0.2"),
        ("linear", {"x:0": [[1, 2]]}, "x:0"),
        ("linear", {"x": [[1, 2, 3]]}, "x:0"),
        ("minilm", TOKENS | {"input_ids": [[101, 1.5, 102]]}, "input_ids"),
        ("minilm", TOKENS | {"input_ids": [[101, 99999, 102]]}, "99999"),
        ("minilm", TOKENS | {"token_type_ids": [[0, 0]]}, "token_type_ids"),
        ("minilm", {name: [ids[0] * 200] for name, ids in TOKENS.items()}, "cannot take"),
    ],
)
def test_input_that_does_not_fit_the_model_gets_422(server, model, body, named):
    reply = server.predict(model, json=body)
    assert reply.status_code == 422 and named in reply.json()["message"], reply.text


@pytest.mark.parametrize(
    ("model", "cause"),
    [("unfitted", "saved before it was fitted"), ("bundle", "holds a dict"), ("old", "saved with scikit-learn 1.0.2")],
)
def test_a_file_that_could_answer_wrongly_is_refused(server, model, cause):
    [incident] = wait_for(lambda: server.incidents(model), "its incident")
    assert cause in incident["cause"]
