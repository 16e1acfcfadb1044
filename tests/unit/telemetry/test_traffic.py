"""Quantiles from the sketch, against those of the sorted latencies."""

import math
import random

import pytest

from stoker.telemetry.traffic import Traffic

SHAPES = {
    "steady": lambda draw: draw.uniform(1.0, 1.07),
    "log-normal": lambda draw: draw.lognormvariate(-4, 1.5),
    "two humps": lambda draw: draw.uniform(200, 210) if draw.random() < 0.02 else draw.uniform(0.0001, 0.0002),
    "some zeros": lambda draw: draw.choice([0.0, 0.0, 0.5]),
}


@pytest.mark.parametrize("count", [1, 2, 3, 50, 101, 20_000])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_quantile_is_within_two_per_cent_however_the_latencies_arrive(shape, count):
    draw = random.Random(count)
    latencies = [SHAPES[shape](draw) for _ in range(count)]
    whole = Traffic()
    for start in range(7):
        part = Traffic()
        part.add(latencies[start::7])
        whole.merge(part)
    for share in (0.5, 0.99):
        assert whole.quantile(share) == pytest.approx(sorted(latencies)[math.ceil(share * count) - 1], rel=0.0202)
    assert whole.quantile(0.99) <= max(latencies)
    assert whole.mean == pytest.approx(sum(latencies) / count)


def test_merging_leaves_the_part_as_it_was():
    part, whole = Traffic(), Traffic()
    part.add([0.1, 0.1, 0.1])
    whole.merge(part)
    whole.add([5.0] * 100)
    assert part.quantile(0.5) == pytest.approx(0.1, rel=0.02)


def test_with_no_answer_there_is_no_latency():
    assert math.isnan(Traffic().mean) and math.isnan(Traffic().quantile(0.99))
