"""MiniLM behind OpenAI's route, on mixed lengths. Stoker and each of Infinity's engines run on their defaults."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import peers, texts, wrk
from benchmarks.lab import Case, Cases, Lab
from benchmarks.launch import Setup
from benchmarks.server import Server
from benchmarks.work import Request

MODEL, NAME = "sentence-transformers/all-MiniLM-L6-v2", "all-MiniLM-L6-v2"
EXPORTS = "Xenova/all-MiniLM-L6-v2"  # the same model, as ONNX files
REQUESTS, CONNECTIONS, TOLERANCE = 256, 64, 1e-4

_PREPARE = f"""
import json, os, sys
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
from huggingface_hub import hf_hub_download, snapshot_download
from sentence_transformers import SentenceTransformer
folder = snapshot_download({MODEL!r}, allow_patterns=["*.json", "*.txt", "model.safetensors"])
exports = [hf_hub_download({EXPORTS!r}, f"onnx/{{name}}.onnx") for name in ("model", "model_quantized")]
print(json.dumps([folder, exports, SentenceTransformer(folder).encode(json.loads(sys.argv[1])).tolist()]))
"""


def run(lab: Lab) -> Cases:
    samples = texts.mixed(24, seed=1)  # none is too long, since the servers would cut it at different places
    output = peers.run(sys.executable, "-c", _PREPARE, json.dumps(samples))
    folder, (exported, quantized), expected = json.loads(output.splitlines()[-1])
    setups = {"stoker": Setup("stoker", [], arguments=[f"hf://{MODEL}"])} if lab.among("stoker") else {}
    if lab.among("infinity"):
        setups |= {
            "infinity, torch": _infinity("torch", folder),
            "infinity, ctranslate2": _infinity("ctranslate2", folder),
            "infinity, onnx": _infinity("optimum", _with_export(folder, exported, lab.folder / "onnx")),
            "infinity, onnx int8": _infinity("optimum", _with_export(folder, quantized, lab.folder / "int8")),
        }
    # Any engine's vector must point the right way. How near it comes is a result of its own.
    request = _request(samples[0], expected[0])
    bodies = [_body(text) for text in texts.mixed(REQUESTS)]
    with ExitStack() as stack:
        servers = {}
        for name, setup in setups.items():  # one by one, as their threads would spin against each other
            server = servers[name] = stack.enter_context(lab.running(setup, request))
            if name == "stoker":
                server.wait_until(partial(server.is_loaded, NAME), "all workers")
        errors = {name: [_largest_error(server, samples, expected)] for name, server in servers.items()}

        def rate(server: Server) -> float:
            return wrk.each_once(server, request, bodies, CONNECTIONS).rate

        rates = lab.in_turns({name: partial(rate, server) for name, server in servers.items()})
    engines = [name for name in rates if name != "stoker"]
    exact = [name for name in engines if errors[name][0] <= TOLERANCE]
    for title, names in {"infinity, fastest": engines, "infinity, fastest with equal vectors": exact}.items():
        if names:
            rates[title] = max((rates[name] for name in names), key=median)
    yield "embeddings", Case(f"MiniLM on mixed lengths, {CONNECTIONS} connections", "requests/s", rates)
    millionths = {name: [error * 1e6] for name, [error] in {**errors, "tolerance": [TOLERANCE]}.items()}
    yield "vectors", Case("The largest difference from sentence-transformers' vectors", "millionths", millionths)


def _infinity(engine: str, folder: str) -> Setup:
    # On ONNX Runtime it would take the first token's vector, and this model's is the mean.
    model = ["--pooling-method", "mean", "--model-id", folder, "--served-model-name", NAME]
    return Setup("infinity", [], arguments=[*model, "--engine", engine])


def _with_export(folder: str, export: str, target: Path) -> str:
    """Infinity picks among a folder's ONNX files by itself, so each gets a folder of its own."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    shutil.copy(export, target / "model.onnx")
    return str(target)


def _body(text: str) -> bytes:
    # The longest texts have more tokens than the model reads. Infinity always cuts those, and Stoker when asked to.
    return json.dumps({"model": NAME, "input": text, "truncate": True}).encode()


def _request(text: str, expected: list[float]) -> Request:
    def is_right(reply: dict) -> bool:
        return sum(a * b for a, b in zip(reply["data"][0]["embedding"], expected, strict=True)) > 0.95

    return Request(NAME, _body(text), is_right, route="/v1/embeddings")


def _largest_error(server: Server, samples: list[str], expected: list[list[float]]) -> float:
    """The texts are sent at once, so that they share batches."""

    def error(text: str, vector: list[float]) -> float:
        status, body = server.answer(request := _request(text, vector))
        server.judge(request, status, body)
        return max(abs(a - b) for a, b in zip(json.loads(body)["data"][0]["embedding"], vector, strict=True))

    with ThreadPoolExecutor(len(samples)) as pool:
        return max(pool.map(error, samples, expected))
