import onnx
from onnx import TensorProto, helper

from support.typed import as_json, task_handler


def test_an_input_with_no_axes_takes_a_number(tmp_path):
    shapes = {"x": ["n"], "factor": [], "y": ["n"]}
    *inputs, output = (helper.make_tensor_value_info(name, TensorProto.FLOAT, each) for name, each in shapes.items())
    graph = helper.make_graph([helper.make_node("Mul", ["x", "factor"], ["y"])], "scale", inputs, [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, tmp_path / "scale.onnx")
    handler = task_handler("Onnx", tmp_path / "scale.onnx")
    assert handler(as_json({"x": [1, 2], "factor": 3})).json == {"y": [3, 6]}
    assert [*handler(as_json({"x": [1, 2], "factor": "3"})).fields] == ["factor"]
