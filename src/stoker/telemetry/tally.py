"""The plain numbers behind the metrics page. The event loop writes them; a scrape reads copies."""

from collections import Counter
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
        self.last_wait: float | None = None
        self.last_overhead: float | None = None
        self.load_seconds: dict[str, float] = {}  # by worker
        self.host: list[tuple[str, tuple[str, ...], float]] = []  # name, dimensions' values, value

    def add_model(self, name: str) -> ModelTally:
        return remember(self.models, name, ModelTally())
