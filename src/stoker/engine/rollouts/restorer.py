"""Brings back, after a restart without a snapshot, the default version that an operator had chosen."""

import logging
from collections.abc import Mapping

from stoker.domain.spec import ChosenVersions
from stoker.engine.lookup import Fronts
from stoker.engine.opener import Opener
from stoker.engine.registry import Entry, Registry
from stoker.engine.rollouts.rollouts import Rollouts
from stoker.store.urls import shown

log = logging.getLogger(__name__)


class Restorer:
    """Owns the choices that are not in force yet, because the archives named at start are still being read.

    Meanwhile the calls to such a model wait, or the first version to load would answer in the default's place.
    """

    def __init__(
        self,
        choices: Mapping[str, ChosenVersions],
        registry: Registry,
        opener: Opener,
        rollouts: Rollouts,
        fronts: Fronts,
    ) -> None:
        self._choices = dict(choices)
        self._registry, self._opener, self._rollouts, self._fronts = registry, opener, rollouts, fronts
        self._held = set(choices)
        fronts.update(dict.fromkeys(choices))

    def settle(self) -> None:
        """Call it whenever an archive has been read, or has failed to be."""
        if not self._choices:
            return
        are_all_read = all(entry.version for entry in self._registry.opening())
        for name, choice in list(self._choices.items()):
            if are_all_read:
                del self._choices[name]
                self._restore(name, choice)
                self._release(name)
            elif name in self._held and (default := self._present(name).get(choice.default)):
                if not self._is_overruled(name, choice):
                    self._registry.set_default(default)
                self._release(name)

    def _release(self, name: str) -> None:
        if name in self._held:
            self._held.remove(name)
            if not self._fronts.get(name):
                self._fronts.pop(name, None)
            self._opener.announce()

    def _present(self, name: str) -> dict[str, Entry]:
        return {entry.version: entry for entry in self._registry.versions(name)} if name in self._registry else {}

    def _is_overruled(self, name: str, choice: ChosenVersions) -> bool:
        """Whether somebody has picked a default since: in the config file, or just now."""
        entries = self._present(name).values()
        named = next((shown(entry.registration.url) for entry in entries if entry.registration.make_default), None)
        return named not in (None, choice.named_default) or self._registry.has_chosen_default(name)

    def _restore(self, name: str, choice: ChosenVersions) -> None:
        # An archive that cannot be read is taken for what it was, so that no other version stands in for it.
        for entry in self._registry:
            version = next((each for each, url in choice.named.items() if url == shown(entry.registration.url)), None)
            if entry.incident and not entry.version and version and version not in self._present(name):
                self._registry.identify(entry, name, version)
        present = self._present(name)
        if not present or self._is_overruled(name, choice):
            return
        if present.keys() >= choice.named.keys():  # else the operator has asked for something else this time
            self._opener.open_more([wish for wish in choice.added if wish.version not in present])
            present = self._present(name)
        if not (default := present.get(choice.default)):
            text = "Version %s of %s was the default, but this start names other versions. That choice is dropped."
            log.warning(text, choice.default, name)
            return
        self._registry.choose_default(default, present.get(choice.previous or ""))
        if choice.plan and (new := present.get(choice.candidate or "")):
            self._registry.set_plan(new, choice.plan)
            self._rollouts.resume(new)
