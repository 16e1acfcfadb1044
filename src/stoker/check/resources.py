"""What a loaded worker takes: memory, a share of the machine, and a GPU."""

import bisect

from stoker.check.harness import Harness
from stoker.check.report import Finding, Verdict
from stoker.engine.model.model import Model
from stoker.policy.memory import Footprint, Room, fits, reserve
from stoker.policy.memory_text import budget, megabytes
from stoker.system.gpus import gpu_usage
from stoker.system.memory import process_memory
from stoker.wire import page

_MOST_WORKERS = 10_000


def memory_taken(model: Model) -> Finding:
    resident = sum(process_memory(pid).rss for pid in model.pool.workers[0].group.pids)
    need = model.pool.footprint
    loading = f", and {megabytes(need.peak)} while it loads" if need.peak > need.resident * 1.1 else ""
    text = f"One worker takes {megabytes(resident)}. Each further one adds {megabytes(need.resident)}{loading}."
    data = {"worker_bytes": resident, "further_worker_bytes": need.resident, "loading_bytes": need.peak}
    return Finding("memory", "ok", text, data)


def workers_that_fit(harness: Harness, model: Model) -> Finding:
    room, wanted = harness.governor.measure(), harness.tuning.min_workers
    count = 1 + further_workers(model.pool.footprint, room)
    text = f"{count:,} fit{'s' * (count == 1)} in what is free of {budget(room.limit, harness.governor.source)}."
    verdict: Verdict = "ok"
    if count < wanted:
        verdict = "warn"
        text += f" {wanted} are asked for, and the server would start only those that fit."
    return Finding("workers", verdict, text, {"fit": count, "wanted": wanted, "limit_bytes": room.limit})


def further_workers(need: Footprint, room: Room) -> int:
    """By the governor's own rule, with one loading at a time."""

    def is_too_many(before: int) -> bool:
        taken = before * need.resident
        return not fits(need, room, Footprint(taken, taken))

    return bisect.bisect_left(range(_MOST_WORKERS - 1), True, key=is_too_many)


def gpu_verdict(harness: Harness, model: Model) -> Finding:
    """The worker ran the GPU check as it loaded, and a mismatch would have failed the load."""
    worker = model.pool.workers[0]
    if not worker.group.gpus:
        if harness.tuning.device_type == "gpu":
            return Finding("gpu", "warn", "deviceType is gpu, but no GPU is visible. The model runs on the CPU.")
        reason = "deviceType is cpu." if harness.gpus else "No GPU is visible, so the model runs on the CPU."
        return Finding("gpu", "skip", reason)
    card = harness.gpus[worker.group.gpus[0]]
    data: dict[str, object] = {"name": card.name, "driver": card.driver_version}
    if notice := model.status(True).notices.get("gpu"):
        return Finding("gpu", "fail", notice, data)
    text = f"The worker has the {card.name} (driver {card.driver_version})." if card.name else "The worker has a GPU."
    if not any(process.slots[page.GPU_RESERVED] for process in worker.group.processes):
        return Finding(
            "gpu", "skip", f"{text} The handler keeps no torch tensor there, so no test kernel was run.", data
        )
    text += " A test kernel ran on it."
    taken = model.pool.gpus.need
    usage = next((usage for usage in gpu_usage() if usage.index == card.index), None)
    if taken and usage:
        count = 1 + max(0, usage.memory_total - usage.memory_used - reserve(usage.memory_total)) // taken
        text += f" The worker takes {megabytes(taken)} of its {megabytes(usage.memory_total)}, so {count} fit."
        data |= {"worker_bytes": taken, "fit": count}
    return Finding("gpu", "ok", text, data)
