"""A rollout: how a new version is to take over from the default one, and how far it has got."""

from enum import Enum
from typing import Annotated

from msgspec import Meta, Struct


class Plan(Struct, frozen=True, rename="camel"):
    """What the operator asked for. It is stored, so that a restart can go on with it."""

    percent: Annotated[float, Meta(gt=0, le=100)]  # of the requests that name no version; it rises with each step
    shadow: bool = False  # the new version gets copies, and its answers reach no client
    step_seconds: Annotated[int, Meta(ge=0)] = 10
    step_requests: Annotated[int, Meta(ge=1)] = 50
    workers: Annotated[int, Meta(ge=1)] | None = None  # None is at least as many as the old version has


class RolloutState(str, Enum):
    """Where a rollout stands. All but the first two are final."""

    WAITING = "waiting"  # for the versions to load
    RUNNING = "running"
    PROMOTED = "promoted"
    ROLLED_BACK = "rolled_back"
    CANCELLED = "cancelled"  # by an operator
    COMPARED = "compared"  # a shadow has seen enough requests


class VersionFigures(Struct, frozen=True, rename="camel"):
    """What one version has done with the requests of a rollout."""

    requests: int = 0
    errors: int = 0
    rejected: int = 0  # with a status from 400 to 499
    p50_ms: float | None = None  # the handler's time
    p99_ms: float | None = None
    memory_growth: int = 0  # bytes


class Comparison(Struct, frozen=True, rename="camel"):
    """How a shadow's answers compare with those that the clients got."""

    compared: int = 0
    different: int = 0
    skipped: int = 0
    differences: list[str] = []  # the commonest first; they quote answers, so only operators may see them


class RolloutStatus(Struct, frozen=True, kw_only=True, rename="camel"):
    """One rollout at one moment."""

    model_name: str
    version: str
    from_version: str
    shadow: bool
    state: RolloutState
    percent: float  # that the new version gets now
    progress: float  # of this step, from 0 to 1
    message: str
    started_at: float  # seconds since the epoch
    old: VersionFigures
    new: VersionFigures
    incident: str | None = None  # the id of the rollback
    comparison: Comparison | None = None

    @property
    def is_over(self) -> bool:
        return self.state not in (RolloutState.WAITING, RolloutState.RUNNING)

    @property
    def succeeded(self) -> bool:
        """Whether the version was promoted or, as a shadow, gave the same answers."""
        if self.state is RolloutState.COMPARED:
            return not (self.comparison and self.comparison.different)
        return self.state is RolloutState.PROMOTED
