"""What became of a group of requests: how many there were, why some failed, and how long the others took."""

from bisect import bisect_right
from collections import Counter
from math import ceil, nan
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ddsketch import DDSketch

_ACCURACY = 0.01  # of the sketch, and again of the runs that are added to it


class Traffic:
    """Owns the counts and the latency sketch of some requests. A failed request has no latency here.

    A refusal takes microseconds, and would make a model seem fastest when it is most overloaded.
    """

    __slots__ = ("_sketch", "_slowest", "answered", "problems", "seconds")

    def __init__(self) -> None:
        self.answered = 0
        self.seconds = 0.0  # the sum of the latencies
        self.problems: Counter[str] = Counter()
        self._slowest = 0.0
        self._sketch: DDSketch | None = None

    @property
    def errors(self) -> int:
        return self.problems.total()

    @property
    def mean(self) -> float:
        return self.seconds / self.answered if self.answered else nan

    def add(self, latencies: list[float]) -> None:
        """Sorts them in place. The sketch is pure Python, so it gets one weighted value for each run of near values."""
        latencies.sort()
        start = 0
        while start < len(latencies):
            end = bisect_right(latencies, latencies[start] * (1 + _ACCURACY), start + 1)
            self._own_sketch().add(latencies[(start + end) // 2], end - start)
            start = end
        self.answered += len(latencies)
        self.seconds += sum(latencies)
        self._slowest = max([self._slowest, *latencies[-1:]])

    def merge(self, other: "Traffic") -> None:
        if other._sketch:
            self._own_sketch().merge(other._sketch)
        self.answered += other.answered
        self.seconds += other.seconds
        self.problems.update(other.problems)
        self._slowest = max(self._slowest, other._slowest)

    def quantile(self, share: float) -> float:
        """The least latency that this share of the answers stayed within, to 2 %. NaN if there was no answer."""
        if not self._sketch:
            return nan
        # The library rounds a rank down, by which the p99 of two requests would be the faster one.
        rank = ceil(share * self.answered)
        if rank >= self.answered:
            return self._slowest
        return min(self._sketch.get_quantile_value((rank - 0.5) / (self.answered - 1)) or 0.0, self._slowest)

    def _own_sketch(self) -> "DDSketch":
        if not self._sketch:
            from ddsketch import DDSketch  # not before the first answer, so that it does not delay the start

            self._sketch = DDSketch(_ACCURACY)
        return self._sketch
