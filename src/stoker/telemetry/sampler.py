"""Feeds the history from a running engine, whether or not anyone looks at it."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress
from time import monotonic, thread_time, time

from stoker.engine.engine import Engine
from stoker.engine.workers.governor import Governor
from stoker.system.gpus import gpu_memory
from stoker.system.memory import OwnMemory
from stoker.telemetry.history import STEP_SECONDS, History, Memory

_SHARE_OF_THE_LOOP = 0.005
_LATENCIES_AT_ONCE = 2000  # sorting so many holds the loop up for about a third of a millisecond
_MOST_COLLECTIONS = 20  # in one step


class Sampler:
    """Owns the tasks that take the history's samples, and the latest slow readings of memory."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._own_memory = OwnMemory()
        self._gpus: Sequence[tuple[int, int, int]] = ()
        self._is_following = False

    def follow(self, engine: Engine) -> None:
        """Takes samples until the engine stops. A second call does nothing."""
        if not self._is_following:
            self._is_following = True
            self._history.begin()
            engine.services.tasks.start(self._sample(engine))
            engine.services.tasks.start(self._read_slowly(engine))

    async def _sample(self, engine: Engine) -> None:
        pause, collections = STEP_SECONDS, 1
        last, last_at = monotonic(), time()
        while True:
            # Without a free descriptor the sketch cannot be imported. That leaves a gap, and the next sample is taken.
            with suppress(OSError):
                latencies = 0
                for _ in range(collections):
                    await asyncio.sleep(pause / collections)
                    latencies += self._history.collect()
                now, at, began = monotonic(), time(), thread_time()
                # The monotonic clock stands still while the machine is suspended.
                missed = max(now - last, at - last_at) - pause
                self._history.record(at, now - last, engine.describe_all(), self._memory(engine.governor), missed)
                last, last_at = now, at
                # With thousands of models a sample is dear, and so is taken less often.
                pause = max(STEP_SECONDS, (thread_time() - began) / _SHARE_OF_THE_LOOP)
                collections = min(1 + latencies // _LATENCIES_AT_ONCE, _MOST_COLLECTIONS)

    def _memory(self, governor: Governor) -> Memory:
        if governor.source == "host":
            return Memory(self._own_memory.size(_pids(governor)), None, self._gpus)
        return Memory(governor.room.limit - governor.room.free, governor.room.limit, self._gpus)

    async def _read_slowly(self, engine: Engine) -> None:
        """Apart from the samples, which must go on while the driver hangs or every thread is busy."""
        cards = [card.index for card in engine.services.gpus]
        await asyncio.sleep(STEP_SECONDS * 0.75)  # so that a reading comes shortly before a sample
        while True:
            with suppress(OSError, RuntimeError):  # there is no descriptor or thread to spare
                if cards:
                    self._gpus = await asyncio.to_thread(_read_cards, cards)
                if engine.governor.source == "host" and self._own_memory.is_stale(pids := _pids(engine.governor)):
                    await asyncio.to_thread(self._own_memory.calibrate, pids)
            await asyncio.sleep(STEP_SECONDS)


def _pids(governor: Governor) -> set[int]:
    return {pid for worker in governor.workers() for pid in worker.group.pids}


def _read_cards(cards: Collection[int]) -> Sequence[tuple[int, int, int]]:
    return [(card, memory.total - memory.free, memory.total) for card in cards if (memory := gpu_memory(card))]
