"""What the replicas have said about themselves, and what that adds up to. The caller brings the clock."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from stoker.adapters.descriptions import Json
from stoker.adapters.ray.plan import Planned
from stoker.domain.incident import Incident
from stoker.domain.status import ModelState
from stoker.policy.retry import FAILED_MODEL_DELAY

REPORT_EVERY = 1.0
# A busy node is late now and then. One that Ray cannot reach is removed sooner than this.
_BELIEVED_FOR = 15.0
_LOSS_EXPLAINS_FOR = 30.0  # seconds between our hearing of a death and the gateway's asking about it


@dataclass(frozen=True)
class Report:
    """What a replica says about itself."""

    replica: str
    node: str  # its IP address
    node_id: str
    planned: Planned
    state: ModelState
    description: Json | None = None  # as GET /models/NAME has it
    failure: Incident | None = None  # why it did not load
    incidents: Sequence[Incident] = ()  # new or repeated since the last report
    for_journal: Sequence[Incident] = ()  # the same, less what could quote a request
    is_last: bool = False


@dataclass(frozen=True)
class DeploymentState:
    """The state of a model's replicas taken together, and why the latest load failed."""

    state: ModelState
    failure: Incident | None = None
    schema: Json | None = None  # of a typed handler, while a replica serves


@dataclass
class KnownReplica:
    """A replica's latest report, and when it came."""

    report: Report
    heard_at: float
    loss: Incident | None = None  # set while Ray cannot reach it


@dataclass
class ReplicaTable:
    """Owns the plan, every replica's latest report, and the failures and losses that outlive a replica."""

    plan: Sequence[Planned] = ()
    members: dict[str, KnownReplica] = field(default_factory=dict)
    _failures: dict[str, KnownReplica] = field(default_factory=dict)  # by archive_id; they outlive the replica
    _lost: dict[str, tuple[KnownReplica, float]] = field(default_factory=dict)  # each deployment's latest, and when

    def expect(self, plan: Sequence[Planned]) -> None:
        self.plan, self._failures = plan, {}

    def hear(self, report: Report, now: float) -> None:
        if report.state is ModelState.FAILED and report.failure:
            self._failures[report.planned.archive_id] = KnownReplica(report, now)
        elif report.state is ModelState.READY:
            self._failures.pop(report.planned.archive_id, None)
        if report.is_last:
            self.members.pop(report.replica, None)
        else:
            self.members[report.replica] = KnownReplica(report, now)

    def remove_lost(self, member: KnownReplica, now: float) -> None:
        del self.members[member.report.replica]
        self._lost[member.report.planned.deployment] = member, now

    def members_of(self, deployment: str) -> list[KnownReplica]:
        return [each for each in self.members.values() if each.report.planned.deployment == deployment]

    def latest_loss(self, deployment: str, now: float) -> Incident | None:
        members = self.members_of(deployment)
        if (gone := self._lost.get(deployment)) and now - gone[1] < _LOSS_EXPLAINS_FOR:
            members.append(gone[0])
        return max((each.loss for each in members if each.loss), key=lambda loss: loss.first_seen, default=None)

    def reports(self, planned: Planned, now: float) -> list[Report]:
        """In a rollout, those of the version that is on its way out too."""
        members = self.members_of(planned.deployment)
        return [each.report for each in members if not each.loss and now - each.heard_at < _BELIEVED_FOR]

    def state_of(self, planned: Planned, now: float) -> DeploymentState:
        states, failed = [report.state for report in self.reports(planned, now)], self._failures.get(planned.archive_id)
        failure = failed.report.failure if failed else None
        if ModelState.READY in states:
            serving = [each.description for each in self.reports(planned, now) if each.state is ModelState.READY]
            return DeploymentState(ModelState.READY, failure, (serving[-1] or {}).get("schema"))
        # Only a request wakes a model that has been scaled to nothing, so those cannot be refused for ever.
        if failed and (planned.replica_range[0] or now - failed.heard_at < FAILED_MODEL_DELAY):
            return DeploymentState(ModelState.FAILED, failure)
        return DeploymentState(ModelState.LOADING if states or planned.replica_range[0] else ModelState.IDLE)

    def describe(self, planned: Planned, blank: Json, now: float) -> Json:
        """One description for all of a model's replicas. `blank` is that of a model with none."""
        reports = self.reports(planned, now)
        parts = [(report, report.description) for report in reports if report.description]
        serving = [part for report, part in parts if report.state is ModelState.READY]
        wanted = [planned.tuning.min_workers * replicas for replicas in planned.replica_range]
        queues = [part["jobQueueStatus"] for _, part in parts]
        return {
            **(serving[-1] if serving else blank),
            "modelUrl": blank["modelUrl"],
            "defaultVersion": planned.is_default,
            "state": self.state_of(planned, now).state.value,
            "minWorkers": wanted[0],
            "maxWorkers": wanted[1],
            "workers": [
                {**worker, "node": report.node, "replica": report.replica, "modelVersion": report.planned.version}
                for report, part in parts
                for worker in part["workers"]
            ],
            "jobQueueStatus": {key: sum(queue[key] for queue in queues) for key in blank["jobQueueStatus"]},
            "replacements": dict(sum((Counter(part["replacements"]) for _, part in parts), Counter[str]())),
            "notices": list(dict.fromkeys(notice for _, part in parts for notice in part["notices"])),
        }
