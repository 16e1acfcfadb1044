"""Every change of a model's default version: by rollout, by rollback or at once."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from stoker.domain.errors import BadRequest, CallFailed, Conflict, Failure, NotSaved, VersionNotReady, WorkersFailed
from stoker.domain.incident import Incident
from stoker.domain.rollout import Plan, RolloutState, RolloutStatus
from stoker.domain.status import ModelState
from stoker.engine.lookup import Front, Fronts
from stoker.engine.model.model import Model
from stoker.engine.registry import Entry, Registry
from stoker.engine.rollouts.canary import SequenceKeeper
from stoker.engine.rollouts.rollout import Rollout
from stoker.engine.services import Services
from stoker.policy.rollout import Verdict
from stoker.policy.rollout_text import rollback_fault

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.1  # seconds
_Scale = tuple[int, int]  # the least workers, and the most


class Rollouts:
    """Owns each model's running or latest rollout, and says where its calls go while they go to two versions."""

    def __init__(
        self, registry: Registry, fronts: Fronts, services: Services, save: Callable[[], Awaitable[None]]
    ) -> None:
        self._registry, self._fronts, self._services, self._save = registry, fronts, services, save
        self._running: dict[str, Rollout] = {}
        self._latest: dict[str, RolloutStatus] = {}  # an outcome shows here once it is on disk
        self._scaled: dict[str, tuple[_Scale, _Scale]] = {}  # a new version's workers before its rollout, and in it
        self._is_stopped = False

    def status(self, name: str) -> RolloutStatus | None:
        return self._running[name].status() if name in self._running else self._latest.get(name)

    def statuses(self) -> list[RolloutStatus]:
        return [status for name in sorted({*self._running, *self._latest}) if (status := self.status(name))]

    async def start(self, name: str, version: str, plan: Plan) -> RolloutStatus:
        old, new = self._registry.find(name), self._registry.find(name, version)
        self._refuse_if_stopped(name)
        if running := self._running.get(name):
            advice = f"Wait for it, or end it with `stoker rollback {name}`."
            raise Conflict(f"Version {running.new.version} of {name} is being rolled out.", advice)
        if old is new:
            raise Conflict(f"Version {version} is the default of {name} already.", "Register another version first.")
        model = _usable(new, "rolled out")
        if old.state in (ModelState.FAILED, ModelState.NO_WORKERS) or not old.model:
            advice = f"`stoker rollout {name}/{version} --now` makes this version the default at once."
            raise Conflict(f"Version {old.version} of {name} is not serving, so there is nothing to compare.", advice)
        if plan.shadow and (model.tuning.sequence_batching or old.model.tuning.sequence_batching):
            cause = "A copy may be left out under load, and the rest of its sequence would then differ."
            raise BadRequest("A model with sequence batching cannot be shadowed.", cause)
        if plan.shadow and not model.tuning.idempotent:
            cause = f"Each request runs twice. If that is harmless, put `idempotent: true` in the YAML of {model.spec}."
            raise BadRequest("A shadow needs an idempotent model.", cause)
        self._registry.set_plan(new, plan)
        rollout = self._run(old, new, plan)
        await self._save()
        return rollout.status()

    def resume(self, new: Entry) -> None:
        """Goes on with the rollout that an earlier server had begun, at the share that it had reached."""
        old = self._registry.find(new.name)
        if old is new or new.name in self._running:
            self._registry.set_plan(new, None)
        elif new.plan:
            log.info("Rollout of %s: going on with version %s after the restart", new.name, new.version)
            self._run(old, new, new.plan)

    def stop(self) -> None:
        """Workers that the server itself stops are no reason to roll back."""
        self._is_stopped = True

    async def set_default(self, name: str, version: str) -> None:
        entry = self._registry.find(name, version)
        self._refuse_if_stopped(name)
        _usable(entry, "made the default")
        if (rollout := self._running.get(name)) and rollout.new is entry:
            self._end(rollout, RolloutState.PROMOTED, f"An operator made version {version} the default.")
        elif rollout:
            self._end(rollout, RolloutState.CANCELLED, f"An operator made version {version} the default.")
        self._make_default(entry)
        await self._save()

    async def roll_back(self, name: str) -> str:
        """Ends the rollout if there is one, and else returns to the previous default. Gives what it did."""
        current = self._registry.find(name)
        self._refuse_if_stopped(name)
        if rollout := self._running.get(name):
            text = (
                f"The rollout of version {rollout.new.version} is cancelled. Version {current.version} is the default."
            )
            self._end(rollout, RolloutState.CANCELLED, text)
            await self._save()
            return text
        if not (entry := self._registry.previous(name)):
            advice = f"Version {current.version} is the default. `stoker rollout {name}/VERSION --now` picks another."
            raise Conflict(f"Model {name} has no previous default version to return to.", advice)
        model = _usable(entry, "made the default")
        if entry.state is ModelState.NO_WORKERS:
            self._registry.scale(entry, *_workers_of(current))
        if not model.pool.is_serving and model.pool.wanted and (incident := await model.pool.settled()):
            raise WorkersFailed(name, entry.version, incident)
        if name in self._running or not (self._registry.holds(entry) and entry.was_default):
            raise Conflict(f"The versions of {name} were changed while version {entry.version} loaded.")
        # No version is the previous one afterwards, or a second rollback would bring the bad one back.
        self._make_default(entry, remember=False)
        await self._save()
        return f"Version {entry.version} is the default again, in place of {current.version}."

    def version_left(self, entry: Entry) -> None:
        """Call it once the entry is out of the registry, and before its model stops."""
        name = entry.name
        if (rollout := self._running.get(name)) and entry in (rollout.old, rollout.new):
            self._end(rollout, RolloutState.CANCELLED, f"Version {entry.version} was unregistered.")
        if name not in self._registry:
            self._latest.pop(name, None)
        self._keep_sequences(name)

    # What a rollout asks for

    def give_workers(self, rollout: Rollout) -> None:
        """The new version must be able to carry the whole load before it gets it."""
        plan, (least, most) = rollout.plan, _workers_of(rollout.new)
        if plan is rollout.new.registration.rollout:
            return  # a snapshot has restored both, and an operator may have scaled the version since it got its workers
        if plan.workers:
            least = most = plan.workers
        elif not plan.shadow:
            least, most = map(max, (least, most), _workers_of(rollout.old))
            if rollout.old.model and rollout.new.model and not rollout.new.model.tuning.autoscale:
                least = max(least, rollout.old.model.pool.wanted)  # what demand has made of the old version's
        if (least, most) != (before := _scale_of(rollout.new)):
            self._scaled[rollout.new.name] = before, (least, most)
            self._registry.scale(rollout.new, least, most)

    def share_changed(self, rollout: Rollout) -> None:
        self._keep_sequences(rollout.new.name)
        self._registry.set_plan(rollout.new, rollout.plan)
        self._services.tasks.start(self._save_quietly())

    def finish(self, rollout: Rollout) -> None:
        status, version = rollout.status(), rollout.new.version
        if comparison := status.comparison:
            found = f"{comparison.different:,}" if comparison.different else "None"
            text = f"{found} of the {comparison.compared:,} answers of version {version} differed."
            self._end(rollout, RolloutState.COMPARED, f"{text} Version {status.from_version} stays the default.")
        else:
            self._end(rollout, RolloutState.PROMOTED, f"Version {version} is the default.")
            self._make_default(rollout.new)

    def fail(self, rollout: Rollout, verdict: Verdict, underlying: Incident | None) -> None:
        if self._is_stopped:
            return
        incidents = self._services.incidents
        incident = incidents.record(
            rollback_fault(rollout.status(), verdict, underlying and incidents.masked(underlying))
        )
        text = f"Version {rollout.new.version} was rolled back. {verdict.finding}"
        if verdict.topic in ("load", "room") and rollout.new.model:
            self._registry.scale(rollout.new, 0, 0)  # or it would be tried for ever, and the server would not be ready
            if (old := rollout.old.model) and old.pool.loads.incident:
                old.scale(old.tuning.min_workers, old.tuning.max_workers)  # it need not wait for its next try
        self._end(rollout, RolloutState.ROLLED_BACK, text, incident)

    # Beginning and ending

    def _run(self, old: Entry, new: Entry, plan: Plan) -> Rollout:
        async def watch() -> None:
            while not (rollout.outcome or self._is_stopped):
                if self._registry.holds(old) and self._registry.holds(new):
                    rollout.look()
                else:
                    self._end(rollout, RolloutState.CANCELLED, "One of the two versions was registered anew.")
                await asyncio.sleep(_LOOK_EVERY)

        rollout = self._running[new.name] = Rollout(old, new, plan, self._services, self)
        self._services.tasks.start(watch())
        return rollout

    def _end(self, rollout: Rollout, state: RolloutState, message: str, incident: Incident | None = None) -> None:
        async def publish(before: RolloutStatus) -> None:
            await self._save_quietly()
            if self._latest.get(name) is before:
                self._latest[name] = rollout.status()

        new, name = rollout.new, rollout.new.name
        self._latest[name] = rollout.status()
        self._services.tasks.start(publish(self._latest[name]))
        del self._running[name]
        rollout.end(state, message, incident)
        log.info("Rollout of %s: %s", name, message)
        before, given = self._scaled.pop(name, (None, None))
        if self._registry.holds(new):
            self._registry.set_plan(new, None)
            # Workers stay if an operator has scaled them since, or if open sequences may need them.
            needs_them = state is RolloutState.PROMOTED or not new.model or new.model.tuning.sequence_batching
            if before and _scale_of(new) == given and not needs_them:
                self._registry.scale(new, *before)
        self._keep_sequences(name, new if rollout.front else None)

    def _make_default(self, entry: Entry, remember: bool = True) -> None:
        before = self._registry.find(entry.name)
        if before is not entry:
            self._registry.choose_default(entry, before if remember else None)
            self._keep_sequences(entry.name, before)
        else:
            self._registry.choose_default(entry, self._registry.previous(entry.name))

    def _keep_sequences(self, name: str, outgoing: Entry | None = None) -> None:
        """Sets what takes the model's calls. A version that has had calls keeps its sequences, also in a rollout."""
        front = self._fronts.pop(name, None)
        if name not in self._registry or not (default := self._registry.find(name).model):
            return
        had_calls = [*(front.others if isinstance(front, SequenceKeeper) else ()), outgoing and outgoing.model]
        models = (entry.model for entry in self._registry.versions(name) if entry.model in had_calls)
        others = [model for model in models if model and model is not default and model.tuning.sequence_batching]
        usual: Front = default
        reached = [default]
        if (rollout := self._running.get(name)) and rollout.front and rollout.new.model:
            self._fronts[name] = usual = rollout.front
            reached.append(rollout.new.model)
        if others:
            self._fronts[name] = SequenceKeeper(usual, reached, others)

    def _refuse_if_stopped(self, name: str) -> None:
        if self._is_stopped:
            raise CallFailed(Failure.SHUTTING_DOWN, name)

    async def _save_quietly(self) -> None:
        with contextlib.suppress(NotSaved):  # nobody waits for it, and the failure is logged
            await self._save()


def _usable(entry: Entry, action: str) -> Model:
    if not (entry.model and entry.is_confirmed) or entry.state is ModelState.FAILED:
        incident = entry.model.pool.loads.incident if entry.model else entry.incident
        raise VersionNotReady(entry.name, entry.version, action, incident)
    return entry.model


def _scale_of(entry: Entry) -> _Scale:
    return (entry.model.tuning.min_workers, entry.model.tuning.max_workers) if entry.model else (0, 0)


def _workers_of(entry: Entry) -> _Scale:
    """Its scale, but never none."""
    least, most = _scale_of(entry)
    return max(1, least), max(1, most)
