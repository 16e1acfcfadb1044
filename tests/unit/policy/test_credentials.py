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
