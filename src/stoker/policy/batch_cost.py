"""Works out what a batch costs from the batches that ran, knowing only their requests' sizes and their times."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from math import log
from operator import mul
from statistics import median
from typing import NamedTuple

from stoker.policy.least_squares import Regression

FEWEST_BATCHES = 6
# The ratio by which the padding terms must explain more than noise would (an F statistic).
_CONVINCING = 6.0
_LEAST_NOISE = 0.02  # no machine is steadier, so a closer fit proves nothing
_OUTLIER = 4.0  # a batch that is this many median errors off counts for half
_REWEIGHTINGS = 2
_WITHOUT_PADDING, _WITH_PADDING = range(4), range(7)  # the terms, as _terms() orders them


class Timing:
    """One batch that ran: the sizes of its requests, in bytes, and the handler's time."""

    __slots__ = ("_squares", "_sums", "seconds", "sizes")

    def __init__(self, sizes: Sequence[int], seconds: float) -> None:
        self.sizes, self.seconds = sorted(sizes), seconds
        self._sums = [0, *accumulate(self.sizes)]
        self._squares = [0, *accumulate(map(mul, self.sizes, self.sizes))]

    def totals(self, floor: int, cap: int) -> tuple[int, int]:
        """The sum of the lengths, as BatchCost.length defines them, and of their squares."""
        first, end = bisect_left(self.sizes, floor), bisect_left(self.sizes, cap)
        total, squares = self._sums[end] - self._sums[first], self._squares[end] - self._squares[first]
        between, capped, most = end - first, len(self.sizes) - end, cap - floor
        return (
            total - between * floor + capped * most,
            squares - 2 * floor * total + between * floor**2 + capped * most**2,
        )


class BatchCost(NamedTuple):
    """Seconds for each unit of each term. The last three are zero unless the timings prove that padding costs time."""

    floor: int  # bytes that nearly every request has, such as its JSON keys
    cap: int  # further bytes cost nothing more, as when a tokenizer truncates
    fixed: float
    per_request: float
    per_byte: float
    per_byte_squared: float
    per_padded_byte: float  # each request counts as long as the longest
    per_padded_byte_squared: float  # as in attention
    per_longest_byte: float  # once for the batch, as for the steps of a decoder on a GPU

    @property
    def depends_on_longest(self) -> bool:
        return bool(self.per_padded_byte or self.per_padded_byte_squared or self.per_longest_byte)

    def length(self, size: int) -> int:
        return max(0, min(size, self.cap) - self.floor)

    def shared(self, longest: int) -> float:
        """What a batch costs once, given the length of its longest request."""
        return self.fixed + self.per_longest_byte * longest

    def padded(self, longest: int) -> float:
        """What each request of a batch costs because of the length of the longest."""
        return longest * (self.per_padded_byte + self.per_padded_byte_squared * longest)

    def own(self, length: int) -> float:
        """What a request costs whatever batch it is in."""
        return self.per_request + length * (self.per_byte + self.per_byte_squared * length)

    def seconds(self, sizes: Sequence[int]) -> float:
        lengths = list(map(self.length, sizes))
        longest = max(lengths)
        return self.shared(longest) + len(lengths) * self.padded(longest) + sum(map(self.own, lengths))

    def padding_seconds(self, sizes: Sequence[int]) -> float:
        """The part of a batch's time that goes on making its requests as long as the longest."""
        lengths = list(map(self.length, sizes))
        return len(lengths) * self.padded(max(lengths)) - sum(map(self.padded, lengths))


def learn_cost(timings: Sequence[Timing]) -> BatchCost:
    """Needs FEWEST_BATCHES or more.

    Errors count in proportion to a batch's time. The fit is repeated with less weight on the batches that it misses
    by far, so that a pause of the machine or an answer from a cache teaches nothing.
    """
    seconds = [timing.seconds for timing in timings]
    floor = sorted(timing.sizes[0] for timing in timings)[len(timings) // 32]
    longest = sorted(max(floor, timing.sizes[-1]) for timing in timings)
    usual = median(seconds)
    scales = [1 / max(each, usual) for each in seconds]

    def error(terms: Sequence[Sequence[float]]) -> float:
        return Regression(terms, seconds, scales).fit(_WITH_PADDING).error

    cap = 2 * longest[-1]  # a larger request than any so far is taken to cost more
    terms = _terms(timings, floor, cap)
    scales = _reweighted(terms, seconds, scales)
    least_error = error(terms) / 2  # a cap must explain much more, or it is only fitting noise
    for lower in dict.fromkeys(longest[int(share * len(longest))] for share in (0.9, 0.7, 0.4, 0.1)):
        capped = _terms(timings, floor, lower)
        if (capped_error := error(capped)) < least_error:
            cap, terms, least_error = lower, capped, capped_error

    regression = Regression(terms, seconds, _reweighted(terms, seconds, scales))
    plain, padded = regression.fit(_WITHOUT_PADDING), regression.fit(_WITH_PADDING)
    spare = len(timings) - sum(map(bool, padded.coefficients))
    is_proven = spare > 2 and plain.error - padded.error > _CONVINCING * max(padded.error / spare, _LEAST_NOISE**2)
    return BatchCost(floor, cap, *(padded if is_proven else plain).coefficients)


def _terms(timings: Sequence[Timing], floor: int, cap: int) -> list[Sequence[float]]:
    """A column for each coefficient of BatchCost. Where the timings cannot tell two apart, the earlier one is used."""
    rows = []
    for timing in timings:
        count, longest = len(timing.sizes), max(0, min(timing.sizes[-1], cap) - floor)
        rows.append((1, count, *timing.totals(floor, cap), count * longest, count * longest**2, longest))
    return list(zip(*rows, strict=True))


def _reweighted(terms: Sequence[Sequence[float]], seconds: Sequence[float], scales: list[float]) -> list[float]:
    for _ in range(_REWEIGHTINGS):
        coefficients = Regression(terms, seconds, scales).fit(_WITH_PADDING).coefficients
        scales = _scales(seconds, [sum(map(mul, row, coefficients)) for row in zip(*terms, strict=True)])
    return scales


def _scales(seconds: Sequence[float], predicted: Sequence[float]) -> list[float]:
    """Makes errors relative, and gives outliers Cauchy's weights."""
    least = min(seconds)
    predicted = [max(each, least) for each in predicted]
    misses = [abs(log(real / each)) for real, each in zip(seconds, predicted, strict=True)]
    far = _OUTLIER * max(median(misses), _LEAST_NOISE)
    return [
        (1 + (miss / far) ** 2) ** -0.5 / max(each, (real * each) ** 0.5)
        for real, each, miss in zip(seconds, predicted, misses, strict=True)
    ]
