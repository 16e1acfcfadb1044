"""A worker that can no longer serve is noticed, and one that is not warm yet gets no request."""

import os
import signal

import pytest
from harness import wait_for

from support.server import Stoker

BREAKS = """
    import os
    from concurrent.futures import ProcessPoolExecutor

    pool, is_broken = ProcessPoolExecutor(1), False

    def handle(batch, context):
        global is_broken
        if batch:
            is_broken |= "poison" in batch[0]["body"]
            if is_broken:
                raise RuntimeError("engine stopped")
            int(batch[0]["body"].get("x", 0))
            return [{"helper": pool.submit(os.getpid).result(), "pid": os.getpid()}]
"""
LOADS_IN_A_THREAD = """
    import threading

    def handle(batch, context):
        if batch is None:
            threading.Thread(target=lambda: open("absent.bin")).start()
"""
HANGS_THE_SECOND_TIME = """
    import os, time

    def handle(batch, context):
        if batch:
            return [{"pid": os.getpid()}]
        lock = context.model_yaml_config["lock"]
        while os.path.exists(lock):
            time.sleep(0.02)
        open(lock, "w").close()
"""
REMEMBERS = """
    from ts.utils.util import PredictionException

    seen = []

    def handle(batch, context):
        for row in batch or ():
            seen.append(row["body"] if isinstance(row["body"], (dict, str)) else len(row["body"]))
            if row["body"] == "refuse":
                raise PredictionException("Not that.", 400)
            if row["body"] == "raise":
                raise KeyError("vocabulary")
        return batch and [seen] * len(batch)
"""
SAMPLES = {"a.json": '{"x": 1}', "b.txt": "hello", "c.png": b"\x89PNG", "refuse.txt": "refuse", "raise.txt": "raise"}


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.start()
        yield server
        assert "bug in Stoker" not in server.console


def ready(server, model=""):
    return server.inference.get(f"/ready/{model}").status_code


def test_a_worker_whose_process_pool_has_broken_is_replaced(server):
    assert server.load("pool", BREAKS).ok
    os.kill(server.predict("pool", json={}).json()["helper"], signal.SIGKILL)
    wait_for(lambda: not server.predict("pool", json={}), "a request to fail")
    wait_for(lambda: server.predict("pool", json={}), "a request to succeed again")


def test_a_worker_that_fails_everything_is_replaced_each_time(server):
    assert server.load("poisoned", BREAKS).ok
    for _ in range(2):
        assert not server.predict("poisoned", json={"poison": 1}).ok
        wait_for(lambda: server.predict("poisoned", json={}), "a fresh worker")
    assert server.describe("poisoned")["replacements"] == {"failing": 2}


def test_a_client_that_sends_only_bad_input_cannot_take_a_sound_model_down(server):
    assert server.load("sound", BREAKS).ok
    assert server.predict("sound", json={"x": 1}).ok
    for _ in range(300):
        assert not server.predict("sound", json={"x": "one"}).ok
        assert ready(server, "sound") == 200
    assert server.predict("sound", json={"x": 1}).ok
    assert server.describe("sound")["replacements"] == {"failing": 1}


def test_an_exception_that_ends_a_handlers_thread_is_an_incident(server):
    assert server.load("threaded", LOADS_IN_A_THREAD).ok
    (incident,) = wait_for(lambda: server.incidents("threaded"), "the incident")
    assert "absent.bin" in incident["cause"]


def test_a_model_is_not_ready_while_its_replacement_hangs_in_its_load(fresh):
    lock = fresh.root / "lock"
    fresh.start(default_startup_timeout=0)
    assert fresh.load("m", HANGS_THE_SECOND_TIME, {"lock": str(lock)}).ok
    os.kill(fresh.predict("m").json()["pid"], signal.SIGKILL)
    wait_for(lambda: ready(fresh) == 503, "the server to stop saying that it is ready")
    assert (ready(fresh, "m"), fresh.describe("m")["state"]) == (503, "loading")
    lock.unlink()
    fresh.wait_healthy()
    assert fresh.predict("m").ok


def test_a_failed_version_cannot_become_the_default_and_stays_failed_until_a_load_works(fresh):
    fresh.start()
    assert fresh.load("m").ok
    source = f"import os\nassert os.path.exists({str(fresh.root / 'mended')!r})\ndef handle(b, c): return b and ['two']"
    assert fresh.register(fresh.add("m", source, version="2", file="m2.mar"), initial_workers=1, synchronous="false").ok
    wait_for(lambda: ready(fresh) == 500, "version 2 to fail")
    assert fresh.management.put("/models/m/2/set-default").status_code == 409
    assert fresh.management.put("/models/m/2", params={"min_worker": 1}).status_code == 202
    assert ready(fresh) == 500
    fresh.write("mended", "")
    wait_for(lambda: fresh.management.put("/models/m/2", params={"min_worker": 1, "synchronous": "true"}), "the repair")
    assert ready(fresh) == 200 and fresh.management.put("/models/m/2/set-default").ok


@pytest.mark.parametrize(
    "name, config", [("plain", {}), ("forked", {"preloadModel": True}), ("batched", {"batchSize": 4})]
)
def test_each_worker_answers_the_warm_up_requests_before_it_is_ready(server, name, config):
    config = {"warmup": ["a.json", "b.txt", "c.png"], "maxBatchDelay": 1, **config}
    assert server.load(name, REMEMBERS, config, SAMPLES, workers=2).ok
    assert [worker["requests"] for worker in server.describe(name)["workers"]] == [0, 0]
    assert [server.predict(name, json={}).json() for _ in range(2)] == [[{"x": 1}, "hello", 4, {}]] * 2


@pytest.mark.parametrize(
    "file, status, words",
    [
        ("refuse.txt", 500, "The handler answered the warm-up request refuse.txt with status 400. Not that."),
        ("raise.txt", 500, "The warm-up request raise.txt failed. KeyError: 'vocabulary' (handler.py line"),
        ("absent.json", 400, "lists absent.json under warmup, but it cannot be read: No such file or directory."),
        ("../m.mar", 400, "outside the model's folder"),
    ],
)
def test_a_warm_up_request_that_fails_fails_the_load(server, file, status, words):
    reply = server.load("cold", REMEMBERS, {"warmup": file}, SAMPLES)
    assert reply.status_code == status and words in reply.json()["cause"]


def test_a_warm_up_request_fails_the_load_if_its_stream_begins_with_an_error(server):
    source = """
        from ts.handler_utils.utils import send_intermediate_predict_response

        def handle(batch, context):
            if batch:
                send_intermediate_predict_response(["no"], context.request_ids, "", 500, context)
                return [""]
    """
    reply = server.load("cold", source, {"warmup": "b.txt"}, SAMPLES)
    assert reply.json()["cause"] == "The handler answered the warm-up request b.txt with status 500."


def test_a_handlers_own_warmup_key_is_left_to_it(server):
    assert server.load("own", REMEMBERS, {"warmup": 3}).ok
    assert server.predict("own", json={}).json() == [{}]
