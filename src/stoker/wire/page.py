"""A page of memory that the front and one worker share. It costs no system call, and outlives the worker.

Stack dumps are appended to the same file, after the page.
"""

from __future__ import annotations

import mmap
import signal
from typing import NamedTuple

SIZE = mmap.PAGESIZE

# The slots, each a 64-bit integer.
STARTED = 0  # the batch that the worker took up last
RECALLED = 1  # the worker skips every batch up to this one
STAGE = 2
GPU_ALLOCATED = 3  # bytes in torch's tensors, on all of the process's GPUs
GPU_RESERVED = 4  # the same with torch's cache
# Running totals for the batches that were answered. A batch counts once for each of its requests.
DECODE_MICROSECONDS, HANDLER_MICROSECONDS, ENCODE_MICROSECONDS = 5, 6, 7
_CANCELLED = 8  # and all that follow: for each index, the latest batch in which nobody waits for that call

# Stages. Before the first, a request for the stack would kill the worker.
ATTACHED, IMPORTED = 1, 2

EVERYTHING = 2**63 - 1

# Real-time signals, because handlers use SIGUSR1 and SIGUSR2 for their own ends.
ASK_FOR_STACK = signal.SIGRTMIN + 10  # answered between two bytecodes, which is always safe
DEMAND_STACK = signal.SIGRTMIN + 11  # answered from C, even while the GIL is held


class Descriptors(NamedTuple):
    """What a worker is given, in this order."""

    channel: int
    page: int
    lifeline: int
    stdout: int
    stderr: int


def map_slots(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, SIZE)).cast("q")


def cancel(slots: memoryview, batch: int, index: int) -> None:
    """For the running batch of a worker that runs one at a time. Only its first 500 calls or so have a slot."""
    if _CANCELLED + index < len(slots):
        slots[_CANCELLED + index] = batch


def is_cancelled(slots: memoryview, batch: int, index: int) -> bool:
    return _CANCELLED + index < len(slots) and slots[_CANCELLED + index] == batch
