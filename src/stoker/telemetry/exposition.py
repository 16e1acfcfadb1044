"""The metrics page. Imported at the first scrape, and run off the event loop.

The loop goes on counting meanwhile, so each table is copied in one step before it is walked.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

from stoker.config import metrics_yaml
from stoker.domain.incident import Kind
from stoker.domain.status import Health, ModelState, ModelStatus, WorkerState
from stoker.policy.memory import Room
from stoker.system.gpus import gpu_memory_by_pid
from stoker.system.memory import process_memory
from stoker.telemetry.catalogue import Catalogue
from stoker.telemetry.handler_series import BUCKETS, HandlerSeries, Series, prometheus_name
from stoker.telemetry.page_text import page_text
from stoker.telemetry.tally import BATCH_SIZES, GRPC_CODES, SECONDS, ModelTally, ServedTally, Tally

Labels = dict[str, str]


def render(families: Iterable[Metric], names: Collection[str]) -> bytes:
    return page_text(_selected(families, names) if names else families)


def _selected(families: Iterable[Metric], names: Collection[str]) -> Iterator[Metric]:
    for family in families:
        family.samples = [sample for sample in family.samples if family.name in names or sample.name in names]
        if family.samples:
            yield family


def _family(name: str, type: str, help: str, samples: Iterable[tuple[Labels, float]] = ()) -> Metric:
    # The library adds _total to a counter's name, and TorchServe's dashboards have none. `render` restores the type.
    family = Metric(name, help, "unknown" if type == "counter" else type)
    for labels, value in samples:
        family.add_sample(name, labels, value)
    return family


def _add_histogram(family: Metric, labels: Labels, bounds: Sequence[float], counts: list[int], total: float) -> None:
    running = list(accumulate(counts[:]))
    for bound, count in zip([*map(floatToGoString, bounds), "+Inf"], running, strict=True):
        family.add_sample(f"{family.name}_bucket", {**labels, "le": bound}, count)
    family.add_sample(f"{family.name}_count", labels, running[-1])
    family.add_sample(f"{family.name}_sum", labels, total)


def traffic_families(tally: Tally, models: Sequence[ModelStatus], lines_lost: int) -> Iterator[Metric]:
    latency = _family("stoker_request_duration_seconds", "histogram", "From a call's arrival to its answer.")
    waiting = _family("stoker_queue_duration_seconds", "histogram", "How long calls waited for a worker.")
    batches = _family("stoker_batch_size", "histogram", "Calls in each batch that a handler answered.")
    incidents = _family("stoker_incidents_total", "counter", "Failures, repeats included.")
    # From zero, since increase() cannot see the first failure in a series that begins with it.
    none_yet = {kind.value: 0 for kind in Kind}
    for name, model in ({each.spec.name: ModelTally() for each in models} | tally.models.copy()).items():
        _add_histogram(latency, {"model": name}, SECONDS, model.latencies, model.latency_sum)
        _add_histogram(waiting, {"model": name}, SECONDS, model.waits, model.wait_sum)
        _add_histogram(batches, {"model": name}, BATCH_SIZES, model.batches, model.batched_calls)
        for kind, count in (none_yet | model.incidents.copy()).items():
            incidents.add_sample(incidents.name, {"kind": kind, "model": name}, count)
    yield from (latency, waiting, batches, incidents)
    statuses = [({"status": f"{digit}xx"}, tally.statuses[digit]) for digit in (2, 3, 4, 5)]
    yield _family("stoker_http_responses_total", "counter", "Replies of all HTTP listeners.", statuses)
    codes = [({"code": name}, count) for name, count in zip(GRPC_CODES, tally.grpc_codes, strict=True)]
    yield _family("stoker_grpc_responses_total", "counter", "Calls that have ended, on both gRPC ports.", codes)
    yield _family("stoker_log_lines_dropped_total", "counter", "Log lines that were not written.", [({}, lines_lost)])


def version_families(tally: Tally, models: Sequence[ModelStatus]) -> Iterator[Metric]:
    latency = _family("stoker_version_request_duration_seconds", "histogram", "Calls, by the version that got them.")
    failures = _family("stoker_version_failures_total", "counter", "Those that got no answer with a status below 400.")
    for model in models:
        labels, own = {"model": model.spec.name, "version": model.spec.version}, tally.models.get(model.spec.name)
        served = (own and own.served.get(model.spec.version)) or ServedTally()
        _add_histogram(latency, labels, SECONDS, served.latencies, served.latency_sum)
        for reason, count in ({"handler_raised": 0} | dict(served.problems)).items():
            failures.add_sample(failures.name, {**labels, "reason": reason}, count)
    yield from (latency, failures)


def server_families(health: Health, room: Room) -> Iterator[Metric]:
    yield _family("stoker_ready", "gauge", "1 if /ready answers 200, else 0.", [({}, health is Health.READY)])
    for name, help, size in (
        ("stoker_memory_limit_bytes", "The cgroup's limit, the host's memory or memory_limit.", room.limit),
        ("stoker_memory_used_bytes", "Memory that counts against that limit.", room.limit - room.free),
    ):
        yield _family(name, "gauge", help, [({}, size)])


def _on_demand_families(models: Sequence[ModelStatus]) -> Iterator[Metric]:
    counted = [({"model": m.spec.name, "version": m.spec.version}, m.on_demand) for m in models if m.on_demand]
    for name, figure, help in (
        ("stoker_model_loads_total", "loads", "Loads on demand."),
        ("stoker_model_evictions_total", "evictions", "Times that the model was unloaded to make room."),
        ("stoker_cold_waits_total", "cold_waits", "Calls that waited for their model to load."),
        ("stoker_cold_wait_seconds_total", "cold_wait_seconds", "The time that those calls waited."),
    ):
        yield _family(name, "counter", help, [(labels, getattr(figures, figure)) for labels, figures in counted])


def _stage_family(models: Sequence[ModelStatus]) -> Metric:
    totals = [
        ({"model": model.spec.name, "version": model.spec.version, "stage": stage}, seconds)
        for model in models
        if model.stages
        for stage, seconds in model.stages.by_stage().items()
    ]
    return _family("stoker_stage_seconds_total", "counter", "The time that answered calls spent in each stage.", totals)


def model_families(models: Sequence[ModelStatus]) -> Iterator[Metric]:
    yield _stage_family(models)
    yield from _on_demand_families(models)
    ready = _family("stoker_model_ready", "gauge", "1 if the model can answer, else 0.")
    failed = _family("stoker_model_failed", "gauge", "1 if the model cannot be loaded, else 0.")
    depth = _family("stoker_queue_depth", "gauge", "Calls that wait for a worker.")
    workers = _family("stoker_workers", "gauge", "Workers in each state.")
    replaced = _family("stoker_worker_replacements_total", "counter", "Workers that were replaced.")
    private = _family("stoker_worker_private_memory_bytes", "gauge", "Memory that only this worker uses.")
    shared = _family("stoker_worker_shared_memory_bytes", "gauge", "Memory that it shares with other processes.")
    on_gpu = _family("stoker_worker_gpu_memory_bytes", "gauge", "GPU memory that this worker holds.")
    gpu_memory = gpu_memory_by_pid() if any(model.uses_gpu for model in models) else {}
    for model in models:
        labels = {"model": model.spec.name, "version": model.spec.version}
        ready.add_sample(ready.name, labels, model.state in (ModelState.READY, ModelState.IDLE))
        failed.add_sample(failed.name, labels, model.state is ModelState.FAILED)
        depth.add_sample(depth.name, labels, model.pending)
        states = Counter(worker.state for worker in model.workers)
        for state in WorkerState:
            workers.add_sample(workers.name, {**labels, "state": state.value.lower()}, states[state])
        for reason, count in model.replacements.copy().items():
            replaced.add_sample(replaced.name, {**labels, "reason": reason}, count)
        # By place in the pool, since a label that held the id or pid would add a series at each replacement.
        for place, worker in enumerate(model.workers):
            own = {**labels, "worker": str(place)}
            if (memory := process_memory(worker.pid)).rss:
                private.add_sample(private.name, own, memory.private)
                shared.add_sample(shared.name, own, memory.shared)
            if (held := gpu_memory.get(worker.pid, worker.gpu_memory)) is not None:
                on_gpu.add_sample(on_gpu.name, own, held)
    yield from (ready, failed, depth, workers, replaced, private, shared, on_gpu)


def torchserve_families(
    catalogue: Catalogue, tally: Tally, models: Sequence[ModelStatus], hostname: str
) -> Iterable[Metric]:
    kept: dict[str, metrics_yaml.Metric] = dict(catalogue.server)
    if metric := catalogue.prediction_time:
        kept[metric.name] = metrics_yaml.Metric(metric.name, metric.type, metric.unit, (*metric.dimensions, "Hostname"))
    families = {name: _family(name, metric.type, _help(metric.type, metric.unit)) for name, metric in kept.items()}
    for name, values, value in _readings(tally, models):
        if name in kept:
            labels = zip(map(prometheus_name, kept[name].dimensions), (*values, hostname), strict=True)
            families[name].add_sample(name, dict(labels), value)
    return [family for family in families.values() if family.samples]


def _readings(tally: Tally, models: Sequence[ModelStatus]) -> Iterator[tuple[str, tuple[str, ...], float]]:
    yield "Requests2XX", ("Host",), sum(tally.statuses[:4])
    yield "Requests4XX", ("Host",), tally.statuses[4]
    yield "Requests5XX", ("Host",), sum(tally.statuses[5:])
    if tally.last_wait is not None:
        yield "QueueTime", ("Host",), round(tally.last_wait * 1000, 3)
    if tally.last_overhead is not None:
        yield "WorkerThreadTime", ("Host",), round(max(tally.last_overhead, 0) * 1000, 3)
    for name, model in tally.models.copy().items():
        if model.handler_seconds is not None:
            yield "PredictionTime", (name, "Model"), round(model.handler_seconds * 1000, 3)
        for version, counts in model.versions.copy().items():
            values = (name, version or "default")
            yield "ts_inference_requests_total", values, counts.calls
            yield "ts_inference_latency_microseconds", values, counts.latency_sum * 1e6
            yield "ts_queue_latency_microseconds", values, counts.wait_sum * 1e6
    for worker in {worker.name for model in models for worker in model.workers}:
        if (seconds := tally.load_seconds.get(worker)) is not None:
            yield "WorkerLoadTime", (worker, "Host"), round(seconds * 1000)
    yield from tally.host


def handler_families(handlers: HandlerSeries, hostname: str) -> Iterator[Metric]:
    for name, source in handlers.families.copy().items():
        family = _family(name, source.type, _help(source.type, source.unit))
        for values, series in _merged(source.type, source.series.copy().values()).items():
            labels = dict(zip(source.labels, values, strict=True))
            labels.setdefault("Hostname", hostname)
            if source.type == "histogram":
                _add_histogram(family, labels, BUCKETS, series.counts, series.value)
            else:
                family.add_sample(name, labels, series.value)
        yield family


def _merged(type: str, tables: Iterable[dict[tuple[str, ...], Series]]) -> Mapping[tuple[str, ...], Series]:
    """Models feed one series when its dimensions do not name the model, and a page may show it only once."""
    merged: dict[tuple[str, ...], Series] = {}
    for table in tables:
        for values, series in table.copy().items():
            if type != "gauge" and (other := merged.get(values)):
                counts = [mine + theirs for mine, theirs in zip(series.counts, other.counts, strict=True)]
                series = Series(series.value + other.value, counts)
            merged[values] = series
    return merged


def _help(type: str, unit: str) -> str:
    return f"Torchserve prometheus {type} metric with unit: {unit}"
