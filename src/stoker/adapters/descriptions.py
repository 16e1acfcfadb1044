"""Models as the management API shows them."""

import asyncio
import re
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

import msgspec

from stoker.domain.gpu import GpuUsage
from stoker.domain.rollout import RolloutStatus
from stoker.domain.secrets import redact_all
from stoker.domain.status import ModelStatus, OnDemandFigures, ProcessMemory, StageSeconds, WorkerStatus
from stoker.policy.incident_text import as_json
from stoker.store.urls import shown
from stoker.system.gpus import gpu_memory_by_pid, gpu_usage
from stoker.system.memory import process_memory

Json = dict[str, Any]

_SWITCH = re.compile(r"[a-z_]{1,12}=[01]")


async def describe_models(models: Sequence[ModelStatus], in_detail: bool) -> list[Json]:
    """TorchServe's keys, then Stoker's. Without `in_detail`, incidents are named but not explained."""
    workers = await asyncio.to_thread(lambda: [_workers([*m.workers, *m.awaiting_template]) for m in models])
    return [{**_settings(m), "workers": w, **_state(m, in_detail)} for m, w in zip(models, workers, strict=True)]


def listing(model: ModelStatus) -> Json:
    return {"modelName": model.spec.name, "modelUrl": _model_url(model.spec.registration.url)}


def rollout_json(status: RolloutStatus, in_detail: bool) -> Json:
    """Without `in_detail`, nothing is quoted from the answers that a shadow compared."""
    fields: Json = msgspec.to_builtins(status)
    if status.comparison and not in_detail:
        fields["comparison"]["differences"] = []
    return redact_all(fields)


def _settings(model: ModelStatus) -> Json:
    spec, tuning = model.spec, model.tuning
    stateful = tuning.sequence_batching
    return {
        "modelName": spec.name,
        "modelVersion": spec.version,
        **listing(model),
        "runtime": spec.runtime,
        "minWorkers": tuning.min_workers,
        "maxWorkers": tuning.max_workers,
        "batchSize": tuning.batch_size,
        "maxBatchDelay": tuning.max_batch_delay or 0,
        "responseTimeout": _whole(tuning.response_timeout),
        "startupTimeout": _whole(tuning.startup_timeout),
        "maxRetryTimeoutInSec": _whole(tuning.max_retry_timeout),
        "clientTimeoutInMills": tuning.client_timeout,
        "parallelType": tuning.parallel_type,
        "parallelLevel": tuning.parallel_level,
        "deviceType": "gpu" if model.uses_gpu else "cpu",
        **({"deviceIds": list(tuning.device_ids)} if tuning.device_ids else {}),
        "continuousBatching": tuning.continuous_batching,
        "useJobTicket": tuning.use_job_ticket,
        "useVenv": tuning.use_venv,
        "stateful": stateful,
        "sequenceMaxIdleMSec": tuning.sequence_max_idle if stateful else 0,
        "sequenceTimeoutMSec": tuning.sequence_timeout if stateful else 0,
        "maxNumSequence": tuning.max_num_sequence if stateful else 0,
        "maxSequenceJobQueueSize": tuning.max_sequence_job_queue_size if stateful else 0,
        "loadedAtStartup": spec.registration.at_startup,
    }


def _state(model: ModelStatus, in_detail: bool) -> Json:
    remaining = max(0, model.tuning.job_queue_size - model.pending)
    incidents = [as_json(incident) for incident in model.incidents]
    public = ("id", "kind", "phase", "count", "first_seen", "last_seen")
    return {
        "jobQueueStatus": {"remainingCapacity": remaining, "pendingRequests": model.pending},
        "state": model.state.value,
        "defaultVersion": model.is_default,
        **({"schema": model.spec.schema} if model.spec.schema else {}),
        "replacements": model.replacements,
        "notices": redact_all(list(model.notices.values())) if in_detail else [],
        **({"warmStartNote": model.warm_start_note} if model.warm_start_note and in_detail else {}),
        **({"batchingNote": model.batching_note} if model.batching_note and in_detail else {}),
        **({"onDemand": _on_demand(model.on_demand)} if model.on_demand else {}),
        **({"stages": _stages(model.stages)} if model.stages else {}),
        **({"rollout": rollout_json(model.rollout, in_detail)} if model.rollout else {}),
        "noticeTopics": list(model.notices),
        "incidents": incidents if in_detail else [{key: each[key] for key in public} for each in incidents],
    }


def _on_demand(figures: OnDemandFigures) -> Json:
    return {
        "loads": figures.loads,
        "evictions": figures.evictions,
        "coldWaits": figures.cold_waits,
        "coldWaitSeconds": round(figures.cold_wait_seconds, 3),
    }


def _stages(stages: StageSeconds) -> Json:
    totals = {f"{stage}Seconds": round(seconds, 6) for stage, seconds in stages.by_stage().items()}
    return {"requests": stages.requests, **totals}


def _workers(workers: Sequence[WorkerStatus]) -> list[Json]:
    on_gpu = any(worker.gpu_id is not None for worker in workers)
    gpu_memory = gpu_memory_by_pid() if on_gpu else {}
    cards: dict[int | None, GpuUsage] = {card.index: card for card in gpu_usage()} if on_gpu else {}
    return [
        _worker(w, process_memory(w.pid), cards.get(w.gpu_id), gpu_memory.get(w.pid, w.gpu_memory)) for w in workers
    ]


def _worker(worker: WorkerStatus, memory: ProcessMemory, card: GpuUsage | None, gpu_memory: int | None) -> Json:
    started = datetime.fromtimestamp(worker.started_at, timezone.utc)
    usage = card and (
        f"gpuId::{card.index} utilization.gpu [%]::{card.utilization:.0f} % "
        f"utilization.memory [%]::{card.memory_utilization:.0f} % memory.used [MiB]::{card.memory_used >> 20} MiB"
    )
    return {
        "id": worker.id,
        "startTime": started.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "status": worker.state.value,
        "memoryUsage": memory.rss,
        "pid": worker.pid or None,
        "gpu": worker.gpu_id is not None,
        "gpuUsage": usage or "N/A",
        "sharedMemory": memory.shared,
        "privateMemory": memory.private,
        **({} if gpu_memory is None else {"gpuMemory": gpu_memory}),
        "requests": worker.requests,
        "warmStart": worker.is_warm,
    }


def _whole(seconds: float) -> float:
    """Clients in typed languages read these as integers."""
    return int(seconds) if seconds == int(seconds) else seconds


def _model_url(url: str) -> str:
    """TorchServe's clients compare modelUrl with what they registered, so a lone switch such as `?dl=1` stays."""
    location, _, query = url.partition("?")
    return f"{shown(location)}?{query}" if _SWITCH.fullmatch(query) else shown(url)
