import json

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.worker.codec import encode
from stoker.worker.diagnostics.evidence import unserialisable
from ts.torch_handler.request_envelope.json import JSONEnvelope


def test_numpy_and_torch_values_become_json():
    import torch

    values = [numpy.float32(0.5), numpy.int64(2**62 + 1), numpy.bool_(True), numpy.eye(2), numpy.array(["é"])]
    values += [torch.ones(1, requires_grad=True), torch.tensor(3), torch.ones(1, dtype=torch.bfloat16)]
    assert json.loads(encode({"y": values})) == {"y": [0.5, 2**62 + 1, True, [[1, 0], [0, 1]], ["é"], [1], 3, [1]]}
    assert encode(numpy.array(7)) == b"7"
    assert encode(torch.ones(1)).startswith(b"PK")  # a tensor by itself is saved, as in TorchServe


@pytest.mark.parametrize("value", [numpy.datetime64(1, "ns"), numpy.ones(1, complex), numpy.longdouble(1), {1}])
def test_a_value_with_no_plain_form_is_refused_and_no_array_is_blamed_for_it(value):
    item = {"fine": numpy.ones(2), "also": numpy.int64(1), "odd": value}
    with pytest.raises(TypeError) as raised:
        encode(item)
    assert unserialisable(raised.value, item).facts["result_path"] == "result['odd']"


def test_the_json_envelope_keeps_arrays_on_one_line():
    envelope = JSONEnvelope(lambda rows, context: [numpy.ones(2) for _ in rows])
    assert envelope.handle([{"body": {"instances": [1]}}], None) == ['{"predictions": [[1.0, 1.0]]}']


def test_numpy_numbers_may_be_keys():
    scores = dict(zip(numpy.arange(2), numpy.float32([0.25, 0.75]), strict=True))
    assert json.loads(encode({"all": (scores, {numpy.True_: 1})})) == {"all": [{"0": 0.25, "1": 0.75}, {"true": 1}]}
    envelope = JSONEnvelope(lambda rows, context: [scores])
    assert envelope.handle([{"body": {"instances": [1]}}], None) == ['{"predictions": [{"0": 0.25, "1": 0.75}]}']


def test_a_key_with_no_plain_form_is_refused_and_no_number_is_blamed_for_it():
    item = {numpy.int64(1): 1, numpy.datetime64(1, "ns"): 2}
    with pytest.raises(TypeError) as raised:
        encode(item)
    assert unserialisable(raised.value, item).facts["result_type"] == "numpy.datetime64"


@pytest.mark.parametrize(
    "item",
    [{}, {"a": 1}, {"a": 'é,\n"', 2: None, None: True, 0.5: float("nan")}, {"a": 1, "b": []}, {"a": {"b": 1, "c": 2}}],
)
def test_a_dict_is_written_as_torchserve_writes_it(item):
    assert encode(item) == json.dumps(item, indent=2).encode()


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


def containers(members):
    return (
        st.lists(members) | st.tuples(members) | st.dictionaries(st.text(), members) | st.dictionaries(SCALARS, members)
    )


@given(containers(st.recursive(SCALARS, containers, max_leaves=20)), st.integers(0, 6))
def test_any_value_at_any_depth_is_written_as_json_dumps_writes_it(value, depth):
    for level in range(depth):
        value = [1, value] if level % 2 else {"a": "b", "c": value}
    assert encode(value) == json.dumps(value, indent=2).encode()


def test_a_value_that_holds_itself_is_refused():
    value = {"a": []}
    value["a"].append(value)
    with pytest.raises(ValueError, match="Circular"):
        encode(value)
