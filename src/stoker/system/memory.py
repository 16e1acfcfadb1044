"""How much memory there is, and how much of it each process takes. All figures are bytes."""

import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, thread_time
from typing import Literal, NamedTuple

from stoker.domain.status import ProcessMemory
from stoker.system.cgroup import PROC, field, find_hierarchy, read_file, read_number
from stoker.system.worker_sizes import WorkerSizes, usage_of

Source = Literal["cgroup", "host", "memory_limit", "learnt"]

_PAGE = os.sysconf("SC_PAGE_SIZE")
_READINGS_KEPT = 32
_CALIBRATION_SECONDS, _SHARE_OF_A_CORE = 10.0, 0.002
_LARGER_THAN_A_NEW_INTERPRETER = 32 << 20


@dataclass(frozen=True)
class MemoryReading:
    """The tightest memory limit at one moment, and what counts against it."""

    limit: int
    used: int  # without the cache that the kernel can drop at no cost to us
    source: Source
    oom_kills: int
    kills_whole_group: bool  # a memory kill takes the front too
    mapped: int = 0  # the part of `used` that the kernel would evict before it killed anything

    @property
    def free(self) -> int:
        return max(0, self.limit - self.used)


class _Budget(NamedTuple):
    limit: int
    used: int
    source: Source
    mapped: int = 0


class MemoryMeter:
    """Reads whichever of the cgroups, the host and `limit` leaves the least room, and measures workers."""

    def __init__(self, limit: int = 0, proc: Path = PROC) -> None:
        self._limit = limit
        self._last: MemoryReading | None = None
        self._meminfo, self._vmstat = proc / "meminfo", proc / "vmstat"
        self._family = _Family()
        self._sizes = WorkerSizes()
        self._learnt = 0  # a limit that no file shows
        self._tightest: deque[_Budget] = deque(maxlen=_READINGS_KEPT)
        self._groups: list[_GroupV1 | _GroupV2] = []
        if hierarchy := find_hierarchy("memory", proc):
            kind = _GroupV1 if hierarchy.version == 1 else _GroupV2
            self._groups = [kind(folder) for folder in hierarchy.folders if os.path.exists(folder / kind.USAGE)]

    def read(self, pids: Collection[int] = ()) -> MemoryReading:
        """Fast enough for the event loop. `pids` are the workers, which matter only under `limit`."""
        host = self._host()
        if not host.limit and self._last:  # with no descriptor left nothing can be read, which says nothing of memory
            return self._last
        budgets = [budget for group in self._groups if (budget := group.budget(host.limit))]
        budgets.append(host)
        if self._limit:
            used = self._family.size(pids, self._sizes.children()) + self._sizes.unmapped_files
            budgets.append(_Budget(self._limit, used, "memory_limit"))
        if self._learnt:
            budgets.append(self._groups[0].usage(self._learnt, "learnt"))
        tightest = min(budgets, key=lambda budget: budget.limit - budget.used)
        self._tightest.append(tightest)
        kills_all = any(group.kills_all() for group in self._groups)
        self._last = MemoryReading(*tightest[:3], self._oom_kills(), kills_all, tightest.mapped)
        return self._last

    def learn_limit(self) -> bool:
        """Call it after a memory kill. True if no limit that can be read explains it, so that one was learnt.

        A limit above the cgroup namespace, as on an ECS task, is hidden. Our cgroup's peak shows about where it is.
        """
        if self._limit or self._learnt or not self._groups:
            return False
        peak = self._groups[0].peak()
        if peak and all(max(peak, each.used) < each.limit * 0.85 for each in self._tightest):
            self._learnt = peak
        return bool(self._learnt)

    def front_size(self) -> int:
        return usage_of(os.getpid()).anonymous

    def size_of(self, pid: int) -> int:
        """Of a worker's process, with its descendants and its files in shared memory. 0 if it is gone."""
        return self._sizes.size_of(pid)

    def burst_of(self, pid: int) -> int:
        """The most that it has taken for a while and given back, since it loaded."""
        return usage_of(pid).burst

    def grown_outside(self, pid: int) -> tuple[int, int]:
        return self._sizes.grown_outside(pid)

    def note_loaded(self, pid: int) -> None:
        self._sizes.note_loaded(pid)

    def release(self, pid: int, took_too_much: bool, created: Collection[str] = ()) -> None:
        self._sizes.release(pid, took_too_much, created)

    def rescan(self) -> None:
        """Call it every second or so, to find the processes that a quick look has missed."""
        self._sizes.rescan()

    def calibrate(self, pids: Collection[int] = ()) -> None:
        """Blocking. Finds the workers' own children, and the pages that `read` would otherwise count twice.

        Call it when a worker has loaded, been forked or ended, and every few seconds. Free without `limit`.
        """
        if self._limit:
            self._family = _Family.measure(pids)

    def _host(self) -> _Budget:
        text = read_file(self._meminfo)
        total, available, mapped, shmem = (
            _kilobytes(text, name) for name in ("MemTotal:", "MemAvailable:", "Mapped:", "Shmem:")
        )
        return _budget(total, "host", total, available, mapped, shmem)

    def _oom_kills(self) -> int:
        kills = field(read_file(self._groups[0].events), "oom_kill") if self._groups else None
        return (field(read_file(self._vmstat), "oom_kill") or 0) if kills is None else kills


def _budget(limit: int, source: Source, charged: int, reclaimable: int, mapped: int, shmem: int) -> _Budget:
    # Mapped files could be dropped too, but they are weights and libraries that the next call reads again.
    # The kernel's count of them includes mapped shmem, which is not reclaimable and so is counted already.
    working_set = min(max(0, mapped - shmem), reclaimable)
    return _Budget(limit, max(0, charged - reclaimable + working_set), source, working_set)


def _fields(text: str, *names: str) -> Iterator[int]:
    return (field(text, name) or 0 for name in names)


class _GroupV1:
    USAGE = "memory.usage_in_bytes"

    def __init__(self, folder: Path) -> None:
        self.events = f"{folder}/memory.oom_control"
        self._folder = str(folder)

    def budget(self, host_total: int) -> _Budget | None:
        stat = read_file(f"{self._folder}/memory.stat")
        # The hierarchical figure covers the ancestors that a container cannot see.
        limit = field(stat, "hierarchical_memory_limit") or read_number(f"{self._folder}/memory.limit_in_bytes")
        if limit is None or limit >= host_total:
            return None
        return self._usage(stat, limit, "cgroup")

    def usage(self, limit: int, source: Source) -> _Budget:
        return self._usage(read_file(f"{self._folder}/memory.stat"), limit, source)

    def peak(self) -> int | None:
        return read_number(f"{self._folder}/memory.max_usage_in_bytes")

    def _usage(self, stat: str, limit: int, source: Source) -> _Budget:
        active, inactive, mapped, shmem = _fields(
            stat, "total_active_file", "total_inactive_file", "total_mapped_file", "total_shmem"
        )
        charged = read_number(f"{self._folder}/{self.USAGE}") or 0
        return _budget(limit, source, charged, active + inactive, mapped, shmem)

    def kills_all(self) -> bool:
        return False


class _GroupV2:
    USAGE = "memory.current"

    def __init__(self, folder: Path) -> None:
        self.events = f"{folder}/memory.events"
        self._folder = str(folder)
        self._has_peak = os.path.exists(folder / "memory.peak")
        self._most_seen = 0

    def budget(self, host_total: int) -> _Budget | None:
        if not self._has_peak:
            self._most_seen = max(self._most_seen, read_number(f"{self._folder}/{self.USAGE}") or 0)
        # Nothing is killed above memory.high, but without swap everything stalls.
        limits = (read_number(f"{self._folder}/{name}") for name in ("memory.max", "memory.high"))
        limit = min((limit for limit in limits if limit is not None), default=host_total)
        return self.usage(limit, "cgroup") if limit < host_total else None

    def peak(self) -> int | None:
        """Before Linux 5.19 there is no memory.peak, and the most that was seen stands in."""
        return read_number(f"{self._folder}/memory.peak") or self._most_seen

    def usage(self, limit: int, source: Source) -> _Budget:
        active, inactive, slab, mapped, shmem = _fields(
            read_file(f"{self._folder}/memory.stat"),
            *("active_file", "inactive_file", "slab_reclaimable", "file_mapped", "shmem"),
        )
        charged = read_number(f"{self._folder}/{self.USAGE}") or 0
        return _budget(limit, source, charged, active + inactive + slab, mapped, shmem)

    def kills_all(self) -> bool:
        return read_number(f"{self._folder}/memory.oom.group") == 1


class _Resident(NamedTuple):
    anonymous: int
    mapped: int  # files and shmem


def _resident(pid: int) -> _Resident | None:
    pages = read_file(f"/proc/{pid}/statm").split()
    if not pages or pages[1] == "0":
        return None
    return _Resident((int(pages[1]) - int(pages[2])) * _PAGE, int(pages[2]) * _PAGE)


def _measure(pid: int) -> tuple[ProcessMemory, _Resident] | None:
    # Both from one reading: what a handler took or freed between two would be miscounted until the next.
    memory, anonymous = _walk_pages(pid)
    if not (memory.rss and (now := _resident(pid))):
        return None
    mapped = memory.rss - anonymous if now.mapped else 0  # gVisor's statm gives only the total
    return memory, _Resident(memory.rss - mapped, mapped)


class _Family:
    """The size of this process and its descendants: one exact, slow measurement plus the cheap growth since."""

    def __init__(self) -> None:
        self._measured: dict[int, tuple[ProcessMemory, _Resident]] = {}
        self._shared = 0  # pages that several of them map, counted once
        self._most_mapped = 0

    @classmethod
    def measure(cls, pids: Collection[int]) -> "_Family":
        import psutil

        family = cls()
        for pid in {os.getpid(), *pids, *(child.pid for child in psutil.Process().children(recursive=True))}:
            if found := _measure(pid):
                memory, resident = family._measured[pid] = found
                family._shared += memory.pss - memory.private
                family._most_mapped = max(family._most_mapped, resident.mapped)
        return family

    def size(self, pids: Collection[int], children: Iterable[tuple[int, int]]) -> int:
        """`children` are the workers' descendants, each with its size."""
        newcomer = ProcessMemory(), _Resident(0, self._most_mapped)
        private = sum(size for pid, size in children if pid not in self._measured)
        still_shared = newly_mapped = 0
        for pid in {os.getpid(), *pids, *self._measured}:
            if now := _resident(pid):
                is_large_and_new = pid not in self._measured and now.anonymous > _LARGER_THAN_A_NEW_INTERPRETER
                if is_large_and_new and (found := _measure(pid)):
                    # It may be a fork, whose pages are counted already as its parent's.
                    own = ProcessMemory(private=min(found[0].private, found[1].anonymous))
                    self._measured[pid] = own, _Resident(found[1].anonymous, self._most_mapped)
                memory, then = self._measured.get(pid, newcomer)
                private += max(0, memory.private + now.anonymous - then.anonymous)
                still_shared += memory.shared
                # Workers map the same libraries and weights, so the largest growth stands for all.
                newly_mapped = max(newly_mapped, now.mapped - then.mapped)
        return private + min(self._shared, still_shared) + newly_mapped


class OwnMemory:
    """Owns the measurement of this process and its descendants, for where no limit counts them."""

    def __init__(self) -> None:
        self._family = _Family()
        self._pids: set[int] = set()
        self._good_until = 0.0

    def is_stale(self, pids: set[int]) -> bool:
        return pids != self._pids or monotonic() > self._good_until

    def calibrate(self, pids: set[int]) -> None:
        """Blocking. `pids` are the workers."""
        began = thread_time()
        self._family, self._pids = _Family.measure(pids), pids
        self._good_until = monotonic() + max(_CALIBRATION_SECONDS, (thread_time() - began) / _SHARE_OF_A_CORE)

    def size(self, pids: set[int]) -> int:
        """Fast enough for the event loop. Pages that several processes share count once."""
        return self._family.size(pids, ())


def _kilobytes(text: str, *names: str) -> int:
    return sum(_fields(text, *names)) * 1024


def process_memory(pid: int) -> ProcessMemory:
    """Blocking: the kernel walks every page. Zeros if the process is gone."""
    return _walk_pages(pid)[0]


def _walk_pages(pid: int) -> tuple[ProcessMemory, int]:
    """Also gives the anonymous part."""
    text = read_file(f"/proc/{pid}/smaps_rollup") or read_file(f"/proc/{pid}/smaps")
    totals = dict.fromkeys(("Rss", "Pss", "Private_Clean", "Private_Dirty", "Anonymous"), 0)
    for line in text.splitlines():
        name, _, value = line.partition(":")
        if name in totals:
            totals[name] += int(value.split()[0]) * 1024
    private = totals["Private_Clean"] + totals["Private_Dirty"]
    memory = ProcessMemory(rss=totals["Rss"], pss=totals["Pss"], private=private, shared=totals["Rss"] - private)
    return memory, totals["Anonymous"]


def raise_oom_score(pid: int, proc: Path = PROC) -> None:
    """Makes the kernel kill this process, or a larger one like it, before the front. Its children inherit that.

    The score also ranks it among a node's other pods, so it rises by no more than it takes: 1000 outweighs any
    difference in size. It does not rise at all where a kill takes the whole container anyway.
    """
    hierarchy = find_hierarchy("memory", proc)
    if hierarchy and any(read_number(folder / "memory.oom.group") == 1 for folder in hierarchy.folders):
        return
    with suppress(OSError, ValueError):
        ours = int(read_file(proc / "self/oom_score_adj"))
        (proc / f"{pid}/oom_score_adj").write_text(str(min(ours + 1000, 1000)))
