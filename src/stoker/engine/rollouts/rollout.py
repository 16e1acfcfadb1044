"""One rollout, from waiting for its version to load until its outcome."""

import logging
import time
from typing import Protocol

from msgspec.structs import replace

from stoker.domain.incident import Incident, Kind
from stoker.domain.rollout import Plan, RolloutState, RolloutStatus, VersionFigures
from stoker.domain.status import ModelState
from stoker.engine.model.model import Model
from stoker.engine.registry import Entry
from stoker.engine.rollouts.canary import Canary, is_awake
from stoker.engine.rollouts.shadow import Shadow
from stoker.engine.rollouts.side import Side
from stoker.engine.services import Services
from stoker.engine.workers.state import State
from stoker.policy import rollout as policy
from stoker.policy.rollout import Action, Verdict
from stoker.policy.rollout_figures import Counts, Step, Times, total

log = logging.getLogger(__name__)

_MOST_EVICTIONS = 2  # of each version, while the two were never loaded together
_NO_ROOM = "Memory has no room for both versions."


class Owner(Protocol):
    """Whoever changes the registry as a rollout asks."""

    def give_workers(self, rollout: "Rollout") -> None: ...
    def share_changed(self, rollout: "Rollout") -> None: ...
    def finish(self, rollout: "Rollout") -> None: ...
    def fail(self, rollout: "Rollout", verdict: Verdict, underlying: Incident | None) -> None: ...


class Rollout:
    """Owns a rollout's steps and figures, and puts them to the policy."""

    def __init__(self, old: Entry, new: Entry, plan: Plan, services: Services, owner: Owner) -> None:
        self.old, self.new, self.plan = old, new, plan
        self.front: Canary | Shadow | None = None  # it takes the calls that name no version, once both have loaded
        self.outcome: RolloutStatus | None = None
        self._services, self._clock, self._owner = services, services.clock, owner
        self._loads_count_from: float | None = None  # None until the new version has been given its workers
        self._started_at = time.time()
        self._steps = [Step(plan.percent, self._clock())]
        self._sides: tuple[Side, Side] | None = None
        self._evictions: tuple[int, int] | None = None  # when both versions were last loaded
        self._message = f"Waiting for version {new.version} to load."

    def look(self) -> None:
        """Call it several times a second, until there is an outcome."""
        old, new = self.old.model, self.new.model
        if self.new.incident:
            return self._fail("load", "Its archive cannot be opened.", self.new.incident)
        if not (old and new):
            self._message = f"Waiting for version {(self.new if old else self.old).version} to load."
            return
        if self._loads_count_from is None:
            # A version without workers may still carry the failure that ended its last rollout.
            self._loads_count_from = 0.0 if new.pool.wanted else self._started_at
            self._owner.give_workers(self)
        if self._has_failed_to_load(old, new, self._loads_count_from):
            return
        if self._sides:
            self._judge(*self._sides)
        elif is_awake(new) and all(worker.state is not State.LOADING for worker in new.pool.workers):
            self._begin(old, new)

    def end(self, state: RolloutState, message: str, incident: Incident | None = None) -> None:
        if self.front:
            if state is not RolloutState.PROMOTED:
                self.front.take_back()
            for side in self._sides or ():
                side.close()
        percent = 100 if state is RolloutState.PROMOTED else 0
        self.outcome = replace(self.status(), state=state, message=message, percent=percent, progress=1.0)
        self.outcome = replace(self.outcome, incident=incident.id if incident else None)

    def status(self) -> RolloutStatus:
        if self.outcome:
            return self.outcome
        old_growth, new_growth = [side.memory.growth for side in self._sides] if self._sides else (0, 0)
        return RolloutStatus(
            model_name=self.new.name,
            version=self.new.version,
            from_version=self.old.version,
            shadow=self.plan.shadow,
            state=RolloutState.RUNNING if self.front else RolloutState.WAITING,
            percent=self.plan.percent if self.front else 0,
            progress=round(policy.progress(self.plan, self._steps[-1], self._clock()), 3),
            message=self._message,
            started_at=self._started_at,
            old=_figures([step.old for step in self._steps], old_growth),
            new=_figures([step.new for step in self._steps], new_growth),
            comparison=self.front.comparison() if isinstance(self.front, Shadow) else None,
        )

    def _has_failed_to_load(self, old: Model, new: Model, since: float) -> bool:
        latest = (model.pool.loads.incident for model in (new, old))
        failure, olds = (each if each and each.last_seen >= since else None for each in latest)
        if lack := next((each for each in (failure, olds) if each and _is_lack_of_room(each)), None):
            self._fail("room", _NO_ROOM, lack)
        elif failure and new.pool.state is ModelState.FAILED:
            self._fail("load", "It failed to load.", failure)
        elif self._take_turns(old, new):
            self._fail("room", f"{_NO_ROOM} Each was unloaded to make room for the other.")
        return bool(self.outcome)

    def _take_turns(self, old: Model, new: Model) -> bool:
        now = old.pool.evictions, new.pool.evictions
        if not self._evictions or (old.pool.is_serving and new.pool.is_serving):
            self._evictions = now
        return all(count - before >= _MOST_EVICTIONS for count, before in zip(now, self._evictions, strict=True))

    def _begin(self, old: Model, new: Model) -> None:
        ours, theirs = (sum(worker.takes_calls for worker in model.pool.workers) for model in (new, old))
        if new.pool.admitter.lacks_room and ours < min(theirs, new.pool.wanted):
            return self._fail("room", f"{_NO_ROOM} Only {ours} of its {new.pool.wanted} workers fit.")
        step = self._steps[-1]
        step.began_at = self._clock()
        self._sides = before, after = Side(old, step.old, self._clock), Side(new, step.new, self._clock)
        after.extra_delay = max(0.0, _batch_delay(new) - _batch_delay(old))
        after.on_failure = self._judge_failures
        self.front = Shadow(before, after, self._services) if self.plan.shadow else Canary(before, after, step.percent)
        self._announce()
        self._judge(before, after)

    def _judge_failures(self) -> None:
        """At once, since at a high load many more would fail before the next look."""
        if not self.outcome and (verdict := policy.judge_failures(self._steps)) and verdict.action is Action.ROLL_BACK:
            self._roll_back(verdict)

    def _judge(self, old: Side, new: Side) -> None:
        step, now = self._steps[-1], self._clock()
        old.sample_memory()
        new.sample_memory()
        if (leak := self._incident(self.new, Kind.MEMORY_LEAK)) and not _has_leaked(old.model):
            return self._fail("memory", "A worker of it had to be replaced, because its memory kept growing.", leak)
        silence = policy.judge_silence(new.total, old.slowest and max(old.slowest, old.longest_wait()), new.silence())
        verdict = silence or policy.judge(self.plan, self._steps, old.memory, new.memory, now)
        if step.old.batch_times.count:
            old.overdue_after = new.overdue_after = policy.overdue_after(step.old.batch_times)
        if verdict.action is not Action.ROLL_BACK and not verdict.finding:
            verdict = policy.judge_held(step.old.batch_times, old.longest_held(), new.longest_held()) or verdict
        if verdict.action is Action.ROLL_BACK:
            self._roll_back(verdict)
        elif verdict.action is Action.WAIT or self._lacks_comparisons():
            self._message = self._waiting_for(verdict, step, new.model)
        elif verdict.action is Action.FINISH:
            self._owner.finish(self)
        else:
            percent = policy.next_share(step.percent)
            assert percent and isinstance(self.front, Canary)
            self._steps.append(step := Step(percent, now))
            old.counts, new.counts, self.front.percent = step.old, step.new, percent
            self.plan = replace(self.plan, percent=percent)
            self._announce()

    def _lacks_comparisons(self) -> bool:
        return isinstance(self.front, Shadow) and self.front.compared < self.plan.step_requests

    def _announce(self) -> None:
        share = "copies" if self.plan.shadow else f"{self.plan.percent:g} %"
        self._message = f"Version {self.new.version} gets {share} of the requests."
        log.info("Rollout of %s: %s", self.new.name, self._message)
        self._owner.share_changed(self)

    def _waiting_for(self, verdict: Verdict, step: Step, new: Model) -> str:
        if verdict.finding:
            return f"Watching version {self.new.version} for longer. {verdict.finding}"
        if new.pool.state is ModelState.NO_WORKERS:
            return f"Version {self.new.version} has no workers, so it gets no requests."
        if step.new.answered < self.plan.step_requests:
            count = f"{step.new.answered} of the {self.plan.step_requests} that this step needs"
            return f"Waiting for requests: version {self.new.version} has answered {count}."
        if self._clock() - step.began_at < self.plan.step_seconds:
            return f"Waiting for this step's {self.plan.step_seconds} s to pass."
        return "Waiting for more requests, to compare the two versions."

    def _roll_back(self, verdict: Verdict) -> None:
        assert self._sides
        new, underlying = self._sides[1], None
        if verdict.topic in ("errors", "rejections"):
            # A handler that catches its exception and answers with a status leaves an incident that no call names.
            underlying = new.incident or self._incident(self.new, Kind.HANDLER_ERROR)
            if not underlying:
                verdict = verdict._replace(finding=f"{verdict.finding} {new.cause}")
        self._owner.fail(self, verdict, underlying)

    def _fail(self, topic: str, finding: str, underlying: Incident | None = None) -> None:
        self._owner.fail(self, Verdict(Action.ROLL_BACK, topic, finding), underlying)

    def _incident(self, entry: Entry, kind: Kind) -> Incident | None:
        recent = self._services.incidents.recent(entry.name, entry.version)
        return next((each for each in recent if each.kind is kind and each.last_seen >= self._started_at), None)


def _is_lack_of_room(incident: Incident) -> bool:
    return incident.kind is Kind.OUT_OF_MEMORY or incident.rule == "cuda_out_of_memory"


def _has_leaked(model: Model) -> bool:
    return any(reason in model.pool.replacements for reason in ("memory_leak", "max_worker_memory"))


def _batch_delay(model: Model) -> float:
    tuning = model.tuning
    waits = tuning.batch_size > 1 and not (tuning.continuous_batching or tuning.async_communication)
    return (tuning.max_batch_delay or 0) / 1000 if waits else 0.0


def _figures(parts: list[Counts], growth: int) -> VersionFigures:
    counts, times = total(parts), Times(part.batch_times for part in parts)
    p50, p99 = (round(times.quantile(share) * 1000, 2) if times.count else None for share in (0.5, 0.99))
    return VersionFigures(counts.requests, counts.errors, counts.rejected, p50, p99, growth)
