"""`stoker replay`: runs the requests behind an incident again."""

import asyncio
import logging
import signal
import sys
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from stoker.check import replay as runs
from stoker.check.captured import registration_of, settings_of, with_headers
from stoker.check.harness import Harness
from stoker.cli.captured import captured, is_incident_id
from stoker.cli.flags import JournalFlag, ServerConfigFlag, setting_flags
from stoker.cli.inconclusive import INCONCLUSIVE, read_header, refusing
from stoker.cli.interrupts import run_until_signal
from stoker.cli.running import journal_folder
from stoker.config.settings import Settings
from stoker.domain.capture import Capture
from stoker.domain.errors import ConfigError, StokerError
from stoker.domain.incident import Kind
from stoker.domain.secrets import redact, redact_all
from stoker.domain.spec import Registration
from stoker.policy.incident_text import as_json, harmless, headline, render
from stoker.policy.replaying import changes
from stoker.store.captures import read_capture
from stoker.store.hub import download_progress
from stoker.store.urls import shown
from stoker.telemetry.terminal import print_table, progress

_FORMAT_VERSION = 1
_EXIT_CODES = {"passes": 0, "recurs": 1, "fails": 1, "unproven": INCONCLUSIVE}


def replay(
    incident: str,
    target: str | None = None,
    /,
    *,
    pdb: bool = False,
    timeout: Annotated[float | None, Parameter(validator=validators.Number(gt=0))] = None,
    header: Annotated[list[str] | None, Parameter(alias="-H", json_list=False)] = None,
    set_: Annotated[list[str] | None, Parameter(name="--set", json_list=False)] = None,
    json: bool = False,
    config: ServerConfigFlag = None,
    journal: JournalFlag = None,
) -> int:
    """Run the requests behind an incident again, in a real worker. The server needs capture_failures=true.

    Exits with 1 if they still fail, with 0 if they are answered, and with 2 if it cannot tell.

    Examples: `stoker replay 7f3a9c01`, `stoker replay incident.zip fixed/handler.py --pdb`

    Parameters
    ----------
    incident
        An incident's id, or a file from `stoker why ID --export`.
    target
        A handler .py file, a model folder or an archive. By default, whatever is now at the failed model's path.
    pdb
        Run the handler on this terminal, where breakpoint() works and an exception or Ctrl-C opens the debugger.
    timeout
        How many seconds the handler may take. By default, the model's own limit.
    header
        A header to send, as 'NAME: VALUE', such as a credential that the capture left out. Can be repeated.
    set_
        Use another setting than the server had, as KEY=VALUE. Can be repeated.
    json
        Print JSON.
    """
    logging.getLogger("stoker").addHandler(logging.NullHandler())  # all that it logs is in the report
    with refusing(json):
        if pdb and json:
            raise ConfigError("--pdb needs the terminal, so it cannot go with --json.")
        is_id = is_incident_id(incident) and not Path(incident).is_file()
        capture = captured(incident, journal_folder(config, journal)) if is_id else read_capture(Path(incident))
        calls = [call for batch in capture.batches for call in batch]
        if all(call.omitted for call in calls):
            raise StokerError(f"No request of incident {capture.incident.id} was kept, because {calls[0].omitted}.")
        given, flags = list(map(read_header, header or ())), setting_flags(set_)
        capture = replace(capture, batches=[[with_headers(call, given) for call in batch] for batch in capture.batches])
        # A file may come from anybody, so it cannot make this machine download code and run it.
        model = registration_of(capture, target, flags, may_fetch=is_id)
        if timeout:
            model = replace(model, pinned={**model.pinned, "response_timeout": timeout})
        if not json:
            _say(f"Replaying on {shown(model.url)}: {headline(capture.incident)}")
        signals = (signal.SIGTERM, signal.SIGHUP) if pdb else (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
        result = run_until_signal(_run(settings_of(capture, flags), model, capture, pdb), *signals)
        # A header mends nothing, and neither does a timeout unless that is what ran out.
        if not (flags or (timeout and capture.incident.kind is Kind.TIMEOUT)):
            result = runs.doubted_if_unchanged(result, capture)
    if json:
        print(dumps(redact_all(_to_json(capture, result)), indent=2))
    else:
        _print_changes(capture, result)
        _print_result(capture, result)
    return _EXIT_CODES[result.verdict]


async def _run(settings: Settings, model: Registration, capture: Capture, pdb: bool) -> runs.Replay:
    async with Harness.running(settings) as harness:
        with progress("Loading the model") as say, download_progress(say):
            await harness.open(model)
            if not pdb:
                return await runs.replay(harness, capture, say)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lambda: None)  # Ctrl-C is for the debugger
        if capture.incident.kind is Kind.TIMEOUT:
            _say("If it hangs, Ctrl-C opens the debugger at that line.")
        return await runs.debug(harness, capture)


def _print_changes(capture: Capture, result: runs.Replay) -> None:
    if not (capture.inventory.python and result.inventory.python):
        _say("The packages could not be listed, so they are not compared.")
    elif changed := changes(capture.inventory, result.inventory):
        print()
        print_table(("PACKAGE", "AT THE FAILURE", "HERE"), changed, {})
    else:
        _say("Python and the packages are as they were at the failure.")
    print()


def _print_result(capture: Capture, result: runs.Replay) -> None:
    if result.verdict in ("recurs", "fails"):
        if result.incident:
            _say(f"{render(result.incident)}\n")
        elif result.answers:
            _print_answers(result)
        if result.answers:
            _say(_blame(result))
        if result.verdict == "fails":
            _print_hidden(capture)
        is_other = result.verdict == "fails" and result.answers
        _say("It fails in another way now." if is_other else "The failure recurs." if result.answers else "It fails.")
        return
    _print_answers(result)
    if result.doubts:
        _say("\n  ".join(["The failure did not recur, but that does not show that it is mended:", *result.doubts]))
        return
    _print_hidden(capture)
    if result.is_edited is False:
        _say("The model's code is as it was. Unless you have mended something else, the failure may depend on a")
        _say("worker's earlier requests or on the machine, and may come back.")
    _say("The failure does not recur.")


def _print_hidden(capture: Capture) -> None:
    if hidden := sorted({name for batch in capture.batches for call in batch for name in call.hidden}):
        _say(f"These were credentials, and were sent as ***: {', '.join(hidden)}.")


def _print_answers(result: runs.Replay) -> None:
    for request, outcome in result.answers:
        _say(f"Request {request.name}: {outcome}")


def _blame(result: runs.Replay) -> str:
    batch = [request for request, _ in result.answers]
    if len(batch) == 1:
        return f"The request at fault is {batch[0].name}."
    if not result.at_fault:
        return f"Each of the {len(batch)} requests is answered by itself. They fail only as a batch."
    if len(result.at_fault) == len(batch):
        return f"Each of the {len(batch)} requests of the batch also fails by itself."
    named = "; ".join(f"{each.name}, number {batch.index(each) + 1} of {len(batch)}" for each in result.at_fault)
    subject = "The request at fault is" if len(result.at_fault) == 1 else "The requests at fault are"
    return f"{subject} {named}. The others of the batch are answered by themselves."


def _to_json(capture: Capture, result: runs.Replay) -> dict[str, Any]:
    changed = changes(capture.inventory, result.inventory)
    return {
        "version": _FORMAT_VERSION,
        "verdict": result.verdict,
        "captured": as_json(capture.incident),
        "incident": as_json(result.incident) if result.incident else None,
        "requests": [
            {"id": request.name, "status": runs.status_of(outcome) or None, "at_fault": request in result.at_fault}
            for request, outcome in result.answers
        ],
        "doubts": result.doubts,
        "code_changed": result.is_edited,
        "packages": [{"name": name, "captured": then, "here": now} for name, then, now in changed]
        if capture.inventory.python and result.inventory.python
        else None,
    }


def _say(text: str) -> None:
    print(harmless(redact(text)))
    sys.stdout.flush()  # under --pdb, the handler writes to the same place
