"""`stoker profile` on a server under load."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from xml.etree import ElementTree

import psutil
import pytest
from harness import tool, wait_for

from support.commands import environment, run
from support.server import Stoker

MIXED = """
import threading, time

def doze():
    while True:
        time.sleep(1)

def compute():
    until = time.monotonic() + 0.03
    while time.monotonic() < until: pass  # computes <here> & there

def handle(batch, context):
    if not batch:
        return threading.Thread(target=doze, daemon=True).start()
    time.sleep(0.06)  # waits here
    compute()
    return [{} for _ in batch]
"""

TYPED = """
import time
from pydantic import BaseModel, field_serializer, field_validator

class Slow(BaseModel):
    n: int

    @field_validator("n")
    def read(cls, n):
        time.sleep(0.02)
        return n

    @field_serializer("n")
    def write(self, n):
        time.sleep(0.04)
        return n

def predict(body: Slow) -> Slow:
    time.sleep(0.08)  # waits here
    return body
"""

CONCURRENT = """
import time

async def handle(batch, context):
    time.sleep(0.05)  # blocks the loop here
    return batch and [{} for _ in batch]
"""


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.write("mixed/handler.py", MIXED)
        server.write("mixed/model-config.yaml", "minWorkers: 2\n")
        server.write("typed/handler.py", TYPED)
        server.write("concurrent_one/handler.py", CONCURRENT)
        server.write("concurrent_one/model-config.yaml", "asyncCommunication: true\n")
        server.serve("mixed", "typed", "concurrent_one")
        server.wait_healthy()
        yield server


@contextlib.contextmanager
def traffic(server, model):
    stop, statuses = threading.Event(), set()

    def send():
        while not stop.is_set():
            statuses.add(server.predict(model, json={"n": 1}).status_code)

    (client := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        stop.set()
        client.join()
    assert statuses == {200}


def profile(server, model, *flags):
    with traffic(server, model):
        done = run(server.root, "profile", model, "--seconds", 2, *flags)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_it_shows_stages_and_lines_and_draws_them_without_stopping_a_worker(server):
    workers, states, stop = list(map(psutil.Process, server.pids("mixed"))), set(), threading.Event()

    def watch():
        while not stop.wait(0.002):
            states.update(worker.status() for worker in workers)

    (watcher := threading.Thread(target=watch)).start()
    try:
        text = profile(server, "mixed")
    finally:
        stop.set()
        watcher.join()
    assert states and not states & {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP}
    stages = [line.split()[0] for line in text.split("\n\n")[1].splitlines()]
    assert stages == ["Stage", "queue", "decode", "handler", "encode", "transfer", "in"]
    first, second = text.partition("with all that they call:\n")[2].splitlines()[1:3]
    # The dozing thread would come first if its sleep counted.
    assert first.split()[1:3] == ["handler.py:15", "handle"] and first.endswith("# waits here")
    assert second.split()[1:3] == ["handler.py:10", "compute"] and second.endswith("# computes <here> & there")
    [graph] = server.root.glob("mixed-*.svg")
    assert text.endswith(f"The flame graph is in {graph.name}.\n")
    titles = {each.text.split("\n")[0] for each in ElementTree.parse(graph).findall(".//{*}g/{*}title")}
    assert {"handle", "compute"} <= titles


def test_a_typed_handlers_validation_and_serialisation_are_stages_of_their_own(server):
    found = json.loads(profile(server, "typed", "--json", "--output", "typed.svg"))
    stages = found["stage_seconds"]
    assert stages["decode"] > 0.015 and stages["encode"] > 0.03 and stages["handler"] > 0.06
    assert found["own_lines"][0]["source"].endswith("# waits here")
    assert found["flame_graph"] == "typed.svg" and (server.root / "typed.svg").is_file()


def test_an_async_handler_that_blocks_its_loop_is_found(server):
    found = json.loads(profile(server, "concurrent_one/1.0", "--json"))
    assert found["innermost_lines"][0]["source"].endswith("# blocks the loop here")


@pytest.mark.parametrize("model", ["typed", "concurrent_one"])
def test_an_idle_model_says_so_and_gets_no_graph(server, model):
    done = run(server.root, "profile", model, "--seconds", 1, "--output", "idle.svg")
    assert "busy 0% of the time" in done.stdout and "Run this while requests come in" in done.stdout
    assert not (server.root / "idle.svg").exists()


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_without_ptrace_it_gives_the_stages_and_says_what_to_allow(server):
    command = ["setpriv", "--bounding-set", "-sys_ptrace", tool("stoker"), "profile", "mixed", "--seconds", "1"]
    with traffic(server, "mixed"):
        done = subprocess.run(command, cwd=server.root, env=environment(), capture_output=True, text=True)
    assert done.returncode == 1 and "\nhandler  " in done.stdout and "flame graph" not in done.stdout
    assert "lacks CAP_SYS_PTRACE" in done.stderr and "--cap-add SYS_PTRACE" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_at_once_and_leaves_no_sampler_or_file(server, tmp_path, number):
    command = [tool("stoker"), "profile", "typed", "--seconds", "3600"]
    with psutil.Popen(command, cwd=server.root, env=environment(TMPDIR=str(tmp_path))) as profiler:
        try:
            wait_for(lambda: len(profiler.children()) == 2 * len(server.pids("typed")), "py-spy")
            samplers = profiler.children()
            profiler.send_signal(number)
            assert profiler.wait(60) == 128 + number
        except BaseException:
            for process in [*profiler.children(), profiler]:
                process.kill()
            raise
    assert not any(sampler.is_running() for sampler in samplers) and not list(tmp_path.iterdir())


def test_without_py_spy_it_gives_the_stages_and_says_what_to_install(server):
    hidden = "import shutil; shutil.which = lambda *_, **__: None; from stoker.cli.main import main; main()"
    with traffic(server, "mixed"):
        command = [sys.executable, "-c", hidden, "profile", "mixed", "--seconds", "1"]
        done = subprocess.run(command, cwd=server.root, env=environment(), capture_output=True, text=True)
    assert done.returncode == 1 and "mixed 1.0 answered" in done.stdout and "flame graph" not in done.stdout
    assert done.stderr.count("py-spy is not installed") == 1 and "`pip install py-spy`" in done.stderr


@pytest.mark.skipif(os.geteuid(), reason="needs root")
def test_from_another_pid_namespace_it_samples_no_stranger(server):
    command = ["unshare", "--pid", "--fork", "--mount-proc", tool("stoker"), "profile", "mixed", "--seconds", "1"]
    done = subprocess.run(command, cwd=server.root, env=environment(), capture_output=True, text=True)
    assert done.returncode == 1 and "Run this inside the server's container" in done.stderr


@pytest.mark.parametrize(
    "words, said",
    [
        (["nobody"], "Model not found: nobody"),
        (["mixed", "--output", "mixed/handler.py"], "is not named as one"),
        (["mixed", "--output", "gone/a.svg"], "its folder is missing or read-only"),
        (["mixed", "--journal", "elsewhere"], "No running server was found"),
    ],
)
def test_a_mistake_is_named_before_any_sampling(server, words, said):
    done = run(server.root, "profile", *words, "--seconds", 3600)
    assert done.returncode == 1 and said in done.stderr
