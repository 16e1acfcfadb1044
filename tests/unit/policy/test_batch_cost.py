import random

import pytest

from stoker.policy.batch_cost import Timing, learn_cost


def learnt(cost, size=lambda chance: round(10 ** chance.uniform(1, 3))):
    chance = random.Random(0)
    batches = [[size(chance) for _ in range(chance.choice([1, 2, 4, 8]))] for _ in range(100)]
    return learn_cost([Timing(sizes, cost(sizes, chance) * chance.uniform(0.95, 1.05)) for sizes in batches])


def padded(sizes, chance=None):
    return 0.03 + 2e-4 * len(sizes) * max(sizes)


def assert_predicts(cost, truth, batches=([100], [900], [100] * 8, [100] * 7 + [900])):
    assert [cost.seconds(sizes) for sizes in batches] == pytest.approx(list(map(truth, batches)), rel=0.15)


def test_padding_is_learnt():
    cost = learnt(padded)
    assert cost.depends_on_longest
    assert_predicts(cost, padded)


def test_a_cost_for_each_byte_is_not_taken_for_padding():
    cost = learnt(lambda sizes, _: 0.03 + 2e-4 * sum(sizes))
    assert not cost.depends_on_longest
    assert_predicts(cost, lambda sizes: 0.03 + 2e-4 * sum(sizes))


def test_pauses_and_answers_from_a_cache_teach_nothing():
    assert_predicts(learnt(lambda sizes, chance: padded(sizes) * chance.choice([0.01, 20, *[1] * 18])), padded)


def test_bytes_that_every_request_has_cost_nothing():
    def truth(sizes, chance=None):
        return padded([size - 5000 for size in sizes])

    cost = learnt(truth, lambda chance: chance.randint(5010, 6000))
    assert_predicts(cost, truth, ([5100], [5100] * 8, [5100] * 7 + [5900]))


def test_bytes_that_the_model_cuts_off_cost_nothing():
    def truth(sizes, chance=None):
        return padded([min(size, 1000) for size in sizes])

    cost = learnt(truth, lambda chance: chance.randint(10, 1000) if chance.random() < 0.9 else 200_000)
    assert cost.depends_on_longest
    assert_predicts(cost, truth, ([100] * 8, [100] * 7 + [200_000], [1_000_000]))


@pytest.mark.parametrize("size", [0, 1, 2**31])
def test_batches_that_are_all_the_same_cost_a_fixed_time(size):
    cost = learn_cost([Timing([size] * 4, 0.5)] * 6)
    assert not cost.depends_on_longest
    assert (cost.fixed, cost.seconds([size] * 4)) == pytest.approx((0.5, 0.5))
