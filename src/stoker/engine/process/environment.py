"""What a worker process is started with."""

import os
import re
from pathlib import Path

from stoker.domain.secrets import without_secret_variables
from stoker.domain.spec import ModelSpec, Tuning
from stoker.domain.tasks import TASK_VARIABLES, task_with
from stoker.engine.services import Services
from stoker.policy.batching import may_work_ahead
from stoker.policy.placement import thread_variables
from stoker.system.processes import OWNER_VARIABLE
from stoker.wire.orders import Load

BOOT_SCRIPT = str(Path(__file__).parents[2] / "worker" / "boot.py")


def worker_environment(
    handler: str, tuning: Tuning, gpus: list[int], services: Services, processes: int
) -> dict[str, str]:
    """`processes` is the number among which the CPUs are shared."""
    settings = services.settings
    hidden = re.compile(settings.blacklist_env_vars or "(?!)")
    variables = {k: v for k, v in without_secret_variables(os.environ).items() if not hidden.fullmatch(k)}
    if task_with(handler):
        variables = TASK_VARIABLES | variables
    if "PYTHONPATH" in variables:  # the worker changes folder
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, variables["PYTHONPATH"].split(os.pathsep)))
    if threads := tuning.torchrun.get("OMP_NUMBER_THREADS"):
        variables["OMP_NUM_THREADS"] = str(threads)
    variables |= thread_variables(variables, services.cpus, processes, tuning.threads)
    if any(services.gpus[gpu].name for gpu in gpus):
        # CUDA would put the fastest card first, and a gpu_id would not be the card that NVML has measured.
        variables.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if tuning.parallel_type and gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus)
    return {**variables, **services.policies.worker_variables, OWNER_VARIABLE: str(services.scratch.path)}


def load_order(spec: ModelSpec, tuning: Tuning, services: Services, gpu_id: int | None, preload: bool) -> Load:
    settings, weights = services.settings, services.weights
    return Load(
        model_name=spec.name,
        model_dir=str(spec.directory),
        handler=spec.handler,
        manifest=spec.manifest,
        model_yaml=spec.model_yaml,
        batch_size=tuning.batch_size,
        gpu_id=gpu_id,
        handler_api=spec.handler_api,
        import_paths=list(spec.import_paths),
        envelope=settings.service_envelope,
        declared_metrics=list(services.observer.declared_metrics),
        limit_max_image_pixels=settings.limit_max_image_pixels,
        decode_input=settings.decode_input_request,
        minds_json=services.policies.minds_json,
        max_response_size=tuning.max_response_size,
        concurrent=tuning.async_communication,
        continuous=tuning.continuous_batching,
        works_ahead=may_work_ahead(tuning),
        weights_dir=str(weights.path) if tuning.share_weights else None,
        weights_obstacle=weights.obstacle,
        preload=preload,
    )
