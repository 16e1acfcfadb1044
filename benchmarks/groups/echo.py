"""The server's own cost: a small JSON body and a handler that does nothing."""

from contextlib import ExitStack
from functools import partial

from benchmarks import wrk
from benchmarks.lab import Case, Cases, Lab
from benchmarks.launch import SERVERS, Setup
from benchmarks.server import Server
from benchmarks.work import SMALL_JSON, TYPED_ECHO


def run(lab: Lab) -> Cases:
    servers = {name: lab.standing(name) for name in lab.among(*SERVERS)}
    with ExitStack() as stack:
        if "stoker" in servers:
            typed = servers["stoker, typed"] = stack.enter_context(
                lab.running(Setup("stoker", [TYPED_ECHO]), SMALL_JSON)
            )
            lab.warm(typed, SMALL_JSON)
        yield from _measure(lab, servers)


def _measure(lab: Lab, servers: dict[str, Server]) -> Cases:
    rates = lab.in_turns({name: partial(lab.rate, server, SMALL_JSON) for name, server in servers.items()})
    yield "echo", Case("Echo, 32 connections", "requests/s", rates)

    def median(server: Server) -> float:
        return wrk.checked(server, SMALL_JSON, 1, connections=1).median_ms

    # The cost of waking a core drifts from second to second, so the turns are short and many.
    medians = lab.in_turns(
        {name: partial(median, server) for name, server in servers.items()}, lab.rounds * lab.seconds
    )
    yield "latency", Case("Echo, one connection, median", "ms", medians)
