"""The CPU time and memory that a trial's workers take."""

import contextlib
from collections.abc import Sequence

import psutil

from stoker.system.cgroup import PROC, read_file
from stoker.system.memory import process_memory
from stoker.system.worker_sizes import usage_of


def cpu_seconds_wanted(pids: Sequence[int]) -> float:
    """The time that they ran or waited for a CPU. A CPU that another process keeps busy is no room for a worker."""
    total = 0.0
    for pid in pids:
        with contextlib.suppress(psutil.Error, OSError):
            total += sum(psutil.Process(pid).cpu_times()[:2])
            for thread in (PROC / str(pid) / "task").iterdir():
                if figures := read_file(thread / "schedstat").split():
                    total += int(figures[1]) / 1e9
    return total


def memory_of(workers: Sequence[int]) -> int:
    """Each process's own memory at its peak, and once what they share. Blocking."""
    pids = list(workers)
    for pid in workers:
        with contextlib.suppress(psutil.Error):
            pids += [child.pid for child in psutil.Process(pid).children(recursive=True)]
    sizes = list(map(process_memory, pids))
    peaks = sum(usage_of(pid).burst for pid in workers)
    return sum(size.private for size in sizes) + max((size.shared for size in sizes), default=0) + peaks
