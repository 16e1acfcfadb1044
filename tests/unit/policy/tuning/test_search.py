"""The search of `stoker tune`, on made-up models."""

from dataclasses import replace
from statistics import mean, median

import pytest

from stoker.policy.tuning.search import advance
from stoker.policy.tuning.space import (
    Goal,
    Probe,
    Purpose,
    Rejection,
    Result,
    Setting,
    Space,
    batch_sizes,
    worker_counts,
)
from support.tuning_surfaces import search, simulate

SPACE = Space(4, worker_counts(4, 8), batch_sizes(64), 4)
WRONG = Result(rejection=Rejection.ANSWERS, reason="wrong")


def larger_is_better(probe):
    workers, threads, size, _ = probe.setting
    rate = min(workers, 4) * threads**0.8 * size**0.5
    return Result(rate, probe.clients / rate, probe.clients / rate, workers << 30)


@pytest.mark.parametrize("limits", [(), ("p99",), ("memory",), ("p99", "memory")])
def test_it_comes_close_to_a_full_grids_best_in_a_fraction_of_its_time(limits):
    shares, times = zip(*(simulate(seed, limits) for seed in range(200)), strict=True)
    assert mean(share >= 0.95 for share in shares) >= 0.95
    assert mean(shares) >= 0.98 and min(shares) > 0.8
    assert median(times) <= 0.1 and max(times) <= 0.3


def test_the_ladders_follow_the_machine():
    assert worker_counts(12, 48) == (1, 2, 3, 6, 12, 24, 48)
    assert worker_counts(16, 5) == (1, 2, 4, 5)
    assert worker_counts(1, 1) == (1,)
    assert batch_sizes(24) == (1, 2, 4, 8, 16, 24)
    assert [SPACE.threads(workers) for workers in SPACE.workers] == [[1, 2, 4], [1, 2], [1], [1]]


def test_one_changed_answer_rules_out_all_batches_even_those_that_passed():
    winner, _ = search(
        SPACE, Goal(), lambda probe: WRONG if probe.setting.batch_size == 16 else larger_is_better(probe)
    )
    assert winner.setting == Setting(4, 1, 1)


def test_a_winner_whose_full_batches_are_wrong_gives_way():
    winner, _ = search(
        SPACE, Goal(), lambda probe: WRONG if probe.purpose is Purpose.VERIFY else larger_is_better(probe)
    )
    assert winner.setting == Setting(4, 1, 1)


def test_answers_that_change_with_the_threads_do_not_rule_out_batches():
    winner, _ = search(SPACE, Goal(), lambda probe: WRONG if probe.setting.threads == 1 else larger_is_better(probe))
    assert winner.setting == Setting(2, 2, 64)


def test_a_batch_that_is_too_large_to_run_rules_out_only_larger_ones():
    fails = Result(rejection=Rejection.FAILS)
    winner, _ = search(SPACE, Goal(), lambda probe: fails if probe.setting.batch_size > 8 else larger_is_better(probe))
    assert winner.setting == Setting(4, 1, 8)


@pytest.mark.parametrize("busy_cpus, most_workers", [(3.9, 4), (2, 8)])
def test_more_workers_than_cpus_are_tried_only_while_cpus_idle(busy_cpus, most_workers):
    _, results = search(SPACE, Goal(), lambda probe: replace(larger_is_better(probe), busy_cpus=busy_cpus))
    assert max(probe.setting.workers for probe in results) == most_workers


def test_where_nothing_matters_the_present_setting_stays():
    present = Setting(3, 1, 5, 100)
    assert search(SPACE, Goal(), lambda probe: Result(100, 1, 1), present)[0].setting == present


def test_there_is_no_winner_where_nothing_meets_the_goal_or_nothing_works():
    assert search(SPACE, Goal(memory=1 << 29), larger_is_better)[0] is None
    assert search(SPACE, Goal(), lambda probe: WRONG)[0] is None


def test_a_winner_must_meet_the_limit_in_its_longer_measurement_too():
    def lucky(probe):
        is_slow = probe.purpose is Purpose.CONFIRM and probe.setting.batch_size > 4
        return Result(larger_is_better(probe).rate, 0.1, 9 if is_slow else 0.1)

    assert search(SPACE, Goal(p99=1), lucky)[0].setting.batch_size == 4


def test_a_clear_leader_is_the_only_one_to_be_measured_again():
    winner, results = search(SPACE, Goal(), larger_is_better)
    assert [probe for probe in results if probe.purpose is Purpose.CONFIRM] == [winner]


def test_a_leader_that_was_lucky_gives_way_to_the_next():
    def lucky(probe):
        rate = {4: 100, 16: 105 if probe.purpose is Purpose.SCOUT else 95}.get(probe.setting.batch_size, 50)
        return Result(rate * min(probe.setting.workers, 4), 1, 1)

    assert search(SPACE, Goal(), lucky)[0].setting == Setting(4, 1, 4)


@pytest.mark.parametrize("longer_p99, size", [(0.99, 16), (1.02, 12)])
def test_a_setting_that_just_misses_the_p99_is_measured_again_and_then_made_smaller(longer_p99, size):
    def near(probe):
        p99 = probe.clients / probe.setting.workers / 16 * (1.02 if probe.purpose is Purpose.SCOUT else longer_p99)
        return Result(probe.setting.batch_size * min(probe.setting.workers, 4), p99, p99, busy_cpus=4)

    assert search(SPACE, Goal(p99=1), near)[0].setting == Setting(4, 1, size)


def test_in_a_hurry_it_settles_for_what_it_has_but_still_checks_the_answers():
    seen = Probe(Setting(4, 1, 4), 32)
    results, asked = {seen: larger_is_better(seen)}, []
    while probe := advance(SPACE, Goal(), None, results, hurry=True).next:
        results[probe] = larger_is_better(probe)
        asked.append((probe.setting, probe.purpose))
    assert asked == [(seen.setting, Purpose.CONFIRM), (seen.setting, Purpose.VERIFY)]
