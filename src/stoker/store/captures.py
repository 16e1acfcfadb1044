"""The capture file: a zip of `stoker-capture.json` and one member for each input of each request.

A server keeps one file for each failed batch, as `captures/INCIDENT-N.zip` in its journal. An export holds them all.
"""

import contextlib
import json
import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from stoker.domain.capture import Capture, CapturedCall
from stoker.domain.errors import StokerError
from stoker.system.files import atomic_write

FORMAT = 1
_INDEX = "stoker-capture.json"
_NAME_AT = 30  # where a zip has the name of its first member
_MOST_UNPACKED = 4 << 30
_FILE_NAME = re.compile(r"([0-9a-f]{8})-\d\.zip")


def write_capture(path: Path, capture: Capture) -> None:
    """Only its owner can read the file."""
    members: dict[str, bytes] = {}

    def listed(call: CapturedCall, place: str) -> dict[str, Any]:
        inputs = []
        for number, (name, media_type, content) in enumerate(call.inputs, 1):
            members[member := f"{place}/input-{number}"] = content
            inputs.append((name, media_type, member))
        headers = [[part.decode("latin-1") for part in header] for header in call.headers]
        return {**vars(call), "headers": headers, "inputs": inputs}

    index = {"format": FORMAT, **msgspec.to_builtins(replace(capture, batches=[]))}
    index["batches"] = [
        [listed(call, f"batch-{number}/request-{place}") for place, call in enumerate(batch, 1)]
        for number, batch in enumerate(capture.batches, 1)
    ]
    with atomic_write(path, private=True) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_INDEX, json.dumps(index, indent=1))
        for member, content in members.items():
            archive.writestr(member, content)


def is_capture(content: bytes) -> bool:
    """By its first bytes, so that one that was cut short is refused as damaged and not taken for something else."""
    return content.startswith(b"PK") and content.startswith(_INDEX.encode(), _NAME_AT)


def read_capture(path: Path) -> Capture:
    """Raises StokerError unless the file is whole."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MOST_UNPACKED:
                raise ValueError("it unpacks to more than 4 GB")
            index = json.loads(archive.read(_INDEX))
            if index["format"] != FORMAT:
                message = f"{path} is a capture of format {index['format']}, and this Stoker reads format {FORMAT}."
                raise StokerError(message, "Upgrade Stoker.")
            batches = [[_call(call, archive) for call in batch] for batch in index["batches"]]
            if not (batches and all(batches)):
                raise ValueError("it holds no requests")
            return replace(msgspec.convert(index | {"batches": []}, Capture), batches=batches)
    except OSError as error:
        raise StokerError(f"Cannot read {path}: {error.strerror}.") from None
    except (
        *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
        *(ValueError, LookupError, TypeError, AttributeError, msgspec.ValidationError),
    ) as error:
        raise StokerError(f"{path} is not a whole capture.", f"It is damaged, or something else ({error}).") from None


def _call(fields: dict[str, Any], archive: zipfile.ZipFile) -> CapturedCall:
    return replace(
        msgspec.convert(fields | {"headers": [], "inputs": []}, CapturedCall),
        headers=[(name.encode("latin-1"), value.encode("latin-1")) for name, value in fields["headers"]],
        inputs=[(str(name), str(media_type), archive.read(member)) for name, media_type, member in fields["inputs"]],
    )


# A journal's captures


def captures_folder(journal: Path) -> Path:
    return journal / "captures"


def capture_files(journal: Path) -> dict[str, list[Path]]:
    """By incident. Both the incidents and the files of each come in order of age, the latest first."""
    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for path in captures_folder(journal).iterdir():
            if named := _FILE_NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):  # a server has just removed it
                    found.append((path.stat().st_mtime_ns, named[1], path))
    files: dict[str, list[Path]] = {}
    for _, id, path in sorted(found, reverse=True):
        files.setdefault(id, []).append(path)
    return files


def find_capture(journal: Path, id: str) -> Capture | None:
    """All that the journal has of one incident. A batch that failed several times is there once."""
    try:
        parts = [read_capture(path) for path in capture_files(journal).get(id, [])]
    except OSError as error:
        raise StokerError(f"Cannot read {captures_folder(journal)}: {error.strerror}.") from None
    batches: dict[object, list[CapturedCall]] = {}
    for batch in (batch for part in parts for batch in part.batches):
        batches.setdefault(tuple((*call.headers, *call.inputs, call.omitted) for call in batch), batch)
    return replace(parts[0], batches=list(batches.values())) if parts else None
