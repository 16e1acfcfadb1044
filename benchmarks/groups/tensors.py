"""A megabyte of floats each way, over KServe v2 with its binary extension, beside Triton's Python backend."""

import json
from contextlib import ExitStack
from functools import partial

import numpy

from benchmarks.lab import Case, Cases, Lab
from benchmarks.launch import Setup
from benchmarks.work import MODELS, Model, Request, workers

CONNECTIONS = 8
DOUBLE = Model("double", MODELS / "double.py", workers(1))

_VALUES = numpy.random.default_rng(0).random(2**18, numpy.float32)
_INPUT = {"name": "x", "datatype": "FP32", "shape": [_VALUES.size], "parameters": {"binary_data_size": _VALUES.nbytes}}
_HEAD = json.dumps({"inputs": [_INPUT], "parameters": {"binary_data_output": True}}).encode()
REQUEST = Request(
    DOUBLE.name,
    _HEAD + _VALUES.tobytes(),
    lambda values: values == (_VALUES * 2).tobytes(),
    "application/octet-stream",
    {"Inference-Header-Content-Length": str(len(_HEAD))},
    route=f"/v2/models/{DOUBLE.name}/infer",
    read=lambda body: body[-_VALUES.nbytes :],
)


def run(lab: Lab) -> Cases:
    with ExitStack() as stack:
        names = lab.among("stoker", "pytriton")
        servers = [stack.enter_context(lab.running(Setup(name, [DOUBLE]), REQUEST)) for name in names]
        for server in servers:
            lab.warm(server, REQUEST, CONNECTIONS)
        rates = lab.in_turns({server.name: partial(lab.rate, server, REQUEST, CONNECTIONS) for server in servers})
    yield "tensor", Case("A 1 MB float tensor each way, KServe v2", "requests/s", rates)
