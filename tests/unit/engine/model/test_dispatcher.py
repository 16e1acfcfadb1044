"""How the queue behaves once it has learnt to batch requests of similar size."""

import asyncio
import random
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest

from stoker.domain.call import Call, Reply
from stoker.domain.errors import CallFailed, Failure
from stoker.domain.spec import Tuning
from stoker.engine.calls.job import Job
from stoker.engine.model import dispatcher
from stoker.engine.observer import Observer
from support.simulation import SimulatedLoop

SHORT, LONG = 10, 1000


class Queue:
    """A dispatcher with one worker, which takes a batch only when asked to."""

    def __init__(self, loop, most_bytes=1 << 30):
        self.loop, self.ran = loop, []
        self.worker = SimpleNamespace(
            batches={}, room=0, used_at=0, calls_ahead=0, growth=SimpleNamespace(expected=0), run=self.run
        )
        tuning = Tuning(batch_size=4, max_batch_delay=None, job_queue_size=10_000)

        async def make():
            return dispatcher.Dispatcher("m", tuning, most_bytes, [self.worker], bool, lambda: 1e9, loop.time)

        self.dispatcher = loop.run_until_complete(make())

    def job(self, size):
        call = Call("id", "m", None, [], [("body", "", bytes(size))])
        return Job(call, asyncio.Future(loop=self.loop), Observer(), self.loop.time, mock.Mock())

    def submit(self, *sizes):
        jobs = list(map(self.job, sizes))
        for job in jobs:
            self.dispatcher.submit(job)
        return jobs

    def run(self, jobs):
        self.ran, self.worker.room = jobs, 0

    def next_batch(self):
        self.ran, self.worker.room = [], 1
        self.dispatcher.pump()
        return self.ran

    def teach(self, seconds=lambda sizes: 0.01 + 1e-4 * len(sizes) * max(sizes), status=200):
        chance = random.Random(0)
        for _ in range(20):
            jobs = [self.job(chance.randint(SHORT, LONG)) for _ in range(chance.randint(1, 4))]
            for job in jobs:
                job.deliver(Reply(b"", status), False, None)
            self.loop.now += 1
            self.dispatcher.learn_from(jobs, seconds([job.size for job in jobs]))


@pytest.fixture
def loop():
    with closing(SimulatedLoop()) as loop:
        yield loop


@pytest.fixture
def queue(loop):
    queue = Queue(loop)
    queue.teach()
    return queue


def test_requests_that_are_passed_over_keep_their_place(queue):
    a, b, c, d, e = queue.submit(SHORT, LONG, SHORT, LONG, 400)
    assert [queue.next_batch() for _ in range(3)] == [[a, c], [b, d], [e]]
    assert queue.dispatcher.is_empty


def test_a_request_that_was_given_up_or_has_expired_joins_no_batch(queue):
    left, b, expired, d, e = queue.submit(SHORT, LONG, LONG, SHORT, LONG)
    left.answer.cancel()
    expired.expires_at = queue.loop.now - 1
    assert [queue.next_batch(), queue.next_batch()] == [[b, e], [d]]
    assert left.is_over
    assert expired.answer.exception().failure is Failure.EXPIRED


def test_a_request_that_was_passed_over_still_expires(queue):
    _, long = queue.submit(SHORT, LONG)
    long.expires_at = queue.loop.now + 1
    queue.next_batch()
    queue.loop.now += 2
    queue.loop.settle()
    assert long.answer.exception().failure is Failure.EXPIRED


def test_the_requests_of_a_failed_batch_run_alone_and_first(queue):
    a, b, c = queue.submit(SHORT, LONG, SHORT)
    queue.dispatcher.take_back(queue.next_batch(), alone=True)
    assert [queue.next_batch() for _ in range(3)] == [[a], [c], [b]]


def test_requests_that_were_passed_over_still_count_against_the_queued_bytes(loop):
    queue = Queue(loop, most_bytes=2 * LONG + SHORT)
    queue.teach()
    queue.submit(SHORT, LONG)
    queue.next_batch()
    queue.submit(LONG, SHORT)
    with pytest.raises(CallFailed):
        queue.submit(1)


def test_the_choice_looks_at_no_more_requests_when_thousands_wait(queue):
    queue.submit(*[SHORT, LONG] * 2500)
    with mock.patch.object(dispatcher, "choose", wraps=dispatcher.choose) as choose:
        assert [job.size for job in queue.next_batch()] == [SHORT] * 4
    assert len(choose.call_args.args[1]) == 64
    assert queue.dispatcher.pending == 4996


@pytest.mark.parametrize("lesson", [{"status": 400}, {"seconds": lambda sizes: 2e-7 * len(sizes) * max(sizes)}])
def test_refusals_and_batches_of_under_a_millisecond_teach_nothing(loop, lesson):
    queue = Queue(loop)
    queue.teach(**lesson)
    jobs = queue.submit(SHORT, LONG, SHORT, LONG)
    assert queue.next_batch() == jobs
    assert queue.dispatcher.learner.cost is None
