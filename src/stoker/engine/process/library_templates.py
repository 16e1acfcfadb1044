"""The processes that have imported libraries, and from which the workers of all models fork.

A template is known by its set-up (interpreter, variables, packages) and its exact list of imports. A model uses only
one whose list is how its own imports begin, so no library that another model imports can reach it. A template with a
longer list is forked from one with a shorter, and they share those pages.
"""

import asyncio
import errno
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from stoker.engine.clock import NEVER
from stoker.engine.process.process import Process, spawn
from stoker.engine.process.template import Template
from stoker.engine.services import Services
from stoker.store.stamps import Stamps, stamps_of
from stoker.system import processes
from stoker.system.worker_sizes import usage_of
from stoker.wire import frames
from stoker.wire.orders import ImportLibraries, ImportStep
from stoker.wire.reports import ImportRefused, LibrariesImported

log = logging.getLogger(__name__)

# Below both of these, a further template would take more memory than it saves time.
FEW_MODULES, _SHORT_SECONDS = 20, 0.2
_LONGEST_IMPORT = 120.0
_MOST_ROUNDS = 6
_REFUSAL_HOLDS_FOR = 300.0  # seconds; the package may be installed or mended meanwhile

Steps = tuple[ImportStep, ...]


class SetUp(NamedTuple):
    """All that a worker's process is started with, apart from its model."""

    command: tuple[str, ...]
    variables: frozenset[tuple[str, str]]
    import_paths: tuple[str, ...]
    handler_api: str


@dataclass(eq=False)
class LibraryTemplate:
    """One such process, and who needs it."""

    process: Process
    template: Template
    parent: "LibraryTemplate | None"
    asked: frozenset[str]  # the top-level names that its imports looked for, found or not
    stamps: Stamps  # of what it was imported from
    size: int  # of the memory that a fork shares with it
    users: set[object] = field(default_factory=set)
    used_at: float = 0.0  # when its last fork started or ended
    forks: int = 0  # the live workers that share its pages


class Found(NamedTuple):
    """The best template for a list of imports."""

    template: LibraryTemplate | None
    steps: Steps  # those of the list that may be made early
    shortfall: str  # why the next one may not


class LibraryTemplates:
    """Owns the templates of one engine. Each lives while a model uses it, unless memory runs short."""

    def __init__(self, services: Services, has_room: Callable[[int], bool]) -> None:
        self.has_room = has_room  # for so many more bytes
        self._services = services
        self._templates: dict[tuple[SetUp, Steps], LibraryTemplate] = {}  # several lists may lead to one
        self._refusals: dict[tuple[SetUp, Steps], tuple[float, str]] = {}
        self._building: WeakValueDictionary[tuple[SetUp, Steps], asyncio.Lock] = WeakValueDictionary()
        self._importing: set[Process] = set()
        self._abandoned: set[Process] = set()  # those of them that were ended for their memory

    @property
    def pids(self) -> list[int]:
        found = {each.process for each in self._templates.values()} | self._importing
        return [process.pid for process in found if process.pid]

    @property
    def largest(self) -> int:
        return max((each.size for each in self._templates.values()), default=0)

    async def find(self, set_up: SetUp, steps: Steps, user: object, patience: float) -> Found:
        """Makes it if need be. It is kept for `user`, in place of any earlier one, until `release`.

        Raises OSError if that cannot be done just now.
        """
        await self._drop_stale(set_up, steps)
        patience = min(patience or _LONGEST_IMPORT, _LONGEST_IMPORT)
        whole = steps
        # Each round makes a template or shortens the list. One that is dropped at once must not keep us here.
        for _ in range(_MOST_ROUNDS):
            steps, shortfall = self._allowed(set_up, whole)
            if not steps or (set_up, steps) in self._templates:
                break
            # The first import has a template of its own, as many models begin with the same one.
            wanted = steps if self._already_imported(set_up, steps) else steps[:1]
            async with self._building.setdefault((set_up, wanted), asyncio.Lock()):
                if (set_up, wanted) not in self._templates and self._allowed(set_up, wanted)[0] == wanted:
                    await self._build(set_up, wanted, user, patience)
        template = self._templates.get((set_up, steps))
        # For a model that is alone, that one would only take memory.
        is_alone = not self._importing and all(each.users <= {user} for each in self._templates.values())
        self._keep_for(user, {template} if is_alone else {self._templates.get((set_up, steps[:1])), template})
        return Found(template, steps, shortfall)

    def release(self, user: object) -> None:
        self._keep_for(user, set())

    def note_fork(self, template: LibraryTemplate, process: Process) -> None:
        def count(change: int) -> None:
            each: LibraryTemplate | None = template
            while each:
                each.forks, each.used_at = each.forks + change, self._services.clock()
                each = each.parent

        count(1)
        process.ended.add_done_callback(lambda _: count(-1))

    def make_room(self, sparing: object = None, unused_since: float = NEVER) -> bool:
        """Ends those whose pages no worker shares, but for one user's. True if there were any."""
        idle = (each for each in self._templates.values() if not each.forks and each.used_at < unused_since)
        unshared = {each for each in idle if sparing not in each.users}
        for template in unshared:
            self._drop(template)
        return bool(unshared)

    def abandon_imports(self) -> bool:
        """For when memory runs out. Their models then load cold, where the memory shows as theirs. True if any ran."""
        self._abandoned |= {process for process in self._importing if process.pid}
        for process in self._abandoned:
            process.kill()
        return bool(self._abandoned)

    async def close(self) -> None:
        ending = [each.process.ended for each in self._templates.values()]
        for template in set(self._templates.values()):
            self._drop(template)
        if ending:
            await asyncio.wait(ending, timeout=5)

    def _allowed(self, set_up: SetUp, steps: Steps) -> tuple[Steps, str]:
        now = self._services.clock()
        self._refusals = {key: found for key, found in self._refusals.items() if now - found[0] < _REFUSAL_HOLDS_FOR}
        shortfall = ""
        for (other, refused), (_, reason) in self._refusals.items():
            if other == set_up and steps[: len(refused)] == refused:
                steps, shortfall = refused[:-1], f"{refused[-1][0]} is not imported in advance, because {reason}."
        return steps, shortfall

    def _already_imported(self, set_up: SetUp, steps: Steps) -> int:
        """How many of the steps the longest template has made that they begin with."""
        return next((n for n in range(len(steps) - 1, 0, -1) if (set_up, steps[:n]) in self._templates), 0)

    async def _build(self, set_up: SetUp, steps: Steps, user: object, patience: float) -> None:
        done = self._already_imported(set_up, steps)
        parent = self._templates.get((set_up, steps[:done]))
        process = Process(lambda stream, lines: self._services.observer.worker_printed("template", stream, lines))
        self._importing.add(process)
        try:
            report = await self._import(process, set_up, parent, steps[done:], patience)
        except BaseException:
            process.kill()
            raise
        finally:
            self._importing.discard(process)
            self._abandoned.discard(process)
        if isinstance(report, ImportRefused):
            process.kill()
            self._refusals[set_up, steps[: done + report.index + 1]] = self._services.clock(), report.reason
        elif parent and report.modules < FEW_MODULES and report.seconds < _SHORT_SECONDS:
            process.kill()
            if parent.template.is_alive:
                self._templates[set_up, steps] = parent
        else:
            asked = frozenset(report.asked) | (parent.asked if parent else frozenset())
            made = LibraryTemplate(
                process, Template(process), parent, asked, report.stamps, usage_of(process.pid).anonymous
            )
            made.users, made.used_at = {user}, self._services.clock()
            self._templates[set_up, steps] = made
            process.closed.add_done_callback(lambda _: self._drop(made))
            names = ", ".join(dict.fromkeys(module.partition(".")[0] for module, _, _ in steps[done:]))
            log.info(
                "Imported %s in %.1f s, so that workers start faster (template pid %d)",
                names,
                report.seconds,
                process.pid,
            )

    async def _import(
        self, process: Process, set_up: SetUp, parent: LibraryTemplate | None, steps: Steps, patience: float
    ) -> LibrariesImported | ImportRefused:
        reported: asyncio.Future[LibrariesImported | ImportRefused] = asyncio.get_running_loop().create_future()
        process.on_report = reported.set_result
        await process.open()
        if parent:
            await parent.template.fork(process)
        else:
            # A fork overwrites the mark with its model's, in place, so it must have the same length.
            variables = dict(set_up.variables) | {processes.MODEL_VARIABLE: "0" * len(processes.new_mark())}
            spawn(process, list(set_up.command), variables, self._services.scratch.path)
        process.send(frames.order_frame(ImportLibraries(list(steps), list(set_up.import_paths), set_up.handler_api)))
        endings: list[asyncio.Future[Any]] = [reported, process.ended]
        await asyncio.wait(endings, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        if process in self._abandoned:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        if reported.done():
            return reported.result()
        return ImportRefused(0, "the template died" if process.ended.done() else f"it took over {patience:g} s")

    async def _drop_stale(self, set_up: SetUp, steps: Steps) -> None:
        """A cold worker would get a package that has been upgraded, or a library's file that has been edited."""
        ours = {each for (other, its), each in self._templates.items() if other == set_up and its == steps[: len(its)]}
        for template in ours:
            if await asyncio.to_thread(stamps_of, template.stamps) != template.stamps:
                self._drop(template)

    def _keep_for(self, user: object, kept: set[LibraryTemplate | None]) -> None:
        for template in set(self._templates.values()):
            (template.users.add if template in kept else template.users.discard)(user)
            if not template.users:
                self._drop(template)

    def _drop(self, template: LibraryTemplate) -> None:
        self._templates = {key: each for key, each in self._templates.items() if each is not template}
        template.process.kill()
