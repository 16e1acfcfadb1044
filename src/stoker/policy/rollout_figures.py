"""What a rollout counts of each version. `rollout.py` judges it."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

_BUCKET = 1.05  # each is 5 % wider than the one before
_SHORTEST = 1e-6
_MOST_POINTS = 256


class Times:
    """A histogram of seconds."""

    def __init__(self, parts: Iterable["Times"] = ()) -> None:
        self._buckets: Counter[int] = sum((part._buckets for part in parts), Counter())
        self.count = self._buckets.total()

    def add(self, seconds: float) -> None:
        self._buckets[round(math.log(max(seconds, _SHORTEST), _BUCKET))] += 1
        self.count += 1

    def quantile(self, share: float) -> float:
        """Zero if there are none."""
        seen = 0
        for bucket in sorted(self._buckets):
            seen += self._buckets[bucket]
            if seen >= share * self.count:
                return _BUCKET**bucket
        return 0.0

    def above(self, seconds: float) -> int:
        return sum(count for bucket, count in self._buckets.items() if _BUCKET**bucket > seconds)


@dataclass
class Counts:
    """What one version did in one step."""

    answered: int = 0
    errors: int = 0
    rejected: int = 0  # with a status that blames the caller
    # One bad request can fail a whole batch, which is no more evidence than one failure is. This is the sum of the
    # squared sizes of the groups that failed together.
    clumping: int = 0
    batch_times: Times = field(default_factory=Times)
    call_times: Times = field(default_factory=Times)  # of each batch, divided by its size

    @property
    def failed(self) -> int:
        return self.errors + self.rejected

    @property
    def requests(self) -> int:
        return self.answered + self.failed

    def add_failure(self, is_rejection: bool, place_in_group: int = 1) -> None:
        self.rejected += is_rejection
        self.errors += not is_rejection
        self.clumping += 2 * place_in_group - 1

    def add_batch(self, seconds: float, size: int, delay: float = 0.0) -> None:
        self.batch_times.add(seconds + delay)
        self.call_times.add(seconds / size + delay)


def total(parts: list[Counts]) -> Counts:
    """Without the times, which cost more to add up."""
    return Counts(
        sum(part.answered for part in parts),
        sum(part.errors for part in parts),
        sum(part.rejected for part in parts),
        sum(part.clumping for part in parts),
    )


@dataclass
class Step:
    """A time in which the new version had one share of the requests."""

    percent: float
    began_at: float
    old: Counts = field(default_factory=Counts)
    new: Counts = field(default_factory=Counts)


@dataclass
class MemoryTrace:
    """How much one version's workers have grown since they loaded, against the requests that it has had."""

    workers: int = 1
    points: list[tuple[int, int]] = field(default_factory=list)  # requests, and bytes of all workers together

    @property
    def requests(self) -> int:
        return self.points[-1][0] - self.points[0][0] if self.points else 0

    @property
    def since_load(self) -> int:
        return self.points[-1][1] if self.points else 0

    @property
    def growth(self) -> int:
        """Since the first point."""
        return max(0, self.since_load - self.points[0][1]) if self.points else 0

    @property
    def per_request(self) -> float:
        """A worker that is replaced gives its growth back, which does not undo the rate at which it grew."""
        highest, rises = None, 0
        for (_, before), (_, after) in pairwise(self.points):
            highest = max(highest or 0, before) if after > before // 2 else after
            rises += max(0, after - highest)
            highest = max(highest, after)
        return rises / max(1, self.requests)

    def add(self, requests: int, grown: int, workers: int) -> None:
        self.workers = max(1, workers)
        if len(self.points) > 1 and requests - self.points[-2][0] <= self.requests // _MOST_POINTS:
            self.points.pop()
        self.points.append((requests, grown))
        if len(self.points) > 2 * _MOST_POINTS:
            self.points = [*self.points[:-1:2], self.points[-1]]

    def growth_between(self, start: float, end: float) -> float:
        """`start` and `end` are shares of its requests."""
        return self._at(end) - self._at(start)

    def _at(self, share: float) -> float:
        wanted = self.points[0][0] + share * self.requests
        for (first, before), (second, after) in pairwise(self.points):
            if first <= wanted < second:
                return before + (after - before) * (wanted - first) / (second - first)
        return self.since_load
