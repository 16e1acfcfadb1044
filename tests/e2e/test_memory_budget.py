"""The memory budget, through a server: what is replaced, what is left alone, and what the operator is told."""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from harness import together, wait_for

from drills.cgroup import oom_kills
from support.cgroups import cgroup_or_skip
from support.server import Stoker

MB = 1 << 20
HANDLER = """
    import ctypes, functools, os, pathlib, time
    from concurrent.futures import ProcessPoolExecutor

    kept, child = [], functools.cache(lambda: ProcessPoolExecutor(1, initializer=os.setsid))

    def keep_here(mb):
        kept.append(block(mb))

    def block(mb):
        return bytearray(b"x") * int(mb * 2**20)

    class Handler:
        def initialize(self, context):
            config = context.model_yaml_config
            self.weights = [block(10) for _ in range(config.get("load_mb", 0) // 10)]
            self.frames, self.cache, self.losses = [], {}, []
            if gate := config.get("gate"):  # the first load closes it, and later ones wait until it is opened
                while os.path.exists(gate):
                    time.sleep(0.05)
                pathlib.Path(gate).touch()
            if config.get("torch"):
                import torch
                self.weight = torch.ones(1, requires_grad=True)

        def handle(self, batch, context):
            body = batch[0]["body"]
            getattr(self, body["do"])(body.get("mb"))
            return [{"pid": os.getpid()}]

        def nothing(self, mb):
            pass

        def keep(self, mb):
            self.frames.append(block(mb))

        def keep_slowly(self, mb):
            for _ in range(mb):
                self.keep(1)
                time.sleep(0.005)

        def keep_in_child(self, mb):
            child().submit(keep_here, mb).result()

        def keep_in_shared_memory(self, mb):
            os.write(os.memfd_create("frame"), bytes(mb << 20))

        def wait_for_file(self, path):
            pathlib.Path(path + ".begun").touch()
            while not os.path.exists(path):
                time.sleep(0.05)

        def load_lazily(self, mb):
            self.weights = self.weights or [block(mb)]
            time.sleep(0.1)

        def keep_and_wait(self, mb):
            self.keep(mb)
            time.sleep(3600)

        def warm(self, mb):
            if len(self.cache) < 10:
                self.cache[len(self.cache)] = block(mb)

        def borrow(self, mb):
            block(mb)

        def native(self, mb):
            malloc = ctypes.CDLL(None).malloc
            malloc.restype = ctypes.c_void_p
            ctypes.memset(malloc(mb << 20), 1, mb << 20)

        def graph(self, mb):
            import torch
            self.losses.append((self.weight * torch.ones(mb << 18)).sum())

        def cuda(self, mb):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 8 GiB")
"""


@pytest.fixture
def confined():
    """Gives a function that starts `stoker serve` in a cgroup of 500 MB, and returns the server and the cgroup."""
    with ExitStack() as stack:
        group = stack.enter_context(cgroup_or_skip(500))
        server = stack.enter_context(Stoker())

        def start(*flags):
            enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
            server.serve(server.store / server.add("m", HANDLER), *flags, wrapper=enter)
            server.wait_healthy()
            return server, group

        yield start


def ask(server, model, do, mb=0, times=1):
    """The pid that served each request. None may fail."""
    replies = [server.predict(model, json={"do": do, "mb": mb}) for _ in range(times)]
    assert [reply.text for reply in replies if not reply.ok] == []
    return [reply.json()["pid"] for reply in replies]


def leak_of(server, model):
    incidents = wait_for(lambda: server.incidents(model), "an incident")
    assert {incident["kind"] for incident in incidents} == {"memory_leak"}
    return incidents[-1]


def kill_everything(server):
    front = psutil.Process(server.process.pid)
    front.kill()
    server.process.wait()
    server.process = None


def why(server, *args):
    return json.loads(server.run("stoker", "why", "--json", *args).stdout)["incidents"]


def last_sample(server):
    samples = [json.loads(path.read_text()) for path in server.root.glob("logs/stoker/memory/*.json")]
    return max(samples, key=lambda sample: sample["at"], default={"used": 0, "workers": {}})


def test_a_cache_that_warms_up_and_one_large_request_cause_no_replacement(server):
    assert server.load("calm", HANDLER).ok
    pids = ask(server, "calm", "warm", 20, times=50) + ask(server, "calm", "borrow", 250)
    pids += ask(server, "calm", "nothing", times=10)
    assert len(set(pids)) == 1
    assert server.describe("calm")["replacements"] == {}
    assert server.incidents("calm") == []


@pytest.mark.parametrize(
    "name, mb, times, clients, workers",
    [("slow", 10, 90, 1, 1), ("fifth", 120, 12, 1, 1), ("several", 40, 10, 4, 3), ("fast", 0.4, 300, 6, 1)],
)
def test_a_leak_fails_no_request_and_its_holder_is_named(server, name, mb, times, clients, workers):
    assert server.load(name, HANDLER, workers=workers).ok
    together(*[lambda: ask(server, name, "keep", mb, times)] * clients)
    incident = leak_of(server, name)
    assert re.search(r"handler\.frames: list of (1 bytearray|[\d,]+ bytearrays),", incident["cause"])
    assert incident["evidence"]["memory"]["growth_per_request"] == pytest.approx(mb * MB, rel=0.25)
    assert server.describe(name)["replacements"]["memory_leak"] >= 1


def test_a_leaking_worker_leaves_room_for_one_that_is_loading(server):
    assert server.load("bulky", HANDLER, {"load_mb": 80}, workers=2).ok
    together(*[lambda: ask(server, "bulky", "keep", 100, times=4)] * 4)
    assert "handler.frames" in leak_of(server, "bulky")["cause"]


def test_leaks_in_several_workers_never_meet_the_kernels_limit(confined):
    server, group = confined("--workers", 3)
    server.wait_ready("m", 3)
    together(*[lambda: ask(server, "m", "keep", 60, times=8)] * 4)
    assert oom_kills(group) == 0
    assert "handler.frames" in leak_of(server, "m")["cause"]


@pytest.mark.parametrize(
    "do, rule", [("keep_in_child", "leak_in_child_process"), ("keep_in_shared_memory", "leak_in_shared_memory")]
)
def test_a_leak_outside_the_workers_own_process_is_caught_and_harms_no_neighbour(confined, do, rule):
    server, group = confined("--set", "enable_model_api=true", "--set", "model_store=store")
    neighbour = ask(server, "m", "keep", 250)
    assert server.load("leaky", HANDLER).ok
    ask(server, "leaky", do, 10, times=60)
    assert (ask(server, "m", "nothing"), oom_kills(group), server.incidents("m")) == (neighbour, 0, [])
    incident = leak_of(server, "leaky")
    assert incident["rule"] == rule and incident["evidence"]["memory"]["front"] > 10 * MB


@pytest.mark.parametrize("calls_since", [0, 20])
def test_a_model_that_has_levelled_off_is_not_blamed_for_its_neighbours_leak(server, calls_since):
    name = f"level{calls_since}"
    assert server.load(name, HANDLER).ok
    pids = ask(server, name, "keep", 30, times=2) + ask(server, name, "borrow", 2, times=calls_since)
    assert server.load("drip", HANDLER).ok
    ask(server, "drip", "keep", 5, times=150)
    assert leak_of(server, "drip")
    assert (set(pids + ask(server, name, "nothing")), server.incidents(name)) == ({pids[0]}, [])


def test_a_leaking_model_does_not_wait_for_another_models_long_request(server, tmp_path):
    assert server.load("long", HANDLER).ok and server.load("brisk", HANDLER).ok
    with ThreadPoolExecutor(1) as background:
        long = background.submit(ask, server, "long", "wait_for_file", str(tmp_path / "end"))
        try:
            wait_for((tmp_path / "end.begun").exists, "the long request to begin")
            assert server.management.put("/models/long", params={"min_worker": 0}).status_code == 202
            assert len(set(ask(server, "brisk", "keep", 20, times=40))) > 1
            assert not long.done()
        finally:
            (tmp_path / "end").touch()
    assert long.result()


def test_a_leaking_worker_serves_on_while_its_successor_loads(server, tmp_path):
    assert server.load("relay", HANDLER, {"load_mb": 100, "gate": str(tmp_path / "gate")}).ok
    (old,) = server.pids("relay")
    wait_for(lambda: ask(server, "relay", "keep", 10) and server.describe("relay")["replacements"], "the leak")
    wait_for(lambda: sum(size > 100 * MB for size in last_sample(server)["workers"].values()) == 2, "the successor")
    # Samples come at least every five seconds, and the governor has reviewed both workers by the next.
    at = last_sample(server)["at"]
    wait_for(lambda: last_sample(server)["at"] > at + 2, "a later sample")
    assert ask(server, "relay", "nothing") == [old]
    (tmp_path / "gate").unlink()
    wait_for(lambda: ask(server, "relay", "nothing") != [old], "the successor to take over")


def test_workers_that_load_on_their_first_request_are_counted_after_it(server):
    assert server.load("lazy", HANDLER, workers=4).ok
    assert len(set(ask(server, "lazy", "load_lazily", 220, times=12))) == 2
    wait_for(lambda: "2 of 4 workers" in str(server.describe("lazy")["notices"]), "the notice")
    assert server.incidents("lazy") == []


def test_stoker_check_measures_such_a_model_after_its_first_request(fresh):
    fresh.write("lazy.json", json.dumps({"do": "load_lazily", "mb": 150}))
    flags = "--json", "--input", "lazy.json", "--repeat", "8", "--set", "memory_limit=600MiB"
    (report,) = json.loads(fresh.run("stoker", "check", fresh.store / fresh.add("m", HANDLER), *flags).stdout)[
        "reports"
    ]
    found = {finding["check"]: finding.get("data") for finding in report["findings"]}
    assert 150 * MB < found["memory"]["further_worker_bytes"] < 200 * MB
    assert found["workers"]["fit"] in (2, 3)


def test_a_memory_kill_lowers_the_number_of_workers(confined):
    server, _ = confined("--workers", 4)
    server.wait_ready("m", 4)
    for _ in range(10):
        together(*[lambda: server.predict("m", json={"do": "load_lazily", "mb": 170})] * 4)
    description = server.describe("m")
    assert description["replacements"].get("out_of_memory", 0) <= 3
    assert len(description["workers"]) <= 2


def test_growth_in_native_code_is_told_from_pythons(server):
    assert server.load("native", HANDLER).ok
    ask(server, "native", "native", 40, times=20)
    assert leak_of(server, "native")["rule"] == "leak_outside_python"


def test_tensors_that_keep_their_graphs_are_named(fresh):
    fresh.start(memory_limit="1200MB")
    assert fresh.load("graph", HANDLER, {"torch": True}).ok
    wait_for(lambda: ask(fresh, "graph", "graph", 50) and fresh.incidents(), "a replacement")
    incident = leak_of(fresh, "graph")
    assert incident["rule"] == "leak_of_autograd_graphs"
    assert "handler.losses" in incident["cause"]


def test_max_requests_per_worker_replaces_without_an_incident(server):
    assert server.load("quota", HANDLER, {"maxRequestsPerWorker": 10}).ok
    pids = ask(server, "quota", "nothing", times=35)
    assert [9 <= pids.count(pid) <= 10 for pid in dict.fromkeys(pids)] == [True, True, True, False]
    assert server.describe("quota")["replacements"] == {"max_requests": 3}
    assert server.incidents("quota") == []


def test_max_worker_memory_replaces_and_says_so(server):
    assert server.load("capped", HANDLER, {"maxWorkerMemory": "100Mi"}).ok
    pids = ask(server, "capped", "keep", 20, times=12)
    assert max(map(pids.count, pids)) <= 5
    assert set(server.describe("capped")["replacements"]) == {"max_worker_memory"}
    cause = leak_of(server, "capped")["cause"]
    assert "max_worker_memory (100 MB)" in cause and "handler.frames" in cause


def test_only_the_workers_that_fit_are_started_and_the_rest_follow_when_there_is_room(server):
    assert server.load("neighbour", HANDLER, {"load_mb": 200}).ok
    assert server.load("wide", HANDLER, {"load_mb": 180}, workers=2).ok
    description = server.describe("wide")
    assert (description["state"], len(description["workers"])) == ("ready", 1)
    (notice,) = description["notices"]
    assert re.search(r"1 of 2 workers.*about \d+ MB.*\d+ MB of 600 MB \(memory_limit\)", notice)
    wait_for(lambda: notice.partition(":")[0] in server.console, "the notice in the log")

    server.management.delete("/models/neighbour")
    server.wait_ready("wide", 2)
    assert server.describe("wide")["notices"] == []


def test_a_model_that_cannot_fit_gets_507_and_leaves_nothing(server):
    assert server.load("small", HANDLER).ok
    pids, files = server.pids("small"), set(server.tmp.rglob("*"))
    reply = server.load("huge", HANDLER, {"load_mb": 3000})
    assert reply.status_code == 507
    assert "does not fit" in reply.json()["cause"] and "600 MB" in reply.json()["cause"]
    assert server.names() == ["small"]
    assert [child.pid for child in psutil.Process(pids[0]).parent().children()] == pids
    assert set(server.tmp.rglob("*")) == files
    assert ask(server, "small", "nothing") == pids


def test_repeated_cuda_memory_errors_replace_the_worker_but_one_does_not(server):
    assert server.load("gpu", HANDLER).ok
    first = ask(server, "gpu", "nothing")
    assert server.predict("gpu", json={"do": "cuda"}).status_code == 507
    assert ask(server, "gpu", "nothing") == first
    assert [server.predict("gpu", json={"do": "cuda"}).status_code for _ in range(2)] == [507, 507]
    assert ask(server, "gpu", "nothing") != first


def test_a_kernel_memory_kill_is_named_with_evidence_and_a_plain_sigkill_is_not(confined):
    server, group = confined()
    reply = server.predict("m", json={"do": "keep", "mb": 900})
    assert (reply.status_code, oom_kills(group)) == (507, 1)
    (incident,) = server.incidents()
    assert incident["rule"] == "killed_for_memory"
    for evidence in ("while it served a request", "500 MB (cgroup)", "W-9000-m_1.0", reply.headers["x-request-id"]):
        assert evidence in incident["cause"]

    os.kill(ask(server, "m", "nothing")[0], signal.SIGKILL)
    wait_for(lambda: len(server.incidents()) == 2, "a second incident")
    assert server.incidents()[0]["kind"] == "crash"


def test_a_neighbour_that_shares_its_libraries_with_a_template_is_not_left_to_the_kernel(confined):
    """The kernel would take it for the largest process."""
    server, group = confined("--set", "enable_model_api=true", "--set", "model_store=store")
    assert server.load("torchy", "\n    import torch" + HANDLER, {"load_mb": 90}).ok
    neighbour = ask(server, "torchy", "nothing")
    assert server.predict("m", json={"do": "keep_slowly", "mb": 900}).status_code == 507
    assert [incident["cause"] for incident in server.incidents("torchy")] == []
    assert (oom_kills(group), ask(server, "torchy", "nothing")) == (0, neighbour)


def test_a_server_killed_at_its_limit_is_explained_before_and_after_a_restart(confined):
    server, _ = confined()

    def kill_when_full():
        wait_for(lambda: last_sample(server)["used"] > 450 * MB, "a sample of the rise")
        kill_everything(server)

    def fill():
        with pytest.raises(OSError):
            server.predict("m", json={"do": "keep_and_wait", "mb": (470 * MB - last_sample(server)["used"]) / MB})

    wait_for(lambda: sum(last_sample(server)["workers"].values()) > 5 * MB, "a sample with the worker")
    together(fill, kill_when_full)
    (before,) = why(server)
    assert before["kind"] == "out_of_memory"
    assert re.search(r"4\d\d MB of 500 MB.*W-9000-m_1.0 \(\d+ MB\), which was serving a request", before["cause"])
    assert why(server, "m") == [before]

    server, _ = confined()
    (after,) = wait_for(server.incidents, "the incident")
    assert after == before
    wait_for(lambda: before["cause"] in server.console, "the incident in the log")
    server.stop()
    assert [incident["id"] for incident in why(server)] == [after["id"]]
    assert list(server.root.glob("logs/stoker/memory/*")) == []


def test_a_live_server_is_not_taken_for_dead_and_a_plain_kill_is_not_blamed_on_memory(fresh):
    fresh.serve(fresh.store / fresh.add("m"))
    wait_for(lambda: last_sample(fresh)["workers"], "a sample")
    with Stoker() as second:
        second.serve(second.store / second.add("m"), "--set", f"journal_dir={fresh.root}/logs/stoker")
        wait_for(lambda: len(list(fresh.root.glob("logs/stoker/memory/*.json"))) == 2, "the second server's sample")
        assert second.incidents() == why(fresh) == []
    kill_everything(fresh)
    (incident,) = why(fresh)
    assert (incident["kind"], incident["rule"]) == ("crash", "server_killed")
    assert "Memory was not short" in incident["cause"]
