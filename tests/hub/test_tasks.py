"""Each task on a real model from the Hub, beside its library's own answer."""

import io
import os
import signal
from functools import partial

import numpy as np
import pytest
from harness import together, wait_for
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sklearn.datasets import load_sample_image
from transformers import pipeline

from support.server import Stoker

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
RESNET = "microsoft/resnet-50"

TEXTS = [
    "Angela Merkel flew from Berlin to New York.",
    "A dull mess, and far too long.",
    "Zoë liked the crème brûlée at Café Müller 🍮 in 東京.",
    "https://example.com/cat.jpg",
    "",
    "  Yes  ",
    "Ada Lovelace wrote to Charles Babbage about his engine, which was never built. " * 6,
]
TOO_LONG = "Paris is a fine city. " * 100 + "But I hated it."


@pytest.fixture(scope="module")
def server():
    with Stoker() as server:
        server.serve(f"hf://{MINILM}", f"hf://{MS_MARCO}@main", f"mood=hf://{SST}", f"hf://{NER}", f"hf://{RESNET}")
        server.wait_healthy()
        yield server
        assert {incident["kind"] for incident in server.incidents()} <= {"crash"}  # the one that a test causes


@pytest.fixture(scope="module")
def minilm():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture(scope="module")
def classify_picture():
    return pipeline("image-classification", RESNET, device="cpu")


def answers(server, model, bodies):
    """Sent at once, so that they share batches."""
    replies = together(*(partial(server.predict, model, json=body) for body in bodies))
    assert [reply.text for reply in replies if not reply.ok] == []
    return [reply.json() for reply in replies]


def near(found):
    """A pipeline's list of dicts, with room for rounding in the scores."""
    return [{**each, "score": pytest.approx(float(each["score"]), abs=1e-4)} for each in found]


def test_each_model_is_served_under_its_name_with_what_suits_its_task(server):
    assert set(server.names()) == {"all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2", "mood", "bert-base-NER", "resnet-50"}
    assert server.describe("all-MiniLM-L6-v2")["batchSize"] == 16
    assert server.console.count("runs on ONNX Runtime") == 2


def test_embeddings_equal_those_of_sentence_transformers(server, minilm):
    *single, several = answers(server, "all-MiniLM-L6-v2", [{"text": text} for text in [*TEXTS, TEXTS]])
    for found in (single, several):
        np.testing.assert_allclose(found, minilm.encode(TEXTS), atol=1e-5)


def test_one_request_takes_2048_texts_and_no_more(server, minilm):
    texts = [str(number) for number in range(2049)]
    [vectors] = answers(server, "all-MiniLM-L6-v2", [{"text": texts[:2048]}])
    np.testing.assert_allclose(vectors[::300], minilm.encode(texts[:2048:300]), atol=1e-5)
    assert server.predict("all-MiniLM-L6-v2", json={"text": texts}).status_code == 422


def test_the_longest_text_is_embedded_whole_and_a_longer_one_only_if_it_may_be_cut(server, minilm):
    fits, over = "word " * 254, "word " * 254 + "more"
    bodies = [{"text": fits}, {"text": over}, {"text": TOO_LONG, "truncate": True}, {"text": ["short", over]}]
    whole, refused, cut, listed = together(*(partial(server.predict, "all-MiniLM-L6-v2", json=b) for b in bodies))
    np.testing.assert_allclose([whole.json(), cut.json()], minilm.encode([fits, TOO_LONG]), atol=1e-5)
    assert (refused.status_code, listed.status_code) == (422, 422)
    assert refused.json()["message"].startswith("The text has 257 tokens, and the model reads at most 256.")
    assert listed.json()["message"].startswith("Text 1 has 257 tokens")


@pytest.mark.parametrize(
    ("model", "field", "others"),
    [
        ("all-MiniLM-L6-v2", "text", {}),
        ("ms-marco-MiniLM-L6-v2", "query", {"documents": ["Paris", "Tea"]}),
        ("mood", "text_pair", {"text": "Paris"}),
        ("bert-base-NER", "text", {}),
    ],
)
def test_only_the_beginning_of_a_book_is_read(server, model, field, others):
    book = {field: TOO_LONG * 2000, **others}
    assert " has over " in server.predict(model, json=book).json()["message"]
    cut, page = (server.predict(model, json=body | {"truncate": True}) for body in (book, book | {field: TOO_LONG}))
    assert (cut.status_code, cut.json()) == (200, page.json())


def test_scores_equal_those_of_the_cross_encoder(server):
    search = {"query": "Who wrote to Babbage?", "documents": [*TEXTS, TOO_LONG]}
    expected = CrossEncoder(MS_MARCO, device="cpu").predict([(search["query"], text) for text in search["documents"]])
    [scores] = answers(server, "ms-marco-MiniLM-L6-v2", [search | {"truncate": True}])
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert "Query with document 7 has" in server.predict("ms-marco-MiniLM-L6-v2", json=search).json()["message"]


def test_labels_equal_those_of_the_pipeline(server):
    classify = pipeline("text-classification", SST, top_k=None, truncation=True, device="cpu")
    inputs = [*({"text": text} for text in [*TEXTS, TOO_LONG]), {"text": "Good?", "text_pair": "No, awful."}]
    found = answers(server, "mood", [each | {"truncate": True} for each in inputs])
    assert found == [near(classify([each])[0]) for each in inputs]


def test_entities_equal_those_of_the_pipeline(server):
    find = pipeline("token-classification", NER, aggregation_strategy="simple", device="cpu")
    found = answers(server, "bert-base-NER", [{"text": text} for text in TEXTS])
    assert found == [near(each) for each in find(TEXTS)]
    assert [entity["word"] for entity in found[0]] == ["Angela Merkel", "Berlin", "New York"]


@pytest.mark.parametrize("model", ["all-MiniLM-L6-v2", "mood", "bert-base-NER"])
@pytest.mark.parametrize("body", [{"text": TOO_LONG}, {"txt": "Hello"}, {"text": 5}, {"text": "a", "truncat": True}])
def test_a_callers_mistake_gets_422(server, model, body):
    assert server.predict(model, json=body).status_code == 422


@pytest.mark.parametrize(("mode", "form"), [("RGB", "JPEG"), ("RGBA", "PNG"), ("L", "JPEG")])
def test_a_pictures_labels_equal_those_of_the_pipeline(server, classify_picture, mode, form):
    turned, file = Image.Exif(), io.BytesIO()
    turned[0x0112] = 6  # as a phone that is held upright saves it
    Image.fromarray(load_sample_image("flower.jpg")).convert(mode).save(file, form, exif=turned)
    assert server.predict("resnet-50", data=file.getvalue()).json() == near(classify_picture(Image.open(file)))


def test_what_is_no_picture_or_would_take_gigabytes_gets_422(server):
    Image.new("RGB", (1, 50_000)).save(strip := io.BytesIO(), "PNG")
    assert [server.predict("resnet-50", data=body).status_code for body in (b"text", strip.getvalue())] == [422, 422]


def test_a_worker_that_is_killed_comes_back_with_the_same_vectors(server, minilm):
    [pid] = server.pids("all-MiniLM-L6-v2")
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: server.pids("all-MiniLM-L6-v2") not in ([], [pid]), "another worker")
    assert server.describe("all-MiniLM-L6-v2")["workers"][0]["warmStart"]
    [vector] = answers(server, "all-MiniLM-L6-v2", [{"text": TEXTS[0]}])
    np.testing.assert_allclose(vector, minilm.encode(TEXTS[0]), atol=1e-5)
