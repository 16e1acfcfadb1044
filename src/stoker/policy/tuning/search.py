"""Chooses the next measurement from those taken so far, and in the end the winner.

The search climbs: from one worker for each CPU, it follows the batch size and then the workers and threads for as long
as that gains, and goes round again until nothing does. The leader is then measured for longer, since the best of many
short measurements is partly luck. If it falls behind, so is the next.

It keeps no state. Each call walks the same path through the results, and stops at the first probe that has none.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from stoker.policy.tuning.space import Goal, Probe, Purpose, Rejection, Result, Setting, Space

_FIRST_BATCH_SIZE = 4
_NOISE = 1.04  # a smaller gain in a short measurement does not move the search
_FLAT = 1.08  # between two batch sizes that are this close, no other is much better
_CONTENDS = 1.1  # a setting this close to the best may yet win
_TIE = 1.02  # among settings this close, the one that takes the least wins
_FINALISTS = 3
_SATURATED = 0.85  # of the CPUs. The front takes some, and workers idle at the end of a measurement.
_NEAR_LIMIT = 1.15  # by how much a p99 may miss its estimate

Results = Mapping[Probe, Result]


class Outcome(NamedTuple):
    """Either the next probe or, once there is none, the winner if any setting meets the goal."""

    next: Probe | None
    winner: Probe | None = None


class _Unmeasured(Exception):
    """Ends a walk at the probe that it needs."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe


def advance(space: Space, goal: Goal, present: Setting | None, results: Results, hurry: bool = False) -> Outcome:
    """`present` is how the model runs today. With `hurry`, the winner is one of the settings measured so far."""
    search = _Search(space, goal, results)
    try:
        if present and not (hurry and results):
            search.score(present)
        if not hurry:
            search.climb()
            search.retry_near_misses()
        return Outcome(None, search.choose(present))
    except _Unmeasured as wanted:
        return Outcome(wanted.probe)


def objection(setting: Setting, results: Results) -> Result | None:
    """The result that rules a setting out, which may be that of another setting.

    A fault that shows in only some batches must not pass by luck, so one changed answer rules out every batch size
    above 1, unless those workers and threads change answers without batches too.
    """
    rejected = {probe.setting: result for probe, result in results.items() if result.rejection}
    if setting in rejected:
        return rejected[setting]
    for other, result in rejected.items():
        is_alike = (other.workers, other.threads) == (setting.workers, setting.threads)
        if result.rejection is not Rejection.ANSWERS:
            if is_alike and setting.batch_size > other.batch_size:
                return result
        elif other.batch_size == 1:
            if is_alike:
                return result
        elif setting.batch_size > 1 and Setting(other.workers, other.threads, 1) not in rejected:
            return result
    return None


class _Search:
    """Owns one walk through the results."""

    def __init__(self, space: Space, goal: Goal, results: Results) -> None:
        self._space, self._goal, self._results = space, goal, results

    # Climbing

    def climb(self) -> None:
        space = self._space
        first_size = max(size for size in space.batch_sizes if size <= _FIRST_BATCH_SIZE)
        best = self._best_batch(Setting(space.first_workers, space.threads(space.first_workers)[-1], first_size))
        while (moved := self._best_arrangement(best)) != best:
            best = self._best_batch(moved)

    def retry_near_misses(self) -> None:
        """A much faster setting may have missed the p99 by chance, or may meet it with a slightly smaller batch."""
        if not self._goal.p99:
            return
        lenient = replace(self._goal, p99=self._goal.p99 * _CONTENDS)
        near = [
            probe
            for probe in standing(self._results)
            if probe.setting.batch_size in self._space.batch_sizes
            and lenient.is_met_by(self._results[probe])
            and not (self._goal.is_met_by(self._results[probe]) or objection(probe.setting, self._results))
        ]
        for probe in sorted(near, key=self._rate, reverse=True):
            if (leaders := self._contenders()) and self._rate(probe) < self._rate(leaders[0]) * _CONTENDS:
                return
            size, again = probe.setting.batch_size, self._result(probe._replace(purpose=Purpose.CONFIRM))
            if size > 2 and not self._goal.is_met_by(again):
                smaller = size * 3 // 4
                self._result(Probe(probe.setting._replace(batch_size=smaller), probe.clients // size * smaller))

    def _best_batch(self, start: Setting) -> Setting:
        """In strides of two sizes, and then the sizes between where the strides differ."""
        line = [start._replace(batch_size=size) for size in self._space.batch_sizes]
        at, last = line.index(start), len(line) - 1
        for stride in (2, -2) if self.score(start) > 0 else (-2,):
            began = at
            while (ahead := min(max(at + stride, 0), last)) != at:
                is_lost = stride < 0 and self.score(line[at]) == -float("inf")
                if not (self._beats(line[ahead], line[at]) or is_lost):
                    break
                at = ahead
            if at != began:
                break
        best = line[at]
        for side in (1, -1):
            if 0 <= at + 2 * side <= last:
                far, here = self.score(line[at + 2 * side]), self.score(line[at])
                # A limit, or a failure, may lie anywhere between the two. Batches of 2 can beat both neighbours by far.
                is_open = far <= 0 or here > far * _FLAT or at + side == 1
                if is_open and self._beats(line[at + side], best):
                    best = line[at + side]
        return best

    def _best_arrangement(self, start: Setting) -> Setting:
        """The first kind of move that gains, repeated for as long as it does."""
        for move in (self._more_workers, self._fewer_workers, self._fewer_threads):
            best = start
            while better := next((each for each in move(best) if self._beats(each, best)), None):
                best = better
            if best != start:
                return best
        return start

    def _more_workers(self, setting: Setting) -> Iterator[Setting]:
        more = [count for count in self._space.workers if count > setting.workers]
        if more and self._has_room_beside(setting):
            yield (moved := self._with_workers(setting, more[0]))
            if self._goal.p99 or self._goal.memory:  # more workers may need a smaller batch
                yield self._best_batch(moved)
            elif self.score(moved) * _CONTENDS > self.score(setting):
                # A large batch and a further worker both hide a handler's waiting, but the worker pads nothing.
                sizes = self._space.batch_sizes
                yield moved._replace(batch_size=sizes[max(0, sizes.index(moved.batch_size) - 2)])

    def _fewer_workers(self, setting: Setting) -> Iterator[Setting]:
        """Under a limit, fewer workers with more threads may afford a larger batch."""
        fewer = [self._with_workers(setting, count) for count in self._space.workers[::-1] if count < setting.workers]
        # While nothing meets the goal, one step may not show the way.
        for moved in fewer if self.score(setting) <= 0 else fewer[:1]:
            yield moved
            if self._goal.p99 or self._goal.memory:
                yield self._best_batch(moved)

    def _fewer_threads(self, setting: Setting) -> Iterator[Setting]:
        if fewer := [count for count in self._space.threads(setting.workers) if count < setting.threads]:
            yield setting._replace(threads=fewer[-1])

    def _with_workers(self, setting: Setting, workers: int) -> Setting:
        return Setting(workers, self._space.threads(workers)[-1], setting.batch_size)

    def _has_room_beside(self, setting: Setting) -> bool:
        """Whether memory is left for further workers, and CPU time under at least one batch size."""
        alike = {probe: result for probe, result in self._results.items() if probe.setting[:2] == setting[:2]}
        alike = {probe: result for probe, result in alike.items() if probe.purpose is Purpose.SCOUT}
        own = [result for probe, result in alike.items() if probe.setting == setting]
        if any(each.rejection is Rejection.NO_ROOM or each.memory > (self._goal.memory or each.memory) for each in own):
            return False
        cpus = self._space.cpus
        return setting.workers < cpus or any(each.busy_cpus < cpus * _SATURATED for each in alike.values() if each.rate)

    def _beats(self, challenger: Setting, holder: Setting) -> bool:
        held, offered = self.score(holder), self.score(challenger)
        return offered > (held * _NOISE if held > 0 else held)

    def score(self, setting: Setting) -> float:
        """Its best rate within the goal. Below zero if it has none, and the lower the further it misses."""
        if objection(setting, self._results):
            return -float("inf")
        limit, loads, best = self._goal.p99, self._space.loads, 0.0
        loads = loads if limit else loads[-1:]
        for load, heavier in zip(loads, [*loads[1:], loads[-1]], strict=True):
            result = self._result(Probe(setting, setting.workers * setting.batch_size * load))
            if not self._goal.is_met_by(result):
                return best or -self._goal.excess(result)
            best = max(best, result.rate)
            if limit and heavier == 2 * load and result.p50 * 2 > limit * _NEAR_LIMIT:
                break  # each request would wait for a whole batch before its own
        return best

    # Choosing

    def choose(self, present: Setting | None) -> Probe | None:
        if not (contenders := self._contenders()):
            return None
        confirmed = [probe for probe in contenders if probe.purpose is Purpose.CONFIRM]
        if len(confirmed) >= _FINALISTS:
            contenders = confirmed
        tied = [probe for probe in contenders if self._rate(probe) * _TIE >= self._rate(contenders[0])]
        winner = min(tied, key=lambda probe: (probe.setting != present, probe.clients, probe.setting.threads))
        if winner not in confirmed:
            raise _Unmeasured(winner._replace(purpose=Purpose.CONFIRM))
        if winner.setting.batch_size > 1:
            self._result(Probe(winner.setting, winner.setting.batch_size, Purpose.VERIFY))
        return winner

    def _contenders(self) -> Sequence[Probe]:
        """The fastest first. A longer measurement takes the place of a short one."""
        usable = [
            probe
            for probe in standing(self._results)
            if self._goal.is_met_by(self._results[probe]) and not objection(probe.setting, self._results)
        ]
        usable.sort(key=self._rate, reverse=True)
        return [probe for probe in usable if self._rate(probe) * _CONTENDS >= self._rate(usable[0])]

    def _rate(self, probe: Probe) -> float:
        return self._results[probe].rate

    def _result(self, probe: Probe) -> Result:
        if probe not in self._results:
            raise _Unmeasured(probe)
        return self._results[probe]


def standing(results: Results) -> list[Probe]:
    """The longest measurement of each setting with each number of clients."""
    return [
        probe
        for probe in results
        if probe.purpose is Purpose.CONFIRM
        or (probe.purpose is Purpose.SCOUT and probe._replace(purpose=Purpose.CONFIRM) not in results)
    ]
