"""Two versions of a model in a real engine, with played workers and a played clock."""

import asyncio
import contextlib
import itertools
import json
import random
from collections import Counter
from typing import NamedTuple
from unittest import mock

from stoker.config.policies import policies_of
from stoker.config.settings import Settings
from stoker.domain.call import Call, read_start
from stoker.domain.errors import CallFailed
from stoker.domain.rollout import Plan
from stoker.domain.spec import Registration
from stoker.engine.engine import Engine
from stoker.engine.observer import Observer
from stoker.store.scratch import Scratch
from stoker.wire import frames
from support.simulation import PlayedMachine, SimulatedLoop

TICK = 0.02  # seconds


class Work(NamedTuple):
    """What a worker makes of one batch."""

    seconds: float = TICK
    ending: str = "answer"  # or crash, raise, or step for a continuous batch that goes on
    media_type: str = ""


class PlayedRollout:
    """Owns the engine and its workers. `handlers` has, for each version, a function from a batch's calls to Work."""

    def __init__(self, folder, loop, scratch):
        self.handlers = {"1": lambda calls: Work(), "2": lambda calls: Work()}
        self.replies = Counter()  # by version, and status or failure
        self.observer = mock.Mock(wraps=Observer(), trace=None, declared_metrics=())
        self.loop, self.machine = loop, PlayedMachine(loop)
        self._folder, self._ids, self._due = folder, itertools.count(), {}

        async def make():
            settings = Settings(number_of_gpu=0)
            return Engine(settings, policies_of(settings), scratch, self.observer, None, self.machine.for_engine)

        self.engine = loop.run_until_complete(make())

    @classmethod
    @contextlib.contextmanager
    def running(cls, folder):
        with (
            contextlib.closing(SimulatedLoop()) as loop,
            contextlib.closing(Scratch.create()) as scratch,
            mock.patch("stoker.engine.rollouts.canary.random", random.Random(0)),
        ):
            bugs = []
            loop.set_exception_handler(lambda _, context: bugs.append(context))
            yield (played := cls(folder, loop, scratch))
            played.do(played.engine.stop(0))
            assert not bugs

    def register(self, version, **tuning):
        (folder := self._folder / version / "m").joinpath("MAR-INF").mkdir(parents=True)
        manifest = {"runtime": "python", "model": {"modelName": "m", "modelVersion": version, "handler": "handler.py"}}
        (folder / "MAR-INF/MANIFEST.json").write_text(json.dumps(manifest))
        (folder / "handler.py").write_text("def handle(batch, context): pass")
        pinned = {"min_workers": 1, "max_workers": 1, **tuning}
        wish = Registration(str(folder), pinned=pinned, from_command_line=True)
        self.do(self.engine.register(wish, wait=True))

    def start(self, old=None, new=None, **plan):
        """`old` and `new` are the tuning of the two versions. The new one's is the old one's unless it is given."""
        self.register("1", **old or {})
        self.register("2", **new or old or {})
        self.begin(**plan)

    def begin(self, **plan):
        self.do(self.engine.rollouts.start("m", "2", Plan(**{"percent": 50, **plan})))
        self.until(lambda: self.status.state == "running")

    @property
    def status(self):
        return self.engine.rollouts.status("m")

    def send(self, version=None, body=b"", **headers):
        """Gives a task, whose result is the version and the status or failure."""
        sent = [(name.encode(), value.encode()) for name, value in headers.items()]
        call = Call(str(next(self._ids)), "m", version, sent, [("body", "", body)])

        async def ask():
            try:
                reply = await self.engine.predict(call)
                await read_start(reply, lambda size: False)
                outcome = reply.status
            except CallFailed as failed:
                outcome = failed.failure
            self.replies[call.served_by, outcome] += 1
            return call.served_by, outcome

        return self.loop.create_task(ask())

    def do(self, work):
        task = asyncio.ensure_future(work, loop=self.loop)
        self.until(task.done)
        return task.result()

    def until(self, is_done, clients=0, most=60):
        """Meanwhile each client sends one request after another."""
        deadline, waiting = self.loop.now + most, []
        while not is_done():
            assert self.loop.now < deadline, self.status
            waiting = [task for task in waiting if not task.done()]
            waiting += [self.send() for _ in range(clients - len(waiting))]
            self._tick()

    def wait(self, seconds, clients=0):
        end = self.loop.now + seconds
        self.until(lambda: self.loop.now >= end, clients, most=seconds + 1)

    def outcome(self, clients=4):
        self.until(lambda: self.status.is_over, clients)
        return self.status

    def _tick(self):
        self.loop.settle(turns=6)
        for process in self.machine.alive(is_loaded=False):
            process.loaded.set_result(None)
        for process in self.machine.alive():
            if calls := process.start_next():
                self._due[process] = self.loop.now, self.handlers[process.spec.version](calls)
        self.loop.now += TICK
        for process, (began, work) in list(self._due.items()):
            if self.loop.now - began > work.seconds - TICK / 2 and not process.ended.done():
                del self._due[process]
                self.loop.call_soon(_end, process, work)


def _end(process, work):
    if work.ending == "crash":
        return process.kill(1)
    if work.ending == "raise":
        return process.fail()
    (number, calls), process.running = process.running, None
    head = frames.pack_head("", {"Content-Type": work.media_type}) if work.media_type else b""
    results = [(index, work.ending == "step", 200, head, b"an answer") for index in range(len(calls))]
    process.write(frames.results_frame(number, work.seconds, True, results))
