"""Whether a new version gets more requests, takes over or is rolled back.

Requests are dealt out at random, so both versions meet the same callers and outages. The new one is rolled back only if
it is worse by enough to matter, and by more than chance explains. While it may be, its share stays as it is.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

from stoker.domain.rollout import Plan
from stoker.policy.memory import MB
from stoker.policy.memory_text import megabytes
from stoker.policy.rollout_figures import Counts, MemoryTrace, Step, Times, total

SHARES = (5, 10, 25, 50)  # per cent. At the last, both versions have the same load.
MOST_FAILURES = 20  # of a version that has yet to answer once

# Evidence is the logarithm of a likelihood ratio. It is looked at again and again, so it must be strong.
_PROOF, _SUSPICION = 8.0, 2.0
_FEWEST_FAILURES = 3
_MORE_FAILURES, _NEGLIGIBLE_RATE = 1.25, 0.002
_HOPELESS_RATE = 0.7  # if the old version fails more than this, 20 failures in a row may be chance
_FEWEST_TO_EXCUSE = 10  # requests of the old version
_SLOWER, _NEGLIGIBLE_SECONDS = 1.5, 0.002
_QUANTILES = {0.5: "median", 0.95: "95th percentile"}
_FEWEST_BATCHES = 20
_LEAK, _NEGLIGIBLE_GROWTH = 64 * MB, 4 * MB
_FEWEST_FOR_LEAK, _WARM_UP_REQUESTS = 30, 10  # requests in all, and for each worker
_LONGEST_SILENCE, _TIMES_THE_SLOWEST = 30.0, 20
_FAR_LONGER, _LEAST_OVERDUE, _LEAST_STUCK = 4, 0.1, 1.0  # a factor, and seconds


class Action(Enum):
    """What to do next."""

    WAIT = "wait"
    RAISE = "raise"
    FINISH = "finish"
    ROLL_BACK = "roll back"


class Verdict(NamedTuple):
    """An action. One to wait or to roll back may say what is, or seems, wrong."""

    action: Action
    topic: str = ""  # errors, rejections, latency or memory
    finding: str = ""  # a sentence


def judge(plan: Plan, steps: Sequence[Step], old: MemoryTrace, new: MemoryTrace, now: float) -> Verdict:
    doubts = [each for each in (judge_failures(steps), _judge_times(steps[-1]), _judge_memory(old, new)) if each]
    if doubts:
        return max(doubts, key=lambda verdict: verdict.action is Action.ROLL_BACK)
    if progress(plan, steps[-1], now) < 1:
        return Verdict(Action.WAIT)
    return Verdict(Action.RAISE if next_share(steps[-1].percent) else Action.FINISH)


def next_share(percent: float) -> float | None:
    return next((share for share in SHARES if share > percent), None)


def progress(plan: Plan, step: Step, now: float) -> float:
    """How much of what a step needs it has had: time, answers, and enough batches of both versions to compare."""
    batches = min(step.old.batch_times.count, step.new.batch_times.count) / min(plan.step_requests, _FEWEST_BATCHES)
    waited = (now - step.began_at) / plan.step_seconds if plan.step_seconds else 1.0
    return min(1.0, waited, step.new.answered / plan.step_requests, batches)


def may_send(new: Counts, in_flight: int) -> bool:
    """A version earns requests by answering, so one that fails or hangs on all of them gets few, at any load."""
    if new.answered:
        return in_flight < MOST_FAILURES + new.answered
    return in_flight < max(1, MOST_FAILURES - new.failed)


def judge_silence(new: Counts, old_slowest: float, waited: float) -> Verdict | None:
    """For a version that hangs from its first request. Twenty timeouts in a row could take most of an hour.

    Both times are of whole requests, since one may take many batches. `old_slowest` is zero until one is answered.
    """
    if new.answered or not old_slowest or waited < max(_LONGEST_SILENCE, _TIMES_THE_SLOWEST * old_slowest):
        return None
    finding = f"It answered no request in {waited:.0f} s. The old version's slowest took {_time(old_slowest)}."
    return Verdict(Action.ROLL_BACK, "latency", finding)


def overdue_after(old: Times) -> float:
    """A client that leaves once a handler has had its request for so long was failed, and is not just impatient."""
    return _FAR_LONGER * old.quantile(0.95) + _LEAST_OVERDUE


def judge_held(old: Times, old_held: float, new_held: float) -> Verdict | None:
    """A request that hangs counts only once it times out, and every step could be over by then.

    `old_held` and `new_held` are the longest that a worker of each version has had a batch that it still has.
    """
    slowest = max(old.quantile(1), old_held)
    if not old.count or new_held < max(_LEAST_STUCK, _FAR_LONGER * slowest):
        return None
    finding = f"It has worked on a request for {_time(new_held)}. The old version's slowest took {_time(slowest)}."
    return Verdict(Action.WAIT, "latency", finding)


def judge_failures(steps: Sequence[Step]) -> Verdict | None:
    """A caller's mistake is turned down by either version. So rejections count only beyond what the old one fails."""
    old, new = total([step.old for step in steps]), total([step.new for step in steps])
    is_hopeless = not new.answered and new.failed >= MOST_FAILURES
    doubt = None
    kinds: tuple[tuple[str, str, Callable[[Counts], int]], ...] = (
        ("errors", "failed", lambda counts: counts.errors),
        ("rejections", "turned down or failed", lambda counts: counts.failed),
    )
    for topic, verb, count in kinds:
        evidence = _evidence_of_more(steps, count) / max(
            1, *(each.clumping / (each.failed or 1) for each in (old, new))
        )
        is_old_no_better = count(old) > _HOPELESS_RATE * old.requests
        if old.requests < _FEWEST_TO_EXCUSE:  # an error is taken for the version's own, and a rejection is not
            is_old_no_better = topic == "rejections"
        if is_hopeless and count(new) == new.failed and not is_old_no_better:
            evidence = math.inf
        if evidence > _SUSPICION:
            finding = f"It {verb} {_part(count(new), new)}, and the old version {_part(count(old), old)}."
            if evidence > _PROOF and count(new) >= _FEWEST_FAILURES:
                return Verdict(Action.ROLL_BACK, topic, finding)
            doubt = doubt or Verdict(Action.WAIT, topic, finding)
    return doubt


def _evidence_of_more(steps: Sequence[Step], count: Callable[[Counts], int]) -> float:
    """Each step is reckoned by itself, or an outage in a late step would seem to be the new version's doing."""
    seen = failures = requests = 0
    expected = 0.0
    for step in steps:
        if step.old.requests and step.new.requests:
            both = count(step.old) + count(step.new)
            seen, failures, requests = seen + count(step.new), failures + both, requests + step.new.requests
            expected += both * step.new.requests / (step.old.requests + step.new.requests)
    if not seen:
        return 0.0
    at_old_rate = (failures - seen) * expected / (failures - expected)
    if seen <= _MORE_FAILURES * at_old_rate + _NEGLIGIBLE_RATE * requests:
        return 0.0
    return _surprise(seen, failures, expected / failures)


def _judge_times(step: Step) -> Verdict | None:
    """The version with more requests forms larger batches, so a slower one must be slower by the batch and the call."""
    old, new = step.old, step.new
    doubt = None
    for share, name in _QUANTILES.items():
        evidence = min(
            _evidence_of_slower(old.batch_times, new.batch_times, share),
            _evidence_of_slower(old.call_times, new.call_times, share),
        )
        if evidence > _SUSPICION:
            ours, theirs = (_time(each.batch_times.quantile(share)) for each in (new, old))
            finding = f"It is slower: the {name} of its time is {ours}, and the old version's is {theirs}."
            if evidence > _PROOF:
                return Verdict(Action.ROLL_BACK, "latency", finding)
            doubt = doubt or Verdict(Action.WAIT, "latency", finding)
    return doubt


def _evidence_of_slower(old: Times, new: Times, share: float) -> float:
    if not (old.count and new.count):
        return 0.0
    slow, usual = new.above(_SLOWER * old.quantile(share) + _NEGLIGIBLE_SECONDS), (1 - share) * old.count
    if slow <= (1 - share) * new.count:
        return 0.0
    rate = (slow + usual) / (new.count + old.count)
    return _surprise(slow, new.count, rate) + _surprise(usual, old.count, rate)


def _judge_memory(old: MemoryTrace, new: MemoryTrace) -> Verdict | None:
    """A fresh worker grows as it warms up, perhaps as far as the old version's have. A leak does not level off."""
    if new.requests < max(_FEWEST_FOR_LEAK, _WARM_UP_REQUESTS * new.workers):
        return None
    earlier, lately = new.growth_between(1 / 3, 2 / 3), new.growth_between(2 / 3, 1)
    if min(earlier, lately) < _NEGLIGIBLE_GROWTH / 4 or earlier + lately < _NEGLIGIBLE_GROWTH:
        return None
    rate = (earlier + lately) / (new.requests * 2 / 3)
    beyond_old = new.since_load - old.since_load * new.workers / old.workers
    if rate <= 2 * old.per_request or beyond_old <= 0 or lately < 0.7 * earlier:
        return None
    finding = (
        f"Its memory keeps growing: by {megabytes(new.growth)} in {new.requests:,} requests, "
        f"and the old version's by {megabytes(old.growth)} in {old.requests:,}."
    )
    return Verdict(Action.ROLL_BACK if min(earlier + lately, beyond_old) > _LEAK else Action.WAIT, "memory", finding)


def _surprise(hits: float, tries: float, chance: float) -> float:
    """The logarithm of how much likelier `hits` are at their own rate than at `chance`."""
    parts = ((hits, chance), (tries - hits, 1 - chance))
    return sum(part * math.log(part / (tries * each)) for part, each in parts if part > 0)


def _part(failures: int, counts: Counts) -> str:
    return f"{failures:,} of {counts.requests:,} request{'s' * (counts.requests != 1)}"


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
