"""Reads what `--input` names: files, and folders of files. Each file is the body of one request."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from stoker.check.answers import Sample
from stoker.domain.errors import ConfigError

_MOST_BYTES = 1 << 30  # all samples are held in memory
_LITTER = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")


def read_samples(paths: Sequence[Path], content_type: str | None) -> list[Sample]:
    """A folder is read in order of name, with its subfolders and without its hidden files."""
    samples, size = [], 0
    for path in paths:
        files = list(_files_in(path)) if path.is_dir() else [path]
        if not files:
            raise ConfigError(f"There are no files in {path}.", "Put the body of one request in each file.")
        for file in files:
            samples.append(Sample.read(file, content_type))
            size += len(samples[-1].content)
            if size > _MOST_BYTES:
                raise ConfigError("The inputs hold more than 1 GB.", "Name a folder with a part of them.")
    return samples


def _files_in(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()  # links between folders may form a loop
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_is_wanted, folders))
        paths = (Path(parent, name) for name in sorted(filter(_is_wanted, files)))
        # A pipe that lies about would never end. A broken link is kept, so that reading it names it.
        yield from (path for path in paths if os.path.isfile(path) or not os.path.exists(path))


def _is_wanted(name: str) -> bool:
    return not (name.startswith(".") or name.endswith("~") or name in _LITTER)
