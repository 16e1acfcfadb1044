"""Serves double.py with Triton's Python backend."""
# mypy: disable-error-code="import-not-found"

import os
import sys
import sysconfig
from typing import Any

import numpy
from double import predict
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig


def infer(requests: list[Any]) -> list[dict[str, Any]]:
    return [{"output": predict(request["x"])} for request in requests]


if __name__ == "__main__":
    # Triton would otherwise pair an older libpython of its own with this Python's standard library.
    if sysconfig.get_config_var("Py_ENABLE_SHARED"):
        os.environ["LD_PRELOAD"] = os.path.join(*sysconfig.get_config_vars("LIBDIR", "LDLIBRARY"))
    config = TritonConfig(http_address="127.0.0.1", http_port=int(sys.argv[-1]), allow_grpc=False, allow_metrics=False)
    with Triton(config=config) as triton:
        triton.bind(
            model_name="double",
            infer_func=infer,
            inputs=[Tensor(name="x", dtype=numpy.float32, shape=(-1,))],
            outputs=[Tensor(name="output", dtype=numpy.float32, shape=(-1,))],
            config=ModelConfig(batching=False),
        )
        triton.serve()
