"""`stoker why`: what went wrong, from the running server or from its journal."""

import contextlib
import re
import shlex
import time
from collections.abc import Container
from json import dumps
from pathlib import Path

from stoker.cli.captured import captured
from stoker.cli.connecting import Where, connect
from stoker.cli.flags import JournalFlag, ServerConfigFlag
from stoker.cli.running import ask, journal_folder
from stoker.domain.capture import Capture
from stoker.domain.errors import ConfigError, StokerError
from stoker.policy.incident_text import as_json, from_json, headline, render
from stoker.policy.last_sample import incident_of, took_down
from stoker.store.captures import capture_files, write_capture
from stoker.store.journal import read_journal
from stoker.store.memory_log import abandoned_samples

_IN_FULL = 3
_IN_BRIEF = 20


def why(
    target: str | None = None,
    /,
    *,
    json: bool = False,
    url: str | None = None,
    key_file: Path | None = None,
    config: ServerConfigFlag = None,
    journal: JournalFlag = None,
    export: Path | None = None,
) -> None:
    """Explain the latest failures. This also works after the server has stopped or been killed.

    Example: `stoker why resnet`

    Parameters
    ----------
    target
        A model's name or an incident's id. Without it, the command shows the incidents of all models.
    json
        Print every matching incident as JSON.
    url
        Ask the server at this management address, and not the one that was started in this folder.
    key_file
        The key file of the server at --url. Without it, the key comes from STOKER_MANAGEMENT_TOKEN or, for a server
        on this machine, from ./key_file.json.
    export
        Write an incident and its captured requests to this file, for `stoker replay` on another machine.
    """
    if export:
        if url or json or not target:
            raise ConfigError(
                "--export takes an incident's id, and reads this machine's journal.",
                "It cannot go with --url or --json.",
            )
        return _export(captured(target, journal_folder(config, journal)), export)
    replayable: Container[str] = ()
    if url:
        with connect(Where(url=url, key_file=key_file), timeout=30) as client:
            known = live = {incident.id: incident for incident in client.incidents()}
        place, gone = f"at {url}", ""
    else:
        folder = journal_folder(config, journal)
        if journal and not folder.is_dir():
            raise StokerError(f"There is no journal at {folder}.")
        answer = ask(folder, "/incidents")
        live = {incident.id: incident for incident in map(from_json, answer["incidents"] if answer else [])}
        deaths = {id: incident_of(sample, id) for id, sample in abandoned_samples(folder).items()}
        known = deaths | {incident.id: incident for incident in read_journal(folder)} | live
        with contextlib.suppress(OSError):
            replayable = capture_files(folder)
        place = f"in a running server or in the journal {folder}"
        gone = "" if answer else f" No server is running with the journal {folder}."
    incidents = sorted(known.values(), key=lambda incident: incident.last_seen, reverse=True)
    if target is not None:
        incidents = [each for each in incidents if target in (each.model, each.id) or took_down(each, target)]
        if not incidents and re.fullmatch(r"[0-9a-f]{8}", target):
            raise StokerError(f"There is no incident {target}, {place}.")

    if json:
        print(dumps({"incidents": [as_json(incident) for incident in incidents]}, indent=2))
        return
    if not incidents:
        others = sorted({incident.model for incident in known.values()} - {""})
        hint = f" These models have some: {', '.join(others)}." if others else ""
        print(f"No incidents{f' for {target}' if target else ''}.{hint}{gone}")
    for incident in incidents[:_IN_FULL]:
        source = "" if incident.id in live else " From the journal, which leaves out what could quote a request."
        first = f", first at {_clock(incident.first_seen)}" if incident.count > 1 else ""
        replay = f"\n  `stoker replay {incident.id}` runs its requests again." * (incident.id in replayable)
        print(f"{render(incident)}\n  Seen at {_clock(incident.last_seen)}{first}.{source}{replay}\n")
    if earlier := incidents[_IN_FULL:]:
        print("Earlier (`stoker why ID` shows one in full):")
        for incident in earlier[:_IN_BRIEF]:
            print(f"  {_clock(incident.last_seen)}  {headline(incident)}")
        if len(earlier) > _IN_BRIEF:
            print(f"  and {len(earlier) - _IN_BRIEF} more, which --json includes")


def _export(capture: Capture, path: Path) -> None:
    try:
        write_capture(path, capture)
    except OSError as error:
        raise StokerError(f"Cannot write {path}: {error.strerror}.") from None
    count = sum(map(len, capture.batches))
    print(f"Wrote {path}, with {count} request{'s' * (count > 1)} as callers sent them, apart from credentials.")
    print(f"The model is not in it. Where the model is, run: stoker replay {shlex.quote(str(path))} MODEL")


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
