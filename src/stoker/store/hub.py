"""Turns `hf://ORG/NAME[@REVISION]` into a folder.

The download runs in a process of its own, `hub_download.py`. So the front stays free of the Hub's libraries and their
threads, and a server that is told to stop need not wait for a download.
"""

import contextlib
import json
import logging
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

from stoker.domain.tasks import CannotServe
from stoker.store.pretrained import require
from stoker.store.scratch import Scratch, remove_tree
from stoker.store.urls import shown

log = logging.getLogger(__name__)

SCHEME = "hf://"
_ADDRESS = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)/?(?:@(\w[\w./+-]*))?", re.ASCII)
_SECONDS_BETWEEN_REPORTS = 3


@dataclass(frozen=True)
class HubModel:
    """One commit of a model on the Hub. `folder` holds links to its files in the Hub's cache."""

    id: str
    commit: str
    handler: str
    folder: Path

    @property
    def url(self) -> str:
        return f"{SCHEME}{self.id}@{self.commit}"

    @property
    def manifest(self) -> dict[str, str]:
        """The `model` part. A repository's own manifest, handler and YAML would be remote code, and are never read."""
        name = self.id.partition("/")[2]
        return {"modelName": name, "handler": self.handler, "hubId": self.id, "hubCommit": self.commit}


def is_on_hub(location: str) -> bool:
    return location.startswith(SCHEME)


def split_address(url: str) -> tuple[str, str]:
    """The model's id and its revision."""
    found = _ADDRESS.fullmatch(url)
    if not found or ".." in url:
        raise CannotServe(
            f"{shown(url)} is not the address of a model on the Hub.",
            "Write hf://ORG/NAME or hf://ORG/NAME@REVISION, such as hf://sentence-transformers/all-MiniLM-L6-v2.",
        )
    return found[1], found[2] or "main"


@contextlib.contextmanager
def download_progress(say: Callable[[str], None]) -> Iterator[None]:
    """For a command that shows no log."""

    class Listener(logging.Handler):
        """Passes each line on."""

        def emit(self, record: logging.LogRecord) -> None:
            say(record.getMessage())

    listener, level = Listener(), log.level
    log.addHandler(listener)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(listener)
        log.setLevel(level)


def fetch_model(url: str, scratch: Scratch, handler: str | None, *, with_code: bool) -> HubModel:
    """Blocking. The caller removes the folder. `handler` is that of the task, if the operator has named one."""
    model_id, revision = split_address(url)
    require(["huggingface_hub"], url)
    outcome = _download({"id": model_id, "revision": revision, "handler": handler, "with_code": with_code}, scratch)
    # The cache's own folder may also hold Python files that another program fetched, and a worker would import those.
    folder, snapshot = scratch.new_folder("hub"), Path(outcome["snapshot"])
    try:
        for name in outcome["files"]:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(snapshot / name)
    except BaseException:
        remove_tree(folder)
        raise
    return HubModel(model_id, snapshot.name, outcome["handler"], folder)


def _download(order: dict[str, Any], scratch: Scratch) -> dict[str, Any]:
    with contextlib.ExitStack() as cleanup:
        folder = scratch.new_folder("download")
        cleanup.callback(remove_tree, folder)
        report, errors = folder / "report.json", cleanup.enter_context((folder / "errors").open("w+", errors="replace"))
        process = subprocess.Popen(
            [sys.executable, "-m", "stoker.store.hub_download", json.dumps(order), str(report), os.getcwd()],
            cwd=folder,  # `-m` imports from the working directory
            env={"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ},
            stdin=subprocess.PIPE,  # it ends when this closes, as it does if the server is killed
            stdout=errors,
            stderr=errors,
            start_new_session=True,
        )
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        next_report, has_reported = 0.0, False
        while process.poll() is None:
            scratch.stopping.wait(0.05)
            scratch.give_up_if_stopping()
            if monotonic() > next_report and (total := (state := _read(report)).get("total")):
                log.info("Downloading %s: %.0f of %.0f MB", order["id"], state["done"] / 1e6, total / 1e6)
                next_report, has_reported = monotonic() + _SECONDS_BETWEEN_REPORTS, True
        outcome = _read(report)
        if "problem" in outcome:
            raise CannotServe(outcome["problem"], outcome["fix"])
        if "files" not in outcome:
            errors.seek(0)
            reason = (errors.read().strip().splitlines() or [f"it ended with status {process.returncode}"])[-1]
            raise CannotServe(
                f"The download of {order['id']} failed: {reason[:500]}",
                "Check the network, and that the Hub's cache (HF_HOME) can be written to and has room.",
            )
    if outcome["offline"]:
        log.warning("The Hub cannot be reached, so %s is served as it is in the cache.", order["id"])
    elif has_reported:
        log.info("Downloaded %s", order["id"])
    return outcome


def _read(report: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(report.read_bytes()))
    except FileNotFoundError:
        return {}
