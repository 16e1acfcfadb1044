"""Workers that are a torchrun group, have GPUs, or run on a Python of their own."""

import os
import shutil
import signal
import subprocess
import sys
from glob import glob
from pathlib import Path

import psutil
import pytest
from harness import wait_for

from stoker.system.gpus import has_hosts_pids
from stoker.system.processes import is_running

RANKS = """
    import os, torch, torch.distributed as group

    def handle(batch, context):
        if batch is None:
            group.init_process_group("gloo")
            return None
        rank, body = group.get_rank(), batch[0]["body"]
        if rank == body.get("exit"):
            os._exit(7)
        if rank == body.get("raise"):
            raise ValueError("only here")
        context.metrics.add_counter("Calls", 1)
        rows = [torch.zeros(2, dtype=torch.long) for _ in range(group.get_world_size())]
        group.all_gather(rows, torch.tensor([body["n"] + rank, os.getpid()]))
        return [{"values": [int(row[0]) for row in rows], "pids": [int(row[1]) for row in rows]}] if rank == 0 else [""]
"""
TWO_RANKS = {"parallelType": "tp", "torchrun": {"nproc-per-node": 2}}
NVML = """
def nvmlInit(): pass
def nvmlDeviceGetCount(): return 4
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetComputeRunningProcesses(index):
    import psutil, types
    return [types.SimpleNamespace(pid=child.pid, usedGpuMemory=child.pid) for child in psutil.Process().children()]
"""
PLACE = """
    import os

    def handle(batch, context):
        return [[context.system_properties["gpu_id"], os.environ.get("CUDA_VISIBLE_DEVICES")]]
"""
PYTHON = """
    import importlib.util, sys
    from ts.utils.util import PredictionException

    class Handler:
        def handle(self, batch, context):
            if batch[0]["body"].get("reject"):
                raise PredictionException("no", 422)
            has_ours = importlib.util.find_spec("msgspec") is not None
            return [{"version": sys.version_info[:2], "prefix": sys.prefix, "has_ours": has_ours}]
"""


def test_a_torchrun_group_serves_names_the_rank_that_failed_and_ends_with_the_server(fresh):
    fresh.env["GLOO_SOCKET_IFNAME"] = "lo"
    fresh.serve("--set", "enable_model_api=true", "--set", "model_store=store")
    reply = fresh.load("tp", RANKS, {**TWO_RANKS, "responseTimeout": 3600})  # no failure may wait for it
    assert reply.ok, reply.text

    def ask(**body):
        return fresh.predict("tp", json={"n": 0, **body})

    def causes():
        return [incident["cause"] for incident in fresh.incidents()]

    answers = [ask(n=n).json() for n in range(5)]
    first = answers[0]["pids"]
    assert answers == [{"values": [n, n + 1], "pids": first} for n in range(5)]

    failed = ask(exit=1)
    assert failed.status_code == 500
    assert causes() == ["Rank 1 of the worker exited with code 7 while it served a request."]
    second = wait_for(ask, "a new group").json()["pids"]
    assert not any(map(is_running, first))

    # Rank 0 waits for rank 1, whose exception is the real cause.
    assert ask(**{"raise": 1}).status_code >= 500
    assert causes()[0].startswith("Rank 1: ValueError: only here")
    assert not set(wait_for(ask, "a new group").json()["pids"]) & set(second)

    family = [child.pid for child in psutil.Process(fresh.process.pid).children(recursive=True)]
    os.kill(fresh.process.pid, signal.SIGKILL)
    wait_for(lambda: not any(map(is_running, family)), "torchrun and its ranks to end")
    assert "bug in Stoker" not in fresh.console


def test_gpus_are_handed_out_in_turn_and_a_replacement_takes_the_one_that_was_freed(fresh):
    fresh.env["PYTHONPATH"] = str(fresh.write("nvml/pynvml.py", NVML).parent)
    fresh.env.pop("CUDA_VISIBLE_DEVICES", None)
    fresh.start(number_of_gpu=None, metrics_mode="prometheus")

    def places(name, workers, config=None):
        if config is not None:
            assert fresh.load(name, PLACE, config, workers=workers).ok
        return sorted(fresh.predict(name, json={}).json() for _ in range(workers))

    assert places("all", 4, {}) == [[gpu, None] for gpu in range(4)]
    assert places("some", 3, {"deviceIds": [3, 1]}) == [[1, None], [3, None], [3, None]]
    assert places("none", 1, {"deviceType": "cpu"}) == [[None, None]]
    pairs = places("pairs", 2, {"parallelType": "custom", "parallelLevel": 2})
    assert [first for first, _ in pairs] == [0, 0]
    assert sorted(gpu for _, visible in pairs for gpu in visible.split(",")) == list("0123")

    # This NVML says that each process holds as many bytes as its pid, on each card.
    shown = [worker.get("gpuMemory") for worker in fresh.describe("all")["workers"]]
    assert shown == [4 * pid if has_hosts_pids() else None for pid in fresh.pids("all")]
    assert (
        fresh.metrics.get("/metrics").text.count('stoker_worker_gpu_memory_bytes{model="all"') == 4 * has_hosts_pids()
    )

    os.kill(fresh.pids("all")[2], signal.SIGKILL)
    wait_for(fresh.incidents, "the incident")
    fresh.wait_ready("all", 4)
    assert places("all", 4) == [[gpu, None] for gpu in range(4)]


def test_use_venv_gives_an_environment_that_also_sees_the_servers_packages(fresh):
    fresh.start()
    assert fresh.load("m", PYTHON, {"useVenv": True}).ok
    answer = fresh.predict("m", json={}).json()
    assert answer["has_ours"] and answer["prefix"] != sys.prefix
    assert Path(answer["prefix"], "pyvenv.cfg").exists()
    assert fresh.management.delete("/models/m").ok
    assert not Path(answer["prefix"]).exists()


def find_python39():
    pyenv = os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv"
    for found in (shutil.which("python3.9"), *glob(f"{pyenv}/versions/3.9*/bin/python"), os.environ.get("PYTHON39")):
        if found and subprocess.run([found, "-V"], capture_output=True).stdout.startswith(b"Python 3.9"):
            return found
    pytest.skip("Python 3.9 is neither on PATH, under pyenv nor in PYTHON39")


def test_a_model_runs_on_its_own_python_39_with_nothing_installed(fresh):
    subprocess.run([find_python39(), "-m", "venv", "--without-pip", fresh.root / "old"], check=True)
    fresh.start()
    python = str(fresh.root / "old/bin/python")
    for name, config in {"plain": {}, "forked": {"preloadModel": True}, "async": {"asyncCommunication": True}}.items():
        reply = fresh.load(name, PYTHON, {"pythonExecutable": python, "maxWorkerMemory": "1GB", **config})
        assert reply.ok, reply.text
        expected = {"version": [3, 9], "prefix": str(fresh.root / "old"), "has_ours": False}
        assert fresh.predict(name, json={}).json() == expected
        assert fresh.predict(name, json={"reject": True}).status_code == 422
        assert fresh.predict(name, json=[]).status_code == 503
        assert fresh.incidents(name)[0]["cause"].startswith("AttributeError")
