import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.policy.batch_choice import choose, in_view, plan
from stoker.policy.batch_cost import BatchCost

FREE = BatchCost(0, 10**6, 0, 0, 0, 0, 0, 0, 0)
PADDED = FREE._replace(fixed=30, per_padded_byte=1)


def chosen(sizes, cost=PADDED, batch_size=4, waiting=None):
    return list(choose(cost, sizes, waiting or len(sizes), batch_size))


def test_the_oldest_request_takes_those_of_its_own_size_along():
    assert chosen([10, 900, 12, 11, 950]) == [0, 2, 3]
    assert chosen([900, 10, 12, 910, 11]) == [0, 3]


def test_two_requests_share_a_batch_if_the_padding_costs_less_than_another_batch():
    assert chosen([10, 35]) == [0, 1]
    assert chosen([10, 60]) == [0]


def test_where_a_batch_costs_much_more_than_its_padding_it_is_full_and_in_order():
    assert chosen([10, 900, 12, 950, 11, 910, 13, 920], PADDED._replace(fixed=50_000)) == [0, 1, 2, 3]


def test_requests_of_equal_size_keep_their_order():
    assert chosen([10, 900, *[10] * 7], waiting=100) == [0, 2, 3, 4]


def test_a_request_far_back_is_taken_only_if_the_time_saved_makes_up_for_it():
    sizes = [10, *[900] * 6, 10]
    assert chosen(sizes) == [0]
    assert chosen(sizes, waiting=100) == [0, 7]


def test_a_plan_is_the_cheapest_of_all():
    def cheapest(sizes):
        ends = range(1, min(4, len(sizes)) + 1)
        return min((cost.seconds(sizes[:end]) + cheapest(sizes[end:]) for end in ends), default=0)

    chance = random.Random(0)
    for _ in range(50):
        cost = BatchCost(0, 10**6, *(chance.random() * scale for scale in (200, 5, 1, 0.001, 1, 0.001, 1)))
        sizes = [chance.randint(1, 500) for _ in range(9)]
        batches, gain = plan(cost, sizes, 4)
        total = sum(cost.seconds([sizes[position] for position in batch]) for batch in batches)
        assert total == pytest.approx(cheapest(sorted(sizes)))
        assert gain == pytest.approx(sum(cost.seconds(sizes[at : at + 4]) for at in (0, 4, 8)) / total)


@given(
    st.lists(st.integers(0, 10**7), min_size=1, max_size=150),
    st.integers(2, 100),
    st.lists(st.sampled_from([0, 1e-9, 1e-3, 1]), min_size=7, max_size=7),
)
def test_any_batch_holds_the_oldest_request_and_keeps_within_the_batch_size(sizes, batch_size, coefficients):
    positions = chosen(sizes, BatchCost(5, 10**6, *coefficients), batch_size)
    assert positions[0] == 0
    assert positions == sorted(set(positions))
    assert len(positions) <= batch_size
    assert positions[-1] < len(sizes)


def test_a_large_batch_size_does_not_make_the_search_longer():
    class Counting(BatchCost):
        calls = 0

        def padded(self, longest):
            Counting.calls += 1
            return super().padded(longest)

    chance = random.Random(0)
    chosen([chance.randint(1, 1000) for _ in range(in_view(1024))], Counting(*PADDED), 1024, waiting=50_000)
    assert Counting.calls < 140
