"""A queue and its workers in simulated time, for trying the batch policy on handlers with any kind of cost."""

import heapq
import itertools
import random
from collections import deque
from statistics import mean
from typing import NamedTuple

from stoker.policy.batch_choice import choose, in_view
from stoker.policy.batch_learning import BatchLearner


class Outcome(NamedTuple):
    rate: float
    p99: float
    out_of_turn: float  # the share of batches that were not simply the oldest requests, as many as fit
    learner: BatchLearner


def text_size(chance):
    """The bytes of a JSON body with a text of log-normal length: the median is 24 words, and the most 250."""
    return 12 + round(6 * max(1, min(250, chance.lognormvariate(3.18, 0.9))))


def simulate(cost, *, learns, size=text_size, clients=64, rate=None, workers=2, batch_size=16, requests=4000, seed=0):
    """`cost(sizes, chance)` gives a batch's seconds. The first tenth of the requests is not measured.

    Each of the `clients` sends its next request when it has an answer, unless requests come at random at a `rate`.
    """
    traffic, noise = random.Random(seed), random.Random(-seed - 1)
    learner = BatchLearner(batch_size)
    queue, events, numbers = deque(), [], itertools.count()
    answers, batches, idle = [], [], workers

    def at(moment, batch=None, seconds=0.0):
        heapq.heappush(events, (moment, next(numbers), batch, seconds))

    for _ in range(1 if rate else clients):
        at(0.0)
    while len(answers) < requests:
        now, _, batch, seconds = heapq.heappop(events)
        if batch:
            idle += 1
            if learns:
                learner.record([each for _, each in batch], seconds, now)
            for arrival, _ in batch:
                answers.append((now, now - arrival))
                if not rate:
                    at(now + 1e-4)
        else:
            queue.append((now, size(traffic)))
            if rate:
                at(now + traffic.expovariate(rate))
        while idle and queue and not (events and events[0][0] == now):
            in_order = chosen = list(range(min(batch_size, len(queue))))
            if learner.groups_by_size:
                sizes = [each for _, each in itertools.islice(queue, in_view(batch_size))]
                chosen = list(choose(learner.cost, sizes, len(queue), batch_size))
                assert chosen[0] == 0 and chosen == sorted(set(chosen)) and len(chosen) <= batch_size
            batch = [queue[position] for position in chosen]
            for position in reversed(chosen):
                del queue[position]
            seconds = cost([each for _, each in batch], noise)
            idle -= 1
            at(now + seconds + 2e-4, batch, seconds)
            if len(answers) > requests // 10:
                batches.append(chosen != in_order)
    measured = answers[requests // 10 :]
    latencies = sorted(latency for _, latency in measured)
    return Outcome(
        rate=len(measured) / (measured[-1][0] - measured[0][0]),
        p99=latencies[int(0.99 * len(latencies))],
        out_of_turn=mean(batches),
        learner=learner,
    )
