"""What `--input` reads."""

import os

import pytest

from stoker.check import samples
from stoker.check.samples import read_samples
from stoker.domain.errors import ConfigError


def test_a_folder_is_read_in_order_with_its_subfolders_and_without_litter(tmp_path):
    for name in ("b.json", "a.txt", "a.txt~", ".DS_Store", "Thumbs.db", "cats/1.jpg", ".git/HEAD"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    found = [(each.name.removeprefix(f"{tmp_path}/"), each.media_type) for each in read_samples([tmp_path], None)]
    assert found == [("a.txt", "text/plain"), ("b.json", "application/json"), ("cats/1.jpg", "image/jpeg")]
    assert [each.media_type for each in read_samples([tmp_path / ".DS_Store"], "text/csv")] == ["text/csv"]


def test_what_cannot_be_a_sample_is_named(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="There are no files in"):
        read_samples([tmp_path], None)
    with pytest.raises(ConfigError, match=r"Cannot read .*missing: No such file"):
        read_samples([tmp_path / "missing"], None)
    monkeypatch.setattr(samples, "_MOST_BYTES", 5)
    (tmp_path / "a").write_text("123456")
    with pytest.raises(ConfigError, match="more than 1 GB"):
        read_samples([tmp_path], None)


def test_linked_folders_are_read_once_and_pipes_are_left_out(tmp_path):
    for folder in ("inputs", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "elsewhere/a.txt").write_text("a")
    (tmp_path / "inputs/more").symlink_to("../elsewhere")
    (tmp_path / "inputs/loop").symlink_to(".")
    os.mkfifo(tmp_path / "inputs/pipe")
    assert [each.name for each in read_samples([tmp_path / "inputs"], None)] == [f"{tmp_path}/inputs/more/a.txt"]
