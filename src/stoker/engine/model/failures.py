"""Turns a failed batch or a lost worker into an incident, and answers or requeues every call that it held."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from stoker.domain.errors import CallFailed, Failure
from stoker.domain.incident import Evidence, Fault, Incident, Kind, Outlook, Phase
from stoker.domain.spec import Tuning
from stoker.engine.calls.job import Job
from stoker.engine.clock import Clock
from stoker.engine.incidents.recorder import Recorder
from stoker.engine.model.dispatcher import Dispatcher
from stoker.engine.process.process import Process
from stoker.engine.workers.governor import Governor
from stoker.engine.workers.pool import Pool
from stoker.engine.workers.state import Cause, State, StopReason
from stoker.engine.workers.worker import Batch, Worker
from stoker.policy import blame, retry
from stoker.policy.diagnosis import diagnose
from stoker.policy.failing import FailingJudge, FailingRun
from stoker.wire.reports import BatchFailed

log = logging.getLogger(__name__)

_CUDA_OOMS_FOR_A_FRESH_WORKER = 3
_CUDA_OOM_WINDOW = 20  # requests
_INFANCY_SECONDS = 10.0
_WITHHELD = "The handler rejected a batch that held this request. The reason may concern another request."


class FailureHandler:
    """Owns each worker's recent failures, and decides which calls run again and which workers are past saving."""

    def __init__(
        self,
        model: str,
        tuning: Tuning,
        pool: Pool,
        dispatcher: Dispatcher,
        recorder: Recorder,
        governor: Governor,
        clock: Clock,
        on_retry: Callable[[list[Job]], None],
    ) -> None:
        self._model, self._tuning, self._pool, self._dispatcher = model, tuning, pool, dispatcher
        self._recorder, self._governor, self._clock, self._on_retry = recorder, governor, clock, on_retry
        self._cuda_ooms: WeakKeyDictionary[Worker, list[int]] = WeakKeyDictionary()
        self._runs: dict[Worker, FailingRun] = {}
        self._judge = FailingJudge()

    def batch_failed(self, worker: Worker, batch: Batch, report: BatchFailed) -> None:
        jobs = batch.jobs if report.index is None else [batch.jobs[report.index]]
        has_timed_out = report.reason in ("interrupted", "left_running")
        if has_timed_out:
            chain = report.trouble.chain
            evidence = Evidence(stack=chain[0].frames if chain else [], facts=self._timeout_facts(batch))
            incident = self._record(self._recorder.fault(Kind.TIMEOUT, Phase.REQUEST, evidence), worker, jobs)
            self._settle(jobs, Failure.TIMED_OUT, incident)
            if report.reason == "left_running":
                self._pool.replace(worker, StopReason(Cause.TIMEOUT, incident=incident), at_once=False)
        elif recorded := self._handler_failed(worker, batch, jobs, report):
            incident = recorded
        else:
            return  # the handler turned the request down, which shows nothing about the worker
        # A worker that could report a timeout itself is sound, whatever the outlook of timeouts is.
        if not has_timed_out and self._needs_fresh_process(worker, incident):
            self._pool.replace(worker, StopReason(Cause.POISONED, is_urgent=True, incident=incident), at_once=True)
        elif batch.failed_calls >= len(batch.jobs) and not 400 <= report.status < 500:
            self._count_in_run(worker, incident)

    async def time_out(self, worker: Worker, batch: Batch) -> None:
        if not (worker.takes_calls or worker.is_draining):
            return
        worker.drain(StopReason(Cause.TIMEOUT, is_urgent=True))
        group = worker.group
        evidence = await group.hang_evidence(group.processes[0], self._timeout_facts(batch))
        if group.processes[0].ended.done() or not worker.is_draining:
            return  # that has been dealt with meanwhile
        failure, fault = Failure.TIMED_OUT, self._recorder.fault(Kind.TIMEOUT, Phase.REQUEST, evidence)
        if group.rank_failure and group.rank_failure[1].batch == batch.number:
            rank, report = group.rank_failure
            trouble = replace(report.trouble, facts={**report.trouble.facts, "rank": str(rank)})
            failure, fault = Failure.HANDLER_RAISED, self._recorder.trouble(Kind.HANDLER_ERROR, Phase.REQUEST, trouble)
        incident = self._record(fault, worker, batch.jobs)
        # Not after its death: a process that is stuck in a driver outlives SIGKILL.
        for job in batch.jobs:
            job.fail(CallFailed(failure, self._model, incident))
        worker.kill(reason := StopReason(Cause.TIMEOUT, is_urgent=True, incident=incident))
        self._pool.count_replacement(reason)
        self._pool.reconcile()

    def worker_lost(self, worker: Worker, process: Process) -> None:
        """`process` is the first of its processes that ended."""
        assert worker.stop_reason
        self._end_run(worker)
        started, unseen = worker.give_up_batches()
        self._dispatcher.take_back([job for job in unseen if not (job.stream or job.is_over)])
        jobs = [job for batch in started for job in batch.jobs] + [job for job in unseen if job.stream]
        if worker.stop_reason.cause in (Cause.DIED, Cause.NO_MEMORY):
            self._died(worker, process, jobs)
        else:
            failure = Failure.SHUTTING_DOWN if self._pool.is_closed else Failure.KILLED
            self._settle(jobs, failure, worker.stop_reason.incident)
        self._dispatcher.worker_gone(worker)

    def _died(self, worker: Worker, process: Process, jobs: list[Job]) -> None:
        assert worker.stop_reason
        phase = Phase.REQUEST if jobs else Phase.IDLE
        if worker.stop_reason.cause is Cause.NO_MEMORY:
            fault = self._governor.fault_of_stop(worker, phase, self._recorder)
        else:
            crash = self._recorder.fault(Kind.CRASH, phase, worker.group.death_evidence(process))
            fault = self._governor.with_memory_figures(crash, worker)
        incident = self._record(fault, worker, jobs)
        self._pool.count_replacement(replace(worker.stop_reason, incident=incident))
        if incident.kind is Kind.OUT_OF_MEMORY and incident.evidence.memory:
            self._pool.note_memory_kill()
        self._settle(jobs, blame.failure_of_death(incident), incident)
        is_infant = self._clock() - worker.born_at < (self._pool.loads.seconds or 0) + _INFANCY_SECONDS
        if is_infant and not (jobs or worker.requests or retry.killed_from_outside(incident)):
            self._pool.count_as_failed_load(incident)

    def _handler_failed(self, worker: Worker, batch: Batch, jobs: list[Job], report: BatchFailed) -> Incident | None:
        kind, failure = blame.classify(report)
        facts = {**report.trouble.facts, "reason": report.reason}
        if report.status:
            facts["status"] = str(report.status)
        fault = self._recorder.trouble(kind, Phase.REQUEST, replace(report.trouble, facts=facts))
        chain = report.trouble.chain
        if report.is_withheld and not all(self._may_run_again(job, failure, len(jobs)) for job in jobs):
            worth_recording = True  # only the incident will hold the handler's message
        elif (failure is Failure.REJECTED and report.status < 500) or (report.reason == "reported" and chain):
            worth_recording = bool(chain) and blame.is_servers_fault(report, diagnose(fault))
        else:
            worth_recording = True
        incident = self._record(fault, worker, jobs, batch.jobs) if worth_recording else None

        if incident and failure is Failure.HANDLER_RAISED:
            failure = blame.failure_of_exception(report, incident)
        if failure is Failure.REJECTED:
            self._settle(jobs, failure, incident, report)
        elif report.reason != "reported":  # there the handler's own reply follows
            self._settle(jobs, failure, incident)
        return incident

    def _record(self, fault: Fault, worker: Worker, jobs: Sequence[Job], batch: Sequence[Job] = ()) -> Incident:
        """Where `jobs` are a part of a `batch`, all of it is captured, since the others may be the cause."""
        incident = self._recorder.record(fault, worker.name, jobs)
        if jobs:
            self._recorder.capture(incident, self._tuning, batch or jobs)
        return incident

    # Workers that may be past saving

    def _needs_fresh_process(self, worker: Worker, incident: Incident) -> bool:
        if incident.rule != "cuda_out_of_memory":
            return incident.outlook is Outlook.POISONED
        # One is a large input. Several close together mean memory that is kept or fragmented.
        recent = [at for at in self._cuda_ooms.get(worker, []) if worker.requests - at < _CUDA_OOM_WINDOW]
        self._cuda_ooms[worker] = [*recent, worker.requests]
        return len(recent) + 1 >= _CUDA_OOMS_FOR_A_FRESH_WORKER

    def _count_in_run(self, worker: Worker, incident: Incident) -> None:
        run, now = self._runs.get(worker), self._clock()
        if not run or run.after != worker.last_success:
            self._end_run(worker)
            run = self._runs[worker] = FailingRun(worker.last_success, now)
        if worker.state is State.SERVING and self._judge.should_replace(run, incident.fingerprint, now):
            text = "Replacing %s, which has failed %d times in a row (incident %s). A fresh process may do better."
            log.warning(text, worker.name, run.batches, incident.id)
            self._pool.replace(worker, StopReason(Cause.FAILING), at_once=False)

    def _end_run(self, worker: Worker) -> None:
        if (run := self._runs.pop(worker, None)) and run.after != worker.last_success:
            self._judge.recovered(run)

    # Calls

    def _settle(
        self, jobs: Sequence[Job], failure: Failure, incident: Incident | None, refusal: BatchFailed | None = None
    ) -> None:
        again = []
        for job in jobs:
            if not job.is_wanted:
                job.end()
                continue
            if refusal:
                message = _WITHHELD if refusal.is_withheld else refusal.message
                failed = CallFailed(failure, self._model, incident, refusal.status, message)
                failed.kind, failed.fields = refusal.kind, refusal.fields
            else:
                failed = CallFailed(failure, self._model, incident)
            if self._may_run_again(job, failure, len(jobs)):
                job.failures += 1
                job.expires_at = self._deadline(job)
                job.last_failure = failed
                again.append(job)
            else:
                job.fail(failed)
        if again:
            self._on_retry(again)
        self._dispatcher.take_back(again, alone=True)

    def _may_run_again(self, job: Job, failure: Failure, batch_size: int) -> bool:
        repeatable = self._tuning.idempotent and not self._tuning.sequence_batching and not job.stream
        in_time = self._clock() < self._deadline(job)
        return repeatable and in_time and retry.may_run_again(failure, batch_size, job.failures)

    def _deadline(self, job: Job) -> float:
        return min(job.expires_at, job.sent_at + self._tuning.response_timeout)

    def _timeout_facts(self, batch: Batch) -> dict[str, str]:
        setting = "responseTimeout in the model's YAML, or default_response_timeout"
        facts = {"timeout_seconds": f"{self._tuning.response_timeout:g}", "timeout_setting": setting}
        if all(job.stream and not job.is_wanted for job in batch.jobs):
            facts["streamed_to_nobody"] = "true"
        return facts
