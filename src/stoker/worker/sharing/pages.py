"""Decides whether a block's pages can be replaced by a file's without anything noticing.

Only a block for which glibc made a mapping of its own qualifies. `free` unmaps such a block, so the file's pages never
return to an allocator, and `realloc` copies it, because `mremap` refuses to grow a range of several mappings. Pages of
a heap would be used again, and jemalloc and tcmalloc expect zeros after MADV_DONTNEED, where a file gives its content.
Keeping the owner alive would not prevent that: `resize_` and `share_memory_` free the memory of a live tensor.
"""

from __future__ import annotations

import bisect
import ctypes
import os
import stat
import struct
from contextlib import suppress
from mmap import PAGESIZE
from typing import NamedTuple

from stoker.worker.sharing.blocks import Block

CHUNK_HEADER = struct.Struct("NN")  # glibc's: the size of the previous chunk, then this one's size and flags
_IS_MMAPPED = 2
# Any other flag in smaps, such as locked or wiped on fork, is a property that a new mapping would lose.
_ORDINARY_FLAGS = frozenset(("rd", "wr", "mr", "mw", "me", "ac", "sd", "nr", "hg", "nh", "mg"))
_HARMLESS_DEVICES = frozenset((1, 4, 5, *range(136, 144)))  # major numbers: /dev/null and its kin, and terminals

_libc = ctypes.CDLL(None)


class _Region(NamedTuple):
    """One anonymous private mapping."""

    start: int
    end: int
    is_ordinary: bool


class AnonymousMemory:
    """The process's private memory that no file backs, as it was when this object was made."""

    def __init__(self) -> None:
        self._regions: list[_Region] = []
        with open("/proc/self/smaps", errors="replace") as smaps:
            for line in smaps:
                if not line[0].isupper():
                    span, permissions, _, _, inode = line.split()[:5]
                elif line.startswith("VmFlags:") and permissions == "rw-p" and inode == "0":
                    start, end = (int(address, 16) for address in span.split("-"))
                    self._regions.append(_Region(start, end, _ORDINARY_FLAGS.issuperset(line.split()[1:])))

    def holds(self, block: Block) -> bool:
        """False for memory that is shared or mapped from a file already."""
        return bool(self._covering(block.address, block.address + block.size))

    def holds_header(self, block: Block) -> bool:
        return bool(self._covering(header_address(block), block.address))

    def is_special(self, block: Block) -> bool:
        """Whether any part of the block is locked, or marked with `madvise`."""
        return not all(region.is_ordinary for region in self._covering(block.address, block.address + block.size))

    def _covering(self, start: int, end: int) -> list[_Region]:
        """Empty unless they cover the whole range. numpy's advice to use huge pages splits a block's mapping."""
        index = bisect.bisect_left(self._regions, (start + 1,)) - 1
        regions = []
        for region in map(self._regions.__getitem__, range(max(index, 0), len(self._regions))):
            if not region.start <= start < region.end:
                break
            regions.append(region)
            if end <= region.end:
                return regions
            start = region.end
        return []


def whole_pages(block: Block) -> tuple[int, int]:
    """The address and size of the pages that hold nothing but the block."""
    start = block.address + -block.address % PAGESIZE
    return start, (block.address + block.size - start) // PAGESIZE * PAGESIZE


def header_address(block: Block) -> int:
    """Where the mapping starts, if glibc made one for this block."""
    return (block.address - CHUNK_HEADER.size) // PAGESIZE * PAGESIZE


def has_own_mapping(block: Block, header: bytes) -> bool:
    """Whether the bytes at `header_address` describe a mapping that ends with this block."""
    previous, size = CHUNK_HEADER.unpack(header)
    spare = header_address(block) + size - _IS_MMAPPED - (block.address + block.size)
    return bool(previous == 0 and size % PAGESIZE == _IS_MMAPPED and 0 <= spare <= 2 * PAGESIZE)


def is_mostly_resident(block: Block) -> bool:
    """A fresh `numpy.zeros` or `torch.empty` costs no memory, and would once it had been copied to a file."""
    address, size = whole_pages(block)
    states = ctypes.create_string_buffer(size // PAGESIZE)
    if _libc.mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), states) != 0:
        return False
    return 2 * states.raw.count(0) < len(states)


def process_obstacle() -> str | None:
    """Why no block of this process may be touched, as a clause."""
    if not _malloc_is_glibcs():
        return "the worker does not use glibc's malloc. If LD_PRELOAD names another allocator, remove that."
    # A device goes on using the pages that it has pinned, and the kernel does not say which those are.
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            status = os.fstat(int(descriptor))
            if stat.S_ISCHR(status.st_mode) and os.major(status.st_rdev) not in _HARMLESS_DEVICES:
                return f"the worker uses {os.readlink(f'/proc/self/fd/{descriptor}')}, which may have pinned them."
    with open("/proc/self/status", errors="replace") as lines:
        if any(line.startswith("VmPin:") and int(line.split()[1]) for line in lines):
            return "the worker has pinned memory, and they may be part of it."
    return None


def _malloc_is_glibcs() -> bool:
    if not hasattr(_libc, "gnu_get_libc_version"):
        return False
    # Every allocator replaces calloc too. In Debian's Python, which is linked at a fixed address, malloc is a stub.
    in_use, glibcs = (ctypes.cast(library.calloc, ctypes.c_void_p) for library in (_libc, ctypes.CDLL("libc.so.6")))
    return in_use.value == glibcs.value
