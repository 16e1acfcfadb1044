import pytest

from stoker.domain.capture import CapturedCall, Inventory
from stoker.domain.incident import Kind
from stoker.policy.replaying import changes, doubts, is_turned_away
from support.captures import a_capture

WHOLE = [CapturedCall("1", [], [])]
HIDDEN = [CapturedCall("1", [], [], hidden=["Cookie"])]


@pytest.mark.parametrize(
    ("capture", "as_it_was", "once_edited"),
    [
        (a_capture(WHOLE), 0, 0),
        (a_capture(WHOLE, [CapturedCall("2", [], [], omitted="it was large")]), 1, 1),
        (a_capture(WHOLE, tuning={"sequence_batching": True}), 1, 1),
        (a_capture(WHOLE, kind=Kind.GPU_ERROR), 1, 1),
        (a_capture(HIDDEN), 1, 0),
        (a_capture(WHOLE, kind=Kind.OUT_OF_MEMORY), 1, 0),
        (a_capture(WHOLE, kind=Kind.CRASH, signal="SIGKILL"), 1, 0),
        (a_capture(WHOLE, kind=Kind.CRASH, signal="SIGSEGV"), 0, 0),
    ],
)
def test_what_the_capture_lacks_leaves_a_doubt(capture, as_it_was, once_edited):
    found = [len(doubts(capture, is_edited, has_gpu=False, is_turned_away=False)) for is_edited in (False, True)]
    assert found == [as_it_was, once_edited]


def test_being_turned_away_for_a_hidden_credential_is_no_mend():
    assert doubts(a_capture(HIDDEN), is_edited=True, has_gpu=False, is_turned_away=True)


def test_any_refusal_may_be_of_a_hidden_field_but_only_some_of_a_hidden_header():
    header, field = (CapturedCall("1", [(b"Cookie", b"***")], [], hidden=[name]) for name in ("Cookie", "api_key"))
    assert [is_turned_away(header, status) for status in (200, 401, 422)] == [False, True, False]
    assert [is_turned_away(field, status) for status in (200, 401, 422)] == [False, True, True]


def test_packages_that_were_added_removed_or_changed_are_listed():
    then, now = Inventory("3.10.1", {"a": "1", "b": "1", "c": "1"}), Inventory("3.12.0", {"a": "1", "b": "2", "d": "1"})
    assert changes(then, now) == [("Python", "3.10.1", "3.12.0"), ("b", "1", "2"), ("c", "1", None), ("d", None, "1")]
    assert changes(Inventory(), now) == []
