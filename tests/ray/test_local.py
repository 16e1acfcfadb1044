"""`stoker ray serve` with no address. The cases share one Ray, and the last stops it."""

import gzip
import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import requests
from harness import tool

from support.ray_clients import PROBE, URL, call, ping, predict, wait_for, write_archive
from support.ray_machines import Machine, OutsideWorld, connect

KEY = {"Authorization": "Bearer a-long-enough-key"}
WORDS = """
import os

def predict(text: str, times: int = 1) -> int:
    return len(text) * times

def v1_audio_transcriptions(file: bytes) -> str:
    return file.decode()

def v1_completions(prompt: str):
    for word in prompt.split():
        yield os._exit(1) if word == "exit" else word
"""


@pytest.fixture(scope="module")
def machine(folder):
    machine = Machine(folder, "10.99.0.1")
    try:
        connect(machine, [])
        machine.outside = OutsideWorld([machine])
        machine.env["STOKER_INFERENCE_TOKEN"] = "a-long-enough-key"
        write_archive(folder / "store/a.mar", "probe", config={"minWorkers": 2})
        write_archive(folder / "store/b.mar", "probe", "2.0", config={"batchSize": 4, "maxBatchDelay": 60_000})
        (folder / "store/plain").mkdir()
        (folder / "store/plain/handler.py").write_text(PROBE)
        scaling = "{max_ongoing_requests: 1, autoscaling_config: {min_replicas: 0, max_replicas: 1}}"
        (folder / "store/plain/model-config.yaml").write_text(f"jobQueueSize: 1\nray: {scaling}\n")
        words_config = {"ray": {"num_cpus": 0}, "maxRequestSize": 200_000}
        write_archive(folder / "store/c.mar", "words", source=WORDS, config=words_config)
        (folder / "hold-loads").touch()
        with open(folder / "console.txt", "wb") as console, machine.entered():
            command = [tool("stoker"), "ray", "serve", "store", "--set", "max_request_size=100000"]
            machine.server = machine.start(*command, stdout=console, stderr=subprocess.STDOUT)
            wait_for(lambda: ping(headers=KEY) not in (None, 404) or machine.server.poll() is not None, "the gateway")
            assert machine.server.poll() is None
            yield machine
        machine.outside.close()
    finally:
        machine.power_off()
        print((folder / "console.txt").read_text())


def test_ping_says_loading_until_the_models_have_loaded(machine):
    reply = call("GET", "/ping", headers=KEY)
    assert (reply.status_code, reply.json()) == (503, {"status": "Loading"})
    assert call("GET", "/live").status_code == 200
    assert call("GET", "/ready/probe").status_code == 503

    (machine.folder / "hold-loads").unlink()
    console = machine.folder / "console.txt"
    wait_for(lambda: "is served by" in console.read_text() or machine.server.poll() is not None, "the models")
    assert call("GET", "/ping", headers=KEY).json() == {"status": "Healthy"}
    assert call("GET", "/ready/probe/2.0").status_code == 200


def test_a_request_wakes_a_model_that_has_no_replica(machine):
    def state():
        return json.loads(machine.stoker("status", "plain", "--json"))["models"][0]["state"]

    assert state() == "idle"
    assert predict("plain", headers=KEY).status_code == 200
    assert state() == "ready"


def test_it_keeps_to_this_machine(machine):
    ports = set(machine.listening()) - {machine.outside.address}
    assert "127.0.0.1:8080" in ports
    assert [port for port in ports if not port.startswith(("127.0.0.1:", "[::1]:", "[::ffff:127.0.0.1]:"))] == []
    assert machine.outside.requests == []


def test_a_second_one_finds_the_port_taken(machine):
    assert "the address is already in use" in machine.stoker("ray", "serve", "store", status=1)


def test_a_handler_gets_the_request_and_its_own_share_of_the_machine(machine):
    reply = predict("probe", headers={**KEY, "X-Tenant": "blue", "describe": "True"})
    assert (reply.status_code, reply.headers["x-served-by"]) == (200, "probe")
    expected = {"version": "1.0", "tenant": "blue", "describe": None, "threads": "1", "home": str(machine.folder)}
    assert expected.items() <= reply.json().items()
    assert reply.json()["key"] is False


def test_a_reply_names_its_version_and_a_rollout_is_refused(machine):
    assert predict("probe", headers=KEY).headers["x-model-version"] == "1.0"
    for words in (["rollout", "probe/2.0", "--canary", "10"], ["rollback", "probe"]):
        assert "That is not offered for models that run on Ray" in machine.stoker(*words, status=1)


@pytest.mark.parametrize(
    ("path", "options", "fields"),
    [
        ("/predictions/plain", {"json": {"a": 1}}, ["a"]),
        ("/predictions/probe/1.0", {"files": {"data": b"x", "mask": b"y"}}, ["data", "mask"]),
        ("/models/probe/invoke?a=1", {"data": {"b": "2"}}, ["a", "b"]),
        ("/invocations?model_name=plain", {"json": {"a": 1}}, ["a"]),
        ("/v1/models/probe:predict", {"json": {"instances": []}}, ["instances"]),
    ],
)
def test_the_inference_routes(machine, path, options, fields):
    assert call("POST", path, headers=KEY, **options).json()["fields"] == fields


def test_a_compressed_body_is_inflated(machine):
    headers = {**KEY, "Content-Encoding": "gzip", "Content-Type": "application/json"}
    assert call("POST", "/predictions/probe", headers=headers, data=gzip.compress(b'{"z":1}')).json()["fields"] == ["z"]


def test_a_declared_charset_is_honoured(machine):
    def send(charset):
        headers = {**KEY, "Content-Type": f"application/json; charset={charset}"}
        return call("POST", "/predictions/probe", headers=headers, data='{"é":1}'.encode("latin-1"))

    assert send("iso-8859-1").json()["fields"] == ["é"]
    assert (send("utf-8").status_code, send("klingon").status_code) == (400, 415)


def test_the_routes_for_metadata(machine):
    assert call("GET", "/v1/models", headers=KEY).json()["models"] == ["plain", "probe", "words"]
    assert call("GET", "/execution-parameters").json()["MaxConcurrentTransforms"] == 2
    assert "/ping" in call("OPTIONS", "/").json()["paths"]


@pytest.mark.parametrize(
    ("method", "path", "options", "status", "kind"),
    [
        ("POST", "/predictions/probe", {"headers": {}}, 400, "InvalidKeyException"),
        ("GET", "/ping", {"headers": {}}, 400, "InvalidKeyException"),
        ("POST", "/predictions/absent", {}, 404, "ModelNotFoundException"),
        ("POST", "/predictions/probe/9", {}, 404, "ModelVersionNotFoundException"),
        ("POST", "/invocations", {}, 400, "BadRequestException"),
        ("POST", "/predictions/probe", {"data": b"x" * 100_001}, 413, "RequestTooLargeException"),
        ("POST", "/live", {}, 405, "MethodNotAllowedException"),
        ("GET", "/incidents", {}, 404, "ResourceNotFoundException"),
        ("GET", "/models/probe", {}, 404, "ResourceNotFoundException"),
    ],
)
def test_refusals_are_worded_as_on_one_machine(machine, method, path, options, status, kind):
    reply = call(method, path, **{"headers": KEY, **options})
    assert (reply.status_code, reply.json()["type"]) == (status, kind)


def test_a_typed_handler_has_its_validation_its_own_limit_and_its_schema(machine):
    def ask(path, body):
        return call("POST", path, json=body, headers=KEY)

    assert ask("/predictions/words", {"text": "a" * 150_000}).json() == 150_000
    assert ask("/predictions/words", {"text": "a" * 200_000}).status_code == 413
    assert ask("/predictions/words", {}).json()["fields"] == [{"name": "text", "message": "Field required"}]
    assert ask("/v1/models/words:predict", {"instances": [{"text": "ab"}]}).json() == {"predictions": [2]}
    document = call("GET", "/openapi.json", headers=KEY).json()
    content = document["paths"]["/predictions/words"]["post"]["requestBody"]["content"]
    assert content["application/json"]["example"] == {"text": "text"}
    assert call("GET", "/docs").headers["content-type"].startswith("text/html")


def test_openais_routes(machine):
    client = openai.OpenAI(base_url=f"{URL}/v1", api_key="a-long-enough-key", max_retries=0)
    assert [model.id for model in client.models.list()] == ["plain", "probe", "words"]
    assert client.audio.transcriptions.create(model="words", file=("a.wav", b"said")).text == "said"
    chunks = client.completions.create(model="words", prompt="a b c", stop="c", stream=True)
    assert [chunk.choices[0].text for chunk in chunks] == ["a", "b", ""]
    with pytest.raises(openai.APIError, match="The worker crashed"):
        list(client.completions.create(model="words", prompt="a exit", stream=True))
    with pytest.raises(openai.BadRequestError, match="serves none of OpenAI's routes"):
        client.embeddings.create(model="probe", input="a")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").embeddings.create(model="words", input="a")
    assert call("GET", "/v1/embeddings", headers=KEY).headers["allow"] == "OPTIONS, POST"


def test_requests_are_batched(machine):
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: predict("probe/2.0", headers=KEY).json(), range(4)))
    assert [(reply["version"], reply["batch"]) for reply in replies] == [("2.0", 4)] * 4


def test_a_full_queue_refuses_at_once(machine):
    held = predict("plain", {"stream": ["one "], "until": "make-room"}, headers=KEY, stream=True)
    sent = []

    def send_until_answered():
        sent.append(pool.submit(predict, "plain", headers=KEY))
        return any(each.done() for each in sent)

    with ThreadPoolExecutor(8) as pool:
        wait_for(send_until_answered, "a refusal")
        refused = next(each.result() for each in sent if each.done())
        (machine.folder / "make-room").touch()
    assert (refused.status_code, refused.json()["cause"]) == (503, "The model's queue is full.")
    assert held.content.startswith(b"one {")
    assert 200 in {each.result().status_code for each in sent}


def test_a_stream_arrives_while_the_handler_runs(machine):
    reply = predict("probe", {"stream": ["one ", "two "], "until": "go-on"}, headers=KEY, stream=True)
    pieces = reply.iter_content(None)
    assert next(pieces) == b"one "
    (machine.folder / "go-on").touch()
    assert json.loads(b"".join(pieces).removeprefix(b"two "))["version"] == "1.0"


def test_a_stream_whose_worker_dies_is_cut(machine):
    reply = predict("plain", {"stream": ["one "], "until": "die", "exit": True}, headers=KEY, stream=True)
    pieces = reply.iter_content(None)
    assert next(pieces) == b"one "
    (machine.folder / "die").touch()
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        list(pieces)
    assert predict("plain", headers=KEY).status_code == 200


def test_an_http_1_0_client_can_tell_that_a_stream_was_cut(machine):
    """Ray's proxy answers it in chunks, which nginx understands, and leaves out the last."""
    body = json.dumps({"stream": ["one "], "until": "die-again", "exit": True})
    head = f"Authorization: {KEY['Authorization']}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", 8080), timeout=60) as client, client.makefile("rb") as reply:
        client.sendall(f"POST /predictions/plain HTTP/1.0\r\n{head}\r\n\r\n{body}".encode())
        assert b"transfer-encoding: chunked\r\n" in [line.lower() for line in iter(reply.readline, b"\r\n")]
        (machine.folder / "die-again").touch()
        assert reply.read() == b"4\r\none \r\n"
    assert predict("plain", headers=KEY).status_code == 200


def test_only_the_operator_is_told_what_a_handler_raised(machine):
    reply = predict("probe", {"raise": "sesame-street-1969"}, headers=KEY)
    assert (reply.status_code, reply.json()["cause"]) == (503, "The handler raised an exception.")
    assert "sesame" not in reply.text and "detail" not in reply.json()
    incident = reply.json()["incident"]
    entry = machine.folder / f"logs/stoker/incidents/{incident}.json"
    wait_for(entry.exists, "the journal")
    assert "sesame-street-1969" not in entry.read_text()
    assert "ValueError: bad token sesame-street-1969" in machine.stoker("why", incident)


def test_sigterm_lets_requests_finish_and_leaves_nothing(machine):
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(predict, "probe", {"touch": "begun", "sleep": 3}, headers=KEY)
        wait_for((machine.folder / "begun").exists, "the request to begin")
        psutil.Process(machine.server.pid).children()[0].send_signal(signal.SIGTERM)
        assert slow.result().status_code == 200
    assert machine.server.wait(120) == 0
    wait_for(lambda: not any("ray" in each or "stoker" in each for each in machine.processes()), "all to end")
    assert not list(machine.folder.glob("stoker-*")) and not list(machine.folder.glob("ray/stoker-*"))
    assert "ValueError" in machine.stoker("why", "probe")
    assert machine.outside.requests == []
