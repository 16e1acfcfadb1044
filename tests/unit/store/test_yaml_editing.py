"""Setting keys in a model's YAML file."""

import os

import pytest

from stoker.domain.errors import ConfigError
from stoker.store.yaml_editing import check_editable, set_keys
from support.other_user import NOBODY

VALUES = {"batchSize": 8, "maxBatchDelay": "auto"}
BOTH = "batchSize: 8\nmaxBatchDelay: auto\n"


@pytest.mark.parametrize(
    "before, after",
    [
        ("", BOTH),
        ("# only a comment", "# only a comment\n" + BOTH),
        (
            "a:   'é'  # one\n\n# two\nbatchSize:  '2'  # three",
            "a:   'é'  # one\n\n# two\nbatchSize:  8  # three\nmaxBatchDelay: auto\n",
        ),
        (
            "handler:\n    batchSize: 3\n    l: [1,\n      2]\n",
            "handler:\n    batchSize: 3\n    l: [1,\n      2]\n" + BOTH,
        ),
        ("handler:\n\tbatchSize: 3\n", "handler:\n\tbatchSize: 3\n" + BOTH),
        ("batchSize: 1\r\nx: .nan\r\n", "batchSize: 8\r\nx: .nan\r\nmaxBatchDelay: auto\r\n"),
        ("\ufeffbatchSize: 1\n", "\ufeff" + BOTH),
        ("batchSize:\nmaxBatchDelay: # none yet\n", "batchSize: 8\nmaxBatchDelay: auto # none yet\n"),
        ("batchSize: 1\nbatchSize: 2\n", "batchSize: 8\n" + BOTH),
        ("---\n  a: 1\n...\n", "---\n  a: 1\n  batchSize: 8\n  maxBatchDelay: auto\n...\n"),
        ("---\n", "---\n" + BOTH),
        ("n: &n 4\nbatchSize: *n\n", "n: &n 4\n" + BOTH),
        ("base: &b {batchSize: 2}\n<<: *b\n", "base: &b {batchSize: 2}\n<<: *b\n" + BOTH),
        ("prompt: |\n  batchSize: 1\n", "prompt: |\n  batchSize: 1\n" + BOTH),
        ('{"batchSize": 1, "a": {"b": 2}}', '{"batchSize": 8, "a": {"b": 2}, "maxBatchDelay": "auto"}'),
        ("{}\n", '{"batchSize": 8, "maxBatchDelay": "auto"}\n'),
    ],
)
def test_only_the_values_change(tmp_path, before, after):
    (path := tmp_path / "m.yaml").write_bytes(before.encode())
    check_editable(path, VALUES)
    assert path.read_bytes() == before.encode()
    set_keys(path, VALUES)
    assert path.read_bytes() == after.encode()
    assert os.listdir(tmp_path) == ["m.yaml"]


def test_a_file_in_utf_16_stays_in_it(tmp_path):
    (path := tmp_path / "m.yaml").write_text("# é\n", "utf-16")
    set_keys(path, VALUES)
    assert path.read_text("utf-16") == "# é\n" + BOTH


@pytest.mark.parametrize(
    "before, said",
    [
        ("batchSize: &n 4\nhandler: {size: *n}\n", "cannot be edited without changing its other keys"),
        ("prompt: |\n  no line end", "cannot be edited without changing its other keys"),
        ("a: [\n", "is not valid YAML"),
    ],
)
def test_an_edit_that_would_change_more_is_refused(tmp_path, before, said):
    (path := tmp_path / "m.yaml").write_text(before)
    with pytest.raises(ConfigError, match=said):
        set_keys(path, VALUES)
    assert path.read_text() == before


def test_a_link_stays_a_link_and_the_file_keeps_its_mode_and_owner(tmp_path):
    (real := tmp_path / "real.yaml").touch(0o640)
    owner = os.geteuid() or NOBODY
    os.chown(real, owner, -1)
    (link := tmp_path / "m.yaml").symlink_to(real)
    set_keys(link, VALUES)
    assert link.is_symlink() and real.read_text() == BOTH
    assert (real.stat().st_mode & 0o777, real.stat().st_uid) == (0o640, owner)


def test_a_missing_file_is_created_and_a_missing_folder_is_named(tmp_path):
    set_keys(tmp_path / "m.yaml", VALUES)
    assert (tmp_path / "m.yaml").read_text() == BOTH
    with pytest.raises(ConfigError, match=r"Cannot write .*gone/m.yaml: No such file"):
        set_keys(tmp_path / "gone" / "m.yaml", VALUES)
