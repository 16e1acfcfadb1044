"""The KServe runtime, run for real on a model folder that was laid out for TorchServe's."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from kubelet import POD_IP, POD_IPV6, Pod
from manifests import kserve_pod

# In v1 a row is an instance, and in v2 a tensor.
HANDLER = """
def handle(rows, context):
    return rows and [[2 * number for number in row["data"]] for row in rows]
"""
TUNING = {"defaultVersion": True, "minWorkers": 1, "maxWorkers": 5, "batchSize": 2, "maxBatchDelay": 10}
SNAPSHOT = {"name": "startup.cfg", "modelCount": 1, "models": {"twice": {"1.0": {**TUNING, "marName": "twice.mar"}}}}
PROPERTIES = f"""\
inference_address=http://0.0.0.0:8085
management_address=http://0.0.0.0:8085
metrics_address=http://0.0.0.0:8082
grpc_inference_port=7070
grpc_management_port=7071
enable_metrics_api=true
metrics_format=prometheus
number_of_netty_threads=4
job_queue_size=10
install_py_dep_per_model=true
model_store=/home/model-server/shared/model-store
model_snapshot={json.dumps(SNAPSHOT)}
"""
GRPC_CLIENT = """
import sys, numpy, tritonclient.grpc as triton
x = triton.InferInput("x", [2], "INT64")
x.set_data_from_numpy(numpy.array([1, 2]))
print(triton.InferenceServerClient(sys.argv[1]).infer("twice", [x]).as_numpy("x").tolist())
"""


@contextmanager
def predictor(label, more="enable_envvars_config=true", handler=HANDLER):
    with Pod(kserve_pod(label)) as pod:
        config, store = pod.volume("models") / "config", pod.volume("models") / "model-store"
        config.mkdir()
        store.mkdir()
        (config / "config.properties").write_text(PROPERTIES + more)
        (pod.root / "handler.py").write_text(handler)
        archiver = Path(sys.executable).with_name("torch-model-archiver")
        flags = [
            "--model-name",
            "twice",
            "--version",
            "1.0",
            "--handler",
            pod.root / "handler.py",
            "--export-path",
            store,
        ]
        subprocess.run([archiver, *flags], check=True)
        pod.start()
        yield pod


@pytest.mark.parametrize(
    ("label", "more"), [("kserve", "enable_envvars_config=true"), ("kservev2", "service_envelope=kserve")]
)
def test_v1_is_chosen_by_the_label_or_by_a_file_that_reads_no_variables(label, more):
    with predictor(label, more) as pod:
        pod.wait_probe("readiness")
        body = json.dumps({"instances": [{"data": [1, 2]}, {"data": [3]}]})
        for content_type in ("application/json", "application/x-www-form-urlencoded"):  # the second is `curl -d`
            reply = pod.request("POST", "/v1/models/twice:predict", data=body, headers={"Content-Type": content_type})
            assert reply.json() == {"predictions": [[2, 4], [6]]}
        assert pod.request("GET", "/v1/models").json()["models"] == ["twice"]
        assert pod.request("GET", "/v1/models/twice").json().items() >= {"name": "twice", "ready": True}.items()
        assert pod.delete() == 0


class TestV2:
    @pytest.fixture(scope="class")
    @classmethod
    def pod(cls):
        with predictor("kservev2") as pod:
            pod.wait_probe("readiness")
            yield pod

    def test_rest_is_on_8080(self, pod):
        tensor = {"name": "x", "shape": [2], "datatype": "INT64", "data": [1, 2]}
        reply = pod.request("POST", "/v2/models/twice/infer", json={"id": "7", "inputs": [tensor]}).json()
        assert (reply["id"], reply["model_name"], reply["outputs"]) == ("7", "twice", [tensor | {"data": [2, 4]}])
        assert pod.request("GET", "/v2/models/twice/ready").status_code == 200

    @pytest.mark.parametrize("place", [f"{POD_IP}:8081", f"{POD_IP}:7070", f"{POD_IPV6}:8081"])
    def test_grpc_is_on_the_ports_of_both_of_kserves_samples(self, pod, place):
        assert subprocess.check_output([sys.executable, "-c", GRPC_CLIENT, place], env={}, text=True) == "[2, 4]\n"

    def test_the_probe_and_the_metrics_answer_on_ipv6(self, pod):
        assert pod.request("GET", "/ready", 8080, POD_IPV6).ok and pod.request("GET", "/metrics", 8082, POD_IPV6).ok

    def test_metrics_are_on_8082(self, pod):
        assert 'stoker_model_ready{model="twice"' in pod.request("GET", "/metrics", 8082).text

    def test_the_snapshot_tunes_the_model_and_management_stays_in_the_pod(self, pod):
        (model,) = pod.request("GET", "/models/twice", 8085, "127.0.0.1").json()
        assert (model["minWorkers"], model["maxWorkers"], model["batchSize"], model["maxBatchDelay"]) == (1, 5, 2, 10)
        assert pod.reachable_ports() == {7070, 8080, 8081, 8082}


def test_a_model_that_cannot_load_is_the_termination_message():
    with predictor("kserve", handler="import not_installed") as pod:
        assert "not_installed" in pod.termination_message()
        assert list(pod.volume("stoker-journal").glob("journal/incidents/*.json"))
