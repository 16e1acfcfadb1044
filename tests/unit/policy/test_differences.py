import pytest

from stoker.policy.differences import Answer, Tolerance, differences


def between(old, new, **options):
    return [str(each) for each in differences(Answer(200, old), Answer(200, new), **options)]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'{"a": 1, "b": [2]}', b'{\n  "b": [\n    2\n  ],\n  "a": 1\n}'),
        (b"[0.731058, 1e-7]", b"[0.731061, 3e-7]"),
        (b"[1, 0]", b"[1.0, 0.00001]"),
        (b"[NaN, Infinity]", b"[NaN,Infinity]"),
        (b"[33554432.0]", b"[33554436.0]"),
        (b"[250000.31, 1e200]", b"[250000.34, 1.000000000000001e200]"),
        (b"[2e-5, 0.0]", b"[2.001e-5, 3e-8]"),
        (b'"\\u00e9"', '"é"'.encode()),
        (b"\xff\x00", b"\xff\x00"),
        (b"", b""),
    ],
)
def test_layout_and_rounding_are_no_difference(old, new):
    assert between(old, new) == []


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (b'{"a": {"b": [0.5, 0.25]}}', b'{"a": {"b": [0.5, 0.26]}}', ["$.a.b[1]: 0.25 -> 0.26"]),
        (b'{"tabby cat": 1}', b'{"lynx": 1}', ['$["tabby cat"]: 1 -> (missing)', "$.lynx: (missing) -> 1"]),
        (b'{"a": null}', b"{}", ["$.a: null -> (missing)"]),
        (b"[1, 2]", b"[3]", ["$: 2 items -> 1 item", "$[0]: 1 -> 3"]),
        (b"[100001]", b"[100002]", ["$[0]: 100001 -> 100002"]),
        (b"[100001.0]", b"[100002.0]", ["$[0]: 100001.0 -> 100002.0"]),
        (b"[12345678901]", b"[12345678902]", ["$[0]: 12345678901 -> 12345678902"]),
        (b"[1798704075.5]", b"[1798790475.5]", ["$[0]: 1798704075.5 -> 1798790475.5"]),
        (b"[1798675200.0]", b"[1798761600.0]", ["$[0]: 1798675200.0 -> 1798761600.0"]),
        (b"[12345678901.0]", b"[12345678902]", ["$[0]: 12345678901.0 -> 12345678902"]),
        (b"[250000.5]", b"[250200.5]", ["$[0]: 250000.5 -> 250200.5"]),
        (b'{"id": 7, "risk": 2e-5}', b'{"id": 7, "risk": 9e-5}', ["$.risk: 2e-05 -> 9e-05"]),
        (b'{"created": 1}', b'{"created": 2}', ["$.created: 1 -> 2"]),
        (b"[[true]]", b"[[1]]", ["$[0][0]: true -> 1"]),
        (b'["1"]', b"[1]", ['$[0]: "1" -> 1']),
        (b"[NaN]", b"[0.5]", ["$[0]: NaN -> 0.5"]),
        (b"[Infinity]", b"[1e308]", ["$[0]: Infinity -> 1e+308"]),
        (b"[]", b"{}", ["$: [] -> {}"]),
        (b"cat", b"cat\n", ['body: "cat" -> "cat\\n"']),
        (b'"cat"', b"cat", ['body: "\\"cat\\"" -> "cat"']),
        (b"\xff\x01\x02", b"\xff\x01", ["body: 3 bytes, 02 at 2 -> 2 bytes, ending at 2"]),
        (b"[1]", "[1]".encode("utf-16"), ["body: 3 bytes, 5b315d at 0 -> 8 bytes, fffe5b00 at 0"]),
    ],
)
def test_each_difference_is_named_by_its_path(old, new, expected):
    assert between(old, new) == expected


@pytest.mark.parametrize(
    "reply",
    [
        b'{"id": "1", "model_name": "m", "model_version": "N.0", "outputs": [{"data": ["TEXT"]}]}',
        b'{"id":"1","model_name":"m","model_version":"N.0","outputs":[{"name":"y"}]}\xff\x00TEXT',
        b'{"id":"cmpl-a-N","object":"text_completion","created":17N,"choices":[{"text":"TEXT"}]}',
        b'data: {"id":"chatcmpl-N","object":"chat.completion.chunk","created":17N,"choices":["TEXT"]}\n\n' * 40,
    ],
)
def test_what_a_protocol_stamps_on_an_answer_is_no_difference(reply):
    old, new = reply.replace(b"N", b"1"), reply.replace(b"N", b"22")
    assert between(old, new) == []
    assert len(between(old, new.replace(b"TEXT", b"other"))) == 1


def test_another_status_is_the_only_difference_reported():
    assert list(map(str, differences(Answer(200, b"1"), Answer(503, b"2")))) == ["status: 200 -> 503"]


def test_long_texts_are_quoted_where_they_part():
    [found] = between(b"a" * 5000 + b"old" + b"z" * 5000, b"a" * 5000 + b"new" + b"z" * 5000)
    assert "aaold" in found and "aanew" in found and len(found) < 200


def test_the_tolerance_and_the_number_reported_can_be_chosen():
    assert between(b"0.5", b"0.52", tolerance=Tolerance(0.1, 0)) == []
    assert between(b"0.5", b"0.5000001", tolerance=Tolerance(0, 0)) == ["$: 0.5 -> 0.5000001"]
    assert between(b"250000.5", b"250200.5", tolerance=Tolerance(0.01, 0)) == []
    assert between(b"[250000.5]", b"[250200.5]", tolerance=Tolerance(absolute=500)) == []
    assert between(b"2e-5", b"9e-5", tolerance=Tolerance(absolute=0.001)) == []
    old, new = (str([number] * 30).encode() for number in (1, 2))
    assert [len(between(old, new, most=most)) for most in (1, None)] == [1, 30]


@pytest.mark.parametrize("old", [b"[" * 100_000, b"9" * 400, b"9" * 5000])
def test_json_beyond_what_python_holds_still_differs(old):
    assert len(between(old, b"0.5")) == 1
