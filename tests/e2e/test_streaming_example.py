import json
from functools import partial
from pathlib import Path

import pytest
from harness import assert_error, together

from support.grpc_client import INFERENCE, call, channel

EXAMPLES = Path(__file__).parents[2] / "examples"
REQUESTS = [("Hello", 24), ("The night shift at the power station was", 12), ("Un café, s'il vous", 18), ("One", 1)]


@pytest.mark.parametrize("name, refusal", [("streaming", 422), ("continuous-batching", 400)])
def test_concurrent_requests_get_the_text_of_greedy_generation(fresh, name, refusal):
    fresh.serve(EXAMPLES / name, "--workers", 1, "--set", "exit_on_failure=true")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    fresh.wait_healthy()

    def greedy(prompt, count):
        given = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=count, do_sample=False)[0, given.input_ids.shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    def ask(prompt, count, **options):
        return fresh.predict(name, json={"prompt": prompt, "max_new_tokens": count}, **options)

    with ask("A long story:", 1000, stream=True) as leaver:  # shares their batches, if there are any
        assert leaver.headers["transfer-encoding"] == "chunked"
        if name == "streaming":
            leaver.close()
        *replies, refused = together(*(partial(ask, *request) for request in [*REQUESTS, ("", 5)]))
    assert [reply.content.decode() for reply in replies] == [greedy(*request) for request in REQUESTS]
    assert_error(refused, refusal)
    assert ask(*REQUESTS[0]).content == replies[0].content

    with channel(fresh.grpc_inference_port) as over:
        body = {"body": json.dumps({"prompt": REQUESTS[0][0], "max_new_tokens": REQUESTS[0][1]}).encode()}
        pieces = [each.prediction for each in call(over, INFERENCE, "StreamPredictions", model_name=name, input=body)]
    assert len(pieces) == REQUESTS[0][1] and b"".join(pieces) == replies[0].content
