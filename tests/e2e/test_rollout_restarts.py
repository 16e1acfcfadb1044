"""A chosen default and a rollout outlive the server, and say so if memory cannot hold both versions."""

import os
import signal

import pytest
from harness import OPEN, wait_for

from support.rollouts import QUICK, Load, add_version, outcome, reach, register_version, serving, start
from support.server import Stoker

API = ("--set", "enable_model_api=true", "--set", "model_store=store")
HEAVY = 'kept.append(b"x" * (250 << 20))'


@pytest.fixture
def server():
    with Stoker() as server:
        yield server
        assert "This is a bug" not in server.console


def kill(server):
    os.kill(server.front().pid, signal.SIGKILL)
    server.process.wait()
    server.pid_file.unlink(missing_ok=True)


def test_stoker_serve_keeps_a_rollout_its_outcome_and_the_previous_default(server):
    def restart(*targets):
        kill(server)
        server.serve(*targets, *API)

    add_version(server, "m", "1.0")
    server.serve("store/m.mar", *API)
    server.wait_healthy()
    register_version(server, "m", "2.0")
    start(server, "m/2.0", canary=25, **QUICK)

    restart("store/m.mar")
    assert reach(server, "m", "running")["percent"] == 25
    with Load(server, "m"):
        assert outcome(server, "m")["state"] == "promoted"
    assert server.management.delete("/models/m/1.0").ok

    for targets in ("store/m.mar", "store"):
        restart(targets)
        assert serving(server, "m") == "2.0"  # the first request too, which comes while the archives are read
        server.wait_healthy()
    wait_for(lambda: "Model m has the versions 1.0, 2.0. The default is 2.0." in server.console, "the start to say so")
    for version in ("1.0", "2.0"):
        assert server.management.put(f"/models/m/{version}/set-default").ok
    restart("store")
    server.wait_healthy()
    assert "Version 1.0 is the default again" in server.management.post("/models/m/rollback").text
    assert server.management.put("/models/m/2.0/set-default").ok

    (server.store / "m_2.0.mar").write_bytes(b"damaged")
    restart("store")
    assert server.predict("m", json={}).status_code == 503  # version 1.0 does not stand in

    restart("store/m.mar")
    assert serving(server, "m") == "1.0"
    wait_for(lambda: "Version 2.0 of m was the default, but this start names other" in server.console, "a warning")


def test_the_server_stays_ready_if_the_archive_of_a_restored_version_on_trial_is_gone(server):
    server.serve(f"store/{add_version(server, 'm', '1.0')}", *API)
    server.wait_healthy()
    register_version(server, "m", "2.0", workers=0)
    start(server, "m/2.0", canary=25)
    kill(server)
    (server.store / "m_2.0.mar").unlink()
    server.serve("store/m.mar", *API)
    assert outcome(server, "m")["state"] == "rolled_back"
    assert serving(server, "m") == "1.0"
    assert server.inference.get("/ready").ok


def test_torchserve_keeps_them_in_its_snapshots(server):
    def restart():
        kill(server)
        server.launch("--model-store", "store", *(flag for flag in OPEN if flag != "--ncs"))

    server.configure(load_models=",".join(add_version(server, "m", version) for version in ("1.0", "2.0")))
    server.launch("--ts-config", "config.properties", "--model-store", "store", *(f for f in OPEN if f != "--ncs"))
    server.wait_healthy()
    start(server, "m/2.0", canary=50, **QUICK)
    restart()
    with Load(server, "m") as load:
        assert outcome(server, "m")["state"] == "promoted"
    assert {status for _, status in load.replies} == {200}
    restart()
    assert serving(server, "m") == "2.0"
    server.wait_healthy()
    assert server.management.post("/models/m/rollback").ok
    assert serving(server, "m") == "1.0"


@pytest.mark.parametrize("on_demand", [False, True])
def test_a_rollout_says_so_if_memory_has_no_room_for_both_versions(server, on_demand):
    add_version(server, "m", "1.0", load=HEAVY)
    server.serve("store/m.mar", *API, "--set", "memory_limit=500Mi", "--set", f"load_on_demand={on_demand}")
    assert serving(server, "m") == "1.0"
    register_version(server, "m", "2.0", load=HEAVY, workers=0)
    with Load(server, "m", clients=2) as load:
        start(server, "m/2.0", canary=50)
        status = outcome(server, "m")
    assert status["state"] == "rolled_back"
    assert "Memory has no room for both versions." in status["message"]
    assert {status for _, status in load.replies} == {200}
    assert server.inference.get("/ready").ok
