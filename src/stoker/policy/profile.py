"""Turns py-spy's samples of a worker into the stacks that served requests, and finds their hottest lines."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

_FRAME = re.compile(r"(.*?) \((.*?)(?::(\d+))?\)(?:;|$)")
_SERVING, _CHANNEL = "/stoker/worker/serving.py", "/stoker/worker/channel.py"


class Frame(NamedTuple):
    """One line of one function."""

    function: str
    file: str
    line: int


Stack = tuple[Frame, ...]  # the outermost first
Stacks = Counter[Stack]


class Samples(NamedTuple):
    """What some workers were seen doing."""

    busy: Stacks
    idle: int  # samples in which a worker waited for a request
    turns: int  # all samples of the threads that serve, idle or not


def read_folded(text: str) -> Stacks:
    """py-spy's raw format: on each line, frames between semicolons, and then their count."""
    stacks: Stacks = Counter()
    for line in text.splitlines():
        frames, _, count = line.rpartition(" ")
        stack = tuple(Frame(function, file, int(number or 0)) for function, file, number in _FRAME.findall(frames))
        if stack and count.isdecimal():
            stacks[stack] += int(count)
    return stacks


def select(every_thread: Stacks, running_threads: Stacks) -> Samples:
    """Takes the thread that serves by the clock, and any other only while it runs.

    A handler that waits for a database is slow there, though it uses no CPU. A pool's idle thread delays nobody.
    """
    busy: Stacks = Counter({stack: count for stack, count in running_threads.items() if not _serves(stack)})
    idle = turns = 0
    for stack, count in every_thread.items():
        if _serves(stack):
            turns += count
            stack = stack[next(at for at, frame in enumerate(stack) if frame.file.endswith(_SERVING)) :]
            if _is_idle(stack):
                idle += count
            else:
                busy[stack] += count
    return Samples(busy, idle, turns)


def hottest(stacks: Stacks, is_wanted: Callable[[Frame], bool] = lambda _: True) -> list[tuple[Frame, float]]:
    """Each sample counts for the innermost wanted line of its stack. Gives shares of all samples, the largest first."""
    counts: Counter[tuple[str, int]] = Counter()
    frames: dict[tuple[str, int], Frame] = {}
    for stack, count in stacks.items():
        if inner := next(filter(is_wanted, reversed(stack)), None):
            # A comprehension has a frame of its own, on a line of the function that holds it.
            place = inner.file, inner.line
            frames[place] = inner._replace(function=inner.function.partition(".<locals>.<")[0])
            counts[place] += count
    return [(frames[place], count / stacks.total()) for place, count in counts.most_common()]


def _serves(stack: Stack) -> bool:
    """An async handler's worker reads its socket on a second thread, which runs none of the handler."""
    return any(frame.file.endswith(_SERVING) and "listen" not in frame.function for frame in stack)


def _is_idle(stack: Stack) -> bool:
    """An event loop that waits counts as idle, even while requests await something, since it could take more."""
    inner = stack[-1]
    if stack[0].function == "serve_concurrently":
        return inner.file.endswith("/selectors.py") and len(stack) <= 4
    return inner.file.endswith(_CHANNEL) and inner.function.endswith("readinto")
