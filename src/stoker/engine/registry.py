"""Every model that is wanted, whether it serves, is being opened or cannot be opened."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from stoker.domain.errors import AlreadyRegistered, DefaultVersionInUse, ModelNotFound, VersionNotFound
from stoker.domain.incident import Incident
from stoker.domain.limits import SizeLimits
from stoker.domain.rollout import Plan
from stoker.domain.spec import Registration, SavedModel, hub_id_of
from stoker.domain.status import ModelState
from stoker.engine.intake import presumed_name
from stoker.engine.model.model import Model


@dataclass(eq=False)
class Entry:
    """One version that is wanted. Only the registry writes its fields."""

    registration: Registration
    name: str  # until its manifest is read, this may be only its file's name
    version: str  # empty until its manifest is read, unless a snapshot recorded it
    order: int
    is_required: bool  # the server is not ready without it
    is_confirmed: bool  # False while a register call may still be refused
    model: Model | None = None  # None until its files are open
    incident: Incident | None = None  # why they could not be opened
    repairs: "Entry | None" = None  # an entry that could not be opened, which comes back if this one is refused
    plan: Plan | None = None  # while it is being rolled out
    was_default: bool = False  # a rollback returns to it

    @property
    def state(self) -> ModelState:
        if self.model:
            return self.model.pool.state
        return ModelState.FAILED if self.incident else ModelState.LOADING

    @property
    def is_named(self) -> bool:
        return bool(self.version or self.registration.name)

    @property
    def hub_id(self) -> str | None:
        return hub_id_of(self.model.spec.manifest if self.model else None, self.registration.url)


class Registry:
    """Owns the wanted state. Snapshots are written from it, and readiness is a function of it."""

    def __init__(self, limits: SizeLimits) -> None:
        self._limits = limits
        self._entries: dict[str, list[Entry]] = {}  # by name, in the order in which they were wanted
        self._defaults: dict[str, Entry] = {}
        self.default_of = self._defaults.get  # bound here, as every request asks
        self._chosen: set[str] = set()  # the names whose default somebody picked, so that order no longer decides
        self._chosen_live: set[str] = set()  # of those, the ones that an operator picked and not a file
        self._saved: dict[str, tuple[SavedModel, ...]] = {}  # kept up to date, so that a snapshot costs little
        self._unopened: dict[Entry, None] = {}
        self._orders = itertools.count()

    def __iter__(self) -> Iterator[Entry]:
        """By name, then in the order of registration."""
        return iter([entry for name in sorted(self._entries) for entry in self._entries[name]])

    def __contains__(self, name: str) -> bool:
        return name in self._defaults

    def holds(self, entry: Entry) -> bool:
        return entry in self._entries.get(entry.name, ())

    def is_wanted(self, entry: Entry) -> bool:
        """Also while a repair that may yet be refused has taken its place."""
        return self.holds(entry) or any(each.repairs is entry for each in self)

    def defaults(self) -> Iterable[Entry]:
        return self._defaults.values()

    def models(self) -> list[Model]:
        return [entry.model for entries in self._entries.values() for entry in entries if entry.model]

    def opening(self) -> list[Entry]:
        """Those whose first attempt to open is not over."""
        return [entry for entry in self._unopened if not entry.incident]

    def saved(self) -> Mapping[str, tuple[SavedModel, ...]]:
        """What a restart must bring back, by name. A name whose models are unchanged keeps the same tuple."""
        return dict(self._saved)

    def find(self, name: str, version: str | None = None) -> Entry:
        if name not in self._defaults:
            raise ModelNotFound(name)
        if version is None:
            return self._defaults[name]
        if entry := self._with_version(name, version):
            return entry
        raise VersionNotFound(name, version)

    def versions(self, name: str) -> list[Entry]:
        self.find(name)
        return list(self._entries[name])

    def is_default(self, entry: Entry) -> bool:
        return self._defaults.get(entry.name) is entry

    def is_optional(self, entry: Entry) -> bool:
        """Whether the server is whole without it: it is on trial, or was restored only for a rollout or a rollback."""
        return entry.plan is not None or (entry.registration.is_restored and not self.is_default(entry))

    def has_chosen_default(self, name: str) -> bool:
        return name in self._chosen_live

    def previous(self, name: str) -> Entry | None:
        return next((entry for entry in self._entries.get(name, ()) if entry.was_default), None)

    def check_free(self, name: str, version: str) -> None:
        """A version that could not be opened is free, as registering it again is how one repairs it."""
        if (entry := self._with_version(name, version)) and not entry.incident:
            raise AlreadyRegistered(name, version)

    def find_removable(self, name: str, version: str | None) -> Entry:
        if version is None and (nameless := self._with_version(name, "")):
            return nameless  # it has no version by which to ask for it
        entry = self.find(name, version)
        if self.is_default(entry) and len(self._entries[name]) > 1:
            raise DefaultVersionInUse(name)
        return entry

    # Models named at start

    def want(self, registration: Registration) -> Entry:
        name, version = presumed_name(registration), registration.version or ""
        entry = Entry(registration, name, version, next(self._orders), is_required=True, is_confirmed=True)
        entry.plan, entry.was_default = registration.rollout, registration.was_default
        self._insert(entry)
        if registration.make_default:
            self.set_default(entry)
        return entry

    def identify(self, entry: Entry, name: str, version: str) -> None:
        """Its manifest has been read. Raises AlreadyRegistered if another entry has that name and version."""
        if (entry.name, entry.version) == (name, version):
            return
        if self._with_version(name, version):
            raise AlreadyRegistered(name, version)
        if name == entry.name:
            entry.version = version
            self._changed(name)
        else:
            self.remove(entry)
            entry.name, entry.version = name, version
            self._insert(entry)

    def opened(self, entry: Entry, model: Model) -> None:
        entry.model, entry.incident, entry.registration = model, None, model.spec.registration
        del self._unopened[entry]
        self._changed(entry.name)

    def not_opened(self, entry: Entry, incident: Incident) -> None:
        entry.incident = incident

    # Management

    def add(self, model: Model) -> Entry:
        """The entry is left out of snapshots until it is confirmed."""
        spec = model.spec
        self.check_free(spec.name, spec.version)
        entry = Entry(spec.registration, spec.name, spec.version, next(self._orders), False, False, model)
        entry.repairs = broken = self._broken_like(entry)
        entry.is_required = spec.registration.at_startup or bool(broken)
        if broken and broken.name == entry.name:
            self._swap(broken, entry)
        else:
            self._insert(entry)
        return entry

    def confirm(self, entry: Entry) -> None:
        entry.is_confirmed = True
        if entry.repairs and self.holds(entry.repairs):
            self.remove(entry.repairs)
        self._changed(entry.name)

    def forget_repaired(self, entry: Entry) -> None:
        """The entry is on disk, so it can no longer be refused."""
        entry.repairs = None

    def refuse(self, entry: Entry) -> None:
        """Takes back `add`, and `confirm`."""
        broken = entry.repairs
        if broken and broken.name == entry.name:
            self._swap(entry, broken)
            return
        self.remove(entry)
        if broken and entry.is_confirmed:
            self._insert(broken)

    def scale(self, entry: Entry, least: int, most: int) -> None:
        assert entry.model
        entry.model.scale(least, most)
        self._changed(entry.name)

    def set_default(self, entry: Entry) -> None:
        self._defaults[entry.name] = entry
        self._chosen.add(entry.name)
        self._changed(entry.name)

    def choose_default(self, entry: Entry, previous: Entry | None) -> None:
        for each in self._entries[entry.name]:
            each.was_default = each is previous and each is not entry
        self._chosen_live.add(entry.name)
        self.set_default(entry)

    def set_plan(self, entry: Entry, plan: Plan | None) -> None:
        """A rollout also settles the default, so that no restart gives its place to the version on trial."""
        entry.plan = plan
        self.choose_default(self._defaults[entry.name], self.previous(entry.name))

    def remove(self, entry: Entry) -> None:
        name = entry.name
        self._entries[name].remove(entry)
        self._unopened.pop(entry, None)
        if self.is_default(entry):
            self._chosen.discard(name)
            self._chosen_live.discard(name)
        if not self._entries[name]:
            del self._entries[name], self._defaults[name]
        self._changed(name)

    def _with_version(self, name: str, version: str) -> Entry | None:
        return next((entry for entry in self._entries.get(name, ()) if entry.version == version), None)

    def _broken_like(self, new: Entry) -> Entry | None:
        """The entry that could not be opened and that `new` is meant to repair."""
        broken = [entry for entry in self._unopened if entry.incident]
        same_version = (entry for entry in broken if (entry.name, entry.version) == (new.name, new.version))
        unread = (entry for entry in broken if not entry.version)
        # One archive may be wanted under several names, so its URL decides only for an entry that was given none.
        url = None if new.registration.transient else new.registration.url  # a workflow's node stands for no other
        same_wish = (
            each for each in unread if each.name == new.name or (not each.is_named and each.registration.url == url)
        )
        return next(itertools.chain(same_version, same_wish), None)

    def _insert(self, entry: Entry) -> None:
        entries = self._entries.setdefault(entry.name, [])
        entries.append(entry)
        entries.sort(key=lambda each: each.order)
        if not entry.model:
            self._unopened[entry] = None
        self._changed(entry.name)

    def _swap(self, old: Entry, new: Entry) -> None:
        entries = self._entries[old.name]
        entries[entries.index(old)], new.order = new, old.order
        new.was_default = old.was_default
        if self.is_default(old):
            self._defaults[old.name] = new
        self._unopened.pop(old, None)
        if not new.model:
            self._unopened[new] = None
        self._changed(old.name)

    def _changed(self, name: str) -> None:
        entries = self._entries.get(name, [])
        if entries and name not in self._chosen:
            self._defaults[name] = entries[0]
        self._limits.note(name, ((e.version, self.is_default(e), e.model.tuning) for e in entries if e.model))
        saved = []
        for entry in entries:
            # While a repair may still be refused, what it repairs is what is wanted.
            kept = entry if entry.is_confirmed else entry.repairs
            if kept and kept.name == name and not kept.registration.transient:
                tuning, runtime = (kept.model.tuning, kept.model.spec.runtime) if kept.model else (None, None)
                roles = self.is_default(entry), entry.was_default, entry.plan, name in self._chosen_live
                saved.append(SavedModel(kept.version, kept.registration, tuning, runtime, *roles))
        if saved:
            self._saved[name] = tuple(saved)
        else:
            self._saved.pop(name, None)
