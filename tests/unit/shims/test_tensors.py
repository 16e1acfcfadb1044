import struct

import numpy
import pytest
import torch

from ts.torch_handler.request_envelope import _tensors

GRID = numpy.arange(6).reshape(2, 3)


@pytest.mark.parametrize(
    "array",
    [
        *(GRID.astype(dtype) for _, dtype in _tensors.NUMERIC.values()),
        GRID.T,
        GRID[:, ::2],
        numpy.array(1.5),
        torch.tensor(GRID).T,
        torch.ones(3, requires_grad=True),
    ],
)
def test_an_array_has_the_same_bytes_as_its_values_one_by_one(array):
    output = _tensors.describe(array)
    code = _tensors.NUMERIC[output["datatype"]][0]
    packed = struct.pack(f"<{len(output['data'])}{code}", *output["data"])
    assert _tensors.array_bytes(array) == (output["datatype"], packed)


@pytest.mark.parametrize(
    "other", [[1.0], numpy.array(["a"]), torch.ones(2, dtype=torch.bfloat16), numpy.ma.array([1, 2], mask=[0, 1])]
)
def test_anything_else_is_left_to_be_read_value_by_value(other):
    assert _tensors.array_bytes(other) is None
