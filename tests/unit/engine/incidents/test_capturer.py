import asyncio
import os
import sys
from dataclasses import replace

import pytest

from stoker.config.settings import Settings
from stoker.domain.call import Call
from stoker.domain.spec import ModelSpec, Origin, Registration, Tuning
from stoker.engine.incidents.capturer import Capturer
from stoker.store.captures import capture_files, find_capture
from support.captures import a_capture

INCIDENT = a_capture().incident


def capture(journal, calls, wish=Registration("m.mar"), **tuning):  # noqa: B008
    """`calls` has the time and the body of each failure. Gives what the journal holds afterwards."""
    now = 0
    settings = Settings(capture_failures=True, journal_dir=journal, model_store=journal / "store")
    capturer = Capturer(settings, lambda: now)
    spec = ModelSpec("m", "1.0", "handler.py", "python", journal, None, {}, wish, sys.executable)
    for now, body in calls:  # noqa: B007
        capturer.offer(INCIDENT, spec, Tuning(**tuning), [Call("1", "m", None, [], [("body", "", body)] * bool(body))])
    asyncio.run(capturer.close())
    return find_capture(journal, INCIDENT.id)


def test_the_first_three_batches_are_kept_and_then_one_a_minute(tmp_path):
    found = capture(tmp_path, [(0, b"a"), (0, b"b"), (1, b"c"), (2, b"d"), (60, b"e"), (61, b"f"), (62, b"g")])
    assert sorted(call.inputs[0][2] for [call] in found.batches) == [b"b", b"c", b"f"]


def test_a_continuous_batch_past_its_first_step_is_marked_as_incomplete(tmp_path):
    [[call]] = capture(tmp_path, [(0, b"")], continuous_batching=True).batches
    assert "continuous batch" in call.omitted


@pytest.mark.parametrize(
    ("wish", "path", "url"),
    [
        (Registration("m.mar"), "store/m.mar", ""),
        (Registration("https://example.com/m.mar"), "", "https://example.com/m.mar"),
        (Registration("https://example.com/m.mar?sig=abc", origin=Origin("copy.mar", "0f")), "store/copy.mar", ""),
        (Registration("hf://org/name", origin=Origin("hf://org/name@0f")), "", "hf://org/name@0f"),
        (Registration("https://user:word@example.com/m.mar"), "", ""),
    ],
)
def test_the_models_place_is_noted_without_credentials(tmp_path, wish, path, url):
    model = capture(tmp_path, [(0, b"a")], wish).model
    assert (model.path, model.url) == (path and str(tmp_path / path), url)


def test_captures_expire_after_capturing_was_turned_off(tmp_path):
    capture(tmp_path, [(0, b"a")])
    os.utime(*capture_files(tmp_path)[INCIDENT.id], (0, 0))
    asyncio.run(Capturer(replace(Settings(), journal_dir=tmp_path), lambda: 0).close())
    assert not capture_files(tmp_path)
