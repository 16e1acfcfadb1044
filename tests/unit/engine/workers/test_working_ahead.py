"""When the calls that a fast worker was handed early are taken back."""

from contextlib import closing
from unittest import mock

import pytest

from stoker.domain.call import Call
from stoker.domain.spec import Tuning
from stoker.engine.calls.job import Job
from stoker.engine.observer import Observer
from stoker.engine.workers.worker import Worker
from stoker.policy.memory import Growth
from stoker.wire import page
from support.simulation import PlayedProcess, SimulatedLoop


@pytest.mark.parametrize(("started", "recalled"), [(0, 4), (1, 4), (2, 0), (4, 0)])
def test_only_a_worker_that_has_not_moved_on_loses_its_calls(started, recalled):
    """No reply has been read in any of these cases, as when the front is busy."""

    async def hand_out():
        process = PlayedProcess(1, None, 0)
        group = mock.Mock(processes=[process], batches_sent=0)
        worker = Worker(1, group, Tuning(), mock.Mock(), mock.Mock(clock=loop.time))
        worker.begin_serving(Growth(0))
        for id in "abcd":
            worker.run([Job(Call(id, "m", None, [], []), loop.create_future(), Observer(), loop.time, mock.Mock())])
        return process.slots

    with closing(SimulatedLoop()) as loop:
        slots = loop.run_until_complete(hand_out())
        slots[page.STARTED] = started
        loop.now += 0.011
        loop.settle()
    assert slots[page.RECALLED] == recalled
