"""Follows one process until its handler has loaded and answered its warm-up requests."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from stoker.domain.incident import Diagnosis, Evidence, Fault, Kind, Outlook, Phase
from stoker.domain.spec import ModelSpec, Tuning
from stoker.engine.clock import NEVER
from stoker.engine.incidents.recorder import Recorder
from stoker.engine.process.group import ProcessGroup
from stoker.engine.process.process import Process
from stoker.engine.services import Services
from stoker.policy import blame
from stoker.policy.diagnosis import diagnose
from stoker.policy.gpu import judge_gpu
from stoker.policy.stack_dump import parse_stack
from stoker.wire import frames, page, reports
from stoker.wire.orders import MetricSample, WireCall

log = logging.getLogger(__name__)

read_samples = msgspec.json.Decoder(list[MetricSample]).decode
GPU_CHECK_SECONDS = 60.0  # starting CUDA on a cold driver can take tens of seconds
_FIRST_PROGRESS_AFTER, _PROGRESS_EVERY = 10.0, 30.0


class LoadAborted(Exception):
    """A load has failed. It carries the fault, which is not yet on record."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault
        self.attempts = 1  # how often the handler was loaded for it


class _Answered(NamedTuple):
    """The handler has returned from a warm-up request, or has set an error status for it."""

    status: int
    wants_another_step: bool  # in a continuous batch


class Loading:
    """Collects a process's reports while it loads. Create it before the process starts, or early reports are lost."""

    def __init__(
        self,
        process: Process,
        group: ProcessGroup,
        spec: ModelSpec,
        tuning: Tuning,
        recorder: Recorder,
        services: Services,
    ) -> None:
        self.shared: reports.WeightsShared | None = None
        self.imports: reports.ImportsMade | None = None
        self._process, self._group, self._spec = process, group, spec
        self._recorder, self._services, self._clock = recorder, services, services.clock
        self._timeout = tuning.startup_timeout
        self._began = self._clock()
        self._progress_at = self._began + _FIRST_PROGRESS_AFTER
        self._gpu_deadline = NEVER
        self._sample: str | None = None  # the warm-up request that is running
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        process.on_report = self._inbox.put_nowait
        process.on_frame = self._on_frame
        process.ended.add_done_callback(lambda _: self._inbox.put_nowait(None))

    async def finish(self) -> reports.Loaded:
        while not isinstance(report := await self._next_report(), reports.Loaded):
            self._heed(report)
        return report

    async def warm_up(self, send: Callable[[WireCall], None]) -> None:
        """Runs the model's sample requests one by one. `send` gives every rank a batch of that one call."""
        names = self._services.policies.sequence_headers
        for index, (file, media_type, content) in enumerate(self._spec.warmup):
            self._sample, id = file, f"warmup-{index}"
            headers = {"content-type": media_type, names.id: id, names.start: "true", names.end: "true"}
            call: WireCall = id, [(k.encode(), v.encode()) for k, v in headers.items()], [("body", media_type, content)]
            while True:
                send(call)
                while not isinstance(report := await self._next_report(), _Answered):
                    self._heed(report)
                if report.status >= 400:
                    raise self._refused(report.status, "")
                if not report.wants_another_step:
                    break
                call = id, call[1], []

    def hand_over(self, on_report: Callable[[Any], None]) -> None:
        """Passes on the reports that came after the last one that the load needed."""
        while not self._inbox.empty():
            if report := self._inbox.get_nowait():
                on_report(report)

    async def _next_report(self) -> Any:
        """None if the process has ended. Raises LoadAborted at a deadline."""
        deadline = self._began + self._timeout if self._timeout else NEVER
        while self._inbox.empty():
            now = self._clock()
            if now >= self._gpu_deadline:
                raise await self._timed_out({"timeout_seconds": f"{GPU_CHECK_SECONDS:g}", "gpu_check": "hung"})
            if now >= deadline:
                setting = "startupTimeout in the model's YAML, or default_startup_timeout"
                raise await self._timed_out({"timeout_seconds": f"{self._timeout:g}", "timeout_setting": setting})
            if now >= self._progress_at:
                await self._log_progress(now - self._began)
                self._progress_at = now + _PROGRESS_EVERY
                continue
            getting = asyncio.ensure_future(self._inbox.get())
            try:
                await asyncio.wait([getting], timeout=min(deadline, self._gpu_deadline, self._progress_at) - now)
            finally:
                getting.cancel()
            if getting.done():
                return getting.result()
        return self._inbox.get_nowait()

    def _on_frame(self, kind: int, payload: bytes) -> None:
        if kind == frames.METRICS and self._sample is None:  # a warm-up request is not traffic
            self._services.observer.handler_measured(self._spec.name, read_samples(payload))
        elif kind == frames.RESULTS and self._process is self._group.processes[0]:
            _, _, last, results = frames.read_results(payload)
            status = max((status for _, _, status, _, _ in results), default=200)
            if last or status >= 400:  # any piece of a stream may carry the error
                self._inbox.put_nowait(_Answered(status, any(more for _, more, _, _, _ in results)))

    @property
    def _phase(self) -> Phase:
        return Phase.INITIALIZE if self._process.slots[page.STAGE] >= page.IMPORTED else Phase.IMPORT

    def _heed(self, report: object) -> None:
        if report is None:
            raise self._aborted(Kind.CRASH, self._group.death_evidence(self._process))
        if isinstance(report, reports.LoadFailed):
            raise self._aborted(Kind.LOAD_ERROR, self._evidence_of(report.trouble))
        if isinstance(report, reports.BatchFailed):
            raise self._warm_up_failed(report)
        if isinstance(report, reports.Notice):
            self._recorder.notice(report)
        elif isinstance(report, reports.ThreadFailed):
            self._recorder.thread_failed(report.trouble, Phase.IDLE, self._group.name)
        elif isinstance(report, reports.Exiting):
            self._group.note_exit(report)
        elif isinstance(report, reports.ImportsMade):
            self.imports = report
        elif isinstance(report, reports.WeightsShared):
            self.shared = report
        elif isinstance(report, reports.GpuCheckBegan):
            self._gpu_deadline = self._clock() + GPU_CHECK_SECONDS
        elif isinstance(report, reports.GpuCheckEnded):
            self._gpu_deadline = NEVER
        elif isinstance(report, reports.TorchGpu):
            self._judge(report)

    def _evidence_of(self, trouble: reports.Trouble) -> Evidence:
        evidence = Evidence(trouble.chain, output=self._process.last_output(), facts=trouble.facts)
        return self._group.with_rank(evidence, self._process)

    def _aborted(self, kind: Kind, evidence: Evidence, diagnosis: Diagnosis | None = None) -> LoadAborted:
        if self._sample:
            evidence = replace(evidence, facts={**evidence.facts, "warmup": self._sample})
        return LoadAborted(self._recorder.fault(kind, self._phase, evidence, diagnosis))

    def _warm_up_failed(self, report: reports.BatchFailed) -> LoadAborted:
        if report.status and not report.trouble.chain:
            return self._refused(report.status, report.message)
        evidence = self._evidence_of(replace(report.trouble, facts={**report.trouble.facts, "reason": report.reason}))
        found = diagnose(self._recorder.fault(blame.classify(report)[0], Phase.REQUEST, evidence))
        kind = found.kind if found.kind in (Kind.GPU_ERROR, Kind.OUT_OF_MEMORY) else Kind.LOAD_ERROR
        cause = f"The warm-up request {self._sample} failed. {found.cause}"
        return self._aborted(kind, evidence, replace(found, kind=kind, cause=cause, outlook=Outlook.UNKNOWN))

    def _refused(self, status: int, message: str) -> LoadAborted:
        cause = f"The handler answered the warm-up request {self._sample} with status {status}. {message}".strip()
        advice = "List only requests that the model serves under warmup, in the model's YAML."
        diagnosis = Diagnosis(Kind.LOAD_ERROR, cause, advice, Outlook.UNKNOWN, "warmup_refused")
        return self._aborted(Kind.LOAD_ERROR, Evidence(output=self._process.last_output()), diagnosis)

    def _judge(self, torch: reports.TorchGpu) -> None:
        gpus, rank = self._group.gpus, self._group.processes.index(self._process)
        verdict = judge_gpu(torch, self._services.gpus[gpus[rank % len(gpus)]] if gpus else None)
        if isinstance(verdict, Diagnosis):
            raise self._aborted(verdict.kind, Evidence(output=self._process.last_output()), verdict)
        if verdict:
            self._recorder.notice(verdict)

    async def _timed_out(self, facts: dict[str, str]) -> LoadAborted:
        return self._aborted(Kind.LOAD_TIMEOUT, await self._group.hang_evidence(self._process, facts))

    async def _log_progress(self, seconds: float) -> None:
        stack = parse_stack(await self._process.dump_stacks())
        own = [frame for frame in stack if frame.file.startswith(str(self._spec.directory))]
        places = [f"{f.function} ({os.path.basename(f.file)} line {f.line})" for f in (*own[-1:], *stack[-1:])]
        where = ", in " + ", now in ".join(dict.fromkeys(places)) if places else ""
        log.info("%s is still loading after %.0f s%s", self._spec, seconds, where)
