"""The settings that can be tried, the measurements of them, and what counts as good."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Setting(NamedTuple):
    """One way to run a model."""

    workers: int
    threads: int
    batch_size: int
    delay: int | None = None  # only the model's present setting has any but "auto"


class Purpose(Enum):
    """Why a measurement is taken."""

    SCOUT = "scout"  # short, to find the way
    CONFIRM = "confirm"  # longer, to choose among the best
    VERIFY = "verify"  # sends full batches, which load alone may never form, and only compares the answers


class Probe(NamedTuple):
    """One measurement to take. Each client sends its next request as soon as it has an answer."""

    setting: Setting
    clients: int
    purpose: Purpose = Purpose.SCOUT


class Rejection(Enum):
    """Why a setting cannot be used, however fast it is."""

    ANSWERS = "answers"
    FAILS = "fails"
    NO_ROOM = "no_room"


@dataclass(frozen=True)
class Result:
    """What one probe found. Latencies are in seconds, and memory is that of all workers in bytes."""

    rate: float = 0.0
    p50: float = 0.0
    p99: float = 0.0
    memory: int = 0
    busy_cpus: float = 0.0  # how many the workers kept busy
    rejection: Rejection | None = None
    reason: str = ""


@dataclass(frozen=True)
class Goal:
    """The most throughput within these limits."""

    p99: float | None = None
    memory: int | None = None

    def excess(self, result: Result) -> float:
        """By what factor the result is over its limits. 1 if it is within them."""
        return max(1.0, result.p99 / self.p99 if self.p99 else 0) * max(
            1.0, result.memory / self.memory if self.memory else 0
        )

    def is_met_by(self, result: Result) -> bool:
        return not result.rejection and self.excess(result) == 1


@dataclass(frozen=True)
class Space:
    """The values that each key may take, in rising order."""

    cpus: int
    workers: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    first_workers: int  # where the search begins
    # Clients for each place in a worker's batch. With one nothing waits, and with two a worker never idles.
    loads: tuple[int, ...] = (1, 2)

    def threads(self, workers: int) -> list[int]:
        """More threads than CPUs only slow each other down. More workers can help a handler that waits."""
        share = max(1, self.cpus // workers)
        return sorted({1, share} | {self.cpus // each for each in self.workers if workers <= each <= self.cpus})

    def settings(self) -> Iterator[Setting]:
        for workers in self.workers:
            for threads in self.threads(workers):
                yield from (Setting(workers, threads, size) for size in self.batch_sizes)


def worker_counts(usual: int, most: int) -> tuple[int, ...]:
    """Halves and doubles of the `usual` count, which is one for each CPU or GPU, up to and with `most`."""
    halves = {usual >> shift for shift in range(usual.bit_length())}
    doubles = {usual << shift for shift in range(most.bit_length())}
    return tuple(sorted(count for count in {2, most} | halves | doubles if count <= most))


def batch_sizes(most: int) -> tuple[int, ...]:
    return tuple(sorted({most} | {1 << shift for shift in range(most.bit_length())}))
