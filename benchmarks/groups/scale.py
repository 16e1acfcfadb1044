"""Echo with many connections and with many models loaded, and the cost of registering one more."""

import time
from dataclasses import replace
from functools import partial

from benchmarks import wrk
from benchmarks.lab import Case, Cases, Lab
from benchmarks.launch import Setup
from benchmarks.work import ECHO, SMALL_JSON

CONNECTIONS, MODEL_COUNT = 1000, 100
REGISTERS, TIMED = 1000, 20
SETTINGS = {"job_queue_size": str(2 * CONNECTIONS)}  # the default queue would refuse most of the connections


def run(lab: Lab) -> Cases:
    if not lab.among("stoker"):
        return
    models = [ECHO, *(replace(ECHO, name=f"echo{number}") for number in range(1, MODEL_COUNT))]
    requests = [SMALL_JSON.to(model) for model in models]
    with (
        lab.running(Setup("stoker", [ECHO], SETTINGS), SMALL_JSON) as one,
        lab.running(Setup("stoker", models, SETTINGS), SMALL_JSON) as many,
    ):
        for request in requests:
            many.wait_for_answer(request)
        for server in (one, many):
            wrk.checked(server, SMALL_JSON, 1)
        rates = lab.in_turns(
            {
                "one model, 32 connections": partial(lab.rate, one, SMALL_JSON),
                "1,000 connections": partial(lab.rate, one, SMALL_JSON, CONNECTIONS),
                "100 models, one called": partial(lab.rate, many, SMALL_JSON),
                "100 models, called in turn": partial(lab.rate, many, SMALL_JSON, paths=[r.path for r in requests]),
            }
        )
    yield "scale", Case("Echo on Stoker, at scale", "requests/s", rates)


def run_registers(lab: Lab) -> Cases:
    """Models without workers, each of which is in a snapshot on disk before its reply."""
    if not lab.among("stoker-torchserve"):
        return
    with lab.running(Setup("stoker-torchserve", [ECHO], snapshots=True), SMALL_JSON) as server:
        times, archive = [], replace(ECHO, name="idle", config={}).pack(server.folder / "store")
        for number in range(REGISTERS):
            began = time.perf_counter()
            server.manage("POST", f"/models?url={archive}&model_name=m{number}")
            times.append(1000 * (time.perf_counter() - began))
    yield (
        "registers",
        Case("One of 1,000 register calls", "ms", {"the first": times[:TIMED], "the last": times[-TIMED:]}),
    )
