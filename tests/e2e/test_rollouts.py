"""Canaries, shadows and rollbacks on a running server, under load.

A verdict is statistical, so the versions here differ by far more than chance can undo. Equal versions, and outcomes
that depend on time, are in tests/unit/engine/test_rollouts.py and tests/unit/policy/test_rollout.py.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wait_for

import stoker
from support.commands import run
from support.rollouts import QUICK, Load, outcome, reach, register_version, serving, start
from support.server import Stoker

STREAM = 'send_intermediate_predict_response(["a"], context.request_ids, "", 200, context)'


@pytest.fixture(scope="module")
def shared():
    with Stoker() as server:
        settings = ("enable_model_api=true", "model_store=store", "access_log=false", "exit_on_failure=true")
        server.serve(*(word for setting in settings for word in ("--set", setting)))
        yield server


@pytest.fixture
def server(shared):
    yield shared
    for name in shared.names():
        for each in sorted(shared.management.get(f"/models/{name}/all").json(), key=lambda m: m["defaultVersion"]):
            assert shared.management.delete(f"/models/{name}/{each['modelVersion']}").ok
    assert "This is a bug" not in shared.console
    assert "Traceback" not in shared.console


def versions(server, name, old=(), **new):
    register_version(server, name, "1.0", **dict(old))
    register_version(server, name, "2.0", **new)


def rollback_incident(server, status):
    assert status["state"] == "rolled_back"
    assert serving(server, status["modelName"]) == "1.0"
    incident = server.management.get(f"/incidents/{status['incident']}").json()
    assert (incident["kind"], incident["version"]) == ("rollback", "2.0")
    return incident


def test_a_good_version_is_promoted_in_steps_and_can_be_rolled_back_once(server):
    versions(server, "good", old={"workers": 2, "serve": 'if body: raise PredictionException("Too long.", 400)'})
    with Load(server, "good", bodies=({}, {"long": True}, {"mistake": True})) as load:
        done = run(server.root, "rollout", "good/2.0", "--canary", "10%", "--step-seconds", 0, "--step-requests", 20)
        assert done.returncode == 0, done.stdout + done.stderr
        assert serving(server, "good") == "2.0"
        back = run(server.root, "rollback", "good")
    assert "Version 2.0 is the default." in done.stdout
    steps = [f"Rollout of good: Version 2.0 gets {share} % " for share in (10, 25, 50)]
    wait_for(lambda: all(step in server.console for step in steps), "the log of each step")
    assert set(load.replies) == {(version, status) for version in ("1.0", "2.0") for status in (200, 400)}
    new = server.describe("good/2.0")
    assert (new["minWorkers"], new["rollout"]["state"], new["rollout"]["new"]["errors"]) == (2, "promoted", 0)

    assert (back.stdout, serving(server, "good")) == ("Version 1.0 is the default again, in place of 2.0.\n", "1.0")
    assert "no previous default version" in run(server.root, "rollback", "good").stderr


def test_a_failing_version_is_out_after_at_most_twenty_requests(server):
    versions(server, "failing", serve='raise KeyError("weights of " + body["who"])')
    with Load(server, "failing", clients=40, bodies=({"who": "Ada Lovelace"},)) as load:
        done = run(server.root, "rollout", "failing/2.0", "--canary", "90")
    assert set(load.replies) == {("1.0", 200), ("2.0", 503)}
    assert load.replies["2.0", 503] <= 20
    assert done.returncode == 1
    assert "failing 2.0 was rolled back (incident" in done.stdout
    incident = rollback_incident(server, outcome(server, "failing"))
    assert incident["evidence"]["exceptions"][0]["type"] == "KeyError"
    journalled = wait_for(lambda: server.read(f"logs/stoker/incidents/{incident['id']}.json"), "the journal")
    assert json.loads(journalled)["incident"]["evidence"]["facts"] == incident["evidence"]["facts"]
    assert "Lovelace" not in journalled


def test_a_crashing_version_loses_only_the_requests_that_it_began(server):
    versions(server, "crashing", serve="os._exit(1)")
    with Load(server, "crashing", clients=8) as load:
        start(server, "crashing/2.0", canary=10)
        status = outcome(server, "crashing")
    assert set(load.replies) == {("1.0", 200), ("2.0", 500)}
    assert load.replies["2.0", 500] <= status["new"]["errors"] + 1
    assert rollback_incident(server, status)["rule"] == "rollout_errors"
    assert server.inference.get("/ready").ok


@pytest.mark.parametrize(
    ("name", "serve", "rule", "finding"),
    [
        ("slow", "time.sleep(0.25)", "rollout_latency", "It is slower"),
        ("leaking", 'kept.append(b"x" * (2 << 20))', "rollout_memory", "Its memory keeps growing"),
    ],
)
def test_a_slow_or_leaking_version_is_rolled_back_and_loses_no_request(server, name, serve, rule, finding):
    versions(server, name, serve=serve)
    with Load(server, name) as load, stoker.Client(server.management.url) as client:
        status = client.rollout(f"{name}/2.0", canary=25, step_seconds=600)
    assert set(load.replies) == {("1.0", 200), ("2.0", 200)}
    assert (status.succeeded, finding in status.message) == (False, True)
    assert rollback_incident(server, outcome(server, name))["rule"] == rule


def test_a_version_whose_clients_give_up_on_it_is_rolled_back_before_its_own_timeout(server):
    gate = server.root / "late-gate"
    serve = f"while kept.append(0) or len(kept) > 30 and not os.path.exists({str(gate)!r}): time.sleep(0.01)"
    versions(server, "late", serve=serve)
    with Load(server, "late", clients=8, patience=1):
        start(server, "late/2.0", canary=50, step_seconds=600)
        try:
            status = outcome(server, "late")
        finally:
            gate.touch()
    assert rollback_incident(server, status)["rule"] == "rollout_errors"
    assert "Its clients gave up waiting" in status["message"]


@pytest.mark.parametrize("way", [{"canary": 50}, {"shadow": True}])
def test_a_version_whose_size_limit_would_refuse_the_requests_is_rolled_back(server, way):
    name = f"small_{next(iter(way))}"
    versions(server, name, maxRequestSize=100, idempotent=True)
    with Load(server, name, bodies=({"text": "x" * 200},)) as load:
        start(server, f"{name}/2.0", **way, **QUICK)
        status = outcome(server, name)
    assert (status["state"], "maxRequestSize" in status["message"]) == ("rolled_back", True)
    assert set(load.replies) == {("1.0", 200)}


def test_a_stream_that_is_cut_counts_as_a_failure(server):
    versions(server, "streams", old={"serve": STREAM}, serve=f"{STREAM}; raise ValueError")
    with Load(server, "streams") as load:
        start(server, "streams/2.0", canary=50)
        status = outcome(server, "streams")
    assert set(load.replies) == {("1.0", 200), (None, "cut")}
    assert (status["new"]["errors"], status["old"]["errors"]) == (status["new"]["requests"], 0)
    assert rollback_incident(server, status)["rule"] == "rollout_errors"


def test_a_version_that_cannot_load_is_rolled_back_and_can_be_tried_again(server):
    mended = server.root / "mended"
    versions(server, "unloadable", load=f"if not os.path.exists({str(mended)!r}): import a_missing_package", workers=0)
    start(server, "unloadable/2.0", canary=50)
    assert "a_missing_package" in rollback_incident(server, outcome(server, "unloadable"))["cause"]
    assert server.describe("unloadable/2.0")["state"] == "no_workers"
    assert server.inference.get("/ready").ok

    mended.touch()
    start(server, "unloadable/2.0", canary=50)
    assert reach(server, "unloadable", "running", "rolled_back")["state"] == "running"


def test_waiting_requests_go_back_to_the_old_version_when_a_rollout_is_cancelled(server):
    gate = server.root / "gate"
    versions(server, "stuck", serve=f"while not os.path.exists({str(gate)!r}): time.sleep(0.01)")
    start(server, "stuck/2.0", canary=99.9999999)
    reach(server, "stuck", "running")
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(serving, server, "stuck") for _ in range(6)]
        wait_for(lambda: server.describe("stuck/2.0")["jobQueueStatus"]["pendingRequests"] >= 4, "a queue")
        assert "is cancelled" in run(server.root, "rollback", "stuck").stdout
        wait_for(lambda: sum(reply.done() for reply in replies) == 5, "the old version to answer them")
        gate.touch()
    assert sorted(reply.result() for reply in replies) == ["1.0"] * 5 + ["2.0"]


def test_a_sequence_stays_with_its_version_through_a_rollout_and_beyond(server):
    def where(ids):
        return {id: serving(server, "chat", headers={"ts_request_sequence_id": f"s{id}"}) for id in ids}

    sequences = {"sequenceBatching": True, "maxNumSequence": 100, "sequenceMaxIdleMSec": 600_000}
    versions(server, "chat", old=sequences, **sequences)
    before = where(range(5))
    start(server, "chat/2.0", canary=50, step_seconds=600)
    reach(server, "chat", "running")
    homes = where(range(40))
    assert (before.items() <= homes.items(), set(homes.values())) == (True, {"1.0", "2.0"})
    assert where(homes) == homes
    assert run(server.root, "rollout", "chat/2.0", "--now").returncode == 0
    assert where([*homes, 40]) == {**homes, 40: "2.0"}
    assert server.management.post("/models/chat/rollback").ok
    assert where([*homes, 40, 41]) == {**homes, 40: "2.0", 41: "1.0"}

    register_version(server, "chat", "3.0", **sequences)
    start(server, "chat/3.0", canary=50, step_seconds=600)
    reach(server, "chat", "running")
    assert (where(homes), set(where(range(50, 80)).values())) == (homes, {"1.0", "3.0"})
    assert server.management.post("/models/chat/rollback").ok
    assert where(homes) == homes


def test_without_traffic_it_waits_and_an_operator_can_end_it(server):
    versions(server, "quiet", workers=0)
    assert "has had no rollout" in run(server.root, "rollout", "quiet").stderr
    assert run(server.root, "rollout", "quiet/2.0", "--canary", 50, "--step-seconds", 0, "--no-wait").returncode == 0
    wait_for(lambda: "answered 0 of the 50" in reach(server, "quiet", "running")["message"], "it to say why it waits")
    assert "quiet 2.0: Rollout at 50 %. Waiting for requests" in run(server.root, "status").stdout
    assert {serving(server, "quiet/1.0") for _ in range(20)} == {"1.0"}
    assert server.management.post("/models/quiet/2.0/rollout?canary=5").status_code == 409

    assert server.management.put("/models/quiet/1.0/set-default").ok
    assert (outcome(server, "quiet")["state"], server.describe("quiet/2.0")["minWorkers"]) == ("cancelled", 0)

    start(server, "quiet/2.0", canary=50, step_seconds=600)
    with Load(server, "quiet") as load:
        wait_for(lambda: load.replies["1.0", 200] and load.replies["2.0", 200], "both versions")
        assert server.management.delete("/models/quiet/2.0").ok
    assert set(load.replies) == {("1.0", 200), ("2.0", 200)}
    assert outcome(server, "quiet")["message"] == "Version 2.0 was unregistered."


def test_a_rollback_gives_workers_to_a_previous_version_that_has_none(server):
    versions(server, "scaled")
    assert server.management.put("/models/scaled/2.0/set-default").ok
    assert server.management.put("/models/scaled/1.0?min_worker=0&synchronous=true").ok
    with Load(server, "scaled") as load:
        assert server.management.post("/models/scaled/rollback").ok
        wait_for(lambda: load.replies["1.0", 200], "the previous version")
    assert {status for _, status in load.replies} == {200}


def test_what_makes_no_sense_is_refused(server):
    versions(server, "m", workers=0)
    for path, status, words in [
        ("2.0/rollout", 400, "either canary=PERCENT or shadow=true"),
        ("2.0/rollout?canary=5&shadow=true", 400, "either canary=PERCENT or shadow=true"),
        *((f"2.0/rollout?canary={text}", 400, "above 0 and below 100") for text in ("0", "100", "nan", "-5", "1,5")),
        ("2.0/rollout?canary=5&step_requests=0", 400, "at least 1"),
        ("2.0/rollout?percent=5", 400, "Unknown parameter"),
        ("2.0/rollout?shadow=true", 400, "needs an idempotent model"),
        ("1.0/rollout?canary=5", 409, "is the default of m already"),
        ("3.0/rollout?canary=5", 404, "does not exist"),
        ("rollback?version=2.0", 400, "takes no parameters"),
    ]:
        reply = server.management.post(f"/models/m/{path}")
        assert (reply.status_code, words in reply.text) == (status, True), path
    assert server.management.get("/rollouts").json() == {"rollouts": []}


@pytest.mark.parametrize(
    ("name", "serve", "status", "words"),
    [
        ("same", 'answer["scores"][0] += 1e-6', 0, "None of the "),
        ("other", 'answer["scores"][1] = 0.5', 1, "$.scores[*] differs in "),
        ("retyped", 'context.set_response_content_type(0, "text/html")', 1, "application/json -> text/html"),
        ("huge", 'kept.append(0); answer = "x" * 4_300_000 if len(kept) == 5 else answer', 1, "-> over 4 MB"),
        ("broken", "raise ValueError", 1, "was rolled back"),
    ],
)
def test_a_shadow_reports_how_answers_differ_and_no_client_gets_one(server, name, serve, status, words):
    versions(server, name, serve=serve, idempotent=True)
    with Load(server, name, clients=2) as load:
        done = run(server.root, "rollout", f"{name}/2.0", "--shadow", "--step-seconds", 0, "--step-requests", 20)
    assert (done.returncode, words in done.stdout) == (status, True), done.stdout + done.stderr
    assert (set(load.replies), serving(server, name)) == ({("1.0", 200)}, "1.0")


def test_a_shadow_that_hangs_delays_no_client(server):
    gate = server.root / "shadow-gate"
    versions(server, "hung", serve=f"while not os.path.exists({str(gate)!r}): time.sleep(0.01)", idempotent=True)
    start(server, "hung/2.0", shadow=True)
    reach(server, "hung", "running")
    assert {serving(server, "hung") for _ in range(50)} == {"1.0"}
    assert reach(server, "hung", "running")["comparison"]["skipped"] == 30
    gate.touch()
    wait_for(lambda: reach(server, "hung", "running")["comparison"]["compared"] == 20, "the copies")
