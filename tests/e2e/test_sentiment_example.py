import json
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from harness import listening, together

from support.server import Stoker

EXAMPLE = Path(__file__).parents[2] / "examples" / "sentiment"
MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLE = json.loads((EXAMPLE / "sample.json").read_text())["text"]
# Of unlike lengths, so that a batch is padded, and mostly lukewarm, so that a wrong score would not round to 1.
TEXTS = ["Dull.", "It is a film.", "The café was open, and then it was not.", SAMPLE, "So so, but long. " * 200]
NO_TEXT = [{"json": {"txt": "hi"}}, {"json": [1]}, {"data": b"\xff\xfe"}]


@pytest.fixture(scope="module")
def directly():
    """The model's answer to one text, with no server and no handler."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)

    def answer(text):
        with torch.no_grad():
            chances = model(**tokenizer(text, truncation=True, return_tensors="pt")).logits[0].softmax(0)
        # Padding and the thread count change the order of sums, and so the last digits.
        score = pytest.approx(chances.max().item(), abs=1e-5)
        return {"label": model.config.id2label[chances.argmax().item()], "score": score}

    return answer


@pytest.fixture(scope="module")
def served():
    """A batch starts only when it is full, so the requests of a test share one."""
    with Stoker() as server:
        server.serve(
            EXAMPLE,
            EXAMPLE / "torchserve_handler.py",
            "--batch-size",
            len(TEXTS) + len(NO_TEXT),
            "--set",
            "default_max_batch_delay=200000",
        )
        yield server


@pytest.mark.parametrize("model, refusal", [("sentiment", 422), ("torchserve_handler", 400)])
def test_each_request_of_a_batch_gets_the_models_own_numbers_or_its_own_refusal(served, directly, model, refusal):
    served.wait_healthy()
    requests = [*NO_TEXT, *({"json": {"text": text}} for text in TEXTS)]
    replies = together(*(partial(served.predict, model, **request) for request in requests))
    assert [reply.status_code for reply in replies] == [refusal] * len(NO_TEXT) + [200] * len(TEXTS)
    assert [reply.json() for reply in replies[len(NO_TEXT) :]] == [directly(text) for text in TEXTS]


def test_the_torchserve_handler_takes_the_text_in_any_usual_form(served, directly):
    served.wait_healthy()
    text = TEXTS[2]
    as_json = json.dumps({"text": text})
    requests = [
        {"json": text},
        {"data": text.encode()},
        {"data": text.encode(), "headers": {"Content-Type": "text/plain"}},
        {"data": as_json.encode()},
        {"data": as_json, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"data": {"text": text}},
        {"files": {"data": ("review.txt", text.encode())}},
        {"files": {"data": ("review.json", as_json, "application/json")}},
    ]
    replies = together(*(partial(served.predict, "torchserve_handler", **request) for request in requests))
    assert [reply.json() for reply in replies] == [directly(text)] * len(requests)


def test_the_demo_shows_a_curl_line_and_the_models_answer_and_stops_the_server(directly, tmp_path):
    demo = [sys.executable, EXAMPLE / "demo.py", "--port", "18080"]  # other tests need the default ports
    done = subprocess.run(demo, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    curl, _, answer = done.stdout.partition("$ curl ")[2].partition("\n")
    port = int(re.match(r"http://127.0.0.1:(\d+)/predictions/sentiment ", curl)[1])
    assert json.loads(answer) == directly(SAMPLE)
    assert not listening(port)
