"""How sequences end: by a header, by a timeout, or with their worker."""

import json
import os
import signal

import pytest
from harness import together, wait_for

from stoker.engine.calls.lost_sequences import LostSequences
from support.rollouts import reach, start
from support.server import Stoker

LOST = "The worker that held this sequence is gone."
TOTALS = """
    import os

    totals = {}

    def handle(batch, context):
        replies = []
        for index, row in enumerate(batch or []):
            key = context.get_sequence_id(index)
            totals[key] = totals.get(key, 0) + 1
            if row["body"].get("last"):
                context.set_response_header(index, context.header_key_sequence_end, key)
            replies.append({"total": totals[key], "pid": os.getpid()})
        return replies
"""
STOPPABLE = """
    import json, os, time

    live, stopped = {}, set()

    def handle(batch, context):
        if batch is None:
            return None
        time.sleep(0.005)
        keys = [context.get_sequence_id(index) for index in range(len(batch))]
        for index, (key, row) in enumerate(zip(keys, batch)):
            if live.setdefault(context.request_ids[index], row.get("body"))["stop"]:
                stopped.add(key)
        context.stopping_criteria = [lambda _, key=key: key in stopped for key in keys]
        return [json.dumps([key, os.getpid()]) + "\\n" for key in keys]
"""


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.start()
        yield server
        assert "Traceback" not in server.console


def load(server, name, workers=1, source=TOTALS, **config):
    assert server.load(name, source, {"sequenceBatching": True, "maxBatchDelay": 1, **config}, workers=workers).ok

    def step(key, mark=None, stream=False, **body):
        headers = {"ts_request_sequence_id": key} | ({f"ts_request_sequence_{mark}": "true"} if mark else {})
        return server.predict(name, json=body, headers=headers, stream=stream)

    return step


def test_sequences_spread_over_the_workers_and_each_stays_with_its_own(server):
    step = load(server, "many", workers=2, maxNumSequence=6, batchSize=3)
    runs = together(*[lambda key=key: [step(key).json() for _ in range(20)] for key in "abcdef"])
    for run in runs:
        assert run == [{"total": total, "pid": run[0]["pid"]} for total in range(1, 21)]
    assert sorted(run[0]["pid"] for run in runs) == sorted(server.pids("many") * 3)


def test_sequences_that_begin_at_once_are_shared_out_though_one_batch_would_hold_them(server):
    step = load(server, "burst", workers=2, maxNumSequence=4, batchSize=4, maxBatchDelay=1000)
    pids = together(*[lambda key=key: step(key).json()["pid"] for key in "abcd"])
    assert sorted(pids) == sorted(server.pids("burst") * 2)


@pytest.mark.parametrize("name, ending", [("client", {"mark": "end"}), ("handler", {"last": True})])
def test_an_end_header_frees_the_slot(server, name, ending):
    step = load(server, name)
    assert step("a").ok
    assert step("b").json()["cause"] == "The model has no room for another sequence."
    assert step("a", **ending).json()["total"] == 2
    assert step("b").json()["total"] == 1


@pytest.mark.parametrize("key", ["sequenceMaxIdleMSec", "sequenceTimeoutMSec"])
def test_a_sequence_that_is_never_ended_expires(server, key):
    step = load(server, key, **{key: 300})
    assert step("a").ok
    assert wait_for(lambda: step("b"), "the slot").json()["total"] == 1


def test_a_client_is_told_when_its_sequence_was_lost_with_a_worker(server):
    step = load(server, "lost", workers=2, maxNumSequence=2)
    doomed, safe = step("a").json()["pid"], step("b").json()["pid"]
    os.kill(doomed, signal.SIGKILL)
    wait_for(lambda: server.incidents("lost"), "the incident")
    for mark in (None, None, "end", None):  # a retry must not start it afresh in silence
        assert step("a", mark).json()["cause"] == LOST
    assert step("b").json() == {"total": 2, "pid": safe}
    assert step("a", "start").json()["total"] == 1
    assert step("a").json()["total"] == 2


def test_a_lost_sequence_stays_lost_whichever_version_its_next_request_reaches(server):
    step = load(server, "two", maxNumSequence=9)
    config = {"sequenceBatching": True, "maxBatchDelay": 1, "maxNumSequence": 9}
    assert server.register(server.add("two", TOTALS, config, version="2.0", file="two2.mar"), initial_workers=1).ok
    os.kill(step("a").json()["pid"], signal.SIGKILL)
    wait_for(lambda: server.incidents("two"), "the incident")
    assert step("b").ok

    start(server, "two/2.0", canary=99.9999, step_seconds=600)
    reach(server, "two", "running")
    assert step("a").json()["cause"] == LOST
    assert [step("a", mark).json()["total"] for mark in ("start", None)] == [1, 2]

    assert server.management.put("/models/two/2.0/set-default").ok
    assert server.management.delete("/models/two/1.0").ok
    assert step("b").json()["cause"] == LOST
    assert [step("b", mark).json()["total"] for mark in ("start", None)] == [1, 2]

    assert server.management.delete("/models/two").ok
    step = load(server, "two")
    assert step("b").json()["cause"] == LOST


def test_an_id_that_an_earlier_server_gave_out_is_lost(server):
    step = load(server, "invented", source=TOTALS.replace('"pid": os.getpid()', '"id": key'), maxNumSequence=2)
    own = server.predict("invented", json={}).json()["id"]
    assert step(own).json()["total"] == 2
    earlier = LostSequences().new_id()
    assert step(earlier).json()["cause"] == LOST
    assert [step(earlier, mark).json()["total"] for mark in ("start", None)] == [1, 2]


def test_a_planned_replacement_lets_an_open_sequence_finish(server):
    step = load(server, "planned", maxNumSequence=2, maxRequestsPerWorker=5)
    replies = [step("a").json() for _ in range(12)]
    assert replies == [{"total": total, "pid": replies[0]["pid"]} for total in range(1, 13)]
    assert step("b").json()["pid"] != replies[0]["pid"]
    assert step("a", "end").json()["total"] == 13
    server.wait_ready("planned", 1)


def test_a_frozen_worker_costs_only_its_own_sequences(server):
    step = load(server, "frozen", maxNumSequence=2, responseTimeout=3)
    os.kill(step("a").json()["pid"], signal.SIGSTOP)
    assert step("a").json()["cause"] == "The request timed out."
    assert step("b").json()["total"] == 1
    assert "Traceback" not in server.console


def test_scaling_down_waits_for_open_sequences(server):
    step = load(server, "shrink", workers=2, maxNumSequence=3)
    pids = {key: step(key).json()["pid"] for key in "ab"}
    assert server.management.put("/models/shrink", params={"min_worker": 1}).ok
    assert [step("c").json()["pid"]] == server.pids("shrink")
    for key, pid in pids.items():
        assert step(key).json() == {"total": 2, "pid": pid}
        assert step(key, "end").json() == {"total": 3, "pid": pid}
    server.wait_ready("shrink", 1)


@pytest.mark.parametrize("name, workers_left", [("both", 2), ("both_shrinking", 1)])
def test_a_sequences_next_call_joins_its_running_stream_and_can_stop_it(server, name, workers_left):
    step = load(server, name, 2, STOPPABLE, continuousBatching=True, batchSize=2, maxNumSequence=2)
    streams = {key: step(key, stream=True, stop=False) for key in "ab"}
    assert server.management.put(f"/models/{name}", params={"min_worker": workers_left}).ok
    for key, stream in streams.items():
        answer = step(key, "end", stop=True).json()
        assert answer[0] == key
        assert {tuple(json.loads(line)) for line in stream.text.splitlines()} == {tuple(answer)}


def test_a_sequences_next_call_stops_its_stream_when_the_batch_is_full(server):
    step = load(server, "full", source=STOPPABLE, continuousBatching=True, batchSize=1, maxNumSequence=2)
    running = step("a", stream=True, stop=False).iter_lines()
    next(running)
    assert step("a", stop=True).ok
    assert {json.loads(line)[0] for line in running} <= {"a"}
