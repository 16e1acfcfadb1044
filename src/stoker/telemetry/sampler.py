"""Feeds the history from a running engine, whether or not anyone looks at it."""

import asyncio
from collections.abc import Collection, Sequence
from time import monotonic, thread_time, time

from stoker.engine.engine import Engine
from stoker.system.gpus import gpu_memory
from stoker.system.memory import OwnMemory
from stoker.telemetry.history import STEP_SECONDS, History, Memory

_SHARE_OF_THE_LOOP = 0.005
_LATENCIES_AT_ONCE = 2000  # sorting so many holds the loop up for about a third of a millisecond
_MOST_COLLECTIONS = 20  # in one step


class Sampler:
    """Owns the task that takes the history's samples, and the reading of Stoker's own memory."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._own_memory = OwnMemory()
        self._is_following = False

    def follow(self, engine: Engine) -> None:
        """Takes samples until the engine stops. A second call does nothing."""
        if not self._is_following:
            self._is_following = True
            self._history.begin()
            engine.services.tasks.start(self._run(engine))

    async def _run(self, engine: Engine) -> None:
        pause, collections = STEP_SECONDS, 1
        last, last_at = monotonic(), time()
        while True:
            latencies = 0
            for _ in range(collections):
                await asyncio.sleep(pause / collections)
                latencies += self._history.collect()
            memory = await self._memory(engine)
            now, at, began = monotonic(), time(), thread_time()
            # The monotonic clock stands still while the machine is suspended.
            missed = max(now - last, at - last_at) - pause
            self._history.record(at, now - last, engine.describe_all(), memory, missed)
            last, last_at = now, at
            # With thousands of models a sample is dear, and so is taken less often.
            pause = max(STEP_SECONDS, (thread_time() - began) / _SHARE_OF_THE_LOOP)
            collections = min(1 + latencies // _LATENCIES_AT_ONCE, _MOST_COLLECTIONS)

    async def _memory(self, engine: Engine) -> Memory:
        governor, cards = engine.governor, [card.index for card in engine.services.gpus]
        gpus = await asyncio.to_thread(_read_cards, cards) if cards else ()
        if governor.source != "host":
            return Memory(governor.room.limit - governor.room.free, governor.room.limit, gpus)
        pids = {pid for worker in governor.workers() for pid in worker.group.pids}
        if self._own_memory.is_stale(pids):
            await asyncio.to_thread(self._own_memory.calibrate, pids)
        return Memory(self._own_memory.size(pids), None, gpus)


def _read_cards(cards: Collection[int]) -> Sequence[tuple[int, int, int]]:
    return [(card, memory.total - memory.free, memory.total) for card in cards if (memory := gpu_memory(card))]
