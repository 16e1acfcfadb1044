"""The states of a worker, the moves between them, and who asks for each.

    LOADING ──► SERVING ──► OUTGOING ──► DRAINING ──► KILLED ──► GONE
       │           │            │           ▲           ▲
       │           ├────────────│───────────┘           │
       └───────────┴────────────┴───────────────────────┘

Only `Worker` makes a move, in the method named below, and a move that is not in `MOVES` is an error.

    To        Method           Who calls it, and when
    LOADING   (created)        The pool, when it has fewer workers than it wants and there is room.
    SERVING   begin_serving    The pool, when the handler has loaded and answered its warm-up requests.
    OUTGOING  await_successor  The pool, when asked for a replacement that can wait: by the recycler for a slow leak, by
                               the failure handler for a worker that fails every call, or for a reload.
    DRAINING  drain            The pool, when the worker is surplus or evicted, when its successor is ready, or
                               when asked for a replacement at once. The failure handler, when a call has timed out.
    KILLED    stop             The pool's lifecycle, when the worker has drained.
              kill             The pool, when a load has failed or is not wanted, or when the model is closed. The
                               lifecycle, when a process has died. The governor, when memory runs out. The failure
                               handler, once it has the stack of a call that timed out.
    GONE      mark_gone        The pool, when the processes have ended and their memory is free.

An OUTGOING worker whose successor never loads goes on serving. From the first move past SERVING, a worker has one
`StopReason`. Each later move may bring a new one, which replaces it.
"""

from dataclasses import dataclass
from enum import Enum

from stoker.domain.incident import Incident, MemoryFigures
from stoker.domain.status import WorkerState


class State(Enum):
    """Where a worker is in its life."""

    LOADING = "loading"  # its handler is being imported, initialised or warmed up
    SERVING = "serving"  # it takes calls
    OUTGOING = "outgoing"  # it takes calls until its successor is ready
    DRAINING = "draining"  # it finishes the calls and sequences that it has, and takes no others
    KILLED = "killed"  # its processes have died or have been told to end, and may still hold memory
    GONE = "gone"


MOVES = {
    State.LOADING: {State.SERVING, State.KILLED},
    State.SERVING: {State.OUTGOING, State.DRAINING, State.KILLED},
    State.OUTGOING: {State.DRAINING, State.KILLED},
    State.DRAINING: {State.DRAINING, State.KILLED},  # it drains again when a more urgent reason comes up
    State.KILLED: {State.GONE},
    State.GONE: set(),
}

# The management API has only TorchServe's three words.
SHOWN_AS = {
    State.LOADING: WorkerState.LOADING,
    State.SERVING: WorkerState.READY,
    State.OUTGOING: WorkerState.READY,
    State.DRAINING: WorkerState.UNLOADING,
    State.KILLED: WorkerState.UNLOADING,
    State.GONE: WorkerState.UNLOADING,
}


class IllegalMove(RuntimeError):
    """A bug in the engine: it asked for a move that is not in the table."""


class Cause(Enum):
    """Why a worker stops."""

    SURPLUS = "surplus"  # fewer workers are wanted
    EVICTED = "evicted"  # another model needs its room
    CLOSED = "closed"  # the model was unregistered, or the server stops
    RELOAD = "reload"  # the model's files have changed
    MAX_REQUESTS = "max_requests"
    MAX_WORKER_MEMORY = "max_worker_memory"
    MEMORY_LEAK = "memory_leak"
    FAILING = "failing"  # every recent call has failed
    POISONED = "poisoned"  # an error has left the process unusable
    TIMEOUT = "timeout"
    NO_MEMORY = "no_memory"  # the server was about to run out
    LOAD_FAILED = "load_failed"
    DIED = "died"  # a process ended without being told to


@dataclass(frozen=True)
class StopReason:
    """Why a worker stops, with the evidence that there was at the time."""

    cause: Cause
    is_urgent: bool = False  # its open sequences cannot be waited for
    incident: Incident | None = None
    memory: MemoryFigures | None = None
