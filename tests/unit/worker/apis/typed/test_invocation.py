"""Batches, refusals and streams: whatever happens to one request leaves the others alone."""

import pytest

from stoker import Reject
from stoker.wire import page
from stoker.wire.protocols import KSERVE_V1
from support.typed import Handler, as_json

either_kind = pytest.mark.parametrize("define", ["def", "async def"])


def statuses(outcomes):
    return [outcome.status for outcome in outcomes]


@either_kind
def test_a_batch_holds_only_the_valid_requests(define):
    handler = Handler(f"""
        {define} predict_batch(numbers: list[int]) -> list[int | Reject]:
            seen.append(numbers)
            return [Reject("Odd.", 409) if n % 2 else n for n in numbers]
    """)
    outcomes = handler.batch(*map(as_json, [2, "a", 3, 4]))
    assert statuses(outcomes) == [200, 422, 409, 200] and [outcomes[0].json, outcomes[3].json] == [2, 4]
    assert handler(as_json("a")).status == 422 and handler.module.seen == [[2, 3, 4]]


def test_each_of_several_parameters_of_a_batch_is_a_list():
    handler = Handler("def predict_batch(a: list[int], b: list[Annotated[int, Field(default=5)]]): return np.add(a, b)")
    assert [outcome.json for outcome in handler.batch(as_json({"a": 1, "b": 2}), as_json({"a": 1}))] == [3, 6]


@either_kind
def test_a_reject_raised_in_a_batch_reaches_only_its_own_request(define):
    handler = Handler(f"""
        {define} predict_batch(texts: list[str]) -> list[str]:
            if "secret" in texts:
                raise Reject("No secret.")
            return [str(1 / len(text)) for text in texts]
    """)
    first, refused, broken = handler.batch(*map(as_json, ["a", "secret", ""]))
    assert (first.json, refused.status, refused.report["message"], broken.status) == ("1.0", 400, "No secret.", 503)


@either_kind
def test_predict_fails_only_the_request_that_it_raised_on(define):
    handler = Handler(f"{define} predict(n: int) -> float: return 1 / n")
    outcomes = handler.batch(*map(as_json, [1, 0, 2]))
    assert statuses(outcomes) == [200, 503, 200]
    assert outcomes[1].report["trouble"]["chain"][0]["type"] == "ZeroDivisionError"


def test_a_validator_that_breaks_or_rejects_concerns_one_request():
    handler = Handler("""
        class Order(BaseModel):
            item: str
            @field_validator("item")
            def known(cls, item):
                if item == "gone":
                    raise Reject("Sold out.", 410)
                return {"a": "A"}[item]
        def predict_batch(orders: list[Order]): return [order.item for order in orders]
    """)
    assert statuses(handler.batch(*(as_json({"item": item}) for item in ("b", "gone", "a")))) == [503, 410, 200]


@pytest.mark.parametrize("result, said", [("n[:1]", "given 2 requests, and gave 1"), ("'ab'", "gave str")])
def test_a_batch_needs_one_result_for_each_request(result, said):
    outcomes = Handler(f"def predict_batch(n: list[int]): return {result}").batch(as_json(1), as_json(2))
    assert all(said in outcome.bad_result for outcome in outcomes)


def test_async_predictions_of_a_batch_overlap():
    handler = Handler("""
        async def predict(n: int) -> int:
            seen.append(n)
            await asyncio.sleep(0)
            return len(seen)
    """)
    assert [outcome.json for outcome in handler.batch(as_json(1), as_json(2))] == [2, 2]


def test_a_plain_handler_may_run_an_event_loop():
    assert Handler("def predict(n: int): return asyncio.run(asyncio.sleep(0, n))")(as_json(1)).json == 1


@pytest.mark.parametrize("status", [200, 600, "400"])
def test_a_reject_needs_an_error_status(status):
    with pytest.raises(ValueError, match="from 400 to 599"):
        Reject("No.", status)


@either_kind
@pytest.mark.parametrize(
    "piece, accept, media_type, body",
    [
        (r"'a\n'", "*/*", "text/plain; charset=utf-8", b"a\na\n"),
        (r"'a\n'", "text/event-stream", "text/event-stream", b'data: "a\\n"\n\n' * 2),
        ("{'n': n}", "*/*", "application/x-ndjson", b'{"n":0}\n{"n":1}\n'),
        ("{'n': n}", "text/event-stream", "text/event-stream", b'data: {"n":0}\n\ndata: {"n":1}\n\n'),
        ("File(b'a', 'audio/wav')", "text/event-stream", "audio/wav", b"aa"),
    ],
)
def test_a_generator_streams(define, piece, accept, media_type, body):
    outcome = Handler(f"{define} predict(k: int):\n    for n in range(k): yield {piece}")(as_json(2, accept=accept))
    assert (outcome.media_type, outcome.body, len(outcome.pieces)) == (media_type, body, 2)


@either_kind
def test_a_generator_is_closed_when_its_client_leaves(define):
    handler = Handler(f"""
        {define} predict(n: int):
            try:
                while True:
                    yield n
            finally:
                seen.append("closed")
    """)
    handler.on_frame = lambda: len(handler.outcomes[0].pieces) == 3 and page.cancel(handler.slots, 1, 0)
    assert len(handler(as_json(1)).pieces) == 3 and handler.module.seen == ["closed"]


def test_a_stream_may_be_refused_or_fail_at_any_piece():
    handler = Handler("""
        def predict(how: str) -> Iterator[int]:
            try:
                if how == "early":
                    raise Reject("No.")
                yield 1
                yield {"fine": 2, "wrong": "a"}[how]
            finally:
                seen.append(how)
    """)
    outcomes = handler.batch(*map(as_json, hows := ["early", "raise", "wrong", "fine"]))
    assert statuses(outcomes) == [400, 503, 503, 200] and handler.module.seen == hows
    assert [outcome.body for outcome in outcomes] == [b"", b"1\n", b"1\n", b"1\n2\n"]


def test_a_handler_may_choose_between_a_reply_and_a_stream():
    handler = Handler("def predict(n: int) -> int | Iterator[int]: return iter([n]) if n else n")
    assert [outcome.body for outcome in handler.batch(as_json(0), as_json(1))] == [b"0", b"1\n"]


@pytest.mark.parametrize(
    "source",
    [
        "def predict_batch(n: list[int]) -> list[Iterator[int]]: return [iter(range(k)) for k in n]",
        "def predict_batch(n: list[int]) -> Iterator[list[int | None]]:\n"
        "    for step in range(max(n)): yield [step if step < k else None for k in n]",
    ],
)
def test_a_batch_streams_side_by_side(source):
    handler, lengths = Handler(source), []
    handler.on_frame = lambda: lengths.append([len(outcome.pieces) for outcome in handler.outcomes])
    outcomes = handler.batch(*map(as_json, [3, 0, 1]))
    assert [outcome.body for outcome in outcomes] == [b"0\n1\n2\n", b"", b"0\n"] and statuses(outcomes) == [200] * 3
    assert [1, 0, 1] in lengths


def test_a_prediction_is_never_passed_off_as_an_explanation():
    assert Handler("def predict(n: int): return n")(as_json(1, explain="True")).status == 404


def test_a_request_that_runs_again_has_arguments_that_the_handler_has_not_changed():
    handler = Handler(
        """
        def predict_batch(rows: list[np.ndarray]) -> list[float]:
            for row in rows:
                row /= 10
                if row[0] < 0:
                    raise Reject("Negative.")
            return [row[0] for row in rows]
    """,
        batch_size=4,
    )
    several = as_json({"instances": [[20.0], [30.0]]}, headers=[KSERVE_V1])
    one, both, refused = handler.batch(as_json([10.0]), several, as_json([-1.0]))
    assert (one.json, both.json, refused.status) == (1, {"predictions": [2, 3]}, 400)


def test_two_lists_are_not_taken_for_the_results_of_two_requests():
    handler = Handler("def predict_batch(names: list[str]): return names, [len(name) for name in names]")
    for outcome in handler.batch(as_json("ann"), as_json("bob")):
        assert "must give a list" in outcome.bad_result


@pytest.mark.parametrize("annotation", ["Score", "Iterator[Score]", "list[Score]"])
def test_a_generator_may_be_annotated_with_the_type_of_its_pieces(annotation):
    source = f"class Score(BaseModel):\n    a: int\ndef predict(n: int) -> {annotation}: yield dict(a=n, secret=2)"
    assert Handler(source)(as_json(1)).body == b'{"a":1}\n'


def test_a_proxy_is_told_not_to_hold_events_back():
    outcome = Handler("def predict(n: int): yield n")(as_json(1, accept="text/event-stream"))
    assert outcome.headers["x-accel-buffering"] == "no"


def test_awaiting_a_cancelled_task_fails_one_request_and_not_the_worker():
    handler = Handler("""
        async def predict(cancels: bool):
            task = asyncio.create_task(asyncio.sleep(0, "done"))
            if cancels:
                task.cancel()
            return await task
    """)
    assert statuses(handler.batch(as_json(True), as_json(False))) == [503, 200]
    assert [each["type"] for each in handler(as_json(True)).report["trouble"]["chain"]][-1] == "CancelledError"
