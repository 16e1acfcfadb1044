"""DistilBERT on each server as it comes: no model YAML, and the server's own worker and thread counts."""

from contextlib import ExitStack
from functools import partial

from benchmarks import distilbert, wrk
from benchmarks.distilbert import REVIEW, UNTUNED
from benchmarks.lab import CORES, Case, Cases, Lab
from benchmarks.launch import SERVERS

CONNECTIONS = min(4 * CORES, 96)  # enough for a worker on each core, and within the default queue


def run(lab: Lab) -> Cases:
    with ExitStack() as stack:
        bare = stack.enter_context(distilbert.bare_loop(lab))
        # One worker for each core is what a JVM server gives a model that is named at start.
        servers = [
            stack.enter_context(lab.serving(name, UNTUNED, REVIEW, jvm_workers=CORES)) for name in lab.among(*SERVERS)
        ]
        for server in servers:
            distilbert.check_mixed_requests(server, UNTUNED)
            wrk.checked(server, REVIEW, 1, CONNECTIONS)
        best, arrangements = bare.try_arrangements(lab)
        contenders = {server.name: partial(lab.rate, server, REVIEW, CONNECTIONS) for server in servers}
        rates = lab.in_turns({**contenders, "bare loop": partial(bare.rate, best, lab.seconds)})
    yield "distilbert", Case("DistilBERT, default settings", "requests/s", rates)
    yield "distilbert_bare", Case("DistilBERT in a bare loop, by processes and threads", "requests/s", arrangements)
