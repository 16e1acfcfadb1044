"""Finds the captured requests of an incident that the user names, or says why there are none."""

import re
import time
from pathlib import Path

from stoker.domain.capture import Capture
from stoker.domain.errors import StokerError
from stoker.store.captures import find_capture
from stoker.store.journal import read_journal
from stoker.store.server_record import find_socket

_WRITING_SECONDS = 5.0


def is_incident_id(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{8}", text) is not None


def captured(id: str, journal: Path) -> Capture:
    if not is_incident_id(id):
        raise StokerError(f"{id} is not the id of an incident.", "`stoker why` lists them.")
    if capture := find_capture(journal, id):
        return capture
    incident = next((each for each in read_journal(journal) if each.id == id), None)
    if not incident:
        raise StokerError(f"There is no incident {id} in the journal {journal}.", "Pass --journal or --config.")
    if "request_ids" not in incident.evidence.facts:
        advice = "`stoker check` tries a model's load, and looks for a leak."
        raise StokerError(f"Incident {id} was not the failure of a request, so there is nothing to run again.", advice)
    # A running server may still be writing it.
    if find_socket(journal) and time.time() < incident.last_seen + _WRITING_SECONDS:
        for _ in range(int(_WRITING_SECONDS * 10)):
            time.sleep(0.1)
            if capture := find_capture(journal, id):
                return capture
    advice = "A server keeps them only with capture_failures=true, and within capture_max_age and capture_max_bytes."
    raise StokerError(f"The requests of incident {id} are not in {journal}.", advice)
