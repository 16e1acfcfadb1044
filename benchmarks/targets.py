"""What Stoker must reach, as ratios within one run."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from benchmarks.groups.batches import IN_ORDER, PEERS
from benchmarks.groups.growth import INPUTS
from benchmarks.lab import Case

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
# Linear cost gives 10, give or take noise and the CPU's caches. Quadratic cost gives 100.
LINEAR = 15


@dataclass(frozen=True)
class Target:
    case: str
    subject: str
    comparison: str
    bound: float
    reference: str

    def ratio(self, cases: Mapping[str, Case]) -> float | None:
        """Of the two medians. None unless both were measured."""
        samples = cases[self.case].samples if self.case in cases else {}
        if self.subject not in samples or self.reference not in samples:
            return None
        reference = median(samples[self.reference])
        return median(samples[self.subject]) / reference if reference else None

    def is_met(self, ratio: float) -> bool:
        return bool(_COMPARISONS[self.comparison](ratio, self.bound))


TARGETS = (
    Target("echo", "stoker", "at least", 3.5, "mosec"),
    Target("echo", "stoker", "at least", 10, "torchserve"),
    Target("echo", "stoker-torchserve", "at least", 6, "torchserve"),
    Target("echo", "stoker, typed", "at least", 0.8, "stoker"),
    Target("latency", "stoker", "at most", 1, "mosec"),
    Target("binary", "stoker", "at least", 1, "mosec"),
    Target("binary", "stoker", "at least", 3, "torchserve"),
    Target("multipart", "stoker", "at least", 3, "torchserve"),
    Target("tensor", "stoker", "at least", 1, "pytriton"),
    Target("grpc", "stoker", "at least", 1.5, "torchserve"),
    Target("distilbert", "stoker", "at least", 3, "torchserve"),
    Target("distilbert", "stoker", "at least", 0.9, "bare loop"),
    *(Target("mixed", "stoker", "at least", 2, peer) for peer in PEERS),
    *(Target("mixed_p99", "stoker", "at most", 1, peer) for peer in PEERS),
    *(Target("mixed_best", "stoker", "at least", 1.2, peer) for peer in PEERS),
    *(Target(case, "stoker", "at least", 0.97, IN_ORDER) for case in ("pictures", "one_length", "fixed_cost")),
    Target("embeddings", "stoker", "at least", 2, "infinity, torch"),
    Target("embeddings", "stoker", "at least", 1, "infinity, fastest"),
    Target("embeddings", "stoker", "at least", 1, "infinity, fastest with equal vectors"),
    Target("vectors", "stoker", "at most", 1, "tolerance"),
    Target("start", "stoker", "at most", 1 / 3, "torchserve"),
    Target("footprint", "stoker", "under", 1, "mosec"),
    Target("scale", "1,000 connections", "at least", 0.8, "one model, 32 connections"),
    Target("scale", "100 models, one called", "at least", 0.8, "one model, 32 connections"),
    Target("registers", "the last", "at most", 2, "the first"),
    Target("overload_rate", "answered under overload", "at least", 0.9, "capacity"),
    Target("overload", "refused, p99", "at most", 0.1, "time to serve a full queue"),
    Target("overload", "accepted, p99", "at most", 1.25, "time to serve a full queue"),
    Target("memory", "stoker", "at most", 0.4, "torchserve"),
    Target("recovery", "stoker", "at most", 0.125, "torchserve"),
    Target("many_memory", "stoker", "at most", 0.2, "torchserve"),
    Target("cold_answer", "stoker", "at most", 0.1, "torchserve"),
    Target("idle_front", "all cold", "under", 0.01, "one core"),
    Target("idle_front", "memory full", "under", 0.01, "one core"),
    Target("memory", "stoker, preload_model", "at most", 0.35, "torchserve"),
    Target("recovery", "stoker, preload_model", "at most", 1 / 20, "torchserve"),
    Target("tuned", "stoker tune", "at least", 0.95, "full grid"),
    Target("tuning_time", "stoker tune", "at most", 0.2, "full grid"),
    Target("sharing", "sharing on", "at most", 1.02, "sharing off"),
    *(
        Target(case, f"10 x {each.name}", "at most", LINEAR, each.name)
        for case in ("growth_time", "growth_memory")
        for each in INPUTS
    ),
    Target("ray", "stoker, 4 replicas", "at least", 3.4, "stoker, 1 replica"),
    Target("ray", "stoker, 4 replicas", "at least", 0.85, "plain Ray Serve, 4 replicas"),
    Target("soak_memory", "last quarter", "at most", 1.05, "second quarter"),
    Target("soak_descriptors", "last quarter", "at most", 1, "second quarter"),
    Target("soak_threads", "last quarter", "at most", 1, "second quarter"),
)
