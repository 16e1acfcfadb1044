import itertools
import random

import pytest

from stoker.policy.least_squares import Regression

ONES, XS = [1] * 5, [1, 2, 3, 4, 5]


def fit(terms, target, allowed=None, scales=ONES):
    return Regression(terms, target, scales).fit(range(len(terms)) if allowed is None else allowed)


def test_an_exact_relation_is_found_whatever_the_units():
    squares = [1e12 * x * x for x in XS]
    found = fit([ONES, XS, squares], [3 + 2 * x + x * x for x in XS])
    assert found.coefficients == pytest.approx([3, 2, 1e-12])
    assert found.error == pytest.approx(0, abs=1e-9)


def test_a_term_that_would_be_negative_is_left_out():
    assert fit([ONES, XS], [10 - x for x in XS]).coefficients == pytest.approx([7, 0])


def test_of_terms_that_cannot_be_told_apart_the_first_is_used():
    assert fit([ONES, [16] * 5, [0] * 5], [8] * 5).coefficients == pytest.approx([8, 0, 0])


def test_a_row_with_a_small_scale_hardly_counts():
    assert fit([ONES], [2, 2, 2, 2, 900], scales=[1, 1, 1, 1, 1e-6]).coefficients == pytest.approx([2])


@pytest.mark.parametrize("seed", range(20))
def test_no_subset_of_the_terms_fits_better(seed):
    chance = random.Random(seed)
    *terms, target = ([chance.random() for _ in XS] for _ in range(5))
    best = fit(terms, target)
    assert min(best.coefficients) >= 0
    for allowed in itertools.chain.from_iterable(itertools.combinations(range(4), count) for count in (1, 2, 3)):
        assert best.error <= fit(terms, target, allowed).error + 1e-9
