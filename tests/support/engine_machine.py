"""The real engine, registry and snapshots as a state machine. Only the clock, memory and processes are played."""

import asyncio
import json
import logging
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from stoker.config.load import load_settings
from stoker.config.policies import policies_of
from stoker.config.settings import Profile
from stoker.config.startup import startup_registrations
from stoker.domain.call import Call
from stoker.domain.errors import CallFailed, Failure, StokerError
from stoker.domain.incident import Evidence, Fault, Kind, Phase
from stoker.domain.spec import Registration
from stoker.domain.status import Health, ModelState, WorkerState
from stoker.engine.engine import Engine
from stoker.engine.observer import Observer
from stoker.engine.process.loading import LoadAborted
from stoker.policy.batching import FAST_STREAK
from stoker.server.snapshots import Snapshots
from stoker.store.scratch import Scratch
from stoker.store.snapshots import SnapshotWriter
from support.simulation import MB, PlayedMachine, SimulatedLoop

TIMEOUT = 5
SEQUENCE_ID, SEQUENCE_START = b"ts_request_sequence_id", b"ts_request_sequence_start"
picks = st.integers(0, 5)
versions = st.sampled_from(["1", "2"])
SET_UPS = {
    "workers": st.integers(1, 3),
    "batch_size": st.sampled_from([1, 3]),
    "idempotent": st.booleans(),
    "mode": st.sampled_from(["plain", "fast", "sequences"]),
}


class Bugs(logging.Handler):
    """Collects the exceptions that the engine logs."""

    def __init__(self):
        super().__init__()
        self.found = []

    def emit(self, record):
        if record.exc_info:
            self.found.append(record.exc_info[1])


class EngineMachine(RuleBasedStateMachine):
    on_demand = False

    def __init__(self):
        super().__init__()
        self.undo, self.engine = ExitStack(), None
        self.home = Path(self.undo.enter_context(tempfile.TemporaryDirectory()))
        self.bugs, logger = Bugs(), logging.getLogger("stoker")
        logger.addHandler(self.bugs)
        self.undo.callback(logger.removeHandler, self.bugs)
        self.undo.callback(setattr, logger, "propagate", logger.propagate)
        logger.propagate = False
        self.calls = 0
        self.confirmed = {}  # workers by version, as the operator was told
        self.scaled_by_rollouts = set()  # the versions whose workers a rollout or a rollback may change
        self.on_disk = ()
        self.away = set()

    # The world

    def boot(self):
        environ = {"LOG_LOCATION": str(self.home / "logs")}
        flags = {"model_store": str(self.home / "store"), "number_of_gpu": "0"}
        flags["load_on_demand"] = str(self.on_demand).lower()
        given = load_settings(Profile.TORCHSERVE, flags=flags, environ=environ, snapshots=True)
        self.life = ExitStack()
        self.loop = self.life.enter_context(closing(SimulatedLoop()))
        self.loop.set_exception_handler(lambda _, context: self.bugs.found.append(context))
        self.machine = PlayedMachine(self.loop)
        self.answers, self.expected_versions, self.streams, self.orders = {}, {}, {}, []
        self.begun, self.ends, self.submitted = Counter(), 0, 0
        self.left_while_queued, self.holder_of_sequence = set(), {}
        self.shadowed_by = {}
        observer = Observer()
        observer.call_ended = self.count_end

        def make():
            scratch = self.life.enter_context(closing(Scratch.create()))
            self.engine = Engine(given, policies_of(given), scratch, observer, None, self.machine.for_engine)
            self.engine.save = Snapshots(SnapshotWriter(given), self.models_to_write).save
            self.engine.start(startup_registrations(given))

        self.do(make)

    def models_to_write(self):
        models = self.engine.saved_models()
        self.on_disk = models.get("m", ())
        for each in self.on_disk:
            if each.tuning and each.version in self.scaled_by_rollouts & self.confirmed.keys():
                self.confirmed[each.version] = each.tuning.min_workers
        return models

    def power_off(self):
        """Nothing that the engine does from here on reaches the disk or a client."""

        async def lost():
            pass

        found = list(self.bugs.found)
        self.engine.save = lost
        self.order(lambda: self.engine.stop(0))
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.time_passes(1)
        for future in [*self.answers.values(), *self.orders]:
            if future.done() and not future.cancelled():
                future.exception()
        self.loop.set_exception_handler(lambda *_: None)
        self.life.close()
        self.bugs.found = found

    def do(self, action=lambda: None):
        self.loop.call_soon(action)
        self.loop.settle()

    def order(self, work):
        """A management call, which may be refused."""

        async def make():
            try:
                await work()
            except StokerError as refusal:
                return refusal

        self.orders.append(task := self.loop.create_task(make()))
        self.loop.settle()
        return task

    def count_end(self, *_):
        self.ends += 1

    def start_next(self, process):
        for id, headers, _ in process.start_next():
            if self.shadowed_by.get(id) == process.spec.version:
                continue
            self.begun[id] += 1
            if sequence := dict(headers).get(SEQUENCE_ID):
                holder = self.holder_of_sequence.get(sequence, process)
                # Without the state that its worker had, the next step would be a wrong answer.
                assert holder is process or SEQUENCE_START in dict(headers)
                self.holder_of_sequence[sequence] = process

    def serve_all(self, failing=None):
        for process in self.machine.alive(is_loaded=False):
            process.loaded.set_result(None)
        for process in self.machine.alive():
            while hasattr(process, "on_frame") and (process.inbox or process.running):
                self.start_next(process)
                if process.running:
                    process.fail() if process.spec.version == failing else process.answer(0.0)

    def submit(self, version=None, headers=()):
        self.calls += 1
        id = str(self.calls)
        try:
            self.answers[id] = self.engine.predict(Call(id, "m", version, list(headers), [("body", "", b"")]))
        except StokerError as refusal:
            self.submitted += isinstance(refusal, CallFailed) and refusal.failure is Failure.MODEL_FAILED
            return
        self.expected_versions[id] = {version or self.engine.describe("m").spec.version}
        if not version and (rollout := self.rollout()):
            if rollout.shadow:
                self.shadowed_by[id] = rollout.version
            else:
                self.expected_versions[id].add(rollout.version)
        if not version and self.has_sequences:  # it may have begun under another default
            self.expected_versions[id] = {"1", "2"}
        self.submitted += isinstance(self.answers[id], asyncio.Future) and not isinstance(
            self.answers[id], asyncio.Task
        )

    def workers(self):
        return [worker for model in self.engine.describe_all() for worker in model.workers]

    def rollout(self):
        status = self.engine.rollouts.status("m")
        return status if status and not status.is_over else None

    @initialize(**SET_UPS)
    def start(self, workers, batch_size, idempotent, mode):
        self.idempotent, self.has_sequences = idempotent, mode == "sequences"
        config = {"batchSize": batch_size, "idempotent": idempotent, "jobQueueSize": 8, "responseTimeout": TIMEOUT}
        config |= {"sequenceBatching": self.has_sequences, "maxNumSequence": 3, "maxSequenceJobQueueSize": 3}
        for version in "12":
            (folder := self.home / "store" / version / "MAR-INF").mkdir(parents=True)
            model = {"modelName": "m", "modelVersion": version, "handler": "h.py", "configFile": "c.yaml"}
            (folder / "MANIFEST.json").write_text(json.dumps({"model": model}))
            (folder.parent / "c.yaml").write_text(json.dumps(config))
        self.boot()
        self.the_operator_registers("1", workers, wait=False)
        if mode == "fast":  # the workers earn calls in advance
            for _ in range(FAST_STREAK + 3):
                self.requests_arrive(workers * batch_size, None, 0, False)
                self.do(self.serve_all)

    # Clients

    @rule(count=st.integers(1, 7), version=st.sampled_from([None, None, "2"]), sequence=picks, starts=st.booleans())
    def requests_arrive(self, count, version, sequence, starts):
        def headers(index):
            marks = [(SEQUENCE_START, b"true")] if starts and not index else []
            return [(SEQUENCE_ID, f"{version}-{sequence % 3}".encode()), *marks] if self.has_sequences else []

        self.do(lambda: [self.submit(version, headers(index)) for index in range(count)])

    @rule(pick=picks)
    def a_client_leaves(self, pick):
        if waiting := [id for id, answer in self.answers.items() if not answer.done()]:
            id = waiting[-1 - pick % len(waiting)]
            handed_out = {call[0] for process in self.machine.alive() for _, calls in process.inbox for call in calls}
            if id not in handed_out and id not in self.begun:
                self.left_while_queued.add(id)
            self.do(self.answers[id].cancel)

    @precondition(lambda self: self.streams)
    @rule(pick=picks)
    def a_client_leaves_its_stream(self, pick):
        rest, _ = list(self.streams.values())[pick % len(self.streams)]
        self.do(rest.abandon)

    # Workers

    @precondition(lambda self: self.machine.alive(is_loaded=False))
    @rule(succeeds=st.sampled_from([True, True, False]))
    def a_load_ends(self, succeeds):
        process = self.machine.alive(is_loaded=False)[0]
        failure = LoadAborted(Fault(Kind.CRASH, "m", process.spec.version, Phase.INITIALIZE, Evidence(exit_code=1)))
        self.do(lambda: process.loaded.set_result(None) if succeeds else process.loaded.set_exception(failure))

    @rule(version=versions)
    def a_version_breaks_for_good(self, version):
        """Single steps seldom add up to three failed loads in a row, so the default is tried on it here too."""
        failure = LoadAborted(Fault(Kind.CRASH, "m", version, Phase.INITIALIZE, Evidence(exit_code=1)))
        for _ in range(4):
            for process in self.machine.alive():
                if process.spec.version == version:
                    self.do(process.kill)
            for process in self.machine.alive(is_loaded=False):
                if process.spec.version == version:
                    process.loaded.set_exception(failure)
            self.do()
            self.time_passes(TIMEOUT + 0.1)
        self.the_operator_sets_the_default(version)

    @precondition(lambda self: self.machine.alive())
    @rule(pick=picks, ending=st.sampled_from([None, "fast", "slow", "leak", "stream", "raise", "crash"]))
    def a_worker_works(self, pick, ending):
        process = self.machine.alive()[pick % len(self.machine.alive())]
        endings = {
            "raise": process.fail,
            "crash": lambda: process.kill(1),
            "stream": process.stream,
            None: lambda: None,
        }
        self.do(lambda: self.start_next(process))
        if process.running:
            process.size += 150 * MB * (ending == "leak")
            self.do(endings.get(ending, lambda: process.answer(0.0 if ending == "fast" else 0.1)))

    @precondition(lambda self: self.machine.alive())
    @rule(pick=picks)
    def a_worker_is_killed(self, pick):
        self.do(self.machine.alive()[pick % len(self.machine.alive())].kill)

    @rule(taken=st.sampled_from([0, 600 * MB, 850 * MB]))
    def other_programs_take_memory(self, taken):
        self.machine.taken_by_others = taken

    # The operator

    @rule(version=versions, workers=st.integers(1, 2), wait=st.booleans())
    def the_operator_registers(self, version, workers, wait):
        async def register():
            status = await self.engine.register(Registration(version, initial_workers=workers), wait)
            self.confirmed[version] = status.tuning.min_workers

        self.order(register)

    @rule(version=versions)
    def the_operator_unregisters(self, version):
        before = {model.spec.version for model in self.engine.describe_all()}
        task = self.order(lambda: self.engine.unregister("m", version))
        if version in before and not (task.done() and task.result()):  # it is on disk before the workers have gone
            self.confirmed.pop(version, None)

    @rule(version=versions, workers=st.integers(0, 3))
    def the_operator_scales(self, version, workers):
        if not self.order(lambda: self.engine.scale("m", version, workers, workers, wait=False)).result():
            self.confirmed |= {version: workers} if version in self.confirmed else {}

    @rule(version=versions)
    def the_operator_sets_the_default(self, version):
        if not self.order(lambda: self.engine.set_default("m", version)).result():
            assert self.engine.describe("m").state is not ModelState.FAILED

    @rule(version=versions)
    def the_source_changes(self, version):
        self.do(lambda: self.engine.reload(self.home / "store" / version))

    @rule(version=versions)
    def an_archive_comes_or_goes(self, version):
        places = [self.home / "store" / version, self.home / version][:: -1 if version in self.away else 1]
        places[0].rename(places[1])
        self.away ^= {version}

    @rule(seconds=st.sampled_from([0.003, 0.011, 0.15, 1.1, TIMEOUT + 0.1, 400]))
    def time_passes(self, seconds):
        self.loop.now += seconds
        self.do()

    @rule()
    def the_server_is_killed_and_restarted(self):
        was_default = self.engine.describe("m").spec.version if self.confirmed else None
        self.power_off()
        self.boot()
        models = self.engine.describe_all()
        assert {model.spec.version: model.tuning.min_workers for model in models} == self.confirmed
        assert {model.spec.version for model in models if not model.is_open} == self.away & self.confirmed.keys()
        if was_default in self.confirmed:
            assert self.engine.describe("m").spec.version == was_default

    # What always holds

    @invariant()
    def a_reply_is_the_calls_own_and_from_the_version_that_was_meant(self):
        for id, answer in self.answers.items():
            if not answer.done() or answer.cancelled():
                continue
            if failed := answer.exception():
                # Only a call that was begun is failed for what a handler or a worker did.
                blamed = (Failure.HANDLER_RAISED, Failure.CRASHED, Failure.KILLED)
                assert id in self.begun or not (isinstance(failed, CallFailed) and failed.failure in blamed), failed
                continue
            reply = answer.result()
            assert reply.body.decode() in {f"{id}@{version}" for version in self.expected_versions[id]}
            assert id in self.begun
            if reply.rest and id not in self.streams:
                self.streams[id] = reply.rest, self.loop.create_task(self.read_stream(reply))

    async def read_stream(self, reply):
        try:
            async for piece in reply.rest:
                assert piece == reply.body
        except CallFailed:
            pass

    @invariant()
    def no_call_runs_more_often_than_it_may(self):
        assert max(self.begun.values(), default=0) <= (4 if self.idempotent and not self.has_sequences else 1)
        assert not self.left_while_queued & self.begun.keys()
        assert all(self.begun[id] == 1 or self.idempotent for id in self.streams)

    @invariant()
    def ready_means_that_a_call_is_not_refused_for_want_of_its_model(self):
        for model in self.engine.describe_all():
            if self.engine.model_health("m", model.spec.version) is Health.READY:
                assert (model.is_open and model.tuning.min_workers) or model.workers
                assert model.state in (ModelState.READY, ModelState.IDLE)
            elif (rollout := self.rollout()) and rollout.version == model.spec.version:
                continue  # a version on trial does not count
            elif self.on_demand:
                assert self.engine.health() is Health.READY
            elif not model.is_open or (model.state is ModelState.FAILED and model.spec.version in self.confirmed):
                assert self.engine.health() is not Health.READY

    @invariant()
    def a_kill_at_this_moment_would_lose_nothing_and_add_nothing(self):
        workers = {
            each.version: each.tuning.min_workers if each.tuning else each.registration.pinned["min_workers"]
            for each in self.on_disk
        }
        assert workers == self.confirmed
        if self.confirmed and (default := self.engine.describe("m").spec.version) in self.confirmed:
            assert ([each.version for each in self.on_disk if each.is_default] or [*workers])[0] == default

    @invariant()
    def one_version_takes_calls_with_one_kind_of_code(self):
        for model in self.engine.describe_all():
            pids = [worker.pid for worker in model.workers if worker.state is WorkerState.READY]
            assert len({self.machine.processes[pid - 1].generation for pid in pids}) <= 1

    @invariant()
    def the_engine_has_logged_no_bug(self):
        assert self.bugs.found == []

    def teardown(self):
        """Once the faults end, every call is answered, the pools are whole, and a stop leaves nothing."""
        with self.undo:
            try:
                if self.engine and not sys.exc_info()[0]:
                    self.recover_and_stop()
            finally:
                if self.engine:
                    self.power_off()

    def recover_and_stop(self):
        self.other_programs_take_memory(0)
        for version in list(self.away):
            self.an_archive_comes_or_goes(version)
        for process in self.machine.alive():
            process.size = min(process.size, 100 * MB)
        for seconds in (0.2, 0.2, 400, 1.1, 400, *[1.1] * 8):
            self.do(self.serve_all)
            self.do(self.serve_all)
            self.time_passes(seconds)
        self.a_reply_is_the_calls_own_and_from_the_version_that_was_meant()
        self.do()
        assert [id for id, answer in self.answers.items() if not answer.done()] == []
        assert [reading.result() for _, reading in self.streams.values()] == [None] * len(self.streams)
        assert self.ends == self.submitted
        assert all(order.done() for order in self.orders)
        states = {model.spec.version: [each.state for each in model.workers] for model in self.engine.describe_all()}
        asleep = {model.spec.version for model in self.engine.describe_all() if model.state is ModelState.IDLE}
        assert self.on_demand or not asleep
        wanted = self.confirmed | dict.fromkeys(asleep, 0)
        assert states == {version: [WorkerState.READY] * workers for version, workers in wanted.items()}
        assert self.engine.health() is Health.READY

        if not self.has_sequences:
            self.requests_arrive(5, None, 0, False)
        accepted = [answer for answer in self.answers.values() if not answer.done()]
        stopping = self.order(lambda: self.engine.stop(60))
        for _ in range(6):
            self.do(self.serve_all)
            self.time_passes(0.2)
        assert stopping.done() and all(answer.result().status == 200 for answer in accepted)
        assert all(process.ended.done() for process in self.machine.processes)
        self.no_call_runs_more_often_than_it_may()
        self.the_engine_has_logged_no_bug()
