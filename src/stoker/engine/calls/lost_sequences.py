"""Remembers the sequences whose state is gone, so that no worker goes on with one as if it were new."""

import re
import uuid

_MOST_REMEMBERED = 100_000
_INVENTED_ID = re.compile(r"ts-seq-([0-9a-f]{8})(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")  # as TorchServe spells it


class LostSequences:
    """Owns the lost ids of all models, because a sequence's next call may reach another version than its last did.

    A version of None stands for the calls that name no version.
    """

    def __init__(self) -> None:
        # When each last had a call, oldest first. The keys are hashes, since a client chooses how long an id is.
        self._lost: dict[int, float] = {}
        self._run = uuid.uuid4().hex[:8]

    def new_id(self) -> str:
        """Its first digits tell it from the ids that a server before this one gave out."""
        return f"ts-seq-{self._run}{str(uuid.uuid4())[8:]}"

    def note_call(self, model: str, version: str | None, id: str, now: float, most_idle: float) -> bool:
        """True if its sequence is lost. Like an open one, it ends after `most_idle` seconds without a call."""
        key, invented = hash((model, version, id)), _INVENTED_ID.fullmatch(id)
        if key in self._lost and not 0 < most_idle < now - self._lost[key]:
            self._lost[key] = now
            return True
        self._lost.pop(key, None)
        return bool(invented and invented[1] != self._run)

    def add(self, model: str, version: str | None, id: str, active_at: float) -> None:
        self._lost[hash((model, version, id))] = active_at
        if len(self._lost) > _MOST_REMEMBERED:
            del self._lost[next(iter(self._lost))]

    def discard(self, model: str, version: str | None, id: str) -> None:
        self._lost.pop(hash((model, version, id)), None)
