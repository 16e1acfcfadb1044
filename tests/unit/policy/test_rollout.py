"""The rollout policy, on simulated traffic. Each rollout is seeded, so the rates here are the same in every run."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import pytest

from stoker.domain.rollout import Plan
from stoker.policy.memory import MB
from stoker.policy.rollout import Action, judge, judge_failures, judge_silence, may_send, next_share
from stoker.policy.rollout_figures import Counts, MemoryTrace, Step, total

RATE = 20  # requests a second
LOOK_EVERY = 25  # requests


@dataclass(frozen=True)
class Version:
    errors: float = 0.0
    rejections: float = 0.0
    seconds: float = 0.05
    spread: float = 0.5  # of the logarithm of its times
    tail: float = 0.0  # the share of calls that take twenty times as long
    batch: int = 1  # requests that are answered, or fail, together
    memory: Callable[[int], float] = lambda requests: 0  # in MB, after so many requests in its life
    age: int = 0  # requests before the rollout
    outage: float = 0.0  # more errors from the last step on

    def serve(self, counts, chance, is_last_step):
        luck, errors = chance.random(), self.errors + self.outage * is_last_step
        if luck < errors + self.rejections:
            for place in range(self.batch):
                counts.add_failure(luck >= errors, place + 1)
            return True
        counts.answered += self.batch
        slowed = 20 if chance.random() < self.tail else 1
        counts.add_batch(self.seconds * slowed * chance.lognormvariate(0, self.spread), self.batch)
        return False


def roll_out(old, new, seed, percent=10, most=100_000):
    """Gives the outcome, and what the new version did."""
    chance, plan, steps = random.Random(seed), Plan(percent), [Step(percent, 0)]
    traces = MemoryTrace(), MemoryTrace()
    for sent in range(most):
        step, verdict = steps[-1], None
        if chance.random() * 100 >= step.percent:
            old.serve(step.old, chance, step.percent >= 50)
        elif new.serve(step.new, chance, step.percent >= 50):
            verdict = judge_failures(steps)
        if sent % LOOK_EVERY == 0:
            for trace, version, side in zip(traces, (old, new), ("old", "new"), strict=True):
                requests = sum(getattr(each, side).requests for each in steps)
                trace.add(requests, int(version.memory(version.age + requests) * MB), 1)
            verdict = judge(plan, steps, *traces, sent / RATE)
        if verdict and verdict.action is Action.RAISE:
            steps.append(Step(next_share(step.percent), sent / RATE))
        elif verdict and verdict.action is not Action.WAIT:
            return verdict.topic or "promoted", total([each.new for each in steps])
    return "undecided", total([each.new for each in steps])


def outcomes(old, new, runs=20, **options):
    return Counter(roll_out(old, new, seed, **options)[0] for seed in range(runs))


def cache(size, filled_after):
    return lambda requests: size * min(1, requests / filled_after)


EQUALS = {
    "sound": Version(),
    "a few errors": Version(errors=0.02),
    "many errors": Version(errors=0.4),
    "careless callers": Version(rejections=0.6, errors=0.01),
    "batches that fail whole": Version(errors=0.05, batch=8),
    "times that vary widely": Version(spread=1.5, tail=0.05),
    "an outage in the last step": Version(outage=0.5),
    "a leak that both have": Version(memory=lambda requests: requests / 2),
    "a cache that fills": Version(memory=cache(500, 2000)),
}


def test_an_equal_version_is_rolled_back_in_under_one_per_cent():
    found = Counter()
    for version in EQUALS.values():
        for percent in (5, 50):
            found += outcomes(replace(version, age=5000), version, runs=17, percent=percent)
    assert "undecided" not in found
    assert found["promoted"] > 0.99 * found.total() > 300


@pytest.mark.parametrize("percent", [1, 10, 50, 99])
@pytest.mark.parametrize("old", [Version(), Version(errors=0.3), Version(rejections=0.5)])
def test_a_version_that_fails_every_request_is_out_after_at_most_twenty(old, percent):
    for seed in range(10):
        topic, counts = roll_out(old, Version(errors=1), seed, percent)
        assert (topic, counts.errors <= 20) == ("errors", True)


def test_a_version_gets_no_more_than_twenty_until_it_has_answered_one():
    assert [may_send(Counts(errors=failed), held) for failed, held in ((0, 19), (0, 20), (15, 4), (15, 5))] == [
        *(True, False, True, False)
    ]
    assert may_send(Counts(answered=100), 100)
    assert may_send(Counts(rejected=500), 0)  # callers' mistakes must not shut it out for ever


@pytest.mark.parametrize(
    ("old", "new", "topic"),
    [
        (Version(), Version(errors=0.1), "errors"),
        (Version(errors=0.05), Version(errors=0.25), "errors"),
        (Version(batch=8), Version(errors=0.3, batch=8), "errors"),
        (Version(), Version(rejections=1), "rejections"),
        (Version(), Version(seconds=0.125), "latency"),
        (Version(), Version(tail=0.25), "latency"),
        (Version(), Version(memory=lambda requests: requests), "memory"),
        (Version(), Version(memory=lambda requests: requests / 10), "memory"),
        (Version(memory=cache(300, 100), age=5000), Version(memory=lambda requests: requests * 2), "memory"),
    ],
)
def test_a_worse_version_is_rolled_back(old, new, topic):
    assert outcomes(old, new, runs=10) == {topic: 10}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (Version(errors=0.2), Version()),
        (Version(errors=0.2), Version(rejections=0.2)),  # it tells callers that the mistake is theirs
        (Version(), Version(seconds=0.06)),
        (Version(seconds=0.0002), Version(seconds=0.0008)),
        (Version(), Version(seconds=0.2, batch=8)),  # slower by the batch, and faster by the call
        (Version(), Version(memory=cache(800, 3))),  # it loads on its first calls
        (Version(), Version(memory=cache(40, 500))),
    ],
)
def test_a_version_that_is_better_or_differs_little_is_promoted(old, new):
    assert outcomes(old, new, runs=5) == {"promoted": 5}


def test_callers_who_get_everything_wrong_decide_nothing():
    for wrong in (Version(rejections=1), Version(errors=1)):
        assert outcomes(wrong, wrong, runs=3, most=1000) == {"undecided": 3}


def test_time_alone_promotes_nothing():
    assert judge(Plan(50), [Step(50, 0)], MemoryTrace(), MemoryTrace(), now=1e9).action is Action.WAIT


def test_the_share_rises_to_half():
    assert [next_share(percent) for percent in (0.5, 5, 12, 25, 50, 80)] == [5, 10, 25, 50, None, None]


def test_a_version_that_answers_nothing_is_out_long_before_its_timeouts():
    assert not judge_silence(Counts(), 0.05, 29)
    assert judge_silence(Counts(), 0.05, 31).action is Action.ROLL_BACK
    assert not judge_silence(Counts(answered=1), 0.05, 31)
    assert not judge_silence(Counts(), 10, 31)


def test_a_memory_trace_stays_small_however_long_a_rollout_lasts():
    trace = MemoryTrace()
    for requests in range(50_000):
        trace.add(requests, requests * 1000, 1)
    assert len(trace.points) <= 512
    assert trace.growth_between(2 / 3, 1) == pytest.approx(50_000_000 / 3, rel=0.01)
