"""With `maxBatchDelay: auto`, a real server learns what its handler's batches cost."""

import random
import subprocess
from functools import partial

from harness import together, tool, wait_for

# It waits as long as a model would compute that pads each text to the longest of its batch.
PADDING = """
    import time

    def handle(batch, context):
        if batch:
            texts = [row["body"] for row in batch]
            time.sleep(0.002 + 2e-5 * len(texts) * max(map(len, texts)))
            return [{"text": text, "lengths": list(map(len, texts))} for text in texts]
"""
SHORT, LONG = 10, 2000


def mixed_burst(server, model, chance):
    """The lengths in each request's batch."""
    texts = [f"{number:x>{chance.choice([SHORT, SHORT, SHORT, LONG])}}" for number in range(chance.randint(4, 16))]
    post = partial(server.inference.post, f"/predictions/{model}", headers={"Content-Type": "text/plain"})
    answers = [reply.json() for reply in together(*(partial(post, data=text) for text in texts))]
    assert [answer["text"] for answer in answers] == texts
    return [answer["lengths"] for answer in answers]


def test_short_and_long_texts_come_to_run_apart_and_the_description_says_why(server):
    chance = random.Random(0)
    assert server.load("padded", PADDING, {"batchSize": 4, "maxBatchDelay": "auto"}).ok
    assert server.describe("padded")["batchingNote"].startswith("Batches are in order of arrival. Too few have run")

    def runs_them_apart():
        batches = [lengths for _ in range(3) for lengths in mixed_burst(server, "padded", chance)]
        is_learnt = server.describe("padded")["batchingNote"].startswith("Requests of similar size")
        return (
            is_learnt and [SHORT] * 3 in (each[:3] for each in batches) and all(len({*each}) == 1 for each in batches)
        )

    wait_for(runs_them_apart, "batches of one length")
    command = [tool("stoker"), "status", "padded", "--url", server.management.url]
    shown = subprocess.run(command, capture_output=True, text=True, env=server.env, check=True).stdout
    assert "padded 1.0: Requests of similar size are batched together" in shown


def test_a_delay_in_milliseconds_learns_nothing(server):
    assert server.load("delayed", PADDING, {"batchSize": 4, "maxBatchDelay": 0}).ok
    assert "batchingNote" not in server.describe("delayed")
