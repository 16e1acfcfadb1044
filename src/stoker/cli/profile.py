"""`stoker profile`."""

import asyncio
import contextlib
import linecache
import os
import re
import signal
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from json import dumps
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from cyclopts import Parameter, validators

from stoker.check.answers import duration
from stoker.cli.flags import JournalFlag, ServerConfigFlag
from stoker.cli.interrupts import run_until_signal
from stoker.cli.running import ask, journal_folder
from stoker.domain.errors import ConfigError, StokerError
from stoker.domain.secrets import redact
from stoker.policy.incident_text import harmless
from stoker.policy.profile import Frame, Samples, hottest, read_folded, select
from stoker.system import py_spy
from stoker.system.files import atomic_write
from stoker.telemetry.flame_graph import flame_graph
from stoker.telemetry.terminal import BOLD, paint, print_table, progress
from stoker.wire.libraries import is_within

_FORMAT_VERSION = 1
_MOST_WORKERS = 8  # each takes two py-spy processes, and they all run the same code
_MOST_LINES = 8
_LEAST_SHARE = 0.005
_BAR = 30
_LONGEST_SOURCE = 70
_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages/|lib/python3[.\d]*/|(?=stoker/(?:worker|wire|shims|tasks)/))")


@dataclass
class _Profile:
    """Owns what was seen of one model version."""

    model: str
    folder: str  # of the model's own files
    seconds: float = 0.0
    requests: int = 0
    stages: dict[str, float] = field(default_factory=dict)  # the mean seconds of a request
    workers: int = 0  # those that were sampled
    samples: Samples = field(default_factory=lambda: Samples(Counter(), 0, 0))
    refusal: StokerError | None = None  # why there are no samples
    graph: Path | None = None

    def is_own(self, frame: Frame) -> bool:
        return is_within(frame.file, [self.folder]) and not _LIBRARY.match(frame.file)


def profile(
    model: str,
    /,
    *,
    seconds: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=3600))] = 10,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    json: bool = False,
    config: ServerConfigFlag = None,
    journal: JournalFlag = None,
) -> None:
    """Show where a running model spends its time, without stopping its workers, and write a flame graph.

    Run it in the server's working directory, while requests come in. Example: `stoker profile resnet`

    Parameters
    ----------
    model
        NAME, or NAME/VERSION.
    seconds
        How many seconds to sample for. The default is 10.
    output
        The SVG file for the flame graph. By default a new one in this folder.
    json
        Print JSON.
    """
    folder = journal_folder(config, journal)
    before = _describe(folder, model)
    name, version = before["name"], before["version"]
    graph = output or Path(re.sub(r"[^\w.-]", "_", name) + time.strftime("-%Y%m%d-%H%M%S.svg"))
    if graph.suffix.lower() != ".svg":
        raise ConfigError(f"The flame graph is an SVG file, and {graph} is not named as one.")
    if not os.access(graph.parent, os.W_OK):
        raise ConfigError(f"Cannot write {graph}: its folder is missing or read-only.", "Name a file with --output.")
    if not before["pids"]:
        raise StokerError(f"{name} {version} has no worker that is ready.", "`stoker status` shows its state.")

    found, began = _Profile(f"{name} {version}", before["directory"]), time.monotonic()
    with progress(f"Sampling {found.model} for {seconds} s"):
        try:
            if before["pidNamespace"] != py_spy.pid_namespace():
                raise StokerError("The workers cannot be seen from here.", "Run this inside the server's container.")
            sampling = _sample(found, before["pids"][:_MOST_WORKERS], seconds)
            run_until_signal(sampling, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
        except StokerError as refusal:
            found.refusal = refusal
        time.sleep(max(0.0, began + seconds - time.monotonic()))  # the stages need no permission
    found.seconds = time.monotonic() - began
    with contextlib.suppress(StokerError):  # the samples are worth having even if the model has gone
        _take_stages(found, before, _describe(folder, f"{name}/{version}"))
    try:
        if found.samples.busy:
            _write_graph(found, graph)
    finally:
        if json:
            print(dumps(_to_json(found), indent=2))
        else:
            _print(found)
    if found.refusal:
        raise found.refusal


def _describe(folder: Path, model: str) -> Any:
    if (found := ask(folder, f"/stages/{quote(model)}")) is None:
        raise StokerError(
            f"No running server was found through {folder}.", "Run this in its folder, or pass --journal."
        )
    return found


async def _sample(found: _Profile, pids: Sequence[int], seconds: int) -> None:
    runs = [[asyncio.create_task(py_spy.record(pid, seconds, idle)) for idle in (True, False)] for pid in pids]
    await asyncio.gather(*(run for pair in runs for run in pair), return_exceptions=True)
    each = [select(*(read_folded(run.result()) for run in pair)) for pair in runs]
    busy = sum((samples.busy for samples in each), found.samples.busy)
    found.samples = Samples(busy, sum(samples.idle for samples in each), sum(samples.turns for samples in each))
    found.workers = sum(bool(samples.turns) for samples in each)


def _take_stages(found: _Profile, before: dict[str, Any], after: dict[str, Any]) -> None:
    requests = after["requests"] - before["requests"]
    gained = {stage: total - before["seconds"][stage] for stage, total in after["seconds"].items()}
    if requests > 0 and min(gained.values()) >= 0:  # the totals begin again if the model is registered again
        found.requests, found.stages = requests, {stage: each / requests for stage, each in gained.items()}


def _write_graph(found: _Profile, path: Path) -> None:
    title = f"{found.model}: {found.samples.busy.total():,} samples in {found.seconds:.0f} s"
    try:
        with atomic_write(path) as file:
            file.write(flame_graph(title, found.samples.busy, found.is_own).encode())
    except OSError as error:
        raise StokerError(f"Cannot write {path}: {error.strerror}.") from None
    found.graph = path


def _lines(found: _Profile, only_own: bool) -> list[dict[str, Any]]:
    ranked = hottest(found.samples.busy, found.is_own) if only_own else hottest(found.samples.busy)
    return [
        {**frame._asdict(), "share": share, "source": redact(linecache.getline(frame.file, frame.line).strip())}
        for frame, share in ranked[:_MOST_LINES]
        if share >= _LEAST_SHARE
    ]


def _to_json(found: _Profile) -> dict[str, Any]:
    samples = found.samples
    return {
        "version": _FORMAT_VERSION,
        "model": found.model,
        "seconds": found.seconds,
        "requests": found.requests,
        "stage_seconds": found.stages,
        "workers_sampled": found.workers,
        "busy_share": 1 - samples.idle / samples.turns if samples.turns else None,
        "own_lines": _lines(found, only_own=True),
        "innermost_lines": _lines(found, only_own=False),
        "flame_graph": str(found.graph) if found.graph else None,
        "error": str(found.refusal) if found.refusal else None,
    }


def _print(found: _Profile) -> None:
    samples, requests = found.samples, f"{found.requests:,} request{'s' * (found.requests != 1)}"
    summary = f"answered {requests} in {found.seconds:.0f} s."
    if samples.turns:
        workers = "The sampled worker was" if found.workers == 1 else f"The {found.workers} sampled workers were"
        summary += f" {workers} busy {1 - samples.idle / samples.turns:.0%} of the time."
    print(paint(harmless(found.model), BOLD), summary)
    if total := sum(found.stages.values()):
        print()
        rows = [
            [stage, _duration(each), f"{each / total:.0%}", "#" * round(_BAR * each / total)]
            for stage, each in found.stages.items()
        ]
        print_table(["Stage", "Mean", "Share", ""], [*rows, ["in all", _duration(total), "", ""]], {})
    for only_own, heading in ((True, "The model's own lines, with all that they call"), (False, "The innermost lines")):
        if lines := _lines(found, only_own):
            print(f"\n{heading}:")
            rows = [
                [f"{each['share']:.0%}", _place(found, each), each["function"], each["source"][:_LONGEST_SOURCE]]
                for each in lines
            ]
            print_table(["Share", "Line", "Function", "Source"], rows, {})
    if found.graph:
        print(harmless(f"\nThe flame graph is in {found.graph}."))
    elif not (found.requests or found.refusal):
        print("There was nothing to see. Run this while requests come in.")


def _place(found: _Profile, line: dict[str, Any]) -> str:
    path = _LIBRARY.sub("", line["file"], count=1).removeprefix(os.path.join(found.folder, ""))
    return f"{path}:{line['line']}"


def _duration(seconds: float) -> str:
    return duration(seconds) if seconds >= 0.001 else f"{seconds * 1000:.3f} ms"
