"""Where a model's requests spend their time: in the queue, in each stage of a worker, and on the way between them."""

from collections.abc import Iterable

from stoker.domain.status import StageSeconds
from stoker.engine.workers.state import State
from stoker.engine.workers.worker import Worker
from stoker.wire import page

_SLOTS = (page.DECODE_MICROSECONDS, page.HANDLER_MICROSECONDS, page.ENCODE_MICROSECONDS)


class StageTotals:
    """Owns one version's running totals. Workers sum theirs in the shared page, which is read only on demand."""

    def __init__(self) -> None:
        # The model adds to these three itself, since a call for each request would cost more than the sums do.
        self.requests = 0
        self.queue_seconds = self.total_seconds = 0.0
        self._settled = [0] * len(_SLOTS)  # what ended workers had summed, less all workers' warm-up
        self._workers: set[Worker] = set()
        self._transfer_seconds = 0.0
        self._paused: tuple[StageSeconds, float, list[int]] | None = None

    def follow(self, workers: Iterable[Worker]) -> None:
        """Call it whenever the pool has changed, and before a new worker is given a request."""
        for worker in workers:
            if worker.takes_calls and worker not in self._workers:
                self._workers.add(worker)
                self._settled = [total - own for total, own in zip(self._settled, _sums(worker), strict=True)]
        for worker in [each for each in self._workers if each.state is State.GONE]:
            self._workers.remove(worker)
            self._settled = [total + own for total, own in zip(self._settled, _sums(worker), strict=True)]

    def pause(self) -> None:
        """For a shadow, since a worker cannot tell its copies from the calls of clients."""
        self._paused = self.read(), self.total_seconds, self._microseconds()

    def resume(self) -> None:
        if self._paused:
            (then, self.total_seconds, before), self._paused = self._paused, None
            self.requests, self.queue_seconds = then.requests, then.queue
            parts = zip(self._settled, before, self._microseconds(), strict=True)
            self._settled = [total + earlier - now for total, earlier, now in parts]

    def read(self) -> StageSeconds:
        if self._paused:
            return self._paused[0]
        decode, handler, encode = (each / 1e6 for each in self._microseconds())
        # A worker counts a batch just before the front does, and a counter must never fall.
        rest = self.total_seconds - self.queue_seconds - decode - handler - encode
        self._transfer_seconds = max(self._transfer_seconds, rest)
        return StageSeconds(self.requests, self.queue_seconds, decode, handler, encode, self._transfer_seconds)

    def _microseconds(self) -> list[int]:
        return [sum(each) for each in zip(self._settled, *map(_sums, self._workers), strict=True)]


def _sums(worker: Worker) -> list[int]:
    """The ranks of a torchrun group work side by side, so the first stands for all."""
    slots = worker.group.processes[0].slots
    return [slots[slot] for slot in _SLOTS]
