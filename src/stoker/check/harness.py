"""The server's own engine, with no listeners, holding one model that can be loaded again with other tuning."""

import asyncio
import contextlib
import json
import os
import pickle
import subprocess
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, Literal

from stoker.check.answers import LONGEST_STREAM, Outcome, Request, route_in
from stoker.config.policies import policies_of
from stoker.config.settings import Settings
from stoker.domain.call import Call, read_start
from stoker.domain.errors import CallFailed
from stoker.domain.gpu import GpuCard
from stoker.domain.spec import ModelSpec, Registration, Tuning
from stoker.engine.engine import Engine
from stoker.engine.machine import Machine
from stoker.engine.model.model import Model
from stoker.engine.observer import Observer
from stoker.engine.process.environment import BOOT_SCRIPT, load_order, worker_environment
from stoker.engine.process.torchrun import rank_count
from stoker.policy.placement import allowed_gpus
from stoker.store.scratch import Scratch
from stoker.system import processes
from stoker.telemetry.catalogue import catalogue_of

Job = Literal["debug", "leak", "layers"]  # on this terminal, to trace a leak, or to inspect torch's layers

_STANDALONE_SCRIPT = str(Path(BOOT_SCRIPT).with_name("standalone_boot.py"))
# Whatever would retry, refuse, delay or replace behind a probe's back.
_PLAIN: dict[str, Any] = {
    "min_workers": 1,
    "max_workers": 1,
    "max_batch_delay": None,
    "job_queue_size": 10_000,
    "use_job_ticket": False,
    "client_timeout": 0,
    "idempotent": False,
    "autoscale": False,
    "idle_unload_seconds": 0,
    "preload_model": False,
    "max_requests_per_worker": 0,
    "max_worker_memory": 0,
}


class Harness(Engine):
    """Owns the model under check, its scratch folder, and the requests sent to it."""

    spec: ModelSpec
    tuning: Tuning  # as the model would be served

    def __init__(self, settings: Settings, scratch: Scratch, machine: Machine | None = None) -> None:
        observer = Observer()
        observer.declared_metrics = catalogue_of(settings).declared
        eager = replace(settings, load_on_demand=False)
        super().__init__(eager, policies_of(settings), scratch, observer, None, machine)
        self._scratch = scratch
        self.temporary_folder = scratch.new_folder("tmp")  # the handler's, so that what it leaves can be counted

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, settings: Settings, machine: Machine | None = None) -> AsyncIterator["Harness"]:
        with contextlib.closing(Scratch.create()) as scratch:
            harness = cls(settings, scratch, machine)
            usual = os.environ.get("TMPDIR")
            os.environ["TMPDIR"] = str(harness.temporary_folder)
            try:
                yield harness
            finally:
                del os.environ["TMPDIR"]
                os.environ.update({} if usual is None else {"TMPDIR": usual})
                await harness.stop(0)
                processes.kill_strays([str(scratch.path)])

    @property
    def gpus(self) -> list[GpuCard]:
        return self.services.gpus

    async def open(self, registration: Registration) -> None:
        """Once, for all the loads that follow."""
        self._files = await self.prepare(registration)
        self.spec, self.tuning = self._files.spec, self._files.tuning

    def show_in_yaml(self, keys: Mapping[str, Any]) -> None:
        """From the next load on, the handler finds these in its YAML in place of the file's own."""
        self._files.spec = replace(self._files.spec, model_yaml={**self.spec.model_yaml, **keys})

    def loaded(self, **tuning: Any) -> contextlib.AbstractAsyncContextManager[Model]:
        return self.trial(self._files, replace(self.tuning, **(_PLAIN | tuning)))

    async def ask(self, sample: Request) -> Outcome:
        return (await self.ask_together([sample]))[0]

    async def ask_together(self, samples: Sequence[Request]) -> list[Outcome]:
        """They are queued in one turn of the loop, and so form one batch if the batch size allows."""
        sent = [await sample.as_sent() for sample in samples]
        calls = [Call(str(uuid.uuid4()), self.spec.name, None, *parts, route_in(parts[0])) for parts in sent]
        return list(await asyncio.gather(*map(self._outcome, calls)))

    async def investigate(
        self, job: Job, samples: Sequence[Request], patience: float, repeats: int = 1
    ) -> dict[str, Any]:
        """What a standalone run finds. Empty if the handler cannot be run in a lone process."""
        if not (rank_count(self.tuning) or self.tuning.continuous_batching):
            with contextlib.suppress(asyncio.TimeoutError, ValueError):
                run = self.run_standalone([[sample] for sample in samples], job, repeats)
                _, findings = await asyncio.wait_for(run, patience)
                return dict(json.loads(findings))
        return {}

    async def run_standalone(
        self, batches: Sequence[Sequence[Request]], job: Job = "debug", repeats: int = 1
    ) -> tuple[int, bytes]:
        """Runs the handler in a process with no front. Gives its exit status and its findings."""
        gpus = allowed_gpus(self.tuning, len(self.gpus))[: max(1, self.tuning.parallel_level)]
        gpu_id = None if not gpus else 0 if self.tuning.parallel_type else gpus[0]
        order = load_order(self.spec, self.tuning, self.services, gpu_id, preload=False)
        calls = []
        for batch in batches:  # Python 3.10 cannot await in a nested comprehension
            calls.append([("", *await sample.as_sent()) for sample in batch])
        folder = self._scratch.new_folder("standalone")
        task, findings = folder / "task", folder / "findings"
        task.write_bytes(pickle.dumps({"order": order, "batches": calls, "job": job, "repeats": repeats}, protocol=5))
        findings.touch()
        streams = None if job == "debug" else subprocess.DEVNULL
        environment = worker_environment(
            self.spec.handler, self.tuning, gpus, self.services, self.services.expected_processes()
        )
        child = subprocess.Popen(
            [self.spec.python, _STANDALONE_SCRIPT, str(task), str(findings)],
            env=environment | {"PYTHONFAULTHANDLER": "1"},  # so that a crash shows its line
            stdin=streams,
            stdout=streams,
            stderr=streams,
        )
        exited = processes.exit_of(child)
        try:
            return await asyncio.shield(exited) or 0, findings.read_bytes()
        finally:
            child.kill()
            await exited

    async def _outcome(self, call: Call) -> Outcome:
        began, is_cut = monotonic(), False

        def is_enough(size: int) -> bool:  # a stream may never end
            nonlocal is_cut
            is_cut = size > LONGEST_STREAM or monotonic() > began + self.tuning.response_timeout
            return is_cut

        try:
            reply = await self.predict(call)
            body = await read_start(reply, is_enough)
        except CallFailed as failure:
            return Outcome(monotonic() - began, failure=failure)
        return Outcome(monotonic() - began, reply.status, body, is_cut=is_cut, content_type=reply.content_type)
