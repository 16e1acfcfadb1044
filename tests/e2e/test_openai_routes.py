"""The unmodified `openai` client, against handlers of the user's own. tests/hub has the real models."""

import base64
import gzip
import json
import re
import socket
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import requests
from harness import wait_for

from support.server import Stoker

KEY = "the-inference-key-of-this-test"
TWO_LIMITS = {"max_tokens": 1, "max_completion_tokens": 2}
BEARER = {"Authorization": f"Bearer {KEY}"}

EVERY_ROUTE = """
import os, pathlib, time
from collections.abc import Iterator
from typing import Annotated
from pydantic import Field
import stoker
from stoker.openai import Embeddings, Usage

class Model:
    def predict(self, text: str) -> str:
        return text.upper()

    def v1_embeddings(self, texts: list[str], dimensions: Annotated[int, Field(ge=1, le=3)] = 3) -> Embeddings:
        if secret := next((text for text in texts if text.startswith("secret")), None):
            raise stoker.Reject(f"Not {secret}.", 422)
        if "lost" in texts:
            return Embeddings([], [])
        vectors = [[len(text), len(texts), float("nan") if text == "nan" else 0.5][:dimensions] for text in texts]
        return Embeddings(vectors, [len(text.split()) for text in texts])

    def v1_rerank(self, query: str, documents: list[str]) -> list[float]:
        return [document.count(query) for document in documents]

    def v1_audio_transcriptions(self, file: bytes, request: stoker.Request, temperature: float = 0) -> str:
        return f"{len(file)} bytes at {temperature} for {request.headers.get('x-tenant')}"

    def v1_chat_completions(self, messages: list[dict[str, str]], max_tokens: int = 100) -> Iterator[str | Usage]:
        return self.v1_completions(" ".join(f"{each['role']}: {each['content']}" for each in messages), max_tokens)

    def v1_completions(self, prompt: str, max_tokens: int = 100) -> Iterator[str | Usage]:
        words = prompt.split(" ")
        for count, word in enumerate(words[:max_tokens], 1):
            if word == "reject":
                raise stoker.Reject("No more.", 409)
            if word == "raise":
                raise RuntimeError("private detail")
            if word == "exit":
                os._exit(1)
            if word.startswith("/"):
                yield from self._for_ever(pathlib.Path(word))
            yield Usage(len(words), count, count == max_tokens)
            yield word + " "

    def _for_ever(self, folder):
        (folder / "began").touch()
        try:
            while True:
                yield "."
                time.sleep(0.01)
        finally:
            (folder / "closed").touch()
"""

ASYNC = """
import asyncio, pathlib

async def v1_embeddings(texts):
    await asyncio.sleep(0)
    return [[1.0] for _ in texts]

async def v1_completions(prompt):
    try:
        yield "a"
        while prompt.startswith("/"):
            pathlib.Path(prompt, "began").touch()
            await asyncio.sleep(0.01)
            yield "."
    finally:
        if prompt.startswith("/"):
            pathlib.Path(prompt, "closed").touch()
"""

HELD_TORCHSERVE = """
import os, time
def handle(batch, context):
    while batch is None and os.path.exists({gate!r}):
        time.sleep(0.01)
    return batch and ["a prediction"] * len(batch)
"""


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.env["STOKER_INFERENCE_TOKEN"] = KEY
        server.env["STOKER_MANAGEMENT_TOKEN"] = KEY + "-too"
        documented = re.findall(
            r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/openai.md").read_text(), re.S
        )
        archives = [
            server.add("m", EVERY_ROUTE, {"maxRequestSize": 300_000}, hubId="org/m-large"),
            server.add("batched", EVERY_ROUTE, {"batchSize": 4, "maxBatchDelay": 60_000}),
            server.add("async", ASYNC),
            server.add("concurrent", ASYNC, {"asyncCommunication": True}),
            server.add("parrot", documented[-1]),
            server.add("plain"),
        ]
        pairs = (
            "disable_token_authorization=false",
            "enable_model_api=true",
            "max_request_size=100000",
            f"model_store={server.store}",
        )
        settings = [word for pair in pairs for word in ("--set", pair)]
        server.serve(*settings, *(server.store / name for name in archives))
        wait_for(lambda: requests.get(f"{server.inference.url}/ping", headers=BEARER).ok, "the models")
        yield server
        assert "bug in Stoker" not in server.console


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.inference.url}/v1", api_key=KEY, max_retries=0, timeout=60) as client:
        yield client


def post(server, path, headers=(), **options):
    return requests.post(server.inference.url + path, headers={**BEARER, **dict(headers)}, timeout=60, **options)


def said(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("model", ["m", "org/m-large"])
@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings(client, model, options):
    reply = client.embeddings.create(model=model, input=["a b", "é"], user="u", **options)
    assert [(each.index, each.embedding) for each in reply.data] == [(0, [3, 2, 0.5]), (1, [1, 2, 0.5])]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == (model, 3, 3)


def test_base64_holds_little_endian_floats(client):
    reply = client.embeddings.create(model="m", input="abc", encoding_format="base64", dimensions=2)
    assert base64.b64decode(reply.data[0].embedding) == struct.pack("<2f", 3, 1)


def test_a_batch_shares_one_call_among_requests_with_the_same_options(server, client):
    with ThreadPoolExecutor(4) as pool:
        embed = client.embeddings.create
        replies = [
            pool.submit(embed, model="batched", input=["a", "bb"]),
            pool.submit(embed, model="batched", input="ccc"),
            pool.submit(embed, model="batched", input="dddd", dimensions=2),
        ]
        assert post(server, "/predictions/batched", json="x").json() == "X"
    vectors = [[each.embedding for each in reply.result().data] for reply in replies]
    assert vectors == [[[1, 3, 0.5], [2, 3, 0.5]], [[3, 3, 0.5]], [[4, 1]]]


def test_a_bad_request_in_a_batch_fails_alone(server):
    bodies = [{"input": "fine"}, {"input": "secret 7"}, {"input": 5}, {"input": "nan"}]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda body: post(server, "/v1/embeddings", json={"model": "batched", **body}), bodies))
    assert [reply.status_code for reply in replies] == [200, 422, 400, 503]
    assert ["secret" in reply.text for reply in replies] == [False, True, False, False]


def test_rerank(server):
    body = {"model": "m", "query": "a", "documents": ["b", {"text": "aa"}, "a"]}
    results = post(server, "/v1/rerank", json=body).json()["results"]
    assert [(each["index"], each["relevance_score"]) for each in results] == [(1, 2), (2, 1), (0, 0)]
    best = post(server, "/v1/rerank", json={**body, "top_n": 1, "return_documents": True}).json()["results"]
    assert best == [{"index": 1, "relevance_score": 2, "document": {"text": "aa"}}]


def test_transcriptions(client):
    transcribe, file = client.audio.transcriptions.create, ("a.wav", b"\xff" * 10)
    reply = transcribe(model="m", file=file, temperature=0.5, extra_headers={"X-Tenant": "blue"})
    assert reply.text == "10 bytes at 0.5 for blue"
    assert transcribe(model="org/m-large", file=file, response_format="text") == "10 bytes at 0 for None\n"
    for option in ({"response_format": "srt"}, {"language": "en"}, {"stream": True}, {"temperature": "nan"}):
        with pytest.raises(openai.BadRequestError) as refused:
            transcribe(model="m", file=file, **option)
        assert [refused.value.param] == list(option)


def test_chat(client):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "x"}, {"role": "user", "content": parts}]
    reply = client.chat.completions.create(model="m", messages=messages, n=1, frequency_penalty=0, seed=None)
    choice = reply.choices[0]
    assert (choice.message.content, choice.finish_reason) == ("system: x user: a\nb ", "stop")
    assert (reply.object, reply.usage.total_tokens) == ("chat.completion", 8)

    again = client.chat.completions.create(model="m", messages=[choice.message.model_dump()], max_completion_tokens=2)
    assert (again.choices[0].message.content, again.choices[0].finish_reason) == ("assistant: system: ", "length")


def test_a_streamed_chat(client):
    options = {"stop": ["b c"], "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(model="m", messages=said("a b b c d"), **options) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta" and event.delta]
        whole = stream.get_final_completion()
    assert pieces == ["user: ", "a ", "b "]
    assert (whole.choices[0].message.role, whole.choices[0].finish_reason) == ("assistant", "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (6, 5)


def test_the_events_of_a_stream(server):
    reply = post(server, "/v1/completions", json={"model": "m", "prompt": "a\n\nb", "stream": True})
    assert reply.headers["content-type"].startswith("text/event-stream")
    *chunks, done, after = reply.text.split("\n\n")
    choices = [json.loads(chunk.removeprefix("data: "))["choices"][0] for chunk in chunks]
    assert [(each["text"], each["finish_reason"]) for each in choices] == [("a\n\nb ", None), ("", "stop")]
    assert (done, after) == ("data: [DONE]", "")


def test_each_prompt_of_a_list_gets_a_choice(client):
    reply = client.completions.create(model="m", prompt=["a b c", "d"], max_tokens=2, stop="d x")
    choices = [(each.index, each.text, each.finish_reason) for each in reply.choices]
    assert choices == [(0, "a b ", "length"), (1, "d ", "stop")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 3)


def test_the_handler_in_the_manual(client):
    reply = client.chat.completions.create(model="parrot", messages=said("a b c"), max_tokens=2)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("a b ", "length")


@pytest.mark.parametrize("model", ["async", "concurrent"])
def test_async_functions_that_count_no_tokens(client, model):
    embedded, completed = (
        client.embeddings.create(model=model, input="a"),
        client.completions.create(model=model, prompt=""),
    )
    assert (embedded.data[0].embedding, embedded.usage) == ([1.0], None)
    assert (completed.choices[0].text, completed.usage) == ("a", None)


@pytest.mark.parametrize("model", ["m", "async", "concurrent"])
@pytest.mark.parametrize("stream", [False, True])
def test_the_generator_is_closed_when_the_client_leaves(server, client, tmp_path, model, stream):
    body = json.dumps({"model": model, "prompt": str(tmp_path), "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.create_connection(("127.0.0.1", int(server.inference.url.rpartition(":")[2]))) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for((tmp_path / "began").exists, "the generation")
    wait_for((tmp_path / "closed").exists, "the generator's end")
    assert client.completions.create(model=model, prompt="a").choices[0].text.strip() == "a"


@pytest.mark.parametrize(
    ("word", "status", "text"), [("reject", 409, "No more."), ("raise", 503, "incident"), ("exit", 500, "crashed")]
)
def test_a_failure_before_the_first_piece_has_a_status_and_a_later_one_is_an_event(client, word, status, text):
    with pytest.raises(openai.APIStatusError, match=text) as early:
        client.completions.create(model="m", prompt=word, stream=True)
    assert early.value.status_code == status
    stream = client.completions.create(model="m", prompt=f"a {word}", stream=True)
    assert next(stream).choices[0].text == "a "
    with pytest.raises(openai.APIError, match=text) as late:
        next(stream)
    assert "private" not in f"{early.value} {late.value}"


def test_too_few_vectors_are_the_handlers_fault(client):
    with pytest.raises(openai.InternalServerError) as failed:
        client.embeddings.create(model="m", input="lost")
    assert (failed.value.type, bool(failed.value.body["incident"])) == ("server_error", True)


@pytest.mark.parametrize(
    ("path", "fields", "param", "text"),
    [
        ("embeddings", {}, "input", "input is required"),
        ("embeddings", {"input": []}, "input", "from 1 to 2048"),
        ("embeddings", {"input": ["a"] * 2049}, "input", "not 2049"),
        ("embeddings", {"input": [[1, 2]]}, "input", "not token ids"),
        ("embeddings", {"input": ["a", None]}, "input", "input[1] must be a string"),
        ("embeddings", {"input": "a", "dimensions": 4}, "dimensions", "less than or equal to 3"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format", "float or base64"),
        ("embeddings", {"input": "\ud800"}, None, "not valid JSON"),
        ("rerank", {"query": "a", "documents": [{"title": "a", "text": "b"}]}, "documents", '"text" alone'),
        ("rerank", {"query": "a", "documents": ["a"], "top_n": 0}, "top_n", "1 or more"),
        ("rerank", {"query": "a", "documents": ["a"], "rank_fields": ["a"]}, "rank_fields", "does not support"),
        ("completions", {"prompt": "a", "temperature": 1}, "temperature", "Its own options are max_tokens."),
        ("completions", {"prompt": "a", "n": 2}, "n", "this value of n"),
        ("completions", {"prompt": "a", "logprobs": 0}, "logprobs", "does not support"),
        ("completions", {"prompt": "a", "stream": "yes"}, "stream", "true or false"),
        ("completions", {"prompt": "a", "stop": [""]}, "stop", "1 to 1000 characters"),
        ("completions", {"prompt": "a", "stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
        ("chat/completions", {"messages": []}, "messages", "must not be empty"),
        ("chat/completions", {"messages": said("a"), "tools": [{}]}, "tools", "does not support"),
        ("chat/completions", {"messages": said([{"type": "image_url"}])}, "messages[0].content", "the type text"),
        ("chat/completions", {"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role", "must be one of"),
        ("chat/completions", {"messages": [{**said("a")[0], "name": "b"}]}, "messages[0].name", "not supported"),
        ("chat/completions", {"messages": said("a"), **TWO_LIMITS}, "max_completion_tokens", "differ"),
        ("audio/transcriptions", {}, None, "multipart form"),
        ("rerank", {"model": "async"}, "model", "It serves /v1/completions and /v1/embeddings."),
        ("embeddings", {"model": "plain", "input": "a"}, "model", "serves none of OpenAI's routes"),
        ("embeddings", {"model": None}, None, "a string as its model"),
    ],
)  # fmt: skip
def test_what_is_wrong_or_unsupported_is_refused(server, path, fields, param, text):
    reply = post(server, f"/v1/{path}", json={"model": "m", **fields})
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert text in error["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"model": "m", "input": "\xff"}', b'{"model": "m", "input": "a", "input": "b"}', b'{"a":' * 9999],
    ids=["empty", "a list", "not UTF-8", "a field twice", "too deep"],
)
def test_a_body_that_is_not_one_json_object_is_refused(server, body):
    reply = post(server, "/v1/embeddings", data=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_an_option_in_the_query_is_refused(server):
    body = {"model": "m", "input": "a"}
    reply = post(server, "/v1/embeddings?encoding_format=base64", json=body)
    assert reply.status_code == 400 and "not in the query" in reply.json()["error"]["message"]
    assert post(server, "/v1/embeddings?api-version=1", json=body).status_code == 200


BODY = '{"model": "m", "input": "é"}'


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"Content-Type": "application/x-www-form-urlencoded"}, BODY.encode()),
        ({"Content-Type": "application/json"}, BODY.encode("utf-8-sig")),
        ({"Content-Type": "application/json; charset=iso-8859-1"}, BODY.encode("latin-1")),
        ({"Content-Encoding": "gzip"}, gzip.compress(BODY.encode())),
    ],
    ids=["curl", "byte order mark", "charset", "gzip"],
)
def test_bodies_as_people_send_them(server, headers, body):
    assert post(server, "/v1/embeddings", headers, data=body).json()["data"][0]["embedding"] == [1, 1, 0.5]


def test_each_model_keeps_its_own_request_limit(server):
    def status(model, size):
        return post(server, "/v1/embeddings", json={"model": model, "input": "a" * size}).status_code

    assert [status("m", 200_000), status("async", 200_000), status("m", 300_000)] == [200, 413, 413]


def test_the_api_key_is_the_inference_key(client):
    stranger = client.with_options(api_key=KEY + "-too")
    for ask in (stranger.models.list, lambda: stranger.embeddings.create(model="m", input="a")):
        with pytest.raises(openai.AuthenticationError) as refused:
            ask()
        assert refused.value.code == "invalid_api_key"


@pytest.mark.parametrize("model", ["absent", "org/absent", "other/m"])
def test_an_unknown_model(client, model):
    for ask in (lambda: client.models.retrieve(model), lambda: client.embeddings.create(model=model, input="a")):
        with pytest.raises(openai.NotFoundError, match=f"Model not found: {model}") as refused:
            ask()
        assert refused.value.code == "model_not_found"


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank"])
def test_the_example_in_the_openapi_document_is_served(server, path):
    operation = requests.get(f"{server.inference.url}/openapi.json").json()["paths"][path]["post"]
    example = operation["requestBody"]["content"]["application/json"]["example"]
    assert post(server, path, json={**example, "model": "m"}).status_code == 200


def test_only_post_is_allowed(server):
    reply = requests.get(f"{server.inference.url}/v1/embeddings", headers=BEARER)
    assert (reply.status_code, reply.headers["allow"]) == (405, "OPTIONS, POST")


def test_the_models_are_listed_for_openai_and_for_kserve(server, client):
    names = ["async", "batched", "concurrent", "m", "parrot", "plain"]
    assert [model.id for model in client.models.list()] == names
    assert client.models.retrieve("org/m-large").id == "m"
    assert requests.get(f"{server.inference.url}/v1/models", headers=BEARER).json()["models"] == names
    absent = requests.get(f"{server.inference.url}/v1/models/absent", headers=BEARER)
    assert absent.json()["error"] == "Model not found: absent"


def test_a_request_that_waited_for_a_torchserve_handler_to_load_never_reaches_it(server, tmp_path):
    def manage(method, path):
        return requests.request(method, server.management.url + path, headers={"Authorization": f"Bearer {KEY}-too"})

    (gate := tmp_path / "gate").touch()
    archive = server.add("held", HELD_TORCHSERVE.format(gate=str(gate)))
    manage("POST", f"/models?url={archive}&initial_workers=1&synchronous=false").raise_for_status()
    with ThreadPoolExecutor(2) as pool:
        refused = pool.submit(post, server, "/v1/embeddings", json={"model": "held", "input": "a"})
        served = pool.submit(post, server, "/predictions/held", json={})
        wait_for(lambda: manage("GET", "/models/held").json()[0]["jobQueueStatus"]["pendingRequests"] == 2, "the queue")
        gate.unlink()
    assert (refused.result().json()["error"]["code"], served.result().text) == ("unsupported_route", "a prediction")
    manage("DELETE", "/models/held")
