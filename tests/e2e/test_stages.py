"""Time by stage, in a model's description and in the metrics."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wait_for
from prometheus_client.parser import text_string_to_metric_families

SLOW = """
import time

class SlowToWrite(dict):
    def items(self):
        time.sleep(0.1)
        return super().items()

def handle(batch, context):
    time.sleep(0.3 if batch else 0)
    return batch and [SlowToWrite(a=1) for _ in batch]
"""


def stages(server, model):
    return server.describe(model)["stages"]


def test_each_stage_gets_its_own_time_and_a_batch_counts_for_each_of_its_requests(server):
    server.load("m", SLOW, {"batchSize": 2, "maxBatchDelay": 60_000})
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda _: server.predict("m", json=list(range(100_000))), range(2)))
    found = stages(server, "m")
    assert found.pop("requests") == 2
    assert found["handlerSeconds"] >= 2 * 0.3 and found["encodeSeconds"] >= 2 * 0.2
    assert found["decodeSeconds"] > 0.002 and found["queueSeconds"] > 0
    assert sum(found.values()) <= sum(reply.elapsed.total_seconds() for reply in replies)
    families = text_string_to_metric_families(server.metrics.get("/metrics").text)
    samples = [each for family in families for each in family.samples if each.name == "stoker_stage_seconds_total"]
    assert {f"{each.labels['stage']}Seconds": each.value for each in samples} == pytest.approx(found, abs=1e-6)


def test_the_totals_leave_out_warm_up_and_outlive_a_worker(server):
    server.load("m", SLOW, {"warmup": ["a.txt"]}, files={"a.txt": "a"})
    assert set(stages(server, "m").values()) == {0}
    server.predict("m", json={})
    before, [pid] = stages(server, "m"), server.pids("m")
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: server.pids("m") not in ([], [pid]), "a replacement")
    assert stages(server, "m") == before
    server.predict("m", json={})
    assert stages(server, "m")["handlerSeconds"] >= before["handlerSeconds"] + 0.3
