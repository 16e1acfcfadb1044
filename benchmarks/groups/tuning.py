"""What `stoker tune` picks for MiniLM on mixed lengths, against a full grid of the settings that it could pick."""

import json
import shutil
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import uvloop

from benchmarks import launch, peers, texts
from benchmarks.errors import BenchmarkError
from benchmarks.groups.embeddings import EXPORTS, MODEL
from benchmarks.lab import CORES, Case, Cases, Lab, Samples
from benchmarks.work import MODELS
from stoker.check.captured import one_model
from stoker.check.samples import read_samples
from stoker.check.tune.bench import Bench
from stoker.check.tune.session import Options, describe, prepare
from stoker.config.load import load_settings
from stoker.config.settings import Profile
from stoker.policy.tuning.space import Goal, Probe, Purpose, Setting

SAMPLES, MOST_WORKERS, MOST_BATCH_SIZE = 256, 2 * CORES, 32
PICKED, BEST = "stoker tune", "full grid"

_DOWNLOAD = f"""
import json, os
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
from huggingface_hub import hf_hub_download as get
print(json.dumps({{"model": get({EXPORTS!r}, "onnx/model.onnx"), "tokenizer": get({MODEL!r}, "tokenizer.json")}}))
"""


class Grid(NamedTuple):
    rates: dict[Probe, float]
    seconds: float
    rematch: Samples


def run(lab: Lab) -> Cases:
    if not lab.among("stoker"):
        return
    model, inputs = _lay_out(lab.folder / "tuning")
    with mock.patch.dict("os.environ", launch.base_environment(), clear=True):
        began = time.monotonic()
        picked = _tune(model, inputs)
        seconds = time.monotonic() - began
        grid = uvloop.run(_grid(model, inputs, picked, lab.rounds))
    best = max(grid.rates, key=grid.rates.__getitem__)
    title = f"MiniLM under the pick ({describe(picked.setting)}) and the grid's best ({describe(best.setting)})"
    yield "tuned", Case(title, "requests/s", grid.rematch)
    yield "tuning_time", Case("The time to find a setting", "s", {PICKED: [seconds], BEST: [grid.seconds]})
    everything = {describe(probe.setting): [rate] for probe, rate in grid.rates.items()}
    yield "tuning_grid", Case("MiniLM on mixed lengths, under each setting", "requests/s", everything)


def _lay_out(folder: Path) -> tuple[Path, Path]:
    model, inputs = folder / "minilm", folder / "inputs"
    model.mkdir(parents=True)
    inputs.mkdir()
    shutil.copy(MODELS / "onnx_embeddings.py", model / "handler.py")
    files = json.loads(peers.run(sys.executable, "-c", _DOWNLOAD).splitlines()[-1])
    (model / "model-config.yaml").write_text(json.dumps({"handler": files}))
    for number, text in enumerate(texts.mixed(SAMPLES)):
        (inputs / f"{number}.txt").write_text(text)
    return model, inputs


def _tune(model: Path, inputs: Path) -> Probe:
    limits = ("--max-workers", str(MOST_WORKERS), "--max-batch-size", str(MOST_BATCH_SIZE))
    output = peers.run(Path(sys.executable).with_name("stoker"), "tune", model, "--input", inputs, *limits, "--json")
    best = json.loads(output)["best"]
    return Probe(Setting(best["workers"], best["threads"], best["batch_size"]), best["clients"], Purpose.CONFIRM)


async def _grid(model: Path, inputs: Path, picked: Probe, rounds: int) -> Grid:
    """Each setting is measured as `stoker tune` measures its last few, and starts as fast."""
    began, options = time.monotonic(), Options(Goal(), most_workers=MOST_WORKERS, most_batch_size=MOST_BATCH_SIZE)
    async with Bench.open(load_settings(Profile.STOKER, serves=False), one_model(str(model))) as bench:

        async def rate(probe: Probe) -> float:
            if (result := await bench.measure(probe)).rejection:
                raise BenchmarkError(f"With {describe(probe.setting)}: {result.reason}")
            return result.rate

        space = await prepare(bench, read_samples([inputs], None), options, [], lambda text, share: None)
        probes = [
            Probe(each, each.workers * each.batch_size * space.loads[-1], Purpose.CONFIRM) for each in space.settings()
        ]
        rates = {probe: await rate(probe) for probe in probes}
        seconds = time.monotonic() - began
        # The best of many measurements is partly luck, so the two are measured afresh, in turns.
        best = max(rates, key=rates.__getitem__)
        rematch: dict[Probe, list[float]] = {picked: [], best: []}
        for number in range(rounds):
            for probe in list(rematch)[:: -1 if number % 2 else 1]:
                await bench.unload()
                rematch[probe].append(await rate(probe))
    return Grid(rates, seconds, {PICKED: rematch[picked], BEST: rematch[best]})
