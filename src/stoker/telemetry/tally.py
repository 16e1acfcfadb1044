"""The plain numbers behind the metrics page. The event loop writes them; a scrape reads copies."""

from bisect import bisect_left
from collections import Counter, defaultdict
from functools import partial
from typing import TypeVar

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0)
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# By number. Not from the library, which is slow to import.
GRPC_CODES = (
    *("OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS"),
    *("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED"),
    *("INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED"),
)

MOST_NAMES = 4096
MOST_VERSIONS = 100

K = TypeVar("K")
V = TypeVar("V")


def remember(table: dict[K, V], key: K, value: V, most: int = MOST_NAMES) -> V:
    """Adds to a table, which forgets its oldest entry when it is full."""
    if key not in table and len(table) >= most:
        del table[next(iter(table))]
    table[key] = value
    return value


class ModelTally:
    """Each histogram is a list of counts, one for each bound and one for what is above them all."""

    def __init__(self) -> None:
        self.latencies = [0] * (len(SECONDS) + 1)
        self.waits = [0] * (len(SECONDS) + 1)
        self.batches = [0] * (len(BATCH_SIZES) + 1)
        self.latency_sum = self.wait_sum = 0.0
        self.batched_calls = 0
        self.handler_seconds: float | None = None  # of the last batch
        self.versions: dict[str | None, VersionTally] = {}  # by the version that clients named, as in TorchServe
        self.served: dict[str, ServedTally] = {}  # by the version that got the call
        self.incidents: dict[str, int] = {}


class VersionTally:
    """The running totals of one model version."""

    def __init__(self) -> None:
        self.calls = 0
        self.latency_sum = self.wait_sum = 0.0


class ServedTally:
    """The calls that one model version got, whether or not they named it."""

    def __init__(self) -> None:
        self.latencies = [0] * (len(SECONDS) + 1)
        self.latency_sum = 0.0
        self.problems: Counter[str] = Counter()


class Outcomes:
    """What became of a model version's requests since the history last collected them."""

    __slots__ = ("latencies", "problems")

    def __init__(self) -> None:
        self.latencies: list[float] = []  # of those that were answered
        self.problems: Counter[str] = Counter()


class Tally:
    """Owns the server's own counters."""

    def __init__(self) -> None:
        self.statuses = [0] * 10  # by first digit
        self.grpc_codes = [0] * len(GRPC_CODES)
        self.models: dict[str, ModelTally] = {}
        self.outcomes: dict[str, dict[str, Outcomes]] | None = None  # by model and version, if a history is kept
        self.copies: defaultdict[tuple[str, str], Outcomes] = defaultdict(Outcomes)  # the same, of shadows
        # The wait and the latency of each call, in turn, by model, version named, version that served, and problem.
        self.ended: defaultdict[tuple[str, str | None, str, str], list[float]] = defaultdict(list)
        self.unsettled = 0  # how many calls that is
        self.last_wait: float | None = None
        self.last_overhead: float | None = None
        self.load_seconds: dict[str, float] = {}  # by worker
        self.host: list[tuple[str, tuple[str, ...], float]] = []  # name, dimensions' values, value

    def add_model(self, name: str) -> ModelTally:
        return remember(self.models, name, ModelTally())

    def count_copy(self, name: str, served_by: str, seconds: float, problem: str) -> None:
        """A shadow's copy counts for its version alone."""
        model = self.models.get(name) or self.add_model(name)
        served = model.served.get(served_by) or remember(model.served, served_by, ServedTally(), MOST_VERSIONS)
        served.latencies[bisect_left(SECONDS, seconds)] += 1
        served.latency_sum += seconds
        if problem:
            served.problems[problem] += 1
            if self.outcomes is not None:
                self.copies[name, served_by].problems[problem] += 1
        elif self.outcomes is not None:
            self.copies[name, served_by].latencies.append(seconds)

    def settle(self) -> None:
        """Counts the calls that have ended. That costs far less for many at once than for each by itself."""
        for (name, version, served_by, problem), times in self.ended.items():
            waits, latencies = times[::2], times[1::2]
            model = self.models.get(name) or self.add_model(name)
            served = model.served.get(served_by) or remember(model.served, served_by, ServedTally(), MOST_VERSIONS)
            named = model.versions.get(version) or remember(model.versions, version, VersionTally(), MOST_VERSIONS)
            _count(latencies, model.latencies, served.latencies)
            _count(waits, model.waits)
            latency_sum, wait_sum = sum(latencies), sum(waits)
            for totals in (model, named):
                totals.latency_sum += latency_sum
                totals.wait_sum += wait_sum
            served.latency_sum += latency_sum
            named.calls += len(waits)
            if problem:
                served.problems[problem] += len(waits)
                if self.outcomes is not None:
                    self.outcomes[name][served_by].problems[problem] += len(waits)
            elif self.outcomes is not None:
                self.outcomes[name][served_by].latencies += latencies
        self.ended.clear()
        self.unsettled = 0


def _count(seconds: list[float], *histograms: list[int]) -> None:
    for bucket, count in Counter(map(partial(bisect_left, SECONDS), seconds)).items():
        for histogram in histograms:
            histogram[bucket] += count
