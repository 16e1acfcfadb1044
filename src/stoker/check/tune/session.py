"""One run of `stoker tune`, from the reference answers to the winner."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import monotonic

from stoker.check.answers import Sample
from stoker.check.resources import further_workers
from stoker.check.tune.bench import Bench
from stoker.check.tune.keys import has_own_threads_key
from stoker.domain.errors import ConfigError
from stoker.domain.spec import Tuning
from stoker.engine.model.model import Model
from stoker.policy.differences import USUAL_TOLERANCE, Tolerance
from stoker.policy.placement import allowed_gpus
from stoker.policy.tuning.search import advance
from stoker.policy.tuning.space import Goal, Probe, Purpose, Result, Setting, Space, batch_sizes, worker_counts

USUAL_MOST_BATCH_SIZE = 64
_MOST_WORKERS_EACH = 4  # for a CPU or a GPU
_CONCURRENT_LOADS = (1, 4, 16, 64)  # requests at once in each worker of an async handler
_SHARE_FOR_CLIMBING = 0.75  # of the time allowed
_CHANGE_ON_A_QUIET_MACHINE = 1.25

# Given what is being done, and the share of the work that is behind.
Progress = Callable[[str, float], None]


@dataclass(frozen=True)
class Options:
    """What the user has asked for."""

    goal: Goal
    seconds: float = 300
    most_workers: int | None = None
    most_batch_size: int | None = None
    tolerance: Tolerance = USUAL_TOLERANCE


@dataclass(frozen=True)
class Findings:
    """All that a run has found."""

    subject: str
    tuning: Tuning  # as the model is served today
    goal: Goal
    cpus: int
    samples: int
    seconds: float
    present: Setting
    results: dict[Probe, Result]
    winner: Probe | None
    notes: list[str]


async def tune_model(bench: Bench, samples: Sequence[Sample], options: Options, progress: Progress) -> Findings:
    began, harness = monotonic(), bench.harness
    present, notes = present_setting(bench), list[str]()
    space = await prepare(bench, samples, options, notes, progress)
    results: dict[Probe, Result] = {}
    is_late = False
    baseline = present if _is_allowed(present, space, options) else None
    while probe := (outcome := advance(space, options.goal, baseline, results, is_late)).next:
        # How long the path is shows only at its end, so the bar slows down as it fills.
        done = 1 - 0.85 ** (1 + len(results))
        progress(_doing(probe), max(done, min(0.99, (monotonic() - began) / options.seconds)))
        varying = len(bench.reference.varying)
        results[probe] = await bench.measure(probe)
        if len(bench.reference.varying) > varying:  # what is left of the answers may not show a batch that is mixed up
            most = _most_batch_size(bench, options)
            space = replace(space, batch_sizes=batch_sizes(most))
            results = {
                each: result
                for each, result in results.items()
                if each.setting.batch_size <= most or each.setting == baseline
            }
        if not is_late and probe.purpose is Purpose.SCOUT:
            is_late = monotonic() - began > options.seconds * _SHARE_FOR_CLIMBING
    await bench.unload()
    notes += _notes_on_answers(bench, options)
    if is_late:
        notes.append("The search ran out of time, so a better setting may exist. Allow more with --minutes.")
    notes += _notes_on(outcome.winner, results, space, bench)
    count, seconds = len(bench.reference.samples), monotonic() - began
    return Findings(
        str(harness.spec),
        harness.tuning,
        options.goal,
        space.cpus,
        count,
        seconds,
        present,
        results,
        outcome.winner,
        notes,
    )


def present_setting(bench: Bench) -> Setting:
    """How the model would run if it were the only one on a server here."""
    tuning, inherited = bench.harness.tuning, os.environ.get("OMP_NUM_THREADS", "")
    workers = max(1, tuning.max_workers if tuning.autoscale else tuning.min_workers)
    share = max(1, bench.harness.services.cpus // (workers * max(1, tuning.parallel_level)))
    threads = tuning.threads or (int(inherited) if inherited.isdecimal() else 0) or share
    return Setting(workers, threads, tuning.batch_size, tuning.max_batch_delay if tuning.batch_size > 1 else None)


async def prepare(
    bench: Bench, samples: Sequence[Sample], options: Options, notes: list[str], progress: Progress
) -> Space:
    """Takes the reference answers, and works out from them what may be tried."""
    harness, tuning = bench.harness, bench.harness.tuning
    if tuning.sequence_batching:
        raise ConfigError(
            f"{harness.spec} has sequenceBatching, so it cannot be tuned on single requests.",
            "Its answers depend on the earlier requests of a sequence.",
        )
    if has_own_threads_key(harness.spec.model_yaml):
        raise ConfigError(
            f"The YAML of {harness.spec} has a threads key that is not a number of threads.",
            "The winner would replace it. If the handler reads that key, rename it in both places. If not, remove it.",
        )
    progress("Loading the model and taking its answers", 0)
    present = present_setting(bench)
    model = await bench.take_reference(samples, present.threads, options.tolerance)
    if len(bench.reference.samples) < len(samples):
        notes.append(f"{len(bench.reference.samples)} of the {len(samples):,} samples were used, across all sizes.")
    sizes = batch_sizes(_most_batch_size(bench, options))
    loads = _CONCURRENT_LOADS if tuning.async_communication else Space.loads
    cpus = max(1, harness.services.cpus // max(1, tuning.parallel_level))
    if tuning.parallel_type:
        notes.append("Each worker spans several processes or GPUs, so the number of workers was left as it is.")
        return Space(cpus, (present.workers,), sizes, present.workers, loads)
    usual = len(allowed_gpus(tuning, len(harness.gpus))) or cpus
    most = min(options.most_workers or _MOST_WORKERS_EACH * usual, _workers_that_fit(bench, model))
    return Space(cpus, worker_counts(usual, most), sizes, min(usual, most), loads)


def _is_allowed(setting: Setting, space: Space, options: Options) -> bool:
    """The present setting may lie outside the space, but it must not win against a limit that the user has given."""
    has_too_many_workers = setting.workers > max(options.most_workers or setting.workers, *space.workers)
    return not has_too_many_workers and setting.batch_size <= (options.most_batch_size or setting.batch_size)


def _workers_that_fit(bench: Bench, model: Model) -> int:
    return 1 + further_workers(model.pool.footprint, bench.harness.governor.measure())


def _most_batch_size(bench: Bench, options: Options) -> int:
    reference, tuning = bench.reference, bench.harness.tuning
    if tuning.async_communication:
        return 1
    if options.most_batch_size:
        return options.most_batch_size
    if reference.varying and not reference.tells_samples_apart:
        return tuning.batch_size
    return max(USUAL_MOST_BATCH_SIZE, tuning.batch_size)


def _notes_on_answers(bench: Bench, options: Options) -> list[str]:
    notes, reference, tuning = [], bench.reference, bench.harness.tuning
    if reference.varying:
        places = ", ".join(sorted(reference.varying)[:5])
        notes.append(f"These parts of an answer vary under any setting, and were not compared: {places}.")
    if reference.tells_samples_apart or tuning.async_communication or options.most_batch_size == 1:
        return notes
    if reference.varying and not options.most_batch_size:
        notes.append(
            f"Nothing else shows whether a request gets its own answer, so no batch size above {tuning.batch_size} "
            "was tried. If you know that the handler is right for batches, pass --max-batch-size."
        )
    else:
        notes.append(
            "No two samples get different answers, so a handler that mixes up a batch would not be noticed. "
            "A folder of real requests makes both the check and the figures more reliable."
        )
    return notes


def _notes_on(winner: Probe | None, results: dict[Probe, Result], space: Space, bench: Bench) -> list[str]:
    if not winner:
        return []
    notes, setting, tuning = [], winner.setting, bench.harness.tuning
    rates = sorted([results[winner].rate, results[winner._replace(purpose=Purpose.SCOUT)].rate])
    if rates[1] > rates[0] * _CHANGE_ON_A_QUIET_MACHINE:
        notes.append(
            f"Two measurements of the winner gave {rates[0]:,.0f} and {rates[1]:,.0f} requests a second. "
            "If something else is using this machine, tune again when it is idle."
        )
    if setting.batch_size == space.batch_sizes[-1] >= USUAL_MOST_BATCH_SIZE:
        notes.append("The largest batch size won. To try larger ones, pass --max-batch-size.")
    if setting.workers == _MOST_WORKERS_EACH * space.first_workers == space.workers[-1]:
        notes.append("The largest number of workers won. To try more, pass --max-workers.")
    if winner.clients - setting.workers > tuning.job_queue_size:
        notes.append(
            f"jobQueueSize is {tuning.job_queue_size}. Raise it to {winner.clients}, or a server may refuse some of "
            f"{winner.clients} requests that come at once."
        )
    return notes


def _doing(probe: Probe) -> str:
    verb = {Purpose.SCOUT: "Trying", Purpose.CONFIRM: "Confirming", Purpose.VERIFY: "Checking the answers of"}
    return f"{verb[probe.purpose]} {describe(probe.setting)}"


def describe(setting: Setting) -> str:
    workers, threads, size, _ = setting
    batches = f"batches of up to {size}" if size > 1 else "no batches"
    return f"{workers} worker{'s' * (workers > 1)}, {threads} thread{'s' * (threads > 1)}, {batches}"
