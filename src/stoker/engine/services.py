"""What all the models of one engine share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from stoker.config.settings import Settings
from stoker.domain.gpu import GpuCard
from stoker.domain.incident import Incident
from stoker.domain.policies import Policies
from stoker.engine.calls.budget import BodyBudget
from stoker.engine.calls.lost_sequences import LostSequences
from stoker.engine.clock import Clock
from stoker.engine.incidents.store import IncidentStore
from stoker.engine.observer import Observer
from stoker.engine.tasks import Tasks
from stoker.store.scratch import Scratch
from stoker.store.weights import WeightsFolder


@dataclass(frozen=True)
class Services:
    """The engine creates and owns each of these. Its parts only borrow them."""

    settings: Settings
    policies: Policies
    clock: Clock
    observer: Observer
    incidents: IncidentStore
    bodies: BodyBudget
    weights: WeightsFolder
    tasks: Tasks
    scratch: Scratch
    gpus: list[GpuCard]
    cpus: int
    worker_numbers: Iterator[int]
    expected_processes: Callable[[], int]  # of all models, among which the CPUs are shared
    model_failed: Callable[[Incident], None]
    lost_sequences: LostSequences = field(default_factory=LostSequences)
