"""The recent past, for the dashboard and `stoker status`.

A request only appends its latency to a list. The rest is done here, in bulk, every few seconds.
"""

from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from math import isnan, nan
from typing import Any, NamedTuple

from stoker.domain.status import ModelStatus, StageSeconds
from stoker.telemetry.tally import ModelTally, Outcomes, Tally
from stoker.telemetry.traffic import Traffic

STEP_SECONDS = 2.0
SPANS = {"15m": (STEP_SECONDS, 450), "12h": (60.0, 720)}  # seconds between points, and how many are kept
MOST_MARKS = 200
_BLOCK_SECONDS, _BLOCKS = 10.0, 5  # with the open block, these make up the last minute
_FIGURES = ("rate", "errors", "queue", "mean", "p50", "p99", "batch")
_STAGES = tuple(StageSeconds().by_stage())
_IDLE = (0, 0, 0, nan, nan, nan, nan, *[nan] * len(_STAGES))

# () is the whole server, (NAME,) is a model, and (NAME, VERSION) is one of its versions.
Subject = tuple[str, ...]


class Memory(NamedTuple):
    """In bytes."""

    used: int
    limit: int | None  # None if there is only the host's, and then `used` is Stoker's own
    gpus: Sequence[tuple[int, int, int]] = ()  # each card's index, what is used of it, and its size


class Mark(NamedTuple):
    """Workers were replaced."""

    at: float
    model: str
    reason: str
    workers: int


class _Point(NamedTuple):
    """One moment in the charts."""

    at: float  # seconds since the epoch
    follows_gap: bool
    memory: Memory
    server_errors: float  # a second
    subjects: tuple[Subject, ...]  # an idle one is left out
    figures: Sequence[float]  # _FIGURES and _STAGES, for each subject in turn

    def of(self, subject: Subject) -> dict[str, Any]:
        if subject not in self.subjects:
            return _named(_IDLE)
        start = self.subjects.index(subject) * len(_IDLE)
        return _named(self.figures[start : start + len(_IDLE)])


@dataclass
class _Interval:
    """What has happened since the last point. Levels keep their highest, as it is the peak that explains a failure."""

    seconds: float = 0
    follows_gap: bool = False
    traffic: defaultdict[Subject, Traffic] = field(default_factory=lambda: defaultdict(Traffic))
    # Batches and the calls in them; and the fields of StageSeconds.
    sums: defaultdict[Subject, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    queues: Counter[Subject] = field(default_factory=Counter)
    memory: Memory = field(default_factory=lambda: Memory(0, None))
    server_errors: int = 0

    def absorb(self, other: "_Interval") -> None:
        self.seconds += other.seconds
        for subject, traffic in other.traffic.items():
            self.traffic[subject].merge(traffic)
        for subject, sums in other.sums.items():
            self.sums[subject].update(sums)
        self.queues |= other.queues
        highest = max(self.memory, other.memory, key=lambda memory: memory.used)
        cards = sorted([*self.memory.gpus, *other.memory.gpus])
        self.memory = highest._replace(gpus=tuple({card[0]: card for card in cards}.values()))
        self.server_errors += other.server_errors

    def point(self, at: float) -> _Point:
        subjects = tuple({*self.traffic, *self.sums, *self.queues})
        figures = array("f", [figure for subject in subjects for figure in self.figures(subject)])
        return _Point(at, self.follows_gap, self.memory, self.server_errors / self.seconds, subjects, figures)

    def figures(self, subject: Subject) -> Sequence[float]:
        traffic, sums = self.traffic.get(subject) or Traffic(), self.sums.get(subject) or Counter()
        return (
            (traffic.answered + traffic.errors) / self.seconds,
            traffic.errors / self.seconds,
            self.queues[subject],
            traffic.mean,
            traffic.quantile(0.5),
            traffic.quantile(0.99),
            sums["batched"] / sums["batches"] if sums["batches"] else nan,
            *(max(sums[stage], 0) / sums["requests"] if sums["requests"] else nan for stage in _STAGES),
        )


class History:
    """Owns the points of the dashboard's charts, and the figures of the last minute."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._step = _Interval()
        self._copies: defaultdict[Subject, Traffic] = defaultdict(Traffic)  # what shadows got in this step
        self._points = {span: deque[_Point](maxlen=kept) for span, (_, kept) in SPANS.items()}
        self._open = {span: _Interval(follows_gap=True) for span in SPANS}  # a page may hold an earlier run's points
        self._blocks = deque([_Interval()], maxlen=_BLOCKS + 1)
        self._marks: deque[Mark] = deque(maxlen=MOST_MARKS)
        self._batches: dict[ModelTally, tuple[int, int]] = {}
        self._stages: dict[Subject, StageSeconds] = {}
        self._replacements: Counter[tuple[str, str, str]] = Counter()
        self._server_errors = 0

    def begin(self) -> None:
        """From now on the tally keeps each request's outcome, until `collect` or `record` takes it."""
        self._tally.outcomes = defaultdict(lambda: defaultdict(Outcomes))

    def collect(self) -> int:
        """Empties the tally's outcomes into sketches, and says how many latencies there were."""
        self._tally.settle()
        models, count = self._tally.outcomes or {}, 0
        self.begin()
        found = [(self._copies[subject], outcomes) for subject, outcomes in self._tally.copies.items()]
        self._tally.copies.clear()
        for name, versions in models.items():
            found += ((self._step.traffic[name, version], outcomes) for version, outcomes in versions.items())
        for traffic, outcomes in found:
            traffic.add(outcomes.latencies)
            traffic.problems.update(outcomes.problems)
            count += len(outcomes.latencies)
        return count

    def record(
        self, at: float, seconds: float, models: Sequence[ModelStatus], memory: Memory, missed: float = 0
    ) -> None:
        """`seconds` have passed since the last call. For `missed` seconds the server was stopped or stalled."""
        step = self._end_step(seconds, models, memory)
        self._mark_replacements(at, models)
        for span, (length, _) in SPANS.items():
            interval = self._open[span]
            if missed > length and interval.seconds:
                self._points[span].append(interval.point(at - max(seconds, missed)))
                interval = self._open[span] = _Interval()
            follows_gap = interval.follows_gap or missed > length
            if interval.seconds or seconds <= length - STEP_SECONDS / 2:
                interval.absorb(step)
            else:  # the step is a point by itself, so its sketches need no copying
                interval = step
            interval.follows_gap = follows_gap
            if interval.seconds > length - STEP_SECONDS / 2:
                self._points[span].append(interval.point(at))
                self._open[span] = _Interval()
        if missed > _BLOCK_SECONDS * _BLOCKS:
            self._blocks.clear()
        if not self._blocks or self._blocks[-1].seconds > _BLOCK_SECONDS - STEP_SECONDS / 2:
            self._blocks.append(_Interval())
        self._blocks[-1].absorb(step)

    def points(self, span: str, model: str, since: float) -> list[dict[str, Any]]:
        """The oldest first. An empty `model` is all models together."""
        return [_as_json(point, model) for point in self._points[span] if point.at > since]

    def latest(self, model: str) -> list[dict[str, Any]]:
        """The points of the last 10 seconds, which give the present figures whatever span the charts show."""
        points = self._points["15m"]
        return self.points("15m", model, points[-1].at - _BLOCK_SECONDS + STEP_SECONDS / 2) if points else []

    def last_minute(self, subject: Subject) -> dict[str, Any]:
        """A point's figures, with the number of requests and the errors by their reason."""
        whole = _Interval(sum(block.seconds for block in self._blocks) or STEP_SECONDS)
        traffic = whole.traffic[subject]
        for block in self._blocks:
            if subject in block.traffic:
                traffic.merge(block.traffic[subject])
            whole.sums[subject].update(block.sums.get(subject))
            whole.queues[subject] = max(whole.queues[subject], block.queues[subject])
        return {
            **_named(whole.figures(subject)),
            "serverErrors": 0 if subject else sum(block.server_errors for block in self._blocks) / whole.seconds,
            "requests": traffic.answered + traffic.errors,
            "problems": dict(traffic.problems.most_common()),
        }

    def marks(self) -> Collection[Mark]:
        return self._marks

    def _end_step(self, seconds: float, models: Sequence[ModelStatus], memory: Memory) -> _Interval:
        self.collect()
        step, self._step = self._step, _Interval()
        errors = sum(self._tally.statuses[5:])
        step.seconds, step.memory, step.server_errors = seconds, memory, errors - self._server_errors
        self._server_errors = errors
        versions = Counter(name for name, _ in step.traffic)
        for (name, _), traffic in list(step.traffic.items()):
            if versions[name] == 1:
                step.traffic[(name,)] = traffic
            else:
                step.traffic[(name,)].merge(traffic)
            step.traffic[()].merge(traffic)
        # After the sums, as a copy is no client's request. The version's own sketch may be the model's too.
        while self._copies:
            subject, copies = self._copies.popitem()
            copies.merge(step.traffic[subject])
            step.traffic[subject] = copies
        for name, batches, calls in self._new_batches():
            for subject in ((), (name,)):
                step.sums[subject].update(batches=batches, batched=calls)
        for name, seconds_by_stage in self._new_stages(models):
            for subject in ((), (name,)):
                step.sums[subject].update(seconds_by_stage)
        for model in models:
            if model.pending:
                name, version = model.spec.name, model.spec.version
                step.queues.update(dict.fromkeys([(), (name,), (name, version)], model.pending))
        return step

    def _new_batches(self) -> Iterator[tuple[str, int, int]]:
        # Kept by tally and not by name, since a model that is registered again counts from zero.
        before, self._batches = self._batches, {}
        for name, tally in self._tally.models.items():
            batches, calls = self._batches[tally] = sum(tally.batches), tally.batched_calls
            earlier_batches, earlier_calls = before.get(tally, (0, 0))
            if batches > earlier_batches:
                yield name, batches - earlier_batches, calls - earlier_calls

    def _new_stages(self, models: Sequence[ModelStatus]) -> Iterator[tuple[str, dict[str, float]]]:
        before, self._stages = self._stages, {(m.spec.name, m.spec.version): m.stages for m in models if m.stages}
        for subject, now in self._stages.items():
            earlier = before.get(subject)
            if not earlier or earlier.requests > now.requests:  # it has been registered since
                earlier = StageSeconds()
            if now.requests > earlier.requests:
                yield subject[0], {name: total - vars(earlier)[name] for name, total in vars(now).items()}

    def _mark_replacements(self, at: float, models: Sequence[ModelStatus]) -> None:
        now = Counter({(m.spec.name, m.spec.version, why): n for m in models for why, n in m.replacements.items()})
        self._marks += (Mark(at, name, why, count) for (name, _, why), count in (now - self._replacements).items())
        self._replacements = now


def _named(figures: Sequence[float]) -> dict[str, Any]:
    values = [None if isnan(value) else round(value, 6) for value in figures]
    stages = dict(zip(_STAGES, values[len(_FIGURES) :], strict=True))
    return {**dict(zip(_FIGURES, values, strict=False)), "stages": None if None in stages.values() else stages}


def _as_json(point: _Point, model: str) -> dict[str, Any]:
    versions = [subject for subject in point.subjects if model and len(subject) == 2 and subject[0] == model]
    return {
        "at": point.at,
        "followsGap": point.follows_gap,
        **point.memory._asdict(),
        "serverErrors": round(point.server_errors, 3),
        **point.of((model,) if model else ()),
        "versions": {subject[1]: point.of(subject) for subject in versions},
    }
