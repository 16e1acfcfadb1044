"""Models that run in batches, with 64 connections. Every contender answers the same requests."""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from benchmarks import distilbert, pictures, wrk
from benchmarks.lab import CORES, Case, Cases, Lab, Samples
from benchmarks.server import Server
from benchmarks.work import MODELS, SMALL_JSON, Model, Request, workers

BATCH_SIZE, CONNECTIONS = 16, 64
# With two workers, as many requests wait as are being computed.
ARRANGEMENT = distilbert.Arrangement(min(2, CORES), max(1, CORES // 2))
PEERS = ("torchserve", "mosec", "litserve")
IN_ORDER = "full batches in order"
LEARNING = {"batchSize": BATCH_SIZE, "maxBatchDelay": "auto"}
# With batching on, an idle LitServe takes a third of a core, which every contender but itself would pay for.
_PAUSED_BETWEEN_TURNS = {"litserve"}
_WARM_UP, _LEARNING_WARM_UP = 32, 256  # requests
_WARM_UP_SEED = 1000  # that of no round

Send = Callable[[Sequence[bytes]], wrk.Load]


def run_mixed(lab: Lab) -> Cases:
    """DistilBERT on texts of mixed lengths, with the same batch size on every server."""
    with ExitStack() as stack:
        contenders = {
            name: stack.enter_context(_sentiment(lab, name, LEARNING if name == "stoker" else _in_order(BATCH_SIZE)))
            for name in lab.among("stoker", *PEERS)
        }
        rates, p99s = _in_turns(lab, contenders, distilbert.mixed_bodies, _requests(lab), _fewer_rounds(lab))
    title = f"DistilBERT, mixed lengths, batch size {BATCH_SIZE}"
    yield "mixed", Case(title, "requests/s", rates)
    yield "mixed_p99", Case(f"{title}, p99", "ms", p99s)


def run_mixed_best(lab: Lab) -> Cases:
    """The same, with the batch size that suits each peer best."""
    tried: Samples = {}
    with ExitStack() as stack:
        contenders = {name: stack.enter_context(_at_its_best(lab, name, tried)) for name in lab.among(*PEERS)}
        for name in lab.among("stoker"):
            contenders[name] = stack.enter_context(_sentiment(lab, name, LEARNING))
        count = _requests(lab) + CONNECTIONS  # the rates are closer here
        rates, p99s = _in_turns(lab, contenders, distilbert.mixed_bodies, count, _fewer_rounds(lab))
    title = "DistilBERT, mixed lengths, each peer's best batch size"
    yield "mixed_best", Case(title, "requests/s", rates)
    yield "mixed_best_p99", Case(f"{title}, p99", "ms", p99s)
    yield "mixed_tried", Case("DistilBERT, mixed lengths, the batch sizes that were tried", "requests/s", tried)


def run_pictures(lab: Lab) -> Cases:
    """ResNet-18, for which a file's size says next to nothing about its cost. LitServe takes no binary body."""
    with ExitStack() as stack:
        contenders = {}
        for label, name, batching in _with_reference(lab, "torchserve", "mosec"):
            model = pictures.resnet("resnet", *ARRANGEMENT, **batching)
            contenders[label] = stack.enter_context(_serving(lab, name, model, pictures.portrait(model)))
            contenders[label](pictures.mixed(_WARM_UP, _WARM_UP_SEED))
        rates, _ = _in_turns(lab, contenders, pictures.mixed, _requests(lab), _fewer_rounds(lab))
    yield "pictures", Case(f"ResNet-18, pictures of mixed sizes, batch size {BATCH_SIZE}", "requests/s", rates)


def run_alike(lab: Lab) -> Cases:
    """Work on which learning can gain nothing, and must lose nothing."""
    with ExitStack() as stack:
        one_length, fixed_cost = {}, {}
        for label, name, batching in _with_reference(lab):
            model = distilbert.tuned("sentiment", ARRANGEMENT, **batching)
            one_length[label] = stack.enter_context(_serving(lab, name, model, distilbert.REVIEW))
            one_length[label]([distilbert.REVIEW.body] * _WARM_UP)
            model = Model("echo", MODELS / "fixed_cost.py", {**workers(ARRANGEMENT.processes), **batching})
            fixed_cost[label] = stack.enter_context(_serving(lab, name, model, SMALL_JSON))
        distilbert_rates, _ = _in_turns(
            lab, one_length, lambda count, _: [distilbert.REVIEW.body] * count, _requests(lab), lab.rounds + 1
        )
        fixed_rates, _ = _in_turns(lab, fixed_cost, distilbert.mixed_bodies, 16 * _requests(lab), _fewer_rounds(lab))
    yield "one_length", Case(f"DistilBERT, one length, batch size {BATCH_SIZE}", "requests/s", distilbert_rates)
    yield "fixed_cost", Case("Mixed lengths, 20 ms for any batch", "requests/s", fixed_rates)


def _in_order(batch_size: int) -> dict[str, Any]:
    """A server that is given no batch size leaves its batching code out altogether."""
    return {"batchSize": batch_size, "maxBatchDelay": 10} if batch_size > 1 else {}


def _with_reference(lab: Lab, *peers: str) -> list[tuple[str, str, dict[str, Any]]]:
    """Each contender's label, server and batching. The reference is Stoker with a delay, which turns learning off."""
    everyone = [("stoker", "stoker", LEARNING), (IN_ORDER, "stoker", _in_order(BATCH_SIZE))]
    everyone += [(peer, peer, _in_order(BATCH_SIZE)) for peer in peers]
    return [each for each in everyone if lab.among(each[1])]


def _requests(lab: Lab) -> int:
    return CONNECTIONS * lab.seconds


def _fewer_rounds(lab: Lab) -> int:
    """One measurement takes up to 20 s here."""
    return max(1, lab.rounds - 1)


@contextmanager
def _serving(
    lab: Lab, name: str, model: Model, request: Request, check: Callable[[Server, Model], None] | None = None
) -> Iterator[Send]:
    with lab.serving(name, model, request, ARRANGEMENT.processes) as server:

        def send(bodies: Sequence[bytes]) -> wrk.Load:
            server.signal_all(signal.SIGCONT)
            load = wrk.each_once(server, request, bodies, CONNECTIONS)
            if name in _PAUSED_BETWEEN_TURNS:
                server.signal_all(signal.SIGSTOP)
            return load

        if check:
            check(server, model)
        yield send


@contextmanager
def _sentiment(lab: Lab, name: str, batching: Mapping[str, Any]) -> Iterator[Send]:
    """A warm server. Stoker has also run the batches that it learns from."""
    distilbert.download()
    model = distilbert.tuned(f"mixed{batching.get('batchSize', 1)}", ARRANGEMENT, **batching)
    with _serving(lab, name, model, distilbert.REVIEW.to(model), distilbert.check_mixed_requests) as send:
        send(distilbert.mixed_bodies(_LEARNING_WARM_UP if name == "stoker" else _WARM_UP, _WARM_UP_SEED))
        yield send


@contextmanager
def _at_its_best(lab: Lab, name: str, tried: Samples) -> Iterator[Send]:
    """Doubles the batch size, from 1, for as long as that serves more."""
    with ExitStack() as kept:
        best_rate = 0.0
        for batch_size in (1, 2, 4, 8, 16):
            with ExitStack() as trial:
                send = trial.enter_context(_sentiment(lab, name, _in_order(batch_size)))
                rate = send(distilbert.mixed_bodies(_requests(lab) // 2)).rate
                tried[f"{name}, batch size {batch_size}"] = [rate]
                if rate <= best_rate:
                    break
                kept.close()
                kept.push(trial.pop_all())
                best, best_rate = send, rate
        yield best


def _in_turns(
    lab: Lab, contenders: Mapping[str, Send], bodies: Callable[[int, int], Sequence[bytes]], count: int, rounds: int
) -> tuple[Samples, Samples]:
    """Rates and p99 latencies. Each round has bodies of its own, from `bodies(count, seed)`."""
    by_round = [bodies(count, seed) for seed in range(rounds)]
    p99s: Samples = {name: [] for name in contenders}

    def rate(name: str) -> float:
        load = contenders[name](by_round[len(p99s[name])])
        p99s[name].append(load.p99_ms)
        return load.rate

    return lab.in_turns({name: partial(rate, name) for name in contenders}, rounds), p99s
