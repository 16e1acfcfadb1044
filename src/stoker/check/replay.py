"""Runs the batches of a capture again, and finds the requests at fault in one that fails."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from stoker.check.answers import Outcome, route_in
from stoker.check.captured import CapturedRequest
from stoker.check.harness import Harness
from stoker.domain.capture import Capture, Inventory
from stoker.domain.errors import ConfigError, Failure, StokerError
from stoker.domain.incident import Incident, Kind
from stoker.engine.process.torchrun import rank_count
from stoker.policy import replaying
from stoker.store.inventory import take_inventory
from stoker.wire.routes import METHODS

Verdict = Literal["recurs", "fails", "unproven", "passes"]
Batch = Sequence[CapturedRequest]
Say = Callable[[str], None]

_UNCHANGED = (
    "The model's code, files, packages and settings are as they were. Unless you have mended something outside them, "
    "the failure depends on a worker's earlier requests, on the machine or on chance."
)


@dataclass
class Replay:
    """What running a capture again showed."""

    inventory: Inventory
    is_edited: bool | None  # whether the model's code has changed since the capture; None if that is not known
    verdict: Verdict = "passes"
    answers: list[tuple[CapturedRequest, Outcome]] = field(default_factory=list)  # after a failure, of its batch alone
    incident: Incident | None = None
    at_fault: list[CapturedRequest] = field(default_factory=list)  # those of the failed batch that fail by themselves
    doubts: list[str] = field(default_factory=list)


async def replay(harness: Harness, capture: Capture, say: Say) -> Replay:
    """Stops at the first batch that fails. Raises StokerError if the model does not load."""
    result, batches = await _begin(harness, capture), _batches(capture)
    for batch in batches:
        say(f"Running {len(batch)} request{'s' * (len(batch) > 1)}, for up to {harness.tuning.response_timeout:g} s")
        async with harness.loaded(max_batch_delay=0):  # with `auto`, requests of unlike sizes may be parted
            outcomes, incident = await _send(harness, batch)
        answers = list(zip(batch, outcomes, strict=True))
        if incident or any(map(_has_failed, outcomes)):
            verdict: Verdict = "fails"
            if incident and replaying.is_same_failure(capture.incident, incident):
                verdict, incident = "recurs", replace(incident, id=capture.incident.id)
            at_fault = await _failing_alone(harness, batch, say) if len(batch) > 1 else list(batch)
            return replace(result, verdict=verdict, answers=answers, incident=incident, at_fault=at_fault)
        result.answers += answers
    is_turned_away = any(replaying.is_turned_away(each.call, status_of(outcome)) for each, outcome in result.answers)
    doubts = [f"The stream of request {request.name} did not end." for request, each in result.answers if each.is_cut]
    return _passed(result, harness, capture, doubts, is_turned_away)


def doubted_if_unchanged(result: Replay, capture: Capture) -> Replay:
    """For a replay with the captured settings. If nothing has changed, nothing was seen to be mended."""
    if result.verdict == "passes" and replaying.is_unchanged(capture.inventory, result.inventory):
        return replace(result, verdict="unproven", doubts=[_UNCHANGED])
    return result


async def debug(harness: Harness, capture: Capture) -> Replay:
    """Runs the handler on this terminal, where an exception or Ctrl-C opens the debugger."""
    if rank_count(harness.tuning):
        raise ConfigError("--pdb runs one process, and this model is a torchrun group.")
    result, size = await _begin(harness, capture), harness.tuning.batch_size
    batches = [batch[at : at + size] for batch in _batches(capture) for at in range(0, len(batch), size)]
    status, _ = await harness.run_standalone(batches)
    if status:
        return replace(result, verdict="fails")
    is_unwatched = capture.incident.kind in (Kind.TIMEOUT, Kind.OUT_OF_MEMORY) or harness.tuning.continuous_batching
    doubt = "--pdb sets no limit on time or memory, and runs one step of a continuous batch. Replay without it too."
    return _passed(result, harness, capture, [doubt] if is_unwatched else [], is_turned_away=False)


def status_of(outcome: Outcome) -> int:
    """The handler's own, or 0 if it gave none."""
    return outcome.failure.status if outcome.failure else outcome.status


async def _begin(harness: Harness, capture: Capture) -> Replay:
    now, then = await asyncio.to_thread(take_inventory, harness.spec), capture.inventory
    return Replay(now, then.code != now.code if then.code and now.code else None)


def _batches(capture: Capture) -> list[Batch]:
    kept = ([CapturedRequest(call.id, call) for call in batch if not call.omitted] for batch in capture.batches)
    return [batch for batch in kept if batch]


def _passed(result: Replay, harness: Harness, capture: Capture, doubts: list[str], is_turned_away: bool) -> Replay:
    doubts = replaying.doubts(capture, bool(result.is_edited), bool(harness.gpus), is_turned_away) + doubts
    return replace(result, verdict="unproven" if doubts else "passes", doubts=doubts)


async def _send(harness: Harness, batch: Batch) -> tuple[list[Outcome], Incident | None]:
    """An incident can come with a reply, from a handler that reports its own failure."""
    before = {incident.id: incident.count for incident in harness.incidents.recent()}
    outcomes = await harness.ask_together(batch)
    for request, outcome in zip(batch, outcomes, strict=True):
        if (route := route_in(request.call.headers)) and _is_unserved(outcome):
            raise StokerError(f"Request {request.name} was for {METHODS[route]}, which this model does not serve.")
    new = next((each for each in harness.incidents.recent() if each.count > before.get(each.id, 0)), None)
    if not new:
        return outcomes, None
    facts = new.evidence.facts | {"request_ids": ", ".join(request.name for request in batch)}  # as clients knew them
    return outcomes, replace(new, evidence=replace(new.evidence, facts=facts))


def _is_unserved(outcome: Outcome) -> bool:
    if outcome.failure:
        return outcome.failure.failure is Failure.NOT_TYPED
    return outcome.status == 400 and b'"unsupported_route"' in outcome.body


def _has_failed(outcome: Outcome) -> bool:
    """Turning a bad request down with a 4xx is how most such failures are mended."""
    is_reply = not outcome.failure or outcome.failure.failure is Failure.REJECTED
    return not is_reply or status_of(outcome) >= 500


async def _failing_alone(harness: Harness, batch: Batch, say: Say) -> list[CapturedRequest]:
    """A fresh worker follows each failure, so that no request is blamed for what an earlier one left behind."""
    waiting, failing = list(batch), []
    while waiting:
        async with harness.loaded():
            for count, request in enumerate(waiting, 1):
                say(f"Running request {request.name} by itself")
                [outcome], incident = await _send(harness, [request])
                if not (incident or _has_failed(outcome)):
                    waiting = waiting[1:]
                    continue
                if count == 1:  # otherwise it is tried again, as the first request of the next worker
                    failing.append(request)
                    waiting = waiting[1:]
                break
    return failing
