"""Deals the calls that name no version between two versions."""

import asyncio
import random
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from stoker.domain.call import Call, Reply
from stoker.domain.errors import CallFailed
from stoker.engine.calls.job import NEVER_STARTED
from stoker.engine.lookup import Front
from stoker.engine.model.model import Model
from stoker.engine.rollouts.side import Side
from stoker.policy.rollout import may_send


def is_awake(model: Model) -> bool:
    """Whether it could take a call at once. One that is asleep is woken for the next."""
    if model.pool.is_asleep:
        model.pool.wake(model.tuning.min_workers)
    return model.pool.is_serving


def _home_of(call: Call, models: Sequence[Model]) -> Model | None:
    """The version on which the call's sequence is open."""
    return next((model for model in models if model.has_sequence_of(call)), None)


@dataclass
class _Lent:
    """A call that the new version has been given, and that can still go back to the old one."""

    call: Call
    answer: asyncio.Future[Reply]  # the client's
    attempt: asyncio.Future[Reply]  # of whichever version has it now


class Canary:
    """Owns the calls that the new version holds. One that it has not begun is never lost with it."""

    def __init__(self, old: Side, new: Side, percent: float) -> None:
        self.percent = percent
        self._old, self._new = old, new

    def submit(self, call: Call) -> asyncio.Future[Reply]:
        old, new = self._old, self._new
        if home := _home_of(call, (old.model, new.model)):
            return (old if home is old.model else new).submit(call)
        is_drawn = random.random() * 100 < self.percent
        if not (is_drawn and may_send(new.total, len(new.in_flight)) and is_awake(new.model)):
            return old.submit(call)
        if new.turns_down_for_size(call):
            return old.model.submit(call)  # it was not drawn for the old version, and so does not count there
        copy = replace(call, headers=list(call.headers), is_lent=True)
        attempt = new.submit(copy)
        call.served_by = copy.served_by
        lent = _Lent(call, asyncio.get_running_loop().create_future(), attempt)
        lent.answer.add_done_callback(lambda _: lent.attempt.cancel())
        attempt.add_done_callback(lambda attempt: self._pass_on(lent, attempt, may_move=True))
        return lent.answer

    def take_back(self) -> None:
        """Moves the calls that still wait in the new version's queue to the old version."""
        if not self._new.model.tuning.sequence_batching:  # later calls of their sequences may wait behind them
            self._new.model.give_back_lent_calls()

    def _pass_on(self, lent: _Lent, attempt: asyncio.Future[Reply], may_move: bool) -> None:
        if attempt.cancelled():
            return
        error = attempt.exception()
        if lent.answer.done():  # the client has left
            if not error and (rest := attempt.result().rest):
                rest.abandon()
        elif not error:
            lent.answer.set_result(attempt.result())
        elif may_move and isinstance(error, CallFailed) and error.failure in NEVER_STARTED:
            lent.attempt = self._old.submit(lent.call)
            lent.attempt.add_done_callback(lambda attempt: self._pass_on(lent, attempt, may_move=False))
        else:
            lent.answer.set_exception(error)


class SequenceKeeper:
    """After the default version has changed, keeps each open sequence with the version that has its state."""

    def __init__(self, usual: Front, reached: list[Model], others: list[Model]) -> None:
        """`usual` is the default version or a rollout, and `reached` has the versions that it gives calls to."""
        self.others = others
        self._usual, self._reached = usual, reached

    def submit(self, call: Call) -> asyncio.Future[Reply]:
        home = _home_of(call, (*self._reached, *self.others))
        return (home if home and home not in self._reached else self._usual).submit(call)
