"""Carries archives to nodes that share no disk: from the store to the coordinator, and from there to each replica."""

import asyncio
from pathlib import Path
from typing import Any

import ray

from stoker.store.models import Package
from stoker.store.pack import Contents, pack
from stoker.store.pretrained import MODEL_FILES, external_data
from stoker.store.targets import split_function

_PIECE = 16 << 20  # so that no archive has to fit in memory, or in Ray's object store


def as_one_file(package: Package, location: str, folder: Path) -> Path:
    """The archive itself if it is on this disk, or else one that is made in `folder`."""
    source, contents = Path(split_function(location)[0]).expanduser(), Contents()
    if source.is_file() and source.suffix not in (".py", *MODEL_FILES):
        return source
    if source.is_file():
        for file in (source, *external_data(source)):  # the folder that it is in could be anything
            contents.add_file(file)
    else:
        contents.add_folder(package.directory)
    manifest = package.manifest or {"model": {"modelName": package.name, "handler": package.handler}}
    pack(folder / "model.mar", contents, manifest, form="zip-store")
    return folder / "model.mar"


def send(coordinator: Any, archive_id: str, path: Path) -> None:
    with path.open("rb") as file:
        while piece := file.read(_PIECE):
            ray.get(coordinator.append_piece.remote(archive_id, piece))


async def fetch(coordinator: Any, archive_id: str, path: Path) -> None:
    with path.open("wb") as file:
        while piece := await coordinator.read_piece.remote(archive_id, file.tell(), _PIECE):
            await asyncio.to_thread(file.write, piece)
