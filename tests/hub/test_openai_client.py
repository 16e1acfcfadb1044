"""The unmodified `openai` client drives each route on a small real model, and gets what the model's library gives.

speech.ogg was made with espeak-ng.
"""

import io
import wave
from pathlib import Path

import numpy
import openai
import pytest
import torch
import transformers
from harness import wait_for
from sentence_transformers import CrossEncoder, SentenceTransformer

from stoker.tasks.audio import samples_of
from stoker.tasks.token_stream import Detokenizer
from support.server import Stoker

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPEECH = Path(__file__).with_name("speech.ogg")
TEXTS = ["Paris is the capital of France.", "Tea", "Ein längerer Satz über die Hauptstadt, 東京 und das Wetter. " * 4]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.serve(*(f"hf://{model}" for model in (EMBEDDER, RERANKER, WHISPER, WRITER)))
        wait_for(lambda: server.inference.get("/ping").status_code != 503, "the models")
        yield server
        assert server.incidents() == []


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.inference.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def write():
    """transformers' own answer to a prompt or a conversation."""
    pipeline = transformers.pipeline("text-generation", WRITER, dtype="float32")

    def write(prompt, tokens):
        options = {"max_new_tokens": tokens, "do_sample": False, "clean_up_tokenization_spaces": False}
        return pipeline(prompt, return_full_text=False, **options)[0]["generated_text"]

    write.tokenizer = pipeline.tokenizer
    return write


@pytest.fixture(scope="module")
def hear():
    pipeline = transformers.pipeline("automatic-speech-recognition", WHISPER, dtype="float32")

    def hear(samples, long=False, **options):
        # The pipeline searches five beams unless it is told otherwise. The model's `generate` does not.
        found = pipeline(samples, return_timestamps=long, generate_kwargs={"num_beams": 1, **options})
        return found["text"].strip()

    return hear


def test_the_models_are_listed(client):
    assert {model.id for model in client.models.list()} == {
        model.partition("/")[2] for model in (EMBEDDER, RERANKER, WHISPER, WRITER)
    }


def test_embeddings(client):
    library = SentenceTransformer(EMBEDDER)
    expected = library.encode(TEXTS)
    for model, options in ((EMBEDDER, {}), ("all-MiniLM-L6-v2", {"encoding_format": "float"})):
        reply = client.embeddings.create(model=model, input=TEXTS, **options)
        numpy.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-4)
        assert reply.usage.prompt_tokens == sum(map(len, library.tokenizer(TEXTS).input_ids))
    with pytest.raises(openai.BadRequestError, match="does not support dimensions"):
        client.embeddings.create(model=EMBEDDER, input="a", dimensions=8)


def test_rerank(client):
    query, library = "What is the capital of France?", CrossEncoder(RERANKER)
    for options, activation in [({}, torch.nn.Sigmoid()), ({"raw_scores": True}, None)]:
        body = {"model": RERANKER, "query": query, "documents": TEXTS, **options}
        results = client.post("/rerank", body=body, cast_to=object)["results"]
        expected = library.rank(query, TEXTS, activation_fn=activation)
        assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
        scores = [each["relevance_score"] for each in results]
        assert scores == pytest.approx([each["score"] for each in expected], rel=1e-4)


def test_a_model_refuses_the_routes_of_other_tasks(client):
    with pytest.raises(openai.BadRequestError, match="does not serve /v1/chat/completions"):
        client.chat.completions.create(model=EMBEDDER, messages=QUESTION)


def test_chat(client, write):
    expected, options = write(QUESTION, 30), {"model": WRITER, "messages": QUESTION, "max_completion_tokens": 30}
    reply = client.chat.completions.create(**options, temperature=0)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected, "stop")
    assert "Paris" in expected
    prompt = write.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.usage.completion_tokens == len(write.tokenizer(expected).input_ids) + 1  # the token that ends it

    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (len(chunks) > 5, last.usage) == (True, reply.usage)

    stopped = client.chat.completions.create(**options, stop="ance is")
    assert stopped.choices[0].message.content == expected.partition("ance is")[0] != expected


def test_a_character_of_several_tokens_is_given_out_whole(write):
    text = "a 🦩 in 東京, naïve"
    tokens, detokenizer = write.tokenizer(text).input_ids, Detokenizer(write.tokenizer, [])
    pieces = [detokenizer.add(token) for token in tokens]
    assert ("".join(pieces), "" in pieces) == (text, True)


def test_completions(server, client, write):
    prompt = "Once upon a time"
    expected = write(prompt, 16)
    reply = client.completions.create(model=WRITER, prompt=prompt)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected, "length")
    pieces = [chunk.choices[0].text for chunk in client.completions.create(model=WRITER, prompt=prompt, stream=True)]
    assert "".join(pieces) == expected
    native = server.inference.post("/predictions/SmolLM2-135M-Instruct", json={"prompt": prompt, "max_tokens": 16})
    assert native.content.decode() == expected


def test_a_seed_repeats_a_sample_and_leaves_the_next_one_free(client):
    def sample(**options):
        reply = client.completions.create(model=WRITER, prompt="Once", max_tokens=8, temperature=2, **options)
        return reply.choices[0].text

    first, next_one, second, later = sample(seed=1), sample(), sample(seed=1), sample()
    assert (first == second, next_one == later) == (True, False)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"prompt": "a", "max_tokens": 8192}, "maximum context length is 8192"),
        ({"prompt": "a " * 9000}, "The prompt has 9001"),
        ({"prompt": "a " * 1_000_000}, "The prompt has more"),
        ({"prompt": ""}, "The prompt is empty"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "presence_penalty": 1}, "does not support this value of presence_penalty"),
    ],
)
def test_what_the_language_model_refuses(client, options, text):
    with pytest.raises(openai.BadRequestError, match=text):
        client.completions.create(model=WRITER, **options)


def test_generation_ends_when_the_client_leaves(server, client):
    workers = server.pids("SmolLM2-135M-Instruct")
    with client.completions.create(model=WRITER, prompt="1, 2, 3, 4,", max_tokens=8000, stream=True) as stream:
        next(stream)
    assert client.completions.create(model=WRITER, prompt="a", max_tokens=1, timeout=60).usage.completion_tokens == 1
    assert server.pids("SmolLM2-135M-Instruct") == workers


def test_transcriptions(server, client, hear):
    samples, transcribe = samples_of(SPEECH.read_bytes(), 16_000, 60), client.audio.transcriptions.create
    expected = hear(samples)
    assert "going to the park" in expected
    assert transcribe(model=WHISPER, file=SPEECH).text == expected
    assert server.inference.post("/predictions/whisper-tiny", data=SPEECH.read_bytes()).json() == {"text": expected}
    in_german = transcribe(model="whisper-tiny", file=SPEECH, language="de", response_format="text")
    assert in_german.strip() == hear(samples, language="de") != expected
    prompted = transcribe(model=WHISPER, file=SPEECH, prompt="all in lower case, no capitals", temperature=0.01).text
    assert "the park" in prompted and "capitals" not in prompted


def test_a_recording_of_over_30_seconds_and_over_the_usual_request_limit_is_heard_to_its_end(client, hear):
    speech = samples_of(SPEECH.read_bytes(), 48_000, 60)
    samples = numpy.concatenate([speech, numpy.zeros(27 * 48_000), speech])
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((2, 2, 48_000, 0, "NONE", ""))
        writer.writeframes((samples.repeat(2) * 30_000).astype("<i2").tobytes())
    assert len(file.getvalue()) > 6_553_500
    text = client.audio.transcriptions.create(model=WHISPER, file=("a.wav", file.getvalue())).text
    assert text == hear(samples_of(file.getvalue(), 16_000, 60), long=True)
    assert text.count("to the park") == 2


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"file": ("a.mp3", b"no audio")}, "is not audio"),
        ({"language": "english"}, "language must be one of"),
        ({"prompt": "a " * 300}, "at most 224"),
        ({"prompt": "<|endoftext|>"}, "special tokens"),
    ],
)
def test_what_the_speech_model_refuses(client, options, text):
    with pytest.raises(openai.BadRequestError, match=text):
        client.audio.transcriptions.create(**{"model": WHISPER, "file": SPEECH, **options})
