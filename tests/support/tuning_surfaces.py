"""Made-up models and machines, whose throughput and latency under any setting follow from a formula."""

from dataclasses import dataclass
from math import log
from random import Random

from stoker.policy.tuning.search import advance
from stoker.policy.tuning.space import Goal, Probe, Purpose, Result, Setting, Space, batch_sizes, worker_counts

# What a probe takes, in short measurements. A full grid measures each point as long as the search confirms one.
COSTS = {Purpose.SCOUT: 1.5, Purpose.CONFIRM: 3.5, Purpose.VERIFY: 1.0}


@dataclass(frozen=True)
class Surface:
    cpus: int
    fixed: float  # CPU seconds for each batch
    each: float  # and for each of its requests
    padding: float  # how much dearer a request gets with each doubling of the batch
    serial: float  # the part of the work that threads cannot share
    waiting: float  # seconds of each batch that take no CPU
    on_device: float  # the part of the work that one shared device does
    crowding: float  # how much workers slow each other down when every CPU is busy
    front: float  # the most requests a second
    worker_bytes: int

    @classmethod
    def random(cls, random: Random):
        each = 10 ** random.uniform(-3.5, -1)
        fixed = each * 10 ** random.uniform(-1.5, 1.5)
        return cls(
            cpus=random.choice([2, 4, 6, 8, 16, 32, 64]),
            fixed=fixed,
            each=each,
            padding=random.choice([0, random.uniform(0, 0.5)]),
            serial=random.choice([1, random.uniform(0.02, 0.5), random.uniform(0.02, 0.5)]),
            waiting=random.choice([0, 0, 0, (fixed + each) * random.uniform(0, 5)]),
            on_device=random.choice([0, 0, 0, random.uniform(0.3, 0.95)]),
            crowding=random.uniform(0, 0.6),
            front=random.uniform(5000, 20000),
            worker_bytes=random.randrange(100, 1000) << 20,
        )

    def space(self):
        return Space(self.cpus, worker_counts(self.cpus, 4 * self.cpus), batch_sizes(64), self.cpus)

    def measure(self, setting: Setting, clients: int) -> Result:
        workers, threads, size = setting[:3]
        work = self.fixed + size * self.each * (1 + self.padding * log(size, 2))
        on_cpu, on_device = work * (1 - self.on_device), work * self.on_device
        slowed = 1 + self.crowding * min(workers / self.cpus, 2) * min(1, self.fixed / work + 0.3)
        computing = on_cpu * slowed * (self.serial + (1 - self.serial) / threads) * (1 + 0.01 * log(threads, 2))
        idle = 0.0001 if clients < 2 * workers * size else 0
        seconds = computing + on_device + self.waiting + idle
        limits = [workers * size / seconds, self.cpus * size / (on_cpu * slowed), self.front]
        rate = min([*limits, size / on_device] if on_device else limits)
        memory = workers * (self.worker_bytes + size * (self.worker_bytes >> 6))
        return Result(rate, clients / rate, 1.3 * clients / rate, memory, rate * on_cpu * slowed / size)

    def grid(self, goal: Goal):
        space = self.space()
        loads = space.loads if goal.p99 else space.loads[-1:]
        probes = [Probe(each, each.workers * each.batch_size * load) for each in space.settings() for load in loads]
        return {probe: self.measure(probe.setting, probe.clients) for probe in probes}


def search(space, goal, measure, present=None):
    """Runs the search to its end. Gives the winner and all results."""
    results = {}
    while probe := (outcome := advance(space, goal, present, results)).next:
        assert probe not in results
        results[probe] = measure(probe)
    return outcome.winner, results


def simulate(seed, limits):
    """The winner's true rate as a share of the best, and the search's time as a share of the grid's."""
    random = Random(seed)
    surface = Surface.random(random)
    points = list(surface.grid(Goal(p99=1)).values())
    # Limits that one point of the grid meets with some room, so that there is a winner.
    anchor = random.choice(points)
    goal = Goal(anchor.p99 * 1.1 if "p99" in limits else None, int(anchor.memory * 1.1) if "memory" in limits else None)
    grid = surface.grid(goal)

    def noisy(probe):
        true = surface.measure(probe.setting, probe.clients)
        luck = random.gauss(1, 0.03 if probe.purpose is Purpose.SCOUT else 0.015)
        return Result(true.rate * luck, true.p50 / luck, true.p99 / luck, true.memory, 0.95 * true.busy_cpus)

    present = Setting(min(4, surface.cpus), surface.cpus // min(4, surface.cpus), 1)
    winner, results = search(surface.space(), goal, noisy, present)
    best = max(result.rate for result in grid.values() if goal.is_met_by(result))
    reached = surface.measure(winner.setting, winner.clients).rate if winner else 0
    return min(reached / best, 1), sum(COSTS[probe.purpose] for probe in results) / (len(grid) * COSTS[Purpose.CONFIRM])
