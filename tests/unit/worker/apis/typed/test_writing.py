"""What a typed handler's results become."""

import io

import pytest
from PIL import Image

from support.typed import Handler, request

SCORE = "class Score(BaseModel):\n    value: Optional[float]\nclass More(Score):\n    secret: str = 's'\n"
ROW = "@dataclasses.dataclass\nclass Row:\n    value: float\n"


def giving(annotation, result, **headers):
    return Handler(f"{SCORE}{ROW}def predict() -> {annotation}: return {result}")(request(**headers))


@pytest.mark.parametrize(
    "annotation, result, body",
    [
        ("Score", "Score(value=None)", '{"value":null}'),
        ("Score", "More(value=1)", '{"value":1.0}'),
        ("Score | Reject", "{'value': np.float32(0.5), 'secret': 1}", '{"value":0.5}'),
        ("Row", "Row(np.float32(0.5))", '{"value":0.5}'),
        ("str", "'é NaN'", '"é NaN"'),
        ("int", "np.int64(3)", "3"),
        ("list[float]", "map(float, [1])", "[1.0]"),
        ("list[list[float]]", "np.ones((1, 2))", "[[1.0,1.0]]"),
        ("np.ndarray", "np.ones((1, 2), int)", "[[1,1]]"),
        ("dict[int, float]", "dict(zip(np.arange(1), np.ones(1)))", '{"0":1.0}'),
        ("Any", "dict(zip(np.arange(1), np.ones(1, 'f')))", '{"0":1.0}'),
        ("Any", "{'a': np.ones(1), 'b': datetime.date(2025, 1, 2), 'c': Row(1.5)}",
         '{"a":[1.0],"b":"2025-01-02","c":{"value":1.5}}'),
        ("dict", r"{'a': [b'\xff\xfe\xfd'], 'b': File(b'a', 'a/b')}", '{"a":["//79"],"b":"data:a/b;base64,YQ=="}'),
        ("None", "None", "null"),
    ],
)  # fmt: skip
def test_a_reply_is_compact_labelled_json_with_only_what_is_declared(annotation, result, body):
    outcome = giving(annotation, result)
    assert (outcome.media_type, outcome.body.decode()) == ("application/json", body)


@pytest.mark.parametrize(
    "annotation, result, said",
    [
        ("Score", "Score(value=np.nan)", "NaN or infinity, and result['value'] is one"),
        ("Row", "Row(np.inf)", "result['value']"),
        ("np.ndarray", "np.array([[1, np.nan]], 'f')", "result[0][1]"),
        ("Any", "{'a': [np.float32('-inf')]}", "result['a'][0]"),
        ("Any", "{'a': map(float, ['nan'])}", "result['a'][0]"),
        ("float", "np.nan", "result is one"),
        ("Score", "{}", "value: Field required"),
        ("int", "2.5", "fractional part"),
        ("Any", "object()", "type object is not JSON serializable"),
        ("bytes", "'text'", "is text"),
        ("File", "File('text')", "must be bytes"),
        ("Iterator[str]", "'text'", "promises a stream"),
    ],
)
def test_a_result_that_is_not_strict_json_or_not_as_declared_fails(annotation, result, said):
    assert said in giving(annotation, result).bad_result


def test_bytes_and_files_have_their_types():
    raw, file = giving("bytes", r"b'\xff'"), giving("Any", "File(b'a,b', 'text/csv')")
    assert [(o.media_type, o.body) for o in (raw, file)] == [
        ("application/octet-stream", b"\xff"),
        ("text/csv", b"a,b"),
    ]


@pytest.mark.parametrize(
    "accept, kind", [("*/*", "png"), ("image/jpeg", "jpeg"), ("image/webp,image/*", "png"), ("image/webp", "webp")]
)
def test_a_picture_is_a_png_unless_another_format_is_asked_for(accept, kind):
    outcome = giving("Image.Image", "Image.new('RGBA', (3, 2))", accept=accept)
    assert outcome.media_type == f"image/{kind}" and Image.open(io.BytesIO(outcome.body)).format == kind.upper()


def test_a_reply_over_the_limit_fails():
    outcome = Handler("def predict() -> str: return 'a' * 9", max_response_size=10)(request())
    assert outcome.report["reason"] == "too_large"


def test_a_files_name_is_the_one_to_save_it_under():
    headers = giving("File", "File(b'1', 'text/csv', 'é \"a\".csv')").headers
    assert headers["content-disposition"] == "attachment; filename*=UTF-8''%C3%A9%20%22a%22.csv"
    assert "content-disposition" not in giving("File", "File(b'1', 'text/csv')").headers
