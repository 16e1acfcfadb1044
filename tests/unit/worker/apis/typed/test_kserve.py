"""KServe's protocols. Triton's own clients are in tests/e2e/test_typed_handlers.py."""

import pytest

from stoker.wire.protocols import KSERVE_V1, KSERVE_V2
from support.typed import Handler, as_json


def v1(*instances, **more):
    return as_json({"instances": instances, **more}, headers=[KSERVE_V1])


def v2(*inputs, **more):
    return as_json({"inputs": inputs, **more}, headers=[KSERVE_V2])


def tensor(name, datatype, shape, data, **more):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data, **more}


def test_instances_join_the_batch_and_a_bad_one_fails_its_own_request():
    source = "def predict_batch(n: list[int]):\n    seen.append(n)\n    return [-k if k else Reject('0') for k in n]"
    handler = Handler(source, batch_size=4)
    outcomes = handler.batch(v1(1, 2, 3), v1(4, "a"), as_json(5), v1(6, 0))
    assert (outcomes[0].json, outcomes[2].json, outcomes[3].status) == ({"predictions": [-1, -2, -3]}, -5, 400)
    assert [*outcomes[1].fields] == ["instances.1"] and handler.module.seen == [[1, 2, 3, 5], [6, 0]]


def test_parameters_are_fields_of_every_instance():
    handler = Handler("def predict(a: bytes, k: int = 1): return a.decode() * k")
    assert handler(v1({"a": {"b64": "YQ=="}}, parameters={"k": 2})).json == {"predictions": ["aa"]}
    assert handler(v2(tensor("a", "BYTES", [1], ["a"]), parameters={"k": 2})).json["outputs"][0]["data"] == ["aa"]


def test_the_envelope_setting_applies_to_every_route():
    assert Handler("def predict(n: int): return n", envelope="json")(as_json({"instances": [1]})).json["predictions"]


def test_fields_are_inputs_and_outputs_with_their_shapes():
    handler = Handler("""
        def predict(x: np.ndarray, rows: list[list[int]], k: int, names: list[str]):
            return {"x": x.T, "rows": rows, "k": k, "names": names, "none": None, "ragged": [[1], []], "map": {"a": 1}}
    """)
    rows, names = tensor("rows", "INT64", [2, 1], [1, 2]), tensor("names", "BYTES", [1], ["12"])
    reply = handler(v2(tensor("x", "FP32", [1, 2], [[1, 2]]), rows, tensor("k", "INT32", [1], [3]), names, id="a")).json
    assert (reply["id"], reply["model_name"]) == ("a", "m")
    assert reply["outputs"] == [
        *(tensor("x", "FP32", [2, 1], [1, 2]), rows, tensor("k", "INT64", [1], [3]), names),
        *(tensor("ragged", "BYTES", [2], ["[1]", "[]"]), tensor("map", "BYTES", [1], ['{"a":1}'])),
    ]


@pytest.mark.parametrize("annotation", ["list[list[str]]", "Annotated[np.ndarray, Array(object, (None, 1))]"])
def test_texts_in_rows_stay_texts_even_if_they_look_like_json(annotation):
    texts = tensor("output", "BYTES", [3, 1], ["12", '"a"', "[1]"])
    assert Handler(f"def predict(x: {annotation}): return x")(v2(texts)).json["outputs"] == [texts]


def test_a_lone_input_may_be_the_whole_object():
    handler = Handler("def predict(a: int, b: int): return a + b")
    assert handler(v2(tensor("data", "BYTES", [1], ['{"a": 1, "b": 2}']))).json["outputs"][0]["data"] == [3]


@pytest.mark.parametrize(
    "call, name",
    [
        (v2(tensor("x", "FP32", [3], [1, 2])), "x"),
        (v2(tensor("x", "FP32", "2", [1, 2])), "x"),
        (v2(tensor("x", "INT8", [1], [300])), "x"),
        (v2(tensor("x", "FP32", [1], ["a"])), "x"),
        (v2(tensor("x", "REAL", [1], [1])), "x"),
        (v2(tensor("x", "FP32", [1], [1], parameters={"binary_data_size": 4})), "x"),
        (v2(tensor("x", "FP32", [1], [1]), tensor("x", "FP32", [1], [2])), "inputs"),
        (v2(tensor("x", "FP32", [1], [1]), outputs=[{"name": "z"}]), "outputs"),
        (v2(1), "inputs"),
        (as_json([], headers=[KSERVE_V2]), "inputs"),
        (as_json({}, headers=[KSERVE_V1]), "instances"),
        (v1(), "instances"),
    ],
)
def test_a_malformed_request_names_the_part(call, name):
    assert [*Handler("def predict(x: np.ndarray): return {'y': x}")(call).fields] == [name]


def test_a_stream_is_refused():
    handler = Handler("def predict(n: int): yield n")
    for call in (v1(1), v2(tensor("n", "INT64", [1], [1]))):
        assert "Use /predictions" in handler(call).report["message"]


def test_an_option_that_would_be_ignored_is_refused():
    fields, lone = (
        Handler("def predict(a: str, top_k: int = 3): return top_k"),
        Handler("def predict(b: str): return b"),
    )
    text = tensor("a", "BYTES", [1], ["a"])
    assert [*fields(v1({"a": "a"}, top_k=1)).fields] == ["top_k"]
    assert fields(v1({"a": "a"}, signature_name="serving_default")).json == {"predictions": [3]}
    for handler in fields, lone:
        assert [*handler(v2(text, parameters={"topk": 1})).fields] == ["topk"]
        assert handler(v2(text, parameters={"priority": 1, "sequence_id": 2, "content_type": "str"})).status == 200


@pytest.mark.parametrize("annotation, value", [("str", "'a'"), ("bytes", "b'a'"), ("Any", "b'a'")])
def test_b64_is_decoded_whatever_type_takes_it(annotation, value):
    handler = Handler(f"class A(BaseModel):\n    a: {annotation}\ndef predict(given: A): return repr(given.a)")
    assert handler(v1({"a": {"b64": "YQ=="}})).json == {"predictions": [value]}
    assert handler(v1({"a": {"b64": "!"}})).status == 422


def test_half_of_an_emoji_fails_only_its_own_request():
    handler = Handler("def predict_batch(texts: list[str]): return [len(text.encode()) for text in texts]")
    outcomes = handler.batch(as_json("a"), v1("\ud83d"), v2(tensor("a", "BYTES", [1], ["\ud83d"])), v1("😀"))
    assert [outcome.status for outcome in outcomes] == [200, 422, 422, 200]
