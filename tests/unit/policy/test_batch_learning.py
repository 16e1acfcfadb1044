"""The whole policy in simulated time, against full batches in order of arrival."""

import random
from dataclasses import replace
from statistics import mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.domain.spec import Tuning
from stoker.policy import batch_learning
from stoker.policy.batch_choice import choose
from stoker.policy.batch_learning import BatchLearner, may_learn
from support.batch_simulation import simulate, text_size


def distilbert(sizes, chance):
    """Fitted to its CPU time on one core. Bytes tell the number of tokens only roughly."""
    tokens = max(2 + (size - 12) / 5.2 * chance.lognormvariate(0, (size + 1) ** -0.5) for size in sizes)
    return 0.031 + len(sizes) * tokens * (0.00112 + 6e-7 * tokens)


def fixed(sizes, chance):
    return 0.3


def unpadded(sizes, chance):
    """The same model, once it runs each text at its own length."""
    return 0.031 + sum(distilbert([size], chance) - 0.031 for size in sizes)


def noisy(cost, sigma=0.1, pauses=0.0, at_once=0.0):
    def with_noise(sizes, chance):
        luck = chance.random()
        seconds = cost(sizes, chance) * chance.lognormvariate(0, sigma)
        return seconds * chance.uniform(2, 8) if luck < pauses else 0.002 if luck > 1 - at_once else seconds

    return with_noise


def picture_size(chance):
    return round(chance.lognormvariate(10.5, 1))


def compared(cost, requests=2000, **traffic):
    return (simulate(cost, learns=learns, requests=requests, **traffic) for learns in (True, False))


GAINS = {
    "DistilBERT": (2.7, noisy(distilbert), {}),
    "noise and pauses": (2, noisy(distilbert, sigma=0.35, pauses=0.03), {}),
    "a fifth of the batches return at once": (2, noisy(distilbert, at_once=0.2), {}),
    "quadratic": (4, noisy(lambda sizes, _: 0.01 + 1e-7 * len(sizes) * max(sizes) ** 2), {}),
    "few wait": (2, noisy(distilbert), {"clients": 8, "requests": 1000}),
    "one worker": (2, noisy(distilbert), {"clients": 20, "workers": 1, "requests": 1000}),
    "eight workers": (2.5, noisy(distilbert), {"clients": 200, "workers": 8, "requests": 4000}),
    "a thousand wait": (2.5, noisy(distilbert), {"clients": 1000, "requests": 6000}),
    "batches of 2": (1.15, noisy(distilbert), {"batch_size": 2}),
    "batches of 100": (3, noisy(distilbert), {"batch_size": 100, "clients": 400, "requests": 12000}),
    "a rare long text": (5, noisy(distilbert), {"size": lambda chance: 50 if chance.random() < 0.95 else 2000}),
    "random arrivals, light": (0.99, noisy(distilbert), {"rate": 8, "requests": 1000}),
    "random arrivals, more than full batches can serve": (1.5, noisy(distilbert), {"rate": 24, "requests": 1000}),
}
NO_GAINS = {
    "one length": (noisy(distilbert), {"size": lambda _: 150}),
    "nearly one length": (noisy(distilbert), {"size": lambda chance: chance.randint(130, 170)}),
    "fixed": (noisy(fixed), {}),
    "fixed, with noise": (noisy(fixed, sigma=0.4, pauses=0.03, at_once=0.05), {}),
    "fixed, few wait": (noisy(fixed), {"clients": 8}),
    "fixed, random arrivals": (noisy(fixed), {"rate": 50}),
    "no padding": (noisy(lambda sizes, _: 0.03 + 2e-4 * sum(sizes)), {}),
    "quadratic, no padding": (noisy(lambda sizes, _: 0.03 + 2e-7 * sum(size**2 for size in sizes)), {}),
    "pictures": (noisy(lambda sizes, _: 0.02 + 0.04 * len(sizes) + 5e-8 * sum(sizes)), {"size": picture_size}),
    "size predicts nothing": (noisy(lambda sizes, chance: distilbert([text_size(chance) for _ in sizes], chance)), {}),
    "a GPU that hardly notices padding": (noisy(lambda sizes, _: 0.02 + 5e-7 * len(sizes) * max(sizes)), {}),
}
SMALL_GAINS = {
    "a GPU that notices padding": noisy(lambda sizes, _: 0.02 + 2e-6 * len(sizes) * max(sizes)),
    "a GPU that is rarely full": noisy(lambda sizes, _: max(0.02, 2e-6 * len(sizes) * max(sizes))),
    "a step for each token of the longest": noisy(lambda sizes, _: 0.01 + 2e-4 * max(sizes)),
}


@pytest.mark.parametrize(("least", "cost", "traffic"), GAINS.values(), ids=GAINS)
def test_where_padding_costs_time_more_is_served_with_no_higher_p99(least, cost, traffic):
    learnt, in_order = compared(cost, **traffic)
    assert learnt.rate >= least * in_order.rate
    assert learnt.p99 <= in_order.p99


@pytest.mark.parametrize(("cost", "traffic"), NO_GAINS.values(), ids=NO_GAINS)
def test_where_there_is_nothing_to_gain_batches_are_full_and_in_order(cost, traffic):
    learnt, in_order = compared(cost, **traffic)
    assert learnt.out_of_turn < 0.02
    assert learnt.rate >= 0.97 * in_order.rate


@pytest.mark.parametrize("cost", SMALL_GAINS.values(), ids=SMALL_GAINS)
def test_where_there_is_little_to_gain_nothing_is_lost(cost):
    learnt, in_order = compared(cost, requests=8000)
    assert learnt.rate >= 0.99 * in_order.rate
    assert learnt.p99 <= 1.05 * in_order.p99


def test_distilbert_serves_more_than_with_no_batches_at_all():
    one_by_one = simulate(noisy(distilbert), learns=False, batch_size=1, requests=2000)
    assert simulate(noisy(distilbert), learns=True, requests=2000).rate >= 1.25 * one_by_one.rate


@pytest.mark.parametrize(
    ("before", "after", "counts"),
    [
        (distilbert, fixed, (15, 16)),
        (distilbert, unpadded, (15, 16)),
        (fixed, distilbert, (5, 9)),
        (distilbert, lambda *batch: distilbert(*batch) * 3, (5, 9)),
        (distilbert, lambda *batch: distilbert(*batch) / 3, (5, 9)),
    ],
    ids=["batches become free", "padding becomes free", "padding begins to cost", "slower", "faster"],
)
def test_a_cost_that_changes_is_learnt_again(before, after, counts):
    seen = []

    def cost(sizes, chance):
        seen.append(len(sizes))
        return (before if len(seen) < 150 else after)(sizes, chance)

    simulate(noisy(cost), learns=True, requests=5000)
    assert counts[0] <= mean(seen[230:280]) <= counts[1]


def taught(cost, counts, batches=60):
    learner, chance = BatchLearner(16), random.Random(0)
    for second in range(batches):
        sizes = [text_size(chance) for _ in range(chance.choice(counts))]
        learner.record(sizes, cost(sizes, chance), now=second)
    return learner


def test_a_learner_with_another_batch_size_can_start_from_what_was_learnt():
    earlier, later = taught(noisy(distilbert), [4]), BatchLearner(64)
    later.take_over(earlier)
    assert later.groups_by_size and later.gain > earlier.gain and later.batches_seen == 60


def test_a_learner_that_only_borrows_changes_neither_its_own_cost_nor_the_lenders():
    lender, borrower = taught(noisy(distilbert), [4]), BatchLearner(16)
    borrower.take_over(lender, learns=False)
    for second in range(60):
        borrower.record([20, 900], 0.3, now=second)
    (later := BatchLearner(16)).take_over(lender)
    assert borrower.groups_by_size and borrower.cost == later.cost


@pytest.mark.parametrize("seed", range(10))
def test_a_dozen_batches_are_enough_to_learn_that_padding_costs_time(seed):
    assert simulate(noisy(distilbert), learns=True, requests=12 * 16, seed=seed).learner.groups_by_size


def test_learning_takes_place_at_most_once_a_second_however_many_batches_run(monkeypatch):
    fits, learn_cost = [], batch_learning.learn_cost
    monkeypatch.setattr(batch_learning, "learn_cost", lambda timings: fits.append(len(timings)) or learn_cost(timings))
    learner, chance = BatchLearner(16), random.Random(0)
    for millisecond in range(3000):
        learner.record([text_size(chance) for _ in range(16)], chance.uniform(0.1, 1), now=millisecond / 1000)
    assert len(fits) <= 3
    assert max(fits) <= 64


@settings(deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.lists(st.integers(0, 2**31), min_size=1, max_size=8), st.floats(0, 1e5)), min_size=6))
def test_no_timings_are_too_odd_to_learn_from(batches):
    learner = BatchLearner(8)
    for second, (sizes, seconds) in enumerate(batches * 3):
        learner.record(sizes, seconds, now=second)
    assert all(0 <= each < float("inf") for each in learner.cost)
    assert choose(learner.cost, sizes, len(sizes), 8)[0] == 0
    assert "nan" not in learner.summary()


def test_the_summary_says_what_was_learnt():
    assert taught(distilbert, [16], batches=5).summary() == (
        "Batches are in order of arrival. Too few have run, or they are too fast, to learn what one costs."
    )
    assert taught(fixed, [16]).summary() == (
        "Batches are in order of arrival, because grouping requests by size has shown no gain."
    )
    slightly_padded = taught(lambda sizes, _: 1 + 2e-5 * len(sizes) * max(sizes), [16])
    assert slightly_padded.summary().endswith("because grouping requests by size would gain too little.")
    assert taught(lambda sizes, _: 0.03 + 2e-4 * len(sizes) * max(sizes), [1, 4, 16]).summary() == (
        "Requests of similar size are batched together, because a batch's time depends on its largest request."
        " Under load that should serve 3.1 times as many as full batches in order of arrival. By the latest batches,"
        " a request of 165 bytes takes about 64 ms alone, and 16 of them take about 558 ms together."
    )


@pytest.mark.parametrize(
    "change",
    [
        {"max_batch_delay": 0},
        {"max_batch_delay": 100},
        {"batch_size": 1},
        {"sequence_batching": True},
        {"continuous_batching": True},
        {"async_communication": True},
        {"use_job_ticket": True},
    ],
    ids=str,
)
def test_only_plain_batches_with_an_automatic_delay_learn(change):
    tuning = Tuning(batch_size=16, max_batch_delay=None)
    assert may_learn(tuning)
    assert not may_learn(replace(tuning, **change))
