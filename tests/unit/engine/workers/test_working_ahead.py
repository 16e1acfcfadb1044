"""When the calls that a fast worker was handed early are taken back."""

from contextlib import closing
from unittest import mock

import pytest

from stoker.domain.call import Call
from stoker.domain.spec import Tuning
from stoker.engine.calls.job import Job
from stoker.engine.calls.stream import HIGH_WATER
from stoker.engine.observer import Observer
from stoker.engine.workers.worker import Worker
from stoker.policy.batching import BATCHES_AHEAD, FAST_STREAK
from stoker.policy.memory import Growth
from stoker.wire import frames, page
from support.simulation import PlayedProcess, SimulatedLoop


def serving(loop, process):
    group = mock.Mock(processes=[process], batches_sent=0)
    worker = Worker(1, group, Tuning(), mock.Mock(), mock.Mock(clock=loop.time))
    worker.begin_serving(Growth(0))
    return worker


def hand(loop, worker, id):
    worker.run([Job(Call(id, "m", None, [], []), loop.create_future(), Observer(), loop.time, mock.Mock())])


@pytest.mark.parametrize(("started", "recalled"), [(0, 4), (1, 4), (2, 0), (4, 0)])
def test_only_a_worker_that_has_not_moved_on_loses_its_calls(started, recalled):
    """No reply has been read in any of these cases, as when the front is busy."""

    async def hand_out():
        worker = serving(loop, process := PlayedProcess(1, None, 0))
        for id in "abcd":
            hand(loop, worker, id)
        return process.slots

    with closing(SimulatedLoop()) as loop:
        slots = loop.run_until_complete(hand_out())
        slots[page.STARTED] = started
        loop.now += 0.011
        loop.settle()
    assert slots[page.RECALLED] == recalled


def test_a_worker_whose_replies_wait_for_a_slow_reader_gets_nothing_ahead():
    """It may well move on, so it never looks stalled, but nobody would read its answers."""

    async def stream_to_a_slow_reader():
        process = PlayedProcess(1, mock.Mock(), 0)
        process.transport = mock.Mock()
        worker = serving(loop, process)
        for _ in range(FAST_STREAK):
            hand(loop, worker, "fast")
            process.start_next()
            process.answer(0.0)
        assert worker.room == BATCHES_AHEAD
        hand(loop, worker, "stream")
        hand(loop, worker, "behind it")
        process.start_next()
        process.stream()
        piece = frames.results_frame(FAST_STREAK + 1, 0.0, False, [(0, True, 200, b"", bytes(HIGH_WATER))])
        process.on_frame(*frames.FrameReader().feed(piece)[0])
        process.transport.pause_reading.assert_called_once()
        assert (worker.room, process.slots[page.RECALLED]) == (1, FAST_STREAK + 2)

    with closing(SimulatedLoop()) as loop:
        loop.run_until_complete(stream_to_a_slow_reader())
