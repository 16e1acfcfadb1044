"""Copies calls to a new version, and compares its answers with those that the clients got."""

import asyncio
import contextlib
import re
from collections import Counter

from msgspec.structs import replace

from stoker.domain.call import SMALL_BODY, Call, Reply, read_start
from stoker.domain.errors import StokerError
from stoker.domain.rollout import Comparison
from stoker.engine.rollouts.canary import is_awake
from stoker.engine.rollouts.side import Side
from stoker.engine.services import Services
from stoker.policy.differences import BODY, Answer, Difference, differences
from stoker.policy.memory import MB
from stoker.policy.rollout import may_send

_LONGEST_ANSWER = 4 * MB
_MOST_PAIRS = 32
_MOST_HELD = 16 * MB  # of all requests and replies in the front, beyond which clients may need the room
_MOST_PLACES, _PLACES_SHOWN, _LONGEST_PLACE = 100, 10, 200
_INDEX = re.compile(r"\[\d+\]")


class _Collector:
    """Gathers one version's answer to one call."""

    def __init__(self) -> None:
        self.answer: asyncio.Future[Answer | None] = asyncio.get_running_loop().create_future()
        self._pieces: list[bytes] = []
        self._size, self._content_type = 0, ""

    @property
    def is_full(self) -> bool:
        return self._size > _LONGEST_ANSWER

    @property
    def is_given_up(self) -> bool:
        return self.answer.done() and (self.answer.cancelled() or not self.answer.result())

    def size_text(self) -> str:
        return f"over {_LONGEST_ANSWER // MB} MB" if self.is_full else f"{self._size:,} bytes"

    def begin(self, reply: Reply) -> None:
        self._content_type = reply.content_type
        self.add(reply.body)

    def add(self, piece: bytes) -> None:
        self._size += len(piece)
        if not self.is_full:
            self._pieces.append(piece)

    def end(self, status: int | None) -> None:
        if not self.answer.done():
            # The text of an error may hold an id or a time, so only its status is compared.
            body = b"".join(self._pieces) if status and status < 400 else b""
            self.answer.set_result(None if status is None or self.is_full else Answer(status, body, self._content_type))


class Shadow:
    """Owns the copies and what they have shown. A client never waits for one: if there is no room, none is made."""

    def __init__(self, old: Side, new: Side, services: Services) -> None:
        self.compared = 0
        self._old, self._new, self._services = old, new, services
        self._different = self._skipped = 0
        self._places: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._pairs: set[asyncio.Task[None]] = set()
        new.model.stages.pause()

    def submit(self, call: Call) -> asyncio.Future[Reply]:
        if not self._has_room_for(call) or self._new.turns_down_for_size(call):
            self._skipped += 1
            return self._old.submit(call)
        copy = replace(call, version=self._new.model.spec.version, headers=list(call.headers), is_copy=True)
        theirs = _Collector()
        answer = self._old.submit(call, theirs)
        pair = self._services.tasks.start(self._compare(copy, theirs))
        self._pairs.add(pair)
        pair.add_done_callback(self._pairs.discard)
        return answer

    def take_back(self) -> None:
        for pair in self._pairs:
            pair.cancel()

    def comparison(self) -> Comparison:
        found = [
            f"{place} differs in {count:,} answer{'s' * (count != 1)}, such as {self._examples[place]}"
            for place, count in self._places.most_common(_PLACES_SHOWN)
        ]
        return Comparison(self.compared, self._different, self._skipped, found)

    def _has_room_for(self, call: Call) -> bool:
        model, size = self._new.model, sum(len(content) for _, _, content in call.inputs)
        if size > SMALL_BODY and 0 < self._services.bodies.held + model.bodies_of_copies.held > _MOST_HELD - 2 * size:
            return False
        return len(self._pairs) < _MOST_PAIRS and may_send(self._new.total, len(self._pairs)) and is_awake(model)

    async def _compare(self, copy: Call, theirs: _Collector) -> None:
        ours = _Collector()
        answer = self._new.submit(copy, ours)
        try:
            with contextlib.suppress(StokerError):
                await read_start(await answer, lambda _: ours.is_full or theirs.is_given_up)
        finally:
            if not (answer.cancelled() or answer.exception()) and (rest := answer.result().rest):
                rest.abandon()
        old, new = await theirs.answer, await ours.answer
        whole = old or new
        if (theirs.is_full or ours.is_full) and whole and len(whole.body) < _LONGEST_ANSWER // 2:
            found = [Difference(BODY, theirs.size_text(), ours.size_text())]
        elif not (old and new) or min(old.status, new.status) >= 400:  # two failures prove nothing
            self._skipped += 1
            return
        elif len(old.body) + len(new.body) > SMALL_BODY and old != new:
            found = await asyncio.to_thread(differences, old, new)
        else:
            found = differences(old, new)
        self.compared += 1
        self._different += bool(found)
        for place, each in {_INDEX.sub("[*]", each.path)[:_LONGEST_PLACE]: each for each in found}.items():
            if place in self._places or len(self._places) < _MOST_PLACES:
                self._places[place] += 1
                self._examples.setdefault(place, f"{each.old} -> {each.new}")
