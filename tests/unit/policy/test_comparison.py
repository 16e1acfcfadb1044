import pytest

from stoker.policy.comparison import judge
from stoker.policy.differences import Answer, Tolerance

CHOICE = '{"object": "text_completion", "choices": [{"index": 0, "text": "%s"}]}'
TENSOR = '{"model_name": "m", "outputs": [{"name": "y", "shape": [1], "data": [%d]}]}'


def judged(old, new):
    """Each side is its answers, separated by bars. A number after # is a status."""

    def answers(side):
        return [
            Answer(int(each[1:]), b"") if each[:1] == "#" else Answer(200, each.encode()) for each in side.split("|")
        ]

    return judge(answers(old), answers(new), Tolerance())


@pytest.mark.parametrize(
    ("old", "new", "verdict", "paths"),
    [
        ("[0.5]|[0.50001]", "[0.50002]", "same", []),
        ('["a", 1]|["a", 2]', '["a", 9]', "varies", ["$[1]"]),
        ('{"a": 1, "b": [1]}|{"a": 1, "b": [2, 3]}', '{"a": 1, "b": [4, 5, 6]}', "varies", ["$.b"]),
        ('{"a": 1, "b": {"x": 1}}|{"a": 1, "b": {"y": 1}}', '{"a": 1, "b": {"z": 1}}', "varies", ["$.b"]),
        ('["a", 1]|["a", null]', '["a", null]', "varies", ["$[1]"]),
        ('["a", 1]|["a", 2]', '["b", 9]', "differs", ["$[0]"]),
        ('["a", 1]|["a", 2]', '["a", null]', "differs", ["$[1]"]),
        ('["a", 1]|["a", 2]', "plain text", "differs", ["body"]),
        ('{"a": 1, "t": 1}|{"a": 1, "t": 2}', '{"a": 1}', "differs", ["$.t"]),
        ('{"a": [], "ab": 1}|{"a": [1], "ab": 1}', '{"a": [], "ab": 2}', "differs", ["$.ab"]),
        ("[1]|[1]", "[1]|[2]", "differs", ["$[0]"]),
        ("[1]|[1]", "[1]|#503", "differs", ["status"]),
        ("#400", "#503", "differs", ["status"]),
        ("", "[1]", "differs", ["body"]),
        ("[1, 2]|[3, 4]", "[1, 2]", "unknown", ["$[0]", "$[1]"]),
        ("one|two", "three", "unknown", ["body"]),
        ("[1]|[1, 2]", "[7]", "unknown", ["$"]),
        (CHOICE % "a" + "|" + CHOICE % "b", CHOICE % "", "unknown", ["$.choices[0].text"]),
        (TENSOR % 1 + "|" + TENSOR % 2, TENSOR % 99, "unknown", ["$.outputs[0].data[0]"]),
        ("#503", "#503", "unknown", []),
        ("#302", "#302", "unknown", []),
        ("#503|[1]", "[1]", "unknown", []),
        ("", "", "unknown", []),
    ],
)
def test_only_what_was_compared_is_called_the_same(old, new, verdict, paths):
    found = judged(old, new)
    assert (found.verdict, [each.path for each in found.differences] or found.varying) == (verdict, paths)
    assert bool(found.reason) == (verdict == "unknown")


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("application/json", "Application/JSON; charset=UTF8", "same"),
        ("multipart/mixed; boundary=a", "multipart/mixed; boundary=b", "same"),
        ("", "application/json", "same"),
        ("application/json", "", "differs"),
        ("application/json", "text/plain", "differs"),
        ("text/plain", "text/plain; charset=latin-1", "differs"),
        ("text/plain", "text/plain|text/html", "differs"),
        ("text/plain|text/html", "text/html", "varies"),
    ],
)
def test_the_new_side_must_keep_the_media_type_that_the_old_one_sends(old, new, verdict):
    olds, news = ([Answer(200, b"[1]", each) for each in side.split("|")] for side in (old, new))
    assert judge(olds, news, Tolerance()).verdict == verdict


def test_an_answer_that_varies_is_no_excuse_for_another_media_type():
    olds = [Answer(200, body, "image/png") for body in (b"one", b"two")]
    found = judge(olds, [Answer(200, b"three", "image/jpeg")], Tolerance())
    assert list(map(str, found.differences)) == ["content-type: image/png -> image/jpeg"]
