"""Keeps a loaded model busy from a number of clients, and times its answers."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import monotonic

from stoker.check.answers import Outcome, Sample
from stoker.check.harness import Harness
from stoker.policy.differences import Answer
from stoker.wire.orders import Header, Input

_OVERTIME = 3
_MOST_KEPT_BYTES = 256 << 20
_MOST_KEPT_ANSWERS = 2000


@dataclass(frozen=True)
class Prepared:
    """A sample that has been parsed once, so that sending it takes little CPU time away from the workers."""

    headers: list[Header]
    inputs: list[Input]

    @classmethod
    async def of(cls, sample: Sample) -> "Prepared":
        return cls(*await sample.as_sent())

    async def as_sent(self) -> tuple[list[Header], list[Input]]:
        return list(self.headers), self.inputs


@dataclass
class Run:
    """Owns what came back from one spell of traffic. Answers are compared afterwards, to keep that out of the time."""

    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    answers: dict[tuple[int, Answer], None] = field(default_factory=dict)  # the distinct ones, by sample
    failed: tuple[int, Outcome] | None = None
    _kept_bytes: int = 0

    def add(self, index: int, outcome: Outcome) -> None:
        self.latencies.append(outcome.seconds)
        if not outcome.is_good:
            self.failed = self.failed or (index, outcome)
        elif self._has_room and (key := (index, outcome.answer)) not in self.answers:
            self.answers[key] = None
            self._kept_bytes += len(outcome.body)

    @property
    def _has_room(self) -> bool:
        return self._kept_bytes < _MOST_KEPT_BYTES and len(self.answers) < _MOST_KEPT_ANSWERS

    def quantile(self, share: float) -> float:
        return sorted(self.latencies)[min(int(share * len(self.latencies)), len(self.latencies) - 1)]


async def keep_busy(
    harness: Harness, requests: Sequence[Prepared], clients: int, seconds: float, least: int, first: int = 0
) -> Run:
    """Sends the requests in turn, from the `first`, for `seconds`. Stops at a failure.

    It goes on for somewhat longer to reach the `least` number of requests, and each client always sends one.
    The time runs until the last answer, so that no work is done but not counted.
    """
    run, numbers, began = Run(), itertools.count(), monotonic()

    async def client() -> None:
        for number in numbers:
            enough = seconds if number >= least else _OVERTIME * seconds
            if run.failed or (number >= clients and monotonic() - began >= enough):
                return
            index = (first + number) % len(requests)
            run.add(index, await harness.ask(requests[index]))

    await asyncio.gather(*(client() for _ in range(clients)))
    run.seconds = monotonic() - began
    return run


async def send_batch(harness: Harness, requests: Sequence[Prepared], size: int, run: Run) -> None:
    """Sends the run's next requests at once, and adds their answers to it. Does nothing after a failure."""
    if run.failed:
        return
    indexes = [(len(run.latencies) + number) % len(requests) for number in range(size)]
    outcomes = await harness.ask_together([requests[index] for index in indexes])
    for index, outcome in zip(indexes, outcomes, strict=True):
        run.add(index, outcome)


async def send_staggered(harness: Harness, requests: Sequence[Prepared], size: int, seconds: float, run: Run) -> None:
    """Spreads the requests over `seconds`, so that they join a continuous batch that has begun."""

    async def client(number: int) -> None:
        await asyncio.sleep(seconds * number / size)
        if not run.failed:
            index = number % len(requests)
            run.add(index, await harness.ask(requests[index]))

    await asyncio.gather(*map(client, range(size)))
