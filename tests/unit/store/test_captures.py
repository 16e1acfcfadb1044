import json
import os
import sys
import threading
import time
import zipfile
from pathlib import Path

import pytest
from harness import wait_for

from stoker.domain.capture import CapturedCall, Inventory
from stoker.domain.errors import StokerError
from stoker.domain.spec import ModelSpec, Registration
from stoker.store import capture_writer
from stoker.store.capture_writer import MOST_INCIDENTS, CaptureWriter
from stoker.store.captures import capture_files, find_capture, is_capture, read_capture, write_capture
from support.captures import a_capture

SAMPLE = Path(__file__).parents[2] / "samples/captures/format-1.zip"
DAY = 86400


def call(size=1, id="1"):
    return CapturedCall(id, [(b"X-Odd", b"\xff")], [("bödy", "image/png", b"\0" * size)])


@pytest.fixture
def spec(tmp_path):
    return ModelSpec("m", "1.0", "handler.py", "python", tmp_path, None, {}, Registration("m"), sys.executable)


def stored(journal, number, size=1, age=0):
    path = journal / f"captures/{number:08x}-1.zip"
    path.parent.mkdir(exist_ok=True)
    write_capture(path, a_capture([call(size)], id=f"{number:08x}"))
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_a_capture_reads_back_as_it_was_written(tmp_path):
    capture = a_capture([call(), CapturedCall("2", [], [], ["Cookie"], "it was large")], [call(5)], output=["\ud800"])
    write_capture(tmp_path / "c", capture)
    assert read_capture(tmp_path / "c") == capture and is_capture((tmp_path / "c").read_bytes())


def test_the_sample_of_format_1_opens_whole(tmp_path):
    """If this fails, mend the code and never the sample."""
    capture = read_capture(SAMPLE)
    [[request]] = capture.batches
    assert (request.inputs, request.hidden) == ([("body", "text/plain", b"raise")], ["Authorization"])
    write_capture(tmp_path / "again", capture)
    before, after = (json.loads(zipfile.ZipFile(p).read("stoker-capture.json")) for p in (SAMPLE, tmp_path / "again"))
    assert after == before


def test_any_damage_is_refused(tmp_path):
    path = stored(tmp_path, 1, size=100)
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole[: len(whole) // 2], whole.replace(b"\0" * 100, b"\1" * 100)):
        path.write_bytes(damaged)
        with pytest.raises(StokerError, match="is not a whole capture"):
            find_capture(tmp_path, "00000001")


@pytest.mark.parametrize(
    ("index", "message"),
    [({"format": 2}, "Upgrade Stoker"), ({"format": 1, "batches": [[]]}, "no requests"), ([], "not a whole capture")],
)
def test_a_later_format_and_an_empty_capture_are_refused(tmp_path, index, message):
    with zipfile.ZipFile(tmp_path / "c", "w") as archive:
        archive.writestr("stoker-capture.json", json.dumps(index))
    with pytest.raises(StokerError, match=message):
        read_capture(tmp_path / "c")


def test_the_oldest_go_first_by_count_and_a_users_files_stay(tmp_path):
    for number in range(MOST_INCIDENTS + 2):
        stored(tmp_path, number, age=number)
    (tmp_path / "captures/notes.zip").touch()
    CaptureWriter(tmp_path, 2**30, DAY).close()
    assert list(capture_files(tmp_path)) == [f"{number:08x}" for number in range(MOST_INCIDENTS)]
    assert (tmp_path / "captures/notes.zip").exists()


def test_the_oldest_go_first_by_size(tmp_path):
    paths = [stored(tmp_path, number, size=40_000, age=number) for number in range(3)]
    CaptureWriter(tmp_path, 100_000, DAY).close()
    assert [path.exists() for path in paths] == [True, True, False]


def test_a_capture_expires_while_nothing_else_happens(tmp_path):
    path, writer = stored(tmp_path, 1), CaptureWriter(tmp_path, 2**30, 0.2)
    wait_for(lambda: not path.exists(), "the capture to expire")
    writer.close()


def test_a_slow_disk_holds_up_nobody_and_little_waits_for_it(tmp_path, spec, monkeypatch):
    free = threading.Event()
    monkeypatch.setattr(capture_writer, "take_inventory", lambda spec: free.wait() and Inventory())
    writer = CaptureWriter(tmp_path, 100_000, DAY)
    taken = [writer.offer(a_capture([call(10_000 + slot)]), spec, slot) for slot in (1, 2, 3)]
    free.set()
    writer.close()
    assert taken == [True, True, False] and len(find_capture(tmp_path, "0123abcd").batches) == 2


def test_a_folder_that_cannot_be_written_gets_one_warning(tmp_path, spec, caplog):
    (tmp_path / "captures").touch()
    writer = CaptureWriter(tmp_path, 100_000, DAY)
    for slot in (1, 2):
        writer.offer(a_capture([call()]), spec, slot)
    writer.close()
    assert caplog.text.count("Cannot keep failed requests") == 1
