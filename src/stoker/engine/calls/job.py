"""A call on its way through the engine. It ends exactly once."""

import asyncio
from collections.abc import Callable, Sequence

from stoker.domain.call import SMALL_BODY, Call, Reply
from stoker.domain.errors import CallFailed, Failure
from stoker.engine.calls.budget import BodyBudget, Hold
from stoker.engine.calls.stream import Stream
from stoker.engine.clock import NEVER, Clock
from stoker.engine.observer import Observer

# No handler has seen such a call, so another version can take it.
NEVER_STARTED = (
    *(Failure.QUEUE_FULL, Failure.NO_TICKET, Failure.NO_SEQUENCE_SLOT),
    *(Failure.NO_WORKERS, Failure.MODEL_FAILED, Failure.STILL_LOADING),
)
_LATE_STATUS = "The handler set an error status after its stream had begun."


class Job:
    """Owns a call's answer, its deadline and its count of failed attempts."""

    __slots__ = (
        "answer",
        "budget",
        "call",
        "clock",
        "expires_at",
        "failures",
        "hold",
        "is_over",
        "last_failure",
        "observer",
        "on_end",
        "queued_at",
        "reply_headers",
        "sent_at",
        "size",
        "stream",
        "traced",
    )

    def __init__(
        self, call: Call, answer: asyncio.Future[Reply], observer: Observer, clock: Clock, budget: BodyBudget
    ) -> None:
        self.call = call
        self.answer = answer  # its waiter cancels it when the client leaves
        self.observer = observer
        self.traced = observer.trace(call) if observer.trace else None
        self.clock = clock
        self.queued_at = clock()
        self.sent_at = NEVER
        self.expires_at = NEVER
        self.size = 0
        for _, _, content in call.inputs:
            self.size += len(content)
        self.budget = budget
        self.hold: Hold | None = None
        self.failures = 0
        self.last_failure: CallFailed | None = None  # the answer if it cannot run again after all
        self.is_over = False
        self.stream: Stream | None = None
        self.on_end: Callable[[Job], None] | None = None
        self.reply_headers: Sequence[tuple[str, str]] | None = None  # the handler's latest

    @property
    def is_wanted(self) -> bool:
        return not (self.is_over or self.answer.cancelled() or (self.stream and self.stream.abandoned))

    def take_room(self) -> None:
        """Counts the call's inputs against the front's memory. Raises CallFailed if they do not fit."""
        self.hold = self.budget.for_request(self.size)
        if not self.hold:
            raise CallFailed(Failure.NO_ROOM_FOR_REQUEST, self.call.model)

    def deliver(self, reply: Reply, more: bool, on_room: Callable[[], None]) -> None:
        """Hands over a whole reply, or one piece of it. Headers count only for the first."""
        if self.is_over:
            return
        if self.stream:
            if not self.stream.put(reply.body):
                return self.fail(CallFailed(Failure.NO_ROOM_FOR_REPLY, self.call.model))
            if reply.status >= 400 > self.answer.result().status:  # too late for the status line, so cut the stream
                return self.fail(CallFailed(Failure.REJECTED, self.call.model, None, reply.status, _LATE_STATUS))
        elif not self.answer.done():
            if len(reply.body) > SMALL_BODY:
                reply.hold = self.budget.for_reply(len(reply.body), self.size)
                if not reply.hold:
                    return self.fail(CallFailed(Failure.NO_ROOM_FOR_REPLY, self.call.model))
            if more:
                # With its first piece, all that this call holds apart from the stream's buffer.
                reply.rest = self.stream = Stream(on_room, self.budget, self.size + len(reply.body))
            self.answer.set_result(reply)
        if not more:
            self.end(None, reply.status)

    def fail(self, failure: CallFailed) -> None:
        if not self.is_over:
            if self.last_failure and failure.failure in (Failure.EXPIRED, Failure.STILL_LOADING):
                failure = self.last_failure
            if not self.answer.done():
                self.answer.set_exception(failure)
            self.end(failure)

    def end(self, failure: CallFailed | None = None, status: int = 0) -> None:
        """With neither a failure nor its reply's status, it ends because its client has left."""
        if self.is_over:
            return
        self.is_over = True
        if self.stream:
            self.stream.end(failure)
        total = self.clock() - self.queued_at
        queued = total if self.sent_at is NEVER else self.sent_at - self.queued_at
        call, problem = self.call, "" if 0 < status < 400 else _problem(failure, status)
        if failure and call.is_lent and failure.failure in NEVER_STARTED:
            self.traced = None  # it is counted and traced by the version that it moves to
        elif call.is_copy:
            self.observer.copy_ended(call.model, call.served_by, total, problem)
        else:
            self.observer.call_ended(call.model, call.version, queued, total, call.served_by, problem)
        if self.traced:
            self.traced(queued, total, failure)
        if self.on_end:
            self.on_end(self)


def _problem(failure: CallFailed | None, status: int) -> str:
    if failure:
        return failure.failure.name.lower()
    return f"status_{status}" if status else "client_left"
