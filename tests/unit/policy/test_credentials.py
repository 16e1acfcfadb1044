import pytest

from stoker.domain import secrets
from stoker.domain.capture import CapturedCall
from stoker.policy.credentials import without_credentials


@pytest.mark.parametrize(
    "header",
    [
        *(f"{name}: x" for name in ("Authorization", "proxy-authorization", "Cookie", "X-API-KEY", "apikey")),
        *(f"{name}: x" for name in ("X-Amz-Security-Token", "X-Amzn-Oidc-Data", "X-Auth", "X-Hub-Signature")),
        "X-Forwarded: Bearer abcdefghij",
        "X-User: eyJhbGciOiJIUzI1NiJ9.e30.abc",
        "Referer: https://example.com/page?sig=abc",
        "X-Amzn-SageMaker-Custom-Attributes: mode=fast,password=abc",
    ],
)
def test_a_header_is_known_by_its_name_or_its_value(header):
    name, value = header.split(": ")
    clean = without_credentials(CapturedCall("1", [(name.encode(), value.encode())], []))
    assert (clean.headers, clean.hidden) == ([(name.encode(), b"***")], [name])


def test_what_a_model_needs_is_kept():
    headers = [(name, b"7") for name in (b"X-Max-Tokens", b"X-Author", b"X-Keywords", b"ts_request_sequence_id")]
    body = b'{"tokens": "a b", "key": "C", "token": "the", "text": "my \\"password\\": \\"x\\""}'
    call = CapturedCall("1", headers, [("body", "application/json", body), ("key", "", b"C"), ("tokens", "", b"5")])
    assert without_credentials(call) == call


def test_fields_and_json_keys_are_known_by_their_names():
    body = b' {"a": {"OpenAI_API_Key" : "s\\"k", "password": "p"}, "text": "hi"}'
    clean = without_credentials(CapturedCall("1", [], [("access_token", "", b"t"), ("body", "", body)]))
    assert [content for _, _, content in clean.inputs] == [
        b"***",
        b' {"a": {"OpenAI_API_Key" : "***", "password": "***"}, "text": "hi"}',
    ]
    assert clean.hidden == ["access_token", "OpenAI_API_Key", "password"]


@pytest.mark.parametrize(
    "body",
    [
        *(b'{"%s": "SECRET"}' % key for key in (b"clientSecret", b"dbPassword", b"bearer_token", b"Cookie")),
        b'{"credentials": {"user": "SECRET", "more": [{"pass": "SECRET"}], "on": true}, "text": "hi"}',
        b'{"api_keys": ["SECRET", "SECRET"], "text": "hi"}',
        b'{"url": "https://example.com/a.jpg?size=2&X-Amz-Signature=SECRET&v=1"}',
        b'{"url": "https:\\/\\/example.com\\/a.jpg?sv=1\\u0026sig=SECRET"}',
        b'{"db": "postgres://me:SECRET@example.com/db"}',
        b"https://example.com/a.jpg?token=SECRET",
        b'{"header": "Bearer SECRET"}',
        b"use hf_SECRET for it",
    ],
)
def test_a_credential_in_a_body_is_replaced_and_the_rest_stays(body):
    clean = without_credentials(CapturedCall("1", [], [("body", "", body.replace(b"SECRET", b"s3cret" * 6))]))
    assert (clean.inputs[0][2], len(clean.hidden)) == (body.replace(b"SECRET", b"***"), 1)


def test_a_number_a_web_token_and_a_nested_field_are_hidden_too():
    body = b'{"password": 123456, "token": "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2ln", "n": 7}'
    clean = without_credentials(CapturedCall("1", [], [("body", "", body), ("user[password]", "", b"p")]))
    assert [content for _, _, content in clean.inputs] == [
        b'{"password": 0, "token": "eyJhbGciOiJIUzI1NiJ9.***", "n": 7}',
        b"***",
    ]


@pytest.mark.parametrize(
    "body",
    [
        b'{"url": "http://example.com:80/a?id=7&design=b", "valid_token": "a", "secretary": "Bearer of news"}',
        b"\x89PNG\r\n\x1a\n\x00?sig=abc",
    ],
)
def test_what_only_resembles_a_credential_stays(body):
    call = CapturedCall("1", [], [("body", "", body)])
    assert without_credentials(call) == call


def test_a_request_that_quotes_one_of_the_servers_keys_is_left_out(monkeypatch):
    for name in ("_keys", "_key_pattern", "_shortest"):
        monkeypatch.setattr(secrets, name, getattr(secrets, name))
    secrets.protect({"inference": "k3y-of-ours"})
    clean = without_credentials(CapturedCall("1", [(b"X-Note", b"k3y-of-ours")], [("body", "", b"use k3y-of-ours")]))
    assert "k3y" not in repr(clean) and clean.omitted


def test_a_json_key_is_found_anywhere_in_a_large_or_broken_body():
    for padding in range(16_350, 16_700, 7):
        body = b'{"a": "' + b"x" * padding + b'", "password": "hunter2", "api_key": "hunter2'
        [(_, _, content)] = without_credentials(CapturedCall("1", [], [("body", "", body)])).inputs
        assert content == body.replace(b"hunter2", b"***")
