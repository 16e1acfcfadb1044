"""Remembers how long a model's batches took, and decides whether choosing their requests by size pays."""

from collections import defaultdict, deque
from collections.abc import Sequence
from math import log
from random import Random
from statistics import median_low

from stoker.domain.spec import Tuning
from stoker.policy.batch_choice import in_view, plan
from stoker.policy.batch_cost import FEWEST_BATCHES, BatchCost, Timing, learn_cost

_KEPT_OF_A_KIND = 32
_FORGOTTEN_AFTER = 1000  # batches
# Errors are relative. With these limits it takes at least FEWEST_BATCHES to show that the cost has changed.
_MOST_ERROR, _TOLERATED_ERROR, _EXCESS_OF_A_CHANGE = 0.5, 0.08, 2.5
_USUAL_OVER = 100  # batches
# The evidence that padding has become free, as a log-likelihood ratio. This too takes at least FEWEST_BATCHES.
_MOST_DOUBT, _DOUBT_OF_A_CHANGE = 2.0, 12.0
_LEAST_NOISE = 0.05
_HANDOVER_SECONDS = 0.0005  # what each batch costs on top of the handler's time, choosing it included
# Learning takes some milliseconds of the front's time. After a model's first batches it therefore waits
# until the errors of the predictions add up to this much.
_FIRST_BATCHES, _ERRORS_BETWEEN_FITS = 24, 2.0
_SECONDS_BETWEEN_FITS = 1.0
# Requests that are passed over wait longer. A smaller gain would not make up for that, and the p99 would rise.
_WORTHWHILE_GAIN = 1.25
_SAMPLE_VIEWS = 4


def may_learn(tuning: Tuning) -> bool:
    """Not where a delay was set, where the order has a meaning, or where an accepted request must start at once."""
    keeps_order = tuning.continuous_batching or tuning.sequence_batching or tuning.use_job_ticket
    return tuning.max_batch_delay is None and tuning.batch_size > 1 and not (keeps_order or tuning.async_communication)


class BatchLearner:
    """Owns the timings of a model's latest batches, and what was learnt from them."""

    def __init__(self, batch_size: int) -> None:
        self.cost: BatchCost | None = None
        self.gain = 1.0  # the predicted throughput under load, over that of full batches in order of arrival
        self.groups_by_size = False
        self._batch_size, self._learns = batch_size, True
        # Each kind of batch has its own memory. Otherwise the batches that it prefers would soon push out
        # the evidence against the others, and it would have to try those again.
        self._timings: defaultdict[tuple[int, bool], deque[tuple[int, Timing]]] = defaultdict(deque)
        self._sizes: deque[int] = deque(maxlen=_SAMPLE_VIEWS * in_view(batch_size))
        self._batches = self._forgotten = self._last_as_usual = self._last_undoubted = 0  # numbers of batches
        self._usual_error = self._excess = self._doubt = 0.0
        self._counts_differ = False
        self._errors, self._next_fit_at = 0.0, float("-inf")

    def record(self, sizes: Sequence[int], seconds: float, now: float) -> None:
        if not self._learns:
            return
        seconds += _HANDOVER_SECONDS
        self._batches += 1
        self._sizes.extend(sizes)
        is_uneven = 2 * len(sizes) * max(sizes) > 3 * sum(sizes)
        kind = self._timings[len(sizes).bit_length(), is_uneven]
        kind.append((self._batches, Timing(sizes, seconds)))
        if len(kind) > _KEPT_OF_A_KIND:
            kind.popleft()
        if self.cost:
            predicted = self.cost.seconds(sizes)
            self._compare(seconds, predicted)
            if self.groups_by_size and predicted > _HANDOVER_SECONDS:
                self._check_padding(seconds, predicted, self.cost.padding_seconds(sizes))
        is_due = not self.cost or self._batches <= _FIRST_BATCHES or self._errors >= _ERRORS_BETWEEN_FITS
        if is_due and self._batches >= FEWEST_BATCHES and now >= self._next_fit_at:
            self._errors, self._next_fit_at = 0.0, now + _SECONDS_BETWEEN_FITS
            self._learn()

    @property
    def batches_seen(self) -> int:
        return self._batches

    def take_over(self, other: "BatchLearner", learns: bool = True) -> None:
        """Starts from the timings of an earlier load of the same model, which may have had another batch size.

        Unless it `learns`, it keeps to those timings and adds none.
        """
        self._learns = learns
        self._timings, self._batches, self._forgotten = other._timings, other._batches, other._forgotten
        self._last_as_usual = self._last_undoubted = other._batches
        self._usual_error = other._usual_error
        self._sizes.extend(other._sizes)
        if other.cost:
            self._learn()

    def summary(self) -> str:
        """What was learnt, for an operator."""
        cost, full = self.cost, self._batch_size
        if not cost:
            return "Batches are in order of arrival. Too few have run, or they are too fast, to learn what one costs."
        usual = median_low(self._sizes)
        alone, together = cost.seconds([usual]), cost.seconds([usual] * full)
        figures = ""
        # Batches of nearly the same count cannot show how the time divides between a batch and its requests.
        if self._counts_differ:
            figures = (
                f" By the latest batches, a request of {usual:,} bytes takes about {_milliseconds(alone)} alone,"
                f" and {full} of them take about {_milliseconds(together)} together."
            )
        if self.groups_by_size:
            return (
                "Requests of similar size are batched together, because a batch's time depends on its largest request."
                f" Under load that should serve {self.gain:.1f} times as many as full batches in order of arrival."
                f"{figures}"
            )
        reason = "would gain too little" if cost.depends_on_longest else "has shown no gain"
        return f"Batches are in order of arrival, because grouping requests by size {reason}.{figures}"

    def _compare(self, seconds: float, predicted: float) -> None:
        """Adds up the errors that exceed the usual (a CUSUM test), and forgets what came before a run of them."""
        error = min(abs(seconds - predicted) / max(seconds, predicted), _MOST_ERROR)
        self._errors += error
        self._usual_error += (error - self._usual_error) / min(self._batches - FEWEST_BATCHES, _USUAL_OVER)
        self._excess += error - self._usual_error - _TOLERATED_ERROR
        if self._excess >= _EXCESS_OF_A_CHANGE:
            self._forgotten = self._last_as_usual
        if not 0 < self._excess < _EXCESS_OF_A_CHANGE:
            self._excess, self._last_as_usual = 0.0, self._batches

    def _check_padding(self, seconds: float, predicted: float, padding: float) -> None:
        """Adds up the evidence that padding has become free, and forgets what came before a run of it.

        Batches of similar requests hold too little padding for their errors to look unusual. But each of them then
        takes a time that fits better without its padding. This is a CUSUM test of that log-likelihood ratio.
        """
        gap, saved = log(predicted / max(predicted - padding, _HANDOVER_SECONDS)), log(predicted / seconds)
        noise = max(self._usual_error, _LEAST_NOISE)
        if abs(saved - gap) < gap + 4 * noise:  # a batch that fits neither says nothing
            self._doubt += min(gap * (saved - gap / 2) / noise**2, _MOST_DOUBT)
        if self._doubt >= _DOUBT_OF_A_CHANGE:
            self._forgotten, self._errors = self._last_undoubted, _ERRORS_BETWEEN_FITS
        if not 0 < self._doubt < _DOUBT_OF_A_CHANGE:
            self._doubt, self._last_undoubted = 0.0, self._batches

    def _learn(self) -> None:
        oldest = max(self._forgotten, self._batches - _FORGOTTEN_AFTER)
        timings = [timing for kind in self._timings.values() for number, timing in kind if number > oldest]
        self.cost = cost = learn_cost(timings)
        self._counts_differ = len({len(timing.sizes).bit_length() for timing in timings}) > 2
        self.gain = 1.0
        if cost.depends_on_longest:
            lengths = list(map(cost.length, self._sizes))
            Random(0).shuffle(lengths)  # they were recorded batch by batch, so like is next to like
            view = in_view(self._batch_size)
            gains = [plan(cost, lengths[at : at + view], self._batch_size)[1] for at in range(0, len(lengths), view)]
            self.gain = sum(gains) / len(gains)
        self.groups_by_size = self.gain >= _WORTHWHILE_GAIN


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.0f} ms"
