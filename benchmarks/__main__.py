"""`python -m benchmarks`."""

import argparse
import resource
import signal
import sys
import time
from collections.abc import Callable

from benchmarks import peers, report
from benchmarks.errors import BenchmarkError
from benchmarks.groups import (
    batches,
    bodies,
    defaults,
    echo,
    embeddings,
    growth,
    grpc_echo,
    many_models,
    memory,
    overload,
    ray,
    scale,
    sharing,
    soak,
    startup,
    tensors,
    tuning,
)
from benchmarks.lab import Case, Cases, Lab
from benchmarks.launch import ALL_SERVERS, JVM_SERVERS

# In the order in which they run: those that share warm servers come first.
GROUPS: dict[str, Callable[[Lab], Cases]] = {
    "echo": echo.run,
    "bodies": bodies.run,
    "grpc": grpc_echo.run,
    "tensors": tensors.run,
    "distilbert": defaults.run,
    "mixed": batches.run_mixed,
    "mixed-best": batches.run_mixed_best,
    "pictures": batches.run_pictures,
    "alike": batches.run_alike,
    "embeddings": embeddings.run,
    "startup": startup.run,
    "scale": scale.run,
    "registers": scale.run_registers,
    "overload": overload.run,
    "memory": memory.run,
    "many": many_models.run,
    "thousand": many_models.run_thousand,
    "sharing": sharing.run,
    "tuning": tuning.run,
    "growth": growth.run,
    "ray": ray.run,
    "soak": soak.run,
}
ONLY_BY_NAME = ("thousand", "ray", "soak")
DEFAULT_GROUPS = [group for group in GROUPS if group not in ONLY_BY_NAME]
WITH_PEERS = {"echo", "bodies", "grpc", "distilbert", "mixed", "mixed-best", "pictures", "startup", "memory", "many"}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measures Stoker beside its peers.")
    add = parser.add_argument
    add(
        "groups",
        nargs="*",
        metavar="GROUP",
        help=f"any of {', '.join(GROUPS)} (default: all but {', '.join(ONLY_BY_NAME)})",
    )
    add("--seconds", type=int, default=3, metavar="N", help="the length of one measurement (default: 3)")
    add("--rounds", type=int, default=3, metavar="N", help="measurements of each contender (default: 3)")
    add("--jvm-warm-up", type=int, default=30, metavar="N", help="seconds of load before a JVM is timed (default: 30)")
    add("--soak-requests", type=int, default=2_000_000, metavar="N", help="the least in a soak (default: 2000000)")
    add("--only", type=lambda text: text.split(","), default=ALL_SERVERS, metavar="A,B", help=", ".join(ALL_SERVERS))
    args = parser.parse_args()
    for given, known in ((args.groups, GROUPS), (args.only, ALL_SERVERS)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    if min(args.seconds, args.rounds, args.jvm_warm_up, args.soak_requests) < 1:
        parser.error("--seconds, --rounds, --jvm-warm-up and --soak-requests must be 1 or more")
    return args


def _prepare(lab: Lab, groups: list[str]) -> None:
    peers.require("wrk", "wrk")
    if "grpc" in groups:
        peers.require("h2load", "nghttp2-client")
    if lab.among(*JVM_SERVERS):
        peers.require("java", "default-jre-headless")
    for peer in lab.among(*peers.REQUIREMENTS):
        peers.install(peer)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


def _measure(lab: Lab, groups: list[str]) -> bool:
    """A group that fails keeps its earlier results, and does not cost the other groups theirs."""
    measured: dict[str, Case] = {}
    complete = True
    for group in groups:
        print(f"Running {group}", flush=True)
        began = time.monotonic()
        try:
            cases = {name: case for name, case in GROUPS[group](lab) if case.samples}
        except BenchmarkError as error:
            print(f"{group} failed. {error}", file=sys.stderr, flush=True)
            complete = False
            continue
        if cases:
            report.save(group, cases, lab)
            report.summarise(GROUPS)
            print(f"{report.figure_table(cases)}{group} took {time.monotonic() - began:.0f} s\n", flush=True)
            measured |= cases
    if measured:
        print(f"{report.target_table(measured)}\nAll results are in {report.FOLDER}")
    return complete


def main() -> int:
    args = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    groups = [group for group in GROUPS if group in (args.groups or DEFAULT_GROUPS)]
    needed_by = dict.fromkeys(peers.REQUIREMENTS, WITH_PEERS) | {"infinity": {"embeddings"}, "pytriton": {"tensors"}}
    servers = [name for name in args.only if name not in needed_by or needed_by[name].intersection(groups)]
    lab = Lab(servers, args.seconds, args.rounds, args.jvm_warm_up, args.soak_requests)
    failed = False
    try:
        _prepare(lab, groups)
        failed = not _measure(lab, groups)
        return int(failed)
    except BenchmarkError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        lab.close(keep_logs=failed)


if __name__ == "__main__":
    sys.exit(main())
