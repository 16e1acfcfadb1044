"""The pod that the chart renders, run for real."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from harness import wait_for
from kubelet import NAME, POD_IPV6, Pod
from manifests import chart_pod

from support.cgroups import cgroup_or_skip

KEYS = {"inference": "for-inference", "management": "for-management"}
HANDLER = """
import os, subprocess, time

def wait_while(path):
    while os.path.exists(path):
        time.sleep(0.05)

wait_while("/tmp/hold-load")

def handle(batch, context):
    if batch is None:
        return None
    match batch[0]["body"]["do"]:
        case "wait":
            open("/tmp/begun", "w").close()
            wait_while("/tmp/hold-request")
        case "orphan":
            subprocess.run(["sh", "-c", "while [ -e /tmp/hold-orphan ]; do sleep 0.05; done &"])
        case "crash":
            os.abort()
    return [{"environment": dict(os.environ)}]
"""


@contextmanager
def pod_of(handler=HANDLER, **values):
    spec = chart_pod(models={"volume": {"persistentVolumeClaim": {"claimName": "models"}}}, **values)
    with Pod(spec, {"keys": KEYS}) as pod:
        (pod.volume("models") / "m").mkdir()
        (pod.volume("models") / "m/handler.py").write_text(handler)
        yield pod


def predict(pod, do="nothing", key=KEYS["inference"]):
    return pod.request("POST", "/predictions/m", key=key, json={"do": do})


def hold(pod, what):
    path = pod.volume("scratch") / f"hold-{what}"
    path.touch()
    return path


def explained(pod):
    done = pod.exec("stoker", "why", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["incidents"]


class TestARunningPod:
    @pytest.fixture(scope="class")
    @classmethod
    def pod(cls):
        with pod_of(grpc={"enabled": True}) as pod:
            pod.start()
            pod.wait_probe("readiness")
            pod.ports_when_ready = pod.reachable_ports()
            yield pod

    def test_the_server_is_process_1_with_no_privilege_on_a_read_only_root(self, pod):
        status = dict(line.split(":\t") for line in pod.exec("cat", "/proc/1/status").stdout.splitlines())
        assert (status["Name"], status["Uid"].split(), int(status["CapBnd"], 16)) == ("stoker", ["10001"] * 4, 0)
        assert "Read-only file system" in pod.exec("touch", "/file").stderr
        assert predict(pod).status_code == 200
        assert "warning:" not in pod.log

    def test_keys_come_from_the_secret_and_go_nowhere_else(self, pod):
        assert [predict(pod, key=key).status_code for key in (None, KEYS["management"])] == [400, 400]
        listed = [pod.request("GET", "/models", 8081, "127.0.0.1", key).status_code for key in KEYS.values()]
        assert listed == [400, 200]
        written = []
        for path in filter(Path.is_file, pod.root.rglob("*")):
            with suppress(FileNotFoundError):  # the draft of a memory sample, since renamed
                written.append(path.read_text(errors="replace"))
        assert not any(key in text for key in KEYS.values() for text in [*written, predict(pod).text])

    def test_the_declared_ports_and_no_others_are_open_once_it_is_ready(self, pod):
        assert pod.ports_when_ready == {port["containerPort"] for port in pod.container["ports"]}
        assert 'stoker_model_ready{model="m"' in pod.request("GET", "/metrics", pod.port("metrics")).text

    def test_orphans_are_reaped(self, pod):
        held, before = hold(pod, "orphan"), set(pod.first_process.children())
        assert predict(pod, "orphan").status_code == 200
        (orphan,) = set(pod.first_process.children()) - before
        held.unlink()
        wait_for(lambda: not orphan.is_running(), "the orphan to be reaped")  # a zombie counts as running


def test_a_loading_pod_is_alive_but_not_ready():
    with pod_of(keys={"required": False}) as pod:
        held = hold(pod, "load")
        pod.start()
        pod.wait_probe("startup")
        assert (pod.probe("liveness"), pod.probe("readiness")) == (200, 503)
        held.unlink()
        pod.wait_probe("readiness")
        assert predict(pod, key=None).status_code == 200


def test_a_deleted_pod_serves_during_its_delay_and_then_finishes_what_it_has_begun():
    with pod_of(shutdown={"delaySeconds": 1}) as pod, ThreadPoolExecutor() as threads:
        held = hold(pod, "request")
        pod.start()
        pod.wait_probe("readiness")
        slow = threads.submit(predict, pod, "wait")
        wait_for((pod.volume("scratch") / "begun").exists, "the request to begin")
        began, deleting = time.monotonic(), threads.submit(pod.delete)
        pod.wait_probe("readiness", 503)
        assert time.monotonic() - began >= 1
        assert pod.probe("liveness") == 200
        held.unlink()
        assert (slow.result().status_code, deleting.result(), pod.termination_message()) == (200, 0, "")


def test_a_request_that_never_ends_does_not_outlast_the_grace_period():
    with pod_of(shutdown={"delaySeconds": 0, "drainSeconds": 1}) as pod, ThreadPoolExecutor() as threads:
        hold(pod, "request")
        pod.start()
        pod.wait_probe("readiness")
        stuck = threads.submit(predict, pod, "wait")
        wait_for((pod.volume("scratch") / "begun").exists, "the request to begin")
        assert pod.delete() == 0
        assert stuck.result().status_code >= 500


def test_the_next_container_explains_the_last_ones_incidents_and_its_death():
    claim = {"volume": {"persistentVolumeClaim": {"claimName": "journal"}}}
    with ExitStack() as stack:
        group = stack.enter_context(cgroup_or_skip(500))
        pod = stack.enter_context(pod_of(journal=claim))
        journal = pod.volume("journal") / NAME
        pod.start(group)
        pod.wait_probe("readiness")
        crash = predict(pod, "crash").json()["incident"]
        wait_for(lambda: (journal / f"incidents/{crash}.json").exists(), "the incident to be written")
        wait_for(lambda: list(journal.glob("memory/*.json")), "a memory sample")
        pod.kill()

        pod.start(group)
        pod.wait_probe("readiness")
        causes = {incident["id"]: incident["cause"] for incident in explained(pod)}
        assert "SIGABRT" in causes.pop(crash)
        (death,) = causes.values()
        assert "ended without shutting down" in death and "500 MB (the cgroup's limit)" in death


def test_a_model_that_cannot_load_is_the_termination_message():
    with pod_of("print('noise\\n' * 200)\nimport not_installed") as pod:
        pod.start()
        message = pod.termination_message()
        assert pod.process.returncode == 1
        assert message.startswith("Stopping, because exit_on_failure is set.")
        assert "not_installed" in message and "noise" not in message


def test_so_is_a_damaged_archive():
    with Pod(chart_pod(models={"volume": {"emptyDir": {}}}), {"keys": KEYS}) as pod:
        (pod.volume("models") / "m.mar").write_text("<html>Access denied</html>")
        pod.start()
        assert "m.mar" in pod.termination_message()


def test_so_is_a_misspelt_setting():
    with pod_of(settings={"job_queue": 5}) as pod:
        pod.start()
        assert pod.termination_message() == "stoker: 'job_queue' is not a setting. Did you mean job_queue_size?"


def test_a_pod_with_an_ipv6_address_is_probed_called_and_scraped():
    with pod_of(grpc={"enabled": True}) as pod:
        pod.start()
        pod.wait_probe("readiness")
        assert pod.request("GET", "/ready", host=POD_IPV6).ok
        assert pod.request("POST", "/predictions/m", host=POD_IPV6, key=KEYS["inference"], json={"do": "nothing"}).ok
        assert pod.request("GET", "/metrics", 8082, POD_IPV6).ok
        socket.create_connection((POD_IPV6.strip("[]"), 7070)).close()
