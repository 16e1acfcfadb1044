"""The points behind the dashboard's charts."""

from types import SimpleNamespace

import pytest

from stoker.domain.status import StageSeconds
from stoker.telemetry.history import SPANS, STEP_SECONDS, History, Memory
from stoker.telemetry.tally import Tally


class Clocked:
    def __init__(self):
        self.tally, self.now = Tally(), 0
        self.history = History(self.tally)
        self.history.begin()

    def serve(self, model, calls, seconds=0.01, version="1.0"):
        self.tally.outcomes[model][version].latencies += [seconds] * calls

    def refuse(self, model, calls):
        self.tally.outcomes[model]["1.0"].problems["queue_full"] += calls

    def batch(self, model, size):
        tally = self.tally.models.get(model) or self.tally.add_model(model)
        tally.batches[0] += 1
        tally.batched_calls += size

    def step(self, used=100, gpus=(), missed=0, models=()):
        self.now += STEP_SECONDS + missed
        self.history.record(self.now, STEP_SECONDS + missed, models, Memory(used, 1000, gpus), missed)

    def field(self, name, model="", span="15m", since=0):
        return [point[name] for point in self.history.points(span, model, since)]


@pytest.fixture
def server():
    return Clocked()


def test_a_point_has_the_figures_of_its_own_interval(server):
    server.serve("a", 10, 0.11)
    server.step()
    server.step()
    server.serve("a", 2, 0.004)
    server.history.collect()
    server.serve("b", 6, 0.008)
    server.step()
    assert (server.field("rate"), server.field("rate", "b")) == ([5, 0, 4], [0, 0, 3])
    assert server.field("mean") == [0.11, None, 0.007]
    assert server.field("p99") == [0.11, None, 0.008]
    assert server.field("rate", since=2 * STEP_SECONDS) == [4]


def test_refusals_are_errors_and_do_not_lower_the_latency(server):
    server.serve("a", 30, 0.5)
    server.refuse("a", 170)
    server.step()
    (point,) = server.history.points("15m", "a", 0)
    assert (point["rate"], point["errors"], point["mean"], point["p99"]) == (100, 85, 0.5, 0.5)
    assert server.history.last_minute(("a", "1.0"))["problems"] == {"queue_full": 170}


def test_each_of_many_models_has_its_own_figures(server):
    for number in range(400):
        server.serve(f"m{number}", 2 + 2 * number)
    server.step()
    assert [server.field("rate", f"m{number}") for number in range(400)] == [[1 + number] for number in range(400)]


def test_each_version_has_its_own_figures(server):
    server.serve("a", 18, 0.01, "1.0")
    server.serve("a", 2, 0.3, "2.0")
    server.step()
    (versions,) = server.field("versions", "a")
    assert {version: (each["rate"], each["p99"]) for version, each in versions.items()} == {
        "1.0": (9, 0.01),
        "2.0": (1, 0.3),
    }
    assert (server.field("rate", "a"), server.field("versions")) == ([10], [{}])


def test_a_model_that_is_registered_again_does_not_count_backwards(server):
    server.batch("a", 8)
    server.batch("a", 8)
    server.step()
    del server.tally.models["a"]
    server.batch("a", 2)
    server.step()
    assert server.field("batch", "a") == [8, 2]


def test_time_by_stage_is_the_mean_of_the_requests_in_each_point(server):
    def status(name, stages):
        return SimpleNamespace(
            spec=SimpleNamespace(name=name, version="1.0"), stages=stages, pending=0, replacements={}
        )

    server.step(models=[status("a", StageSeconds(10, handler=5.0))])
    server.step(models=[status("a", StageSeconds(13, queue=3.0, handler=5.6)), status("b", StageSeconds(1, handler=1))])
    server.step(models=[status("a", StageSeconds(1, handler=0.1))])  # registered again
    server.step(models=[status("a", StageSeconds(1, handler=0.1))])
    assert [each and each["handler"] for each in server.field("stages", "a")] == [0.5, 0.2, 0.1, None]
    assert server.field("stages")[1] == {"queue": 0.75, "decode": 0, "handler": 0.4, "encode": 0, "transfer": 0}


def test_a_minute_keeps_its_peaks_of_memory_its_mean_rate_and_the_p99_of_all_its_requests(server):
    server.serve("a", 1, 9.0)
    for step in range(60):
        server.serve("a", 599 * (step == 3))
        server.step(used=900 if step == 7 else 100, gpus=[(0, 70 if step == 9 else 10, 80)])
    assert (server.field("used", span="12h"), server.field("rate", span="12h")) == ([900, 100], [10, 0])
    assert server.field("gpus", span="12h") == [((0, 70, 80),), ((0, 10, 80),)]
    assert server.field("p99", span="12h")[0] == pytest.approx(0.01, rel=0.02)


def test_the_last_minute_forgets_what_is_older(server):
    server.serve("a", 100, 5.0)
    for _ in range(40):
        server.serve("a", 4, 0.2)
        server.step()
    figures = server.history.last_minute(("a",))
    assert (figures["rate"], figures["p99"]) == (2, pytest.approx(0.2, rel=0.02))
    server.step(missed=300)
    assert server.history.last_minute(("a",))["requests"] == 0


def test_a_start_and_a_stall_are_gaps_where_they_are_longer_than_a_point(server):
    for missed in (0, 0.5, 20, 0, 100, 0):
        server.step(missed=missed)
    assert server.field("followsGap") == [True, False, True, False, True, False]
    assert server.field("followsGap", span="12h") == [True, True]
    assert server.field("at", span="12h") == [28.5, 130.5]


def test_old_points_are_forgotten(server):
    kept = SPANS["15m"][1]
    for _ in range(kept + 5):
        server.step()
    assert len(server.field("at")) == kept and server.field("at")[-1] == server.now


def test_the_latest_points_are_those_of_the_last_ten_seconds(server):
    assert server.history.latest("a") == []
    for calls in range(0, 16, 2):
        server.serve("a", calls)
        server.step()
    assert [point["rate"] for point in server.history.latest("a")] == [3, 4, 5, 6, 7]
    assert server.field("rate", "a", span="12h") == []
