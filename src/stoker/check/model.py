"""The checks of one model, in order."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

from stoker.api.payloads import as_json_fields
from stoker.check import repeats, resources, soundness, variants
from stoker.check.answers import Outcome, Sample, duration
from stoker.check.harness import Harness
from stoker.check.report import Finding, Report
from stoker.config.settings import Settings
from stoker.domain.errors import StokerError
from stoker.domain.incident import Kind
from stoker.domain.spec import Registration
from stoker.engine.intake import presumed_name

Say = Callable[[str], None]


async def check_model(
    settings: Settings, registration: Registration, samples: Sequence[Sample], count: int | None, say: Say
) -> Report:
    subject = presumed_name(registration)
    findings: list[Finding] = []
    async with Harness.running(settings) as harness:
        try:
            say(f"Opening {subject}")
            with _warnings_as(findings):
                await harness.open(registration)
            subject = str(harness.spec)
            baseline = await _as_served(harness, samples, count, findings, say)
        except StokerError as error:
            text = "The model does not load." if error.incident else str(error)
            return Report(subject, [*findings, Finding("load", "fail", text, incident=error.incident)])
        if baseline:
            say("Loading it again")
            faults, baseline = await soundness.examine(harness, baseline)
            findings += faults
            say("Trying a batch")
            findings.append(await variants.batching(harness, baseline))
            say("Trying preload_model")
            findings.append(await variants.preloading(harness, baseline))
    return Report(subject, findings)


async def _as_served(
    harness: Harness, samples: Sequence[Sample], count: int | None, findings: list[Finding], say: Say
) -> variants.Baseline | None:
    """Adds what one ordinary worker shows. None if there is nothing to compare other tunings with."""
    say(f"Loading {harness.spec}")
    repeated = None
    async with harness.loaded() as model:
        seconds, worker = model.pool.loads.seconds or 0.0, model.pool.workers[0]
        findings.append(Finding("load", "ok", f"A worker loaded in {duration(seconds)}.", {"seconds": seconds}))
        taken = [resources.memory_taken(model), resources.workers_that_fit(harness, model)]
        gpu = resources.gpu_verdict(harness, model)
        say("Sending the input")
        answers = [(sample, await harness.ask(sample)) for sample in samples]
        if worker.takes_calls:  # a model may load its weights on its first request
            taken = [resources.memory_taken(model), resources.workers_that_fit(harness, model)]
        findings += [*taken, gpu]
        findings += [_answer(sample, outcome, harness.tuning.max_request_size) for sample, outcome in answers]
        size, uses_torch = harness.governor.size_of(worker), soundness.has_torch(worker.pid)
        if not samples:
            findings.append(Finding("answer", "skip", "Pass --input FILE to check answers, leaks, batches and forks."))
        elif harness.tuning.sequence_batching:
            findings.append(Finding("latency", "skip", "A sequence's answers depend on its past, so none is repeated."))
        elif all(outcome.is_good for _, outcome in answers):
            say("Repeating the input")
            repeated = await repeats.repeat(harness, model, answers, count)
            findings.append(repeats.latency(repeated, answers[0][1]))
        notices = model.status(True).notices
    findings += [Finding("notice", "warn", text) for topic, text in notices.items() if topic != "gpu"]
    if repeated:
        say("Looking for a leak")
        findings.append(await repeats.leak(harness, repeated, samples, seconds))
        findings += repeated.leftovers.findings()
    findings += _other_incidents(harness, findings)
    if not repeated or repeated.failed:
        return None
    return variants.Baseline(answers, repeated.is_steady, seconds, size, uses_torch)


def _answer(sample: Sample, outcome: Outcome, limit: int) -> Finding:
    data = {"input": sample.name, "content_type": sample.media_type, "seconds": outcome.seconds}
    if not outcome.failure:
        data |= {"status": outcome.status, **as_json_fields(outcome.body)}
    if not outcome.is_good:
        reason = "" if outcome.incident else f" {outcome}"
        return Finding(
            "answer", "fail", f"{sample.name}, as {sample.media_type}, fails.{reason}", data, outcome.incident
        )
    if len(sample.content) > limit:
        text = f"{sample.name} is larger than max_request_size ({limit}), so a server refuses it."
        return Finding("answer", "fail", text, data)
    return Finding("answer", "ok", f"{sample.name} gives:\n{outcome}", data)


def _other_incidents(harness: Harness, findings: Sequence[Finding]) -> list[Finding]:
    """Such as a worker that dies while idle, or a handler that reports its own failure."""
    told = {finding.incident.id for finding in findings if finding.incident}
    has_leak = any(finding.check == "leak" and finding.verdict == "fail" for finding in findings)
    return [
        Finding("incident", "fail", "This happened during the check.", incident=incident)
        for incident in harness.incidents.recent()
        if incident.id not in told and not (has_leak and incident.kind is Kind.MEMORY_LEAK)
    ]


@contextlib.contextmanager
def _warnings_as(findings: list[Finding]) -> Iterator[None]:
    """The engine only logs what it thinks of a model's YAML."""

    class Listener(logging.Handler):
        """Turns each logged warning into a finding."""

        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno == logging.WARNING:
                findings.append(Finding("settings", "warn", record.getMessage()))

    logger, listener = logging.getLogger("stoker"), Listener()
    logger.addHandler(listener)
    try:
        yield
    finally:
        logger.removeHandler(listener)
