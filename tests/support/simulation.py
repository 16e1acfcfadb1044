"""A real engine on a machine that is played: its clock, its memory and its workers' processes."""

import asyncio
import pickle
from collections import deque

from stoker.domain.incident import Evidence
from stoker.engine.machine import Machine
from stoker.engine.process.group import ProcessGroup
from stoker.policy.batching import may_work_ahead
from stoker.system.memory import MemoryReading
from stoker.wire import frames, page
from stoker.wire.orders import TakeCensus
from stoker.wire.reports import BatchFailed, Census, Raised, Trouble

MB = 1 << 20
LIMIT, WORKER_SIZE = 1000 * MB, 100 * MB


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Time passes only when told to, and blocking work runs at once, so that every replay takes the same course."""

    now = 1000.0

    def time(self):
        return self.now

    def run_in_executor(self, executor, function, *arguments):
        done = self.create_future()
        try:
            done.set_result(function(*arguments))
        except Exception as error:
            done.set_exception(error)
        return done

    def settle(self, turns=40):
        """Runs all that follows at this instant."""

        async def spin():
            idle = 0  # a timer that is due shows only at the turn after it was set
            for _ in range(turns):
                await asyncio.sleep(0)
                if (idle := 0 if self._ready else idle + 1) == 2:
                    return

        self.run_until_complete(spin())


class PlayedProcess:
    """Stands for a worker's process, and keeps to the protocol of stoker.wire."""

    def __init__(self, pid, spec, generation, works_ahead=True):
        loop = asyncio.get_running_loop()
        self.pid, self.spec, self.generation, self.size = pid, spec, generation, WORKER_SIZE
        self.loaded, self.ended = loop.create_future(), loop.create_future()
        self.slots, self.returncode, self._works_ahead = [0] * 16, None, works_ahead
        self.inbox, self.running, self._reader = deque(), None, frames.FrameReader()

    def send(self, *parts):
        for _, payload in self._reader.feed(b"".join(parts)):
            if isinstance(order := pickle.loads(payload), TakeCensus):
                self.on_report(Census([], True))
            else:
                self.inbox.append(order)

    send_soon = send

    def start_next(self):
        """Gives the calls that the handler has begun."""
        while self.inbox and not self.running:
            number, calls = self.inbox.popleft()
            self.slots[page.STARTED] = number
            if number > self.slots[page.RECALLED]:
                self.running = number, calls
                return calls
            self.write(frames.skipped_frame(number))
        return []

    def stream(self):
        number, calls = self.running
        self.write(frames.results_frame(number, 0.0, False, self._results(calls, more=True)))

    def answer(self, seconds):
        (number, calls), self.running = self.running, None
        self.write(frames.results_frame(number, seconds, True, self._results(calls, more=False)))

    def fail(self):
        (number, _), self.running = self.running, None
        if self._works_ahead:
            self.slots[page.RECALLED] = page.EVERYTHING
        self.on_report(BatchFailed(number, "raised", Trouble([Raised("ValueError", "builtins", "no")])))

    def kill(self, returncode=-9):
        if not self.ended.done():
            self.returncode, self.size = returncode, 0
            self.ended.set_result(None)

    async def stop(self):
        self.kill(0)

    async def dump_stacks(self):
        return ""

    def last_output(self):
        return []

    def exit_evidence(self):
        return Evidence(signal="SIGKILL") if self.returncode == -9 else Evidence(exit_code=self.returncode)

    def _results(self, calls, more):
        """Each piece says which call and which version it is for."""
        return [(index, more, 200, b"", f"{call[0]}@{self.spec.version}".encode()) for index, call in enumerate(calls)]

    def write(self, frame):
        self.on_frame(*frames.FrameReader().feed(frame)[0])


class PlayedMachine:
    """It is the engine's meter, and makes its launchers."""

    def __init__(self, loop):
        self.processes = []
        self.taken_by_others = 0
        self.for_engine = Machine(loop.time, lambda limit: self, self._new_launcher)

    def alive(self, is_loaded=True):
        return [each for each in self.processes if not each.ended.done() and each.loaded.done() == is_loaded]

    def read(self, pids=()):
        return MemoryReading(
            LIMIT, self.taken_by_others + sum(each.size for each in self.processes), "cgroup", 0, False
        )

    def size_of(self, pid):
        return self.processes[pid - 1].size

    def front_size(self):
        return 0

    def burst_of(self, pid):
        return 0

    def grown_outside(self, pid):
        return 0, 0

    def learn_limit(self):
        return False

    def note_loaded(self, pid):
        pass

    def release(self, pid, took_too_much, created):
        pass

    def rescan(self):
        pass

    def _new_launcher(self, files, tuning, recorder, services, templates):
        machine = self

        class PlayedLauncher:
            forks, has_leftovers, shared_size = False, False, 0

            warm_start_note, is_preparing_template = "", False

            def make_room(self):
                return False

            def forget_libraries(self):
                pass

            def start(self, name, gpus):
                return ProcessGroup(name, gpus, self._load)

            async def release(self):
                pass

            async def _load(self, group):
                group.generation = files.generation
                pid = len(machine.processes) + 1
                process = PlayedProcess(pid, files.spec, files.generation, may_work_ahead(tuning))
                machine.processes.append(process)
                group.processes.append(process)
                await asyncio.shield(process.loaded)

        return PlayedLauncher()
