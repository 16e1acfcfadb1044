"""What waits to be logged. An event is a bare tuple, since several are made for each request.

Each starts with its kind and its time in seconds since the epoch. The rest is given beside the kind.
"""

from collections.abc import Callable
from typing import Any

Event = tuple[Any, ...]

REQUEST = 0  # client, method, target, HTTP version, status, seconds, the model's version
RPC = 1  # peer, method, status, seconds, the model's version
CALL = 2  # model, version, seconds in the queue, seconds in all
BATCH = 3  # model, request ids, handler's seconds, worker's seconds
SAMPLES = 4  # model, the handler's metric samples
READING = 5  # a server metric's name, its dimensions' values, its value
OUTPUT = 6  # worker, stream, lines
MESSAGE = 7  # level, text
SAID = 8  # text

# A topic is a logger at one level: the smallest thing that a log configuration can route.
ACCESS, SERVER_METRICS, MODEL_METRICS, STDOUT, STDERR, DEBUG, INFO, WARN, ERROR, SPEECH = range(10)
# The same lines with no level, thread or logger, as their own files have them.
BRIEF = {ACCESS: 10, SERVER_METRICS: 11, MODEL_METRICS: 12}
ESSENTIAL = frozenset({DEBUG, INFO, WARN, ERROR, SPEECH})

# A topic, and one or more whole lines.
Entry = tuple[int, str]
Renderer = Callable[[list[Event]], list[Entry]]


def topic_of(level: int) -> int:
    """For a level of `logging`."""
    return min(max(DEBUG + level // 10 - 1, DEBUG), ERROR)
