"""The samples and answers that `stoker tune` measures against."""

import json
from statistics import mean

import pytest

from stoker.check.answers import Outcome, Sample
from stoker.check.tune.reference import Reference, spread
from stoker.policy.differences import USUAL_TOLERANCE


def said(**fields):
    return Outcome(0, 200, json.dumps(fields).encode())


def reference(*outcomes):
    return Reference([Sample(f"{n}.txt", b"", "") for n in range(len(outcomes))], list(outcomes), USUAL_TOLERANCE)


def test_every_beginning_of_the_samples_has_typical_sizes():
    sizes = [len(each.content) for each in spread([Sample("", b"x" * size, "") for size in range(1000)])]
    assert sorted(sizes) == list(range(1000))
    for count in (16, 32, 50, 256):
        assert mean(sizes[:count]) == pytest.approx(500, rel=0.08)


def test_what_varies_by_itself_is_left_out_and_the_rest_still_counts():
    known = reference(said(label="a", took=[1], tookit=1), said(label="b", took=[1], tookit=1))
    known.note_repeat(0, said(label="a", took=[1, 2], tookit=1))
    assert known.varying == {"$.took"} and known.tells_samples_apart
    assert known.first_change([(1, said(label="b", took=[9], tookit=1).answer)]) is None
    change = known.first_change([(1, said(label="b", took=[9], tookit=2).answer)])
    assert (change.sample, change.text) == (1, "The answer to 1.txt changes ($.tookit: 1 -> 2).")


def test_answers_that_differ_only_where_they_vary_tell_nothing():
    known = reference(said(text="a"), said(text="b"))
    known.note_repeat(0, said(text="c"))
    assert not known.tells_samples_apart
