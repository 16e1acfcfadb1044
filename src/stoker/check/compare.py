"""Sends the same inputs to two sides, and judges each input."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from stoker.check.answers import Outcome
from stoker.check.captured import CapturedRequest
from stoker.check.sides import Input, NoAnswer, Side
from stoker.domain.errors import StokerError
from stoker.policy.comparison import Judgement, is_success, judge
from stoker.policy.differences import Tolerance

# An answer that is a coin's toss looks steady through these, and the usual three before them, once in a thousand.
_SECOND_LOOK = 8

Say = Callable[[str], None]


@dataclass
class Answers:
    """What one side made of one input."""

    outcomes: list[Outcome] = field(default_factory=list)
    gap: str = ""  # why an answer is missing

    @property
    def failure(self) -> Outcome | None:
        return next((outcome for outcome in self.outcomes if not is_success(outcome.answer)), None)


@dataclass(frozen=True)
class Compared:
    """One input, with what each side made of it."""

    name: str
    old: Answers
    new: Answers
    judgement: Judgement


@dataclass(frozen=True)
class Latency:
    """In seconds, of requests sent one at a time."""

    median: float
    slowest: float
    requests: int


@dataclass(frozen=True)
class Comparison:
    """All that was found. The latencies are of the inputs that both sides answered."""

    inputs: list[Compared]
    latencies: tuple[Latency, Latency] | None

    @property
    def verdict(self) -> str:
        verdicts = {each.judgement.verdict for each in self.inputs}
        return next((verdict for verdict in ("differs", "unknown", "varies", "same") if verdict in verdicts), "unknown")


async def compare(
    old: Side, new: Side, inputs: Sequence[Input], repeat: int, tolerance: Tolerance, say: Say
) -> Comparison:
    """The sides run one after the other, so that neither takes the other's memory or CPU."""
    olds, news = ([Answers(gap=_gap_in(each)) for each in inputs] for _ in range(2))
    await _gather("old", old, list(zip(inputs, olds, strict=True)), repeat, say)
    await _gather("new", new, list(zip(inputs, news, strict=True)), repeat, say)
    pairs = list(zip(olds, news, strict=True))
    judgements, latencies = [_judge(*pair, tolerance) for pair in pairs], _latencies(pairs)
    # A time in seconds, a rare choice or weights drawn at load may show only in a later run of the old side.
    if doubted := [at for at, judgement in enumerate(judgements) if judgement.verdict == "differs"]:
        await _gather("old", old, [(inputs[at], olds[at]) for at in doubted], _SECOND_LOOK, say)
        for at in doubted:
            judgements[at] = _judge(*pairs[at], tolerance)
    return Comparison(list(map(Compared, (each.name for each in inputs), olds, news, judgements)), latencies)


def _gap_in(request: Input) -> str:
    omitted = request.call.omitted if isinstance(request, CapturedRequest) else ""
    return omitted and f"The request was not kept, because {omitted}."


async def _gather(label: str, side: Side, work: Sequence[tuple[Input, Answers]], rounds: int, say: Say) -> None:
    """An input that fails is not repeated, since it may cost a worker or a whole timeout each time."""
    say(f"Starting {side.name}")
    try:
        async with side.running() as ask:
            for round in range(rounds):
                for request, answers in work:
                    if answers.gap or (round and answers.failure):
                        continue
                    say(f"Sending {request.name} to {side.name}")
                    try:
                        answers.outcomes.append(_sharing_body(await ask(request), answers))
                    except NoAnswer as error:
                        answers.gap = f"The {label} side gave no whole answer. {error}"
    except StokerError as error:
        raise StokerError(f"The {label} side cannot be used. {error.message}", error.cause, error.incident) from None


def _sharing_body(outcome: Outcome, earlier: Answers) -> Outcome:
    """Equal answers are held once."""
    body = next((each.body for each in earlier.outcomes if each.body == outcome.body), outcome.body)
    return replace(outcome, body=body)


def _judge(old: Answers, new: Answers, tolerance: Tolerance) -> Judgement:
    if gap := old.gap or new.gap:
        return Judgement("unknown", reason=gap)
    return judge([each.answer for each in old.outcomes], [each.answer for each in new.outcomes], tolerance)


def _latencies(pairs: Sequence[tuple[Answers, Answers]]) -> tuple[Latency, Latency] | None:
    answered = [pair for pair in pairs if not any(side.gap or side.failure for side in pair)]

    def latency(side: int) -> Latency:
        # The first round warms the side up.
        seconds = [each.seconds for pair in answered for each in pair[side].outcomes[1:] or pair[side].outcomes]
        return Latency(statistics.median(seconds), max(seconds), len(seconds))

    return (latency(0), latency(1)) if answered else None
