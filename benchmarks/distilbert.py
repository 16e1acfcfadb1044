"""The sentiment example as a load: its models, its requests, and its handler in a loop with no server."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from benchmarks import launch, peers, texts
from benchmarks.errors import BenchmarkError
from benchmarks.lab import CORES, Lab, Samples
from benchmarks.server import Server
from benchmarks.work import MODELS, Model, Request, workers

EXAMPLE = Path(__file__).parent.parent / "examples" / "sentiment"
UNTUNED = Model("sentiment", EXAMPLE / "torchserve_handler.py")  # the example's YAML is left out
REVIEW = Request(
    "sentiment",
    (EXAMPLE / "sample.json").read_bytes(),
    lambda reply: reply["label"] == "POSITIVE" and reply["score"] > 0.99,
)
_BAD_REVIEW = Request("sentiment", b'{"text": "A dull mess."}', lambda reply: reply["label"] == "NEGATIVE")

_HUB_NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_DOWNLOAD = f"""
import os
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
from huggingface_hub import snapshot_download
print(snapshot_download({_HUB_NAME!r}, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"))
"""
_CONVERT = """
import sys, torch, safetensors.torch
torch.save(safetensors.torch.load_file(sys.argv[1]), sys.argv[2])
"""


class Arrangement(NamedTuple):
    processes: int
    threads: int

    def __str__(self) -> str:
        return f"{self.processes} x {self.threads} thread{'s' * (self.threads > 1)}"


ARRANGEMENTS = [Arrangement(count, CORES // count) for count in (1, 2, 4, 8) if count <= CORES]


@cache
def download() -> Path:
    return Path(peers.run(sys.executable, "-c", _DOWNLOAD))


def pickled_weights(lab: Lab) -> str:
    """A file for `torch.load`. Made in another process: torch's pages in this one would lower every PSS."""
    path = lab.folder / "weights.pt"
    if not path.exists():
        peers.run(sys.executable, "-c", _CONVERT, download() / "model.safetensors", path)
    return str(path)


def tuned(name: str, arrangement: Arrangement, weights: str | None = None, **config: Any) -> Model:
    options = {"threads": arrangement.threads, **({"weights": weights} if weights else {})}
    config = {**workers(arrangement.processes), "startupTimeout": 600, **config, "handler": options}
    return Model(name, MODELS / "tuned_sentiment.py", config, {"sentiment.py": UNTUNED.handler})


def mixed_bodies(count: int, seed: int = 0) -> list[bytes]:
    return [json.dumps({"text": text}).encode() for text in texts.mixed(count, seed)]


def check_mixed_requests(server: Server, model: Model) -> None:
    """The load reads no reply, which would hide answers that went to the wrong caller."""
    requests = [REVIEW.to(model), _BAD_REVIEW.to(model), _BAD_REVIEW.to(model)] * 5
    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(server.check, requests))


class BareLoop:
    """The most that the handler can do on these cores."""

    def __init__(self, processes: list["subprocess.Popen[str]"], errors: Path) -> None:
        self._processes, self._errors = processes, errors

    def rate(self, arrangement: Arrangement, seconds: float) -> float:
        line = json.dumps({"threads": arrangement.threads, "seconds": seconds, "body": json.loads(REVIEW.body)})
        with ThreadPoolExecutor(arrangement.processes) as pool:
            return sum(pool.map(partial(self._run, line), self._processes[: arrangement.processes]))

    def try_arrangements(self, lab: Lab) -> tuple[Arrangement, Samples]:
        """The best, and the rates of all."""
        for arrangement in ARRANGEMENTS:
            self.rate(arrangement, 0.5)
        rates = lab.in_turns({str(each): partial(self.rate, each, lab.short_seconds) for each in ARRANGEMENTS})
        return max(ARRANGEMENTS, key=lambda each: median(rates[str(each)])), rates

    def _run(self, line: str, process: "subprocess.Popen[str]") -> float:
        assert process.stdin and process.stdout
        try:
            print(line, file=process.stdin, flush=True)
            result = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            raise BenchmarkError(f"The bare loop has ended. Its output is in {self._errors}.") from None
        if not all(map(REVIEW.is_right, result["answers"])):
            raise BenchmarkError(f"The bare loop gave wrong answers, {result['answers']}")
        return float(result["rate"])


@contextmanager
def bare_loop(lab: Lab) -> Iterator[BareLoop]:
    download()
    folder = Path(tempfile.mkdtemp(prefix="bare-", dir=lab.folder))
    launch.list_models([UNTUNED], folder)
    with ExitStack() as stack:
        errors = stack.enter_context(open(folder / "console.txt", "wb"))
        processes = []
        for _ in range(max(each.processes for each in ARRANGEMENTS)):
            process = subprocess.Popen(
                [sys.executable, MODELS / "bare_loop.py"],
                cwd=folder,
                env=launch.base_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                start_new_session=True,  # as the servers are: Linux may share out the cores by session
            )
            stack.callback(process.communicate)
            stack.callback(process.kill)
            processes.append(process)
        yield BareLoop(processes, folder / "console.txt")
