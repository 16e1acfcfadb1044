"""`stoker compare`, on handlers, archives and a running server."""

import json
import socket

import pytest

from stoker.domain.capture import CapturedCall
from stoker.store.captures import write_capture
from support.captures import a_capture
from support.commands import run, write
from support.server import Stoker

HANDLER = """
import os, random, time
from ts.handler_utils.utils import send_intermediate_predict_response as send

NEW = {}
DRAWN = random.random()

def answer(row, context):
    text = row.get("body")
    if text == "broken" or (text == "regressed" and NEW):
        raise ValueError("no good")
    if text == "retyped":
        context.set_response_content_type(0, "text/html" if NEW else "text/plain")
    if text == "stream":
        send(["first "], context.request_ids, "", 200, context)
    if text == "endless":
        while True:
            send(["more"], context.request_ids, "", 200, context)
            time.sleep(0.05)
    return {{
        "rounded": {{"score": 0.5 + 1e-6 * NEW}},
        "changed": {{"labels": ["cat", "dog" if NEW else "fox"]}},
        "timed": {{"label": "cat", "at": time.time_ns()}},
        "drawn": {{"label": "cat", "weight": str(DRAWN)}},
        "random": os.urandom(8).hex(),
    }}.get(text) or repr((sorted(row.items()), context.get_request_header(0, "X-Mode")))

def handle(batch, context):
    return batch and [answer(row, context) for row in batch]
"""
EMBEDDER = """
from stoker.openai import Embeddings

class Model:
    def predict(self, text: str) -> str:
        return text

    def v1_embeddings(self, texts: list[str]) -> Embeddings:
        return Embeddings([[len(text) / 3] for text in texts], [1] * len(texts))
"""
TEXTS = ("rounded", "changed", "timed", "drawn", "random", "broken", "regressed", "stream", "retyped")


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        write(server.root, old_py=HANDLER.format(False), new_py=HANDLER.format(True), endless_txt="endless")
        write(server.root / "inputs", **{f"{text}_txt": text for text in TEXTS})
        server.add("m", HANDLER.format(False), {"responseTimeout": 2})
        write(server.root, embedder_py=EMBEDDER, texts_json='{"model": "embedder", "input": ["a", "bc"]}')
        server.serve("store/m.mar", "embedder.py", "--set", "disable_token_authorization=false")
        server.url = f"{server.inference.url}/predictions/m"
        yield server


def compare(server, *words):
    return run(server.root, "compare", *words)


def test_each_input_gets_its_verdict(server):
    done = compare(server, "old.py", "new.py", "--input", "inputs", "--json")
    report = json.loads(done.stdout)
    rows = {row["input"].removeprefix("inputs/").removesuffix(".txt"): row for row in report["inputs"]}
    assert (done.returncode, report["verdict"]) == (1, "differs")
    assert {name: row["verdict"] for name, row in rows.items()} == {
        "rounded": "same",
        "stream": "same",
        "timed": "varies",
        "drawn": "varies",
        "changed": "differs",
        "regressed": "differs",
        "retyped": "differs",
        "random": "unknown",
        "broken": "unknown",
    }
    assert rows["changed"]["differences"] == [{"path": "$.labels[1]", "old": '"fox"', "new": '"dog"'}]
    assert rows["retyped"]["differences"] == [{"path": "content-type", "old": "text/plain", "new": "text/html"}]
    assert (rows["timed"]["varying"], rows["drawn"]["varying"]) == (["$.at"], ["$.weight"])
    assert rows["regressed"]["new"]["status"] == 503 and "no good" in rows["regressed"]["new"]["error"]
    assert all(report[side]["median_seconds"] > 0 and report[side]["memory_bytes"] > 2**20 for side in ("old", "new"))


def test_a_server_with_keys_agrees_with_its_own_archive(server):
    inputs = [f"--input=inputs/{name}.txt" for name in ("rounded", "changed", "stream", "timed", "retyped")]
    done = compare(server, server.url, "store/m.mar", *inputs, "--header", "X-Mode: fast")
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"(pid {server.process.pid}) and its" in done.stdout
    assert done.stdout.endswith("The answers are the same for 5 inputs, apart from what varies by itself.\n")


def test_the_inputs_that_differ_are_named_and_the_tolerance_can_be_set(server):
    done = compare(server, server.url, "new.py", "-i", "inputs/rounded.txt", "--rtol", "0", "--atol", "0")
    assert done.returncode == 1 and "$.score: 0.5 -> 0.500001" in done.stdout
    assert done.stdout.endswith("The answers differ for 1 of 1 input: inputs/rounded.txt.\n")


def test_a_media_type_that_is_no_longer_sent_is_a_difference(server):
    done = compare(server, server.url, "old.py", "-i", "inputs/rounded.txt", "--as", "torchserve")
    assert done.returncode == 1 and "content-type: application/json -> (missing)" in done.stdout


def test_a_model_is_asked_on_the_route_of_the_other_sides_url(server):
    done = compare(server, f"{server.inference.url}/v1/embeddings", "embedder.py", "--input", "texts.json")
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_captured_form_reaches_a_url_as_it_reached_the_handler(server):
    fields = [("text", "", "é".encode()), ("file", "application/json", b"[1]"), ("raw", "image/png", b"\xff")]
    headers = [(b"X-Mode", b"slow"), (b"Authorization", b"***"), (b"Content-Length", b"5")]
    write_capture(server.root / "form.zip", a_capture([CapturedCall("1", headers, fields)]))
    done = compare(server, server.url, "store/m.mar", "--input", "form.zip")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("file", "reason"), [("inputs/broken.txt", "Both sides fail, with status 503."), ("endless.txt", "no whole answer")]
)
def test_failing_alike_is_not_answering_alike(server, file, reason):
    done = compare(server, "store/m.mar", server.url, "--input", file, "--timeout", "3")
    assert done.returncode == 2 and reason in done.stdout and "same" not in done.stdout


def test_a_side_that_cannot_be_used_is_no_finding(server):
    write(server.root, bad_py="import absent_package", keys_json='{"inference": "not-the-key"}')
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        cases = {
            "Cannot connect": [f"http://127.0.0.1:{unused.getsockname()[1]}/predictions/m"],
            "does not lead to a model": [f"{server.url}isspelt"],
            "The one in keys.json was refused": [server.url, "--old-key-file", "keys.json"],
            "absent_package": ["bad.py"],
        }
        for words, (old, *flags) in cases.items():
            done = compare(server, old, "new.py", "--input", "inputs", *flags)
            assert (done.returncode, done.stdout) == (2, "")
            assert "The old side cannot be used." in done.stderr and words in done.stderr
    done = compare(server, "old.py", "new.py", "--json")
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (2, "error")
