"""Loads the model again as it might be tuned, with batches and with preload_model, and compares the answers."""

import asyncio
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

from stoker.check.answers import Outcome, Sample, duration
from stoker.check.harness import Harness
from stoker.check.report import Finding, Verdict
from stoker.domain.errors import WorkersFailed
from stoker.domain.incident import Incident
from stoker.policy.differences import differences
from stoker.policy.memory_text import megabytes
from stoker.system.memory import process_memory

_USUAL_BATCH = 4
_LARGEST_BATCH = 256
_ONE_EACH = "Loop over the batch, and return one item for each request, in order."


@dataclass(frozen=True)
class Baseline:
    """How one ordinary worker did."""

    answers: list[tuple[Sample, Outcome]]
    is_steady: bool  # an input gets the same answer each time, from any load
    load_seconds: float
    worker_bytes: int  # what a further one adds, once it has served
    uses_torch: bool

    def patience(self, requests: int) -> float:
        return 10 + 20 * requests * max(outcome.seconds for _, outcome in self.answers)


async def batching(harness: Harness, baseline: Baseline) -> Finding:
    if harness.tuning.async_communication:
        return Finding("batch", "skip", "With asyncCommunication, requests are never batched.")
    is_on = harness.tuning.batch_size > 1
    size = min(harness.tuning.batch_size, _LARGEST_BATCH) if is_on else _USUAL_BATCH
    pairs = list(itertools.islice(itertools.cycle(baseline.answers), size))

    def fault(text: str, incident: Incident | None = None, quoted: str = "") -> Finding:
        harmless = "" if is_on else " It does no harm while batchSize is 1."
        return Finding("batch", _verdict(is_on), text + harmless + quoted, {"size": size}, incident)

    try:
        # With a delay of 0 and not `auto`, requests of unlike sizes always share a batch.
        async with harness.loaded(batch_size=max(size, harness.tuning.batch_size), max_batch_delay=0):
            outcomes = await harness.ask_together([sample for sample, _ in pairs])
            if failed := next((outcome for outcome in outcomes if not outcome.is_good), None):
                incident = failed.incident
                if incident and incident.evidence.facts.get("returned_length") == "1":
                    return fault(f"A batch of {size} got one answer, as if the handler read only data[0]. {_ONE_EACH}")
                return fault(f"A batch of {size} fails, though each request works alone. {failed}", incident)
            if not (lone := await harness.ask(pairs[0][0])).is_good:
                text = f"A batch of 1 fails when the batch size is {size}, and batches are not always full. {lone}"
                return fault(text, lone.incident)
            if baseline.is_steady and await _copies_first_answer(harness, baseline, pairs, outcomes):
                return fault(
                    f"Every request of a batch gets the first one's answer: it reads only data[0]. {_ONE_EACH}"
                )
    except WorkersFailed as failed_load:
        return fault(f"The model does not load with a batch size of {size}.", failed_load.incident)
    if baseline.is_steady:
        for (sample, alone), batched in zip(pairs, outcomes, strict=True):
            if not batched.matches(alone):
                is_swap = any(batched.matches(other) for _, other in pairs)
                text = (
                    f"In a batch, {sample.name} gets {'the answer of another input' if is_swap else 'another answer'}."
                )
                quoted = f"\nalone:   {alone}\nbatched: {batched}"
                return (
                    fault(text, quoted=quoted) if is_swap else Finding("batch", "warn", text + quoted, {"size": size})
                )
            if differences(alone.answer, batched.answer, most=1):  # only the content type is left to differ
                text = f"In a batch, {sample.name} gets the content type {batched.content_type or '(none)'}"
                return fault(f"{text}, and not {alone.content_type}. Set it for the index of each request.")
    answers = "the same answers as its requests alone" if baseline.is_steady else "an answer for each request"
    return Finding("batch", "ok", f"A batch of {size} gets {answers}.", {"size": size})


async def _copies_first_answer(
    harness: Harness, baseline: Baseline, pairs: list[tuple[Sample, Outcome]], outcomes: Sequence[Outcome]
) -> bool:
    sample, answer = pairs[0]
    if not all(outcome.matches(answer) for outcome in outcomes):
        return False
    if not all(alone.matches(answer) for _, alone in pairs):
        return True
    return await leaves_second_unread(harness, sample, answer, baseline.patience(3))


async def leaves_second_unread(harness: Harness, sample: Sample, answer: Outcome, patience: float) -> bool:
    """Equal inputs cannot show it. An empty one gets the same answer only if it is unread, or any input would."""
    empty = Sample("an empty body", b"", "application/octet-stream")

    async def is_unread() -> bool:
        _, second = await harness.ask_together([sample, empty])
        return second.matches(answer) and not (await harness.ask(empty)).matches(answer)

    try:
        return await asyncio.wait_for(is_unread(), patience)
    except asyncio.TimeoutError:
        return False


async def preloading(harness: Harness, baseline: Baseline) -> Finding:
    is_on = harness.tuning.preload_model
    verdict, advice = _verdict(is_on), "Turn it off." if is_on else "Leave it off."
    patience = min(harness.tuning.response_timeout, baseline.patience(1))  # a bad fork tends to hang
    try:
        async with harness.loaded(preload_model=True, response_timeout=patience) as model:
            if notice := model.status(True).notices.get("preload"):
                text = f"preload_model cannot be used: {notice.partition(': ')[2].rstrip('.')}."
                return Finding("preload", "warn" if is_on else "skip", text, {"can_fork": False})
            began = monotonic()
            model.scale(2, 2)
            if incident := await model.pool.settled():
                raise WorkersFailed(harness.spec.name, harness.spec.version, incident)
            fork_seconds = monotonic() - began
            for sample, usual in baseline.answers:
                for _ in range(2):  # the workers take turns
                    forked = await harness.ask(sample)
                    if not forked.is_good:
                        text = f"With preload_model, a request fails. {forked} {advice}"
                        return Finding("preload", verdict, text, {"same_answers": False}, forked.incident)
                    if baseline.is_steady and not forked.matches(usual):
                        text = f"With preload_model, the answer differs. {advice}\nwithout: {usual}\nwith:    {forked}"
                        return Finding("preload", verdict, text, {"same_answers": False})
            size = max(process_memory(worker.pid).private for worker in model.pool.workers)
    except WorkersFailed as failed:
        return Finding("preload", verdict, f"With preload_model, the load fails. {advice}", {}, failed.incident)
    text = (
        f"preload_model {'gives the same answers' if baseline.is_steady else 'works'}. A further worker then adds "
        f"{megabytes(size)} instead of {megabytes(baseline.worker_bytes)}, and starts in {duration(fork_seconds)}."
    )
    data = {
        "same_answers": True if baseline.is_steady else None,
        "further_worker_bytes": size,
        "saved_bytes": max(0, baseline.worker_bytes - size),
        "fork_seconds": fork_seconds,
    }
    return Finding("preload", "ok", text, data)


def _verdict(is_on: bool) -> Verdict:
    """A fault in a mode that the model does not use is only worth knowing."""
    return "fail" if is_on else "warn"
