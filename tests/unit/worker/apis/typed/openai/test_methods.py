import json

import pytest

from stoker.wire.protocols import FILES_HEADER
from stoker.wire.routes import ROUTE_HEADER
from stoker.worker.apis.typed.entry import Unservable
from support.typed import Handler, as_json, form


def to(route, **fields):
    headers, inputs = as_json({"model": "m", **fields})
    return [*headers, (ROUTE_HEADER, route.encode()), (b"traceparent", b"added later")], inputs


@pytest.mark.parametrize(
    ("signature", "text"),
    [
        ("v1_rerank(query: str)", "the request's query and documents"),
        ("v1_completions(prompt: str, logprobs: int = 0)", "takes logprobs, for which a reply has no place"),
        ("v1_completions(prompt: str, stop: str = '')", "takes stop, which the server handles itself"),
        ("v1_embeddings(texts: list[str], request: Request)", "one call serves several"),
    ],
)
def test_a_method_that_could_not_keep_its_word_is_refused_at_load(signature, text):
    with pytest.raises(Unservable, match=text):
        Handler(f"def {signature}: ...")


@pytest.mark.parametrize(
    ("source", "fields", "text"),
    [
        ("def v1_rerank(query, documents): return [1]", {"query": "", "documents": ["a", "b"]}, "1 scores for 2"),
        ("def v1_rerank(query, documents): return [np.inf]", {"query": "", "documents": ["a"]}, "not finite"),
        ("def v1_rerank(query, documents): return {0: 0.5}", {"query": "", "documents": ["a"]}, "gave a dict"),
        ("def v1_embeddings(texts): return [[1], [1, 2]]", {"input": ["a", "b"]}, "unequal length"),
        ("def v1_embeddings(texts): return [{7: 0.5}]", {"input": "a"}, "gave a dict"),
        ("def v1_embeddings(texts): return np.ones((2, 2)), [5, 5]", {"input": ["a", "b"]}, "gave a tuple"),
        ("def v1_completions(prompt): return None", {"prompt": ""}, "returned a NoneType"),
        ("def v1_completions(prompt): yield {'text': 'a'}", {"prompt": ""}, "yield str or Usage, not dict"),
    ],
)
def test_a_result_of_the_wrong_shape_is_the_handlers_fault(source, fields, text):
    route = source.split()[1].partition("(")[0]
    assert text in Handler(source)(to(route, **fields)).bad_result


def test_annotations_validate_the_options_and_keywords_take_none_unasked():
    handler = Handler("""
        class Style(BaseModel):
            loud: bool
        def v1_completions(text: str, *, style: Style, **others):
            return text.upper() if style.loud else text
    """)
    assert handler(to("v1_completions", prompt="a", style={"loud": True})).json["choices"][0]["text"] == "A"
    for fields, text in (
        ({}, b"style is required."),
        ({"style": {}}, b"style.loud: Field required."),
        ({"style": {"loud": True, "bold": True}}, b"style.bold: Extra inputs are not permitted."),
        ({"style": {"loud": True}, "seed": 1}, b"does not support seed"),
    ):
        outcome = handler(to("v1_completions", prompt="a", **fields))
        assert (outcome.status, text in outcome.body) == (400, True)


def test_an_exception_fails_only_its_own_request_of_a_batch():
    handler = Handler("def v1_completions(prompt): return str(1 // int(prompt))")
    outcomes = handler.batch(*(to("v1_completions", prompt=prompt) for prompt in "101"))
    assert [outcome.status for outcome in outcomes] == [200, 503, 200]


def test_a_reject_in_place_of_a_vector_refuses_its_own_request():
    handler = Handler("def v1_embeddings(texts): return [[1] if text else Reject('Empty.') for text in texts]")
    outcomes = handler.batch(to("v1_embeddings", input="a"), to("v1_embeddings", input=""))
    assert [outcome.status for outcome in outcomes] == [200, 400]


def test_an_array_of_vectors_is_written_as_its_numbers():
    handler = Handler("def v1_embeddings(texts): return np.float32([[0.5, len(text)] for text in texts])")
    data = handler(to("v1_embeddings", input=["a", "bb"])).json["data"]
    assert [each["embedding"] for each in data] == [[0.5, 1], [0.5, 2]]


def test_an_option_may_have_a_field_as_its_default():
    handler = Handler("""
        def v1_completions(prompt: str, seed: int = Field(), max_tokens: int = Field(5, le=9)):
            return str(max_tokens)
    """)

    def ask(**options):
        return json.loads(handler(to("v1_completions", prompt="", **options)).body)

    assert [ask(seed=1, **more)["choices"][0]["text"] for more in ({}, {"max_tokens": 7})] == ["5", "7"]
    assert [ask(**more)["error"]["param"] for more in ({}, {"seed": 1, "max_tokens": 10})] == ["seed", "max_tokens"]


@pytest.mark.parametrize("fields", [{"input": "a\ud83d"}, {"input": "a", "\ud83d": 1}])
def test_half_of_an_emoji_fails_only_its_own_request(fields):
    handler = Handler("def v1_embeddings(texts: list[str]): return [[len(text.encode())] for text in texts]")
    good, bad = handler.batch(to("v1_embeddings", input="😀"), to("v1_embeddings", **fields))
    assert good.json["data"][0]["embedding"] == [4] and bad.status == 400 and b"surrogate" in bad.body


def test_a_recording_may_be_taken_with_its_name():
    handler = Handler("def v1_audio_transcriptions(file: File): return f'{file.name} {file.media_type}'")
    headers, inputs = form(("model", b"m"), ("file", "audio/wav", b"1"))
    headers += [(FILES_HEADER, b'{"file": "a.wav"}'), (ROUTE_HEADER, b"v1_audio_transcriptions")]
    assert handler((headers, inputs)).json == {"text": "a.wav audio/wav"}
