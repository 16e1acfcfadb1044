"""Incidents as the page shows them: those of this run, and those that only the journal still has."""

import asyncio
import textwrap
from dataclasses import replace
from time import monotonic
from typing import Any, NamedTuple

from stoker.domain.incident import Incident
from stoker.engine.engine import Engine
from stoker.policy.incident_text import headline, render
from stoker.store.journal import read_journal

_JOURNAL_SECONDS = 30.0  # between two readings of it for the list


class Listed(NamedTuple):
    """An incident, and whether it comes from the journal, which leaves out what could quote a request."""

    incident: Incident
    is_from_journal: bool = False


class IncidentList:
    """Owns a copy of the journal. The journal is read only once somebody asks."""

    def __init__(self, engine: Engine) -> None:
        self._store, self._folder = engine.incidents, engine.settings.journal_dir
        self._journalled: list[Incident] = []
        self._live: set[str] = set()
        self._good_until = 0.0

    async def all(self) -> list[Listed]:
        """The latest first."""
        live = {incident.id: Listed(incident) for incident in self._store.recent()}
        # One that the store has dropped to make room is in the journal, but may not be in the copy.
        if monotonic() > self._good_until or not self._live <= live.keys():
            await self._read()
        self._live = set(live)
        known = {incident.id: Listed(incident, True) for incident in self._journalled} | live
        return sorted(known.values(), key=lambda listed: listed.incident.last_seen, reverse=True)

    async def find(self, id: str) -> Listed | None:
        if incident := self._store.get(id):
            return Listed(incident)
        await self._read()
        return next((Listed(incident, True) for incident in self._journalled if incident.id == id), None)

    async def _read(self) -> None:
        self._journalled = await asyncio.to_thread(read_journal, self._folder)
        self._good_until = monotonic() + _JOURNAL_SECONDS


def in_brief(listed: Listed) -> dict[str, Any]:
    incident = listed.incident
    return {
        "id": incident.id,
        "kind": incident.kind.value,
        "model": incident.model,
        "version": incident.version,
        "headline": headline(incident),
        "cause": incident.cause,
        "count": incident.count,
        "lastSeen": incident.last_seen,
        "isFromJournal": listed.is_from_journal,
    }


def in_full(listed: Listed) -> dict[str, Any]:
    """The cause and the evidence travel together, as each repeat replaces both."""
    incident = listed.incident
    # As the log has it, less the headline, cause and advice, which the page shows apart.
    evidence = textwrap.dedent("\n".join(render(replace(incident, cause="", advice="")).split("\n")[2:]))
    return {**in_brief(listed), "advice": incident.advice, "firstSeen": incident.first_seen, "evidence": evidence}
