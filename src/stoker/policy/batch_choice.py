"""Chooses the waiting requests that are cheapest to run with the oldest one, given what a batch costs."""

from collections.abc import Sequence
from math import ceil

from stoker.policy.batch_cost import BatchCost

_LEAST_GAIN = 1.05
_STEPS_IN_A_BATCH = 16  # a larger batch grows by several requests at a time, which keeps the search short


def in_view(batch_size: int) -> int:
    """How many of the oldest requests a batch may be chosen from, however many wait."""
    return max(64, 4 * batch_size)


def choose(cost: BatchCost, sizes: Sequence[int], waiting: int, batch_size: int) -> Sequence[int]:
    """The positions of the next batch's requests, in order. `sizes` are those of the oldest of all that are `waiting`.

    The first position is always 0. A request that is taken out of turn delays those that it overtakes, so the choice
    reaches only as far into the queue as the time that it saves makes up for.
    """
    lengths = list(map(cost.length, sizes))
    batches, gain = plan(cost, lengths, batch_size)
    if gain < _LEAST_GAIN:
        return range(min(batch_size, len(sizes)))
    reach = max(batch_size, int((gain - 1) * waiting))
    if reach < len(lengths):
        batches, _ = plan(cost, lengths[:reach], batch_size)
    return sorted(next(batch for batch in batches if 0 in batch))


def plan(cost: BatchCost, lengths: Sequence[int], batch_size: int) -> tuple[list[list[int]], float]:
    """The cheapest way to run them all, as batches of positions.

    Also gives how many times as long full batches in order of arrival would take.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    step = ceil(min(batch_size, len(order)) / _STEPS_IN_A_BATCH)
    cuts = [*range(0, len(order), step), len(order)]
    # For each cut: the least cost of the requests before it, and the cut at which the last of their batches begins.
    least, begins = [0.0], [0]
    for end in range(1, len(cuts)):
        longest, count = lengths[order[cuts[end] - 1]], cuts[end]
        padded, earliest = cost.padded(longest), max(begins[-1], end - batch_size // step)
        # A longer request never makes it pay to begin the last batch earlier.
        best, begin = min((least[at] + (count - cuts[at]) * padded, at) for at in range(earliest, end))
        least.append(best + cost.shared(longest))
        begins.append(begin)
    batches, end = [], len(cuts) - 1
    while end:
        batches.append(order[cuts[begins[end]] : cuts[end]])
        end = begins[end]

    own, in_order = sum(map(cost.own, lengths)), 0.0
    for first in range(0, len(lengths), batch_size):
        batch = lengths[first : first + batch_size]
        in_order += cost.shared(max(batch)) + len(batch) * cost.padded(max(batch))
    return batches, (own + in_order) / (own + least[-1]) if least[-1] else 1.0
