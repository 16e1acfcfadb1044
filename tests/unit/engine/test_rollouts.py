"""Rollouts whose outcome depends on time or on chance. Both are played here, so each run takes the same course."""

import itertools
from collections import Counter

import pytest

from stoker.domain.errors import Failure
from stoker.domain.status import StageSeconds
from support.played_rollout import PlayedRollout, Work
from support.simulation import LIMIT, MB, WORKER_SIZE

QUICK = {"step_seconds": 0, "step_requests": 20}
SHADOW = {"shadow": True, "percent": 100, "step_seconds": 600}
REPEATABLE = {"idempotent": True}


@pytest.fixture
def played(tmp_path):
    with PlayedRollout.running(tmp_path) as played:
        yield played


def every(count, work):
    turns = itertools.count(1)
    return lambda calls: Work() if next(turns) % count else work


def test_an_equal_version_that_waits_longer_for_its_batches_to_fill_is_promoted(played):
    played.start({"batch_size": 4, "max_batch_delay": 100}, percent=10, **QUICK)
    assert played.outcome(clients=8).state == "promoted"


def test_a_slow_version_is_rolled_back_within_its_first_step(played):
    played.handlers["2"] = lambda calls: Work(0.06)
    played.start(percent=25, step_seconds=1)
    assert "It is slower" in played.outcome().message
    assert played.status.new.requests < 50


def test_a_version_is_not_promoted_while_it_hangs_on_a_request(played):
    played.start({"min_workers": 2, "max_workers": 2}, step_seconds=2, step_requests=20)
    played.handlers["2"] = lambda calls: Work(4) if calls[0][2][0][2] == b"hang" else Work()
    hung = played.send("2", b"hang")
    played.wait(3, clients=4)
    assert (played.status.progress, "has worked on a request" in played.status.message) == (1, True)
    assert (played.outcome().state, hung.result()) == ("promoted", ("2", 200))


@pytest.mark.parametrize(
    ("tuning", "handler"),
    [
        ({}, every(8, Work(ending="crash"))),
        ({"batch_size": 4}, lambda calls: Work(ending="raise" if len(calls) > 1 else "answer")),
    ],
    ids=["crashes", "fails every batch"],
)
def test_a_failure_counts_even_if_a_retry_hides_it_from_the_client(played, tuning, handler):
    played.handlers["2"] = handler
    played.start(REPEATABLE | tuning, step_seconds=3)
    status = played.outcome(clients=8)
    assert (status.state, {outcome for _, outcome in played.replies}) == ("rolled_back", {200})
    assert "The underlying error is incident" in played.engine.incidents.recent("m", "2")[0].cause


def test_a_bad_request_counts_once_however_many_are_run_again_for_it(played):
    played.handlers["2"] = lambda calls: Work(ending="crash" if any(call[2][0][2] for call in calls) else "answer")
    played.start(REPEATABLE | {"batch_size": 4}, percent=99.999, step_seconds=600)
    tasks = [played.send(body=body) for body in (b"", b"bad", b"", b"")]
    played.until(lambda: all(task.done() for task in tasks))
    assert played.replies == {("2", 200): 3, ("2", Failure.CRASHED): 1}
    assert (played.status.new.requests, played.status.new.errors) == (4, 1)


@pytest.mark.parametrize(("new_steps", "state"), [(64, "running"), (10**6, "rolled_back")])
def test_a_long_generation_is_silence_only_if_the_old_versions_are_far_shorter(played, new_steps, state):
    def generating(steps):
        done = Counter()

        def step(calls):
            done[calls[0][0]] += 1
            return Work(0.5, "step" if done[calls[0][0]] < steps else "answer")

        return step

    played.handlers = {"1": generating(1 if state == "rolled_back" else 64), "2": generating(new_steps)}
    played.start({"continuous_batching": True})
    played.wait(45, clients=4)
    assert played.status.state == state


def test_a_lost_sequence_that_is_started_again_stays_with_the_version_that_began_it_anew(played):
    def step(**headers):
        return played.do(played.send(ts_request_sequence_id="a", **headers))

    for version in "12":
        played.register(version, sequence_batching=True)
    assert step() == ("1", 200)
    played.machine.processes[0].kill(1)
    played.begin(percent=99.999)
    assert step() == ("2", Failure.SEQUENCE_LOST)  # although it was version 1 that lost it
    assert step(ts_request_sequence_start="true") == step() == ("2", 200)
    played.do(played.engine.rollouts.roll_back("m"))
    assert step() == ("2", 200)


@pytest.mark.parametrize("ending", ["full queue", "rollback"])
def test_a_call_that_moves_to_the_old_version_is_counted_once(played, ending):
    played.handlers["2"] = lambda calls: Work(1)
    played.start({}, {"job_queue_size": 1 if ending == "full queue" else 100}, percent=99.999)
    tasks = [played.send() for _ in range(8)]
    played.wait(0.1)
    if ending == "rollback":
        played.do(played.engine.rollouts.roll_back("m"))
    played.until(lambda: all(task.done() for task in tasks))
    assert played.replies["1", 200] >= 6
    counted = Counter(each.args[4:] for each in played.observer.call_ended.call_args_list)
    assert counted == {(version, ""): played.replies[version, 200] for version in "12"}


def test_a_client_that_leaves_the_new_versions_queue_is_counted(played):
    played.handlers["2"] = lambda calls: Work(1)
    played.start(percent=99.999)
    tasks = [played.send() for _ in range(2)]
    played.wait(0.1)
    tasks[1].cancel()
    played.do(played.engine.rollouts.roll_back("m"))
    played.do(tasks[0])
    assert [each.args[4:] for each in played.observer.call_ended.call_args_list] == [("2", "client_left"), ("2", "")]


@pytest.mark.parametrize("loss", ["crash", "unregister"])
def test_a_lost_sequence_ends_like_any_other_once_its_client_has_been_idle(played, loss):
    def step(id):
        return played.do(played.send(ts_request_sequence_id=id))[1]

    for version in "12":
        played.register(version, sequence_batching=True, sequence_max_idle=3000, max_num_sequence=3)
    assert step("ended") == 200
    played.wait(2)
    assert step("idle") == step("retrying") == 200
    played.wait(1.5)
    if loss == "crash":
        played.machine.processes[0].kill(1)
    else:
        played.do(played.engine.set_default("m", "2"))
        played.do(played.engine.unregister("m", "1"))
    played.wait(0.1)
    assert step("ended") == 200
    for _ in range(5):
        assert step("retrying") is Failure.SEQUENCE_LOST
        played.wait(1)
    assert step("idle") == 200
    played.wait(3)
    assert step("retrying") == 200


def test_a_sequence_is_not_idle_while_an_unregistered_version_finishes_its_call(played):
    played.handlers["1"] = lambda calls: Work(3)
    for version in "12":
        played.register(version, sequence_batching=True, sequence_max_idle=1000)
    running = played.send(ts_request_sequence_id="a")
    played.do(played.engine.set_default("m", "2"))
    leaving = played.loop.create_task(played.engine.unregister("m", "1"))
    played.wait(2)
    assert played.do(played.send(ts_request_sequence_id="a")) == ("2", Failure.SEQUENCE_LOST)
    played.do(leaving)
    assert running.result() == ("1", 200)


# Shadows


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("text/plain", "text/html", ["content-type differs in 20 answers, such as text/plain -> text/html"]),
        ("text/plain", "Text/Plain; charset=UTF-8", []),
    ],
)
def test_a_shadow_compares_the_media_type(played, old, new, found):
    played.handlers = {"1": lambda calls: Work(media_type=old), "2": lambda calls: Work(media_type=new)}
    played.start(REPEATABLE, **SHADOW)
    for _ in range(20):
        played.do(played.send())
    played.wait(0.1)
    assert played.status.comparison.differences == found


@pytest.mark.parametrize(
    "tuning", [{"job_queue_size": 4}, {"use_job_ticket": True}, {"client_timeout": 1500}, {"batch_size": 2}]
)
def test_a_request_that_names_a_shadowed_version_goes_before_the_copies(played, tuning):
    played.handlers["2"] = lambda calls: Work(1)
    played.start({}, REPEATABLE | tuning, **SHADOW)
    played.wait(0.4, clients=8)
    began = played.loop.now
    assert played.do(played.send("2")) == ("2", 200)
    assert played.loop.now - began < 2


def test_a_shadow_whose_copies_wait_behind_requests_that_name_it_is_not_silent(played):
    played.handlers["2"] = lambda calls: Work(0.5)
    played.start(REPEATABLE, **SHADOW)
    named = [played.send("2") for _ in range(80)]
    played.wait(1, clients=1)
    played.do(named[-1])
    assert played.status.state == "running", played.status.message


def test_copies_do_not_take_the_memory_that_a_lone_request_may_have(played, monkeypatch):
    monkeypatch.setattr("stoker.wire.frames.BULK_ABOVE", LIMIT)  # a played worker reads only plain frames
    played.handlers["2"] = lambda calls: Work(20)
    played.start({"max_request_size": LIMIT}, REPEATABLE | {"max_request_size": LIMIT}, **SHADOW)
    played.machine.taken_by_others = LIMIT - 2 * WORKER_SIZE - 100 * MB
    played.wait(2)
    assert [played.do(played.send(body=bytes(size * MB))) for size in (20, 40, 40)] == [("1", 200)] * 3
    assert played.status.comparison.skipped == 2


def test_copies_drive_no_scaling_and_stay_out_of_the_figures(played):
    played.handlers["2"] = lambda calls: Work(0.02)
    played.start({"min_workers": 4, "max_workers": 4}, REPEATABLE | {"autoscale": True, "max_workers": 4}, **SHADOW)
    played.wait(3, clients=4)
    new = played.engine.describe("m", "2")
    assert played.status.comparison.compared > 100 < played.status.comparison.skipped
    assert (len(new.workers), new.pending, new.stages) == (1, 0, StageSeconds())
    played.wait(1)
    assert played.observer.batch_served.call_count == played.replies.total()

    played.do(played.engine.rollouts.roll_back("m"))
    played.do(played.send("2"))
    assert played.engine.describe("m", "2").stages.requests == 1
