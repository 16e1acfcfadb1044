"""What is to be deployed, and what Ray is asked to set aside for it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stoker.config.settings import Settings
from stoker.config.tuning import resolve_tuning
from stoker.domain.errors import ConfigError
from stoker.domain.spec import ModelSpec, Registration, Tuning, hub_id_of
from stoker.domain.status import ModelState, ModelStatus
from stoker.engine.process.torchrun import rank_count
from stoker.store.models import Package

GATEWAY = "gateway"
_ACTOR_KEYS = ("num_cpus", "num_gpus", "memory", "resources", "accelerator_type")
_DEPLOYMENT_KEYS = (
    "num_replicas",
    "autoscaling_config",
    "max_replicas_per_node",
    "max_ongoing_requests",
    "max_surge_percent",
)


@dataclass(frozen=True)
class Planned:
    """One version of one model."""

    name: str
    version: str
    is_default: bool
    archive_id: str  # the name of its archive in the coordinator, which no other deploy uses
    registration: Registration  # its url is where the archive was found
    tuning: Tuning
    options: Mapping[str, Any]  # of its Serve deployment
    hub_id: str | None = None

    @property
    def deployment(self) -> str:
        """The default version goes by the model's name alone, so that Ray rolls one over to the next."""
        return f"model-{quote(self.name)}" + ("" if self.is_default else f"@{quote(self.version)}")

    @property
    def cpus(self) -> float:
        return float(self.options["ray_actor_options"]["num_cpus"])

    @property
    def gpus(self) -> float:
        return float(self.options["ray_actor_options"]["num_gpus"])

    @property
    def replica_range(self) -> tuple[int, int]:
        if scaling := self.options.get("autoscaling_config"):
            return scaling.get("min_replicas", 1), scaling.get("max_replicas", 1)
        return self.options["num_replicas"], self.options["num_replicas"]

    def status(self, state: ModelState, schema: Mapping[str, Any] | None = None) -> ModelStatus:
        """As far as it can be told without asking a replica."""
        spec = ModelSpec(self.name, self.version, "", "python", Path(), None, {}, self.registration, "", schema=schema)
        return ModelStatus(spec, self.tuning, state, self.is_default, bool(self.gpus), [], 0, {}, {}, [])


def plan_model(
    package: Package,
    registration: Registration,
    settings: Settings,
    archive_id: str,
    is_default: bool,
    replicas: int | None,
) -> Planned:
    name, version = package.name, package.version
    given = _ray_section(package)
    tuning, _ = resolve_tuning(
        settings, registration, name, version, package.handler, package.model_yaml, 1, directory=package.directory
    )
    workers = max(1, tuning.min_workers)
    gpus_each = max(1, tuning.parallel_level) if tuning.parallel_type else 1
    actor = {
        "num_cpus": workers * max(1, rank_count(tuning)),
        "num_gpus": workers * gpus_each if tuning.device_type == "gpu" else 0,
        **{key: given[key] for key in _ACTOR_KEYS if key in given},
    }
    at_once = workers * tuning.batch_size
    options = {
        # The next batch fills, and crosses the network, while this one runs. Ray polls a replica that is full.
        "max_ongoing_requests": max(tuning.job_queue_size if _is_concurrent(tuning) else 0, 2 * at_once + 4),
        "max_queued_requests": tuning.job_queue_size,
        "max_surge_percent": 100,
        "max_constructor_retry_count": 2,  # the engine in each has already tried more than once
        "graceful_shutdown_timeout_s": settings.drain_timeout + 5,
        **{key: given[key] for key in _DEPLOYMENT_KEYS if key in given},
        "ray_actor_options": actor,
    }
    if replicas or "autoscaling_config" not in options:
        options.pop("autoscaling_config", None)
        options["num_replicas"] = replicas or options.get("num_replicas", 1)
    else:
        options["autoscaling_config"] = {"target_ongoing_requests": at_once, **options["autoscaling_config"]}

    # Ray does the scaling and chooses the GPUs.
    pinned: dict[str, Any] = {"min_workers": workers, "max_workers": workers, "autoscale": False}
    pinned |= {"idle_unload_seconds": 0, "device_ids": (), "device_type": "gpu" if actor["num_gpus"] else "cpu"}
    registration = replace(registration, name=name, pinned={**registration.pinned, **pinned})
    hub_id = hub_id_of(package.manifest, registration.url)
    planned = Planned(name, version, is_default, archive_id, registration, replace(tuning, **pinned), options, hub_id)
    if tuning.sequence_batching and planned.replica_range[1] > 1:
        raise ConfigError(
            f"{name} {version} uses sequenceBatching, so it can have only one replica.",
            "Ray would send the requests of one sequence to different replicas.",
        )
    return planned


def _is_concurrent(tuning: Tuning) -> bool:
    return tuning.async_communication or tuning.sequence_batching


def _ray_section(package: Package) -> Mapping[str, Any]:
    """Ray checks the values further. Those that are used here first must at least have the right type."""
    section, where = package.model_yaml.get("ray") or {}, f"In the YAML of {package.name} {package.version}"
    known = (*_ACTOR_KEYS, *_DEPLOYMENT_KEYS)
    if not isinstance(section, Mapping):
        raise ConfigError(f"{where}, ray must have keys and values.")
    if unknown := [key for key in section if key not in known]:
        raise ConfigError(f"{where}, ray has the unknown key {unknown[0]!r}.", f"It takes {', '.join(known)}.")
    scaling = section.get("autoscaling_config", {})
    if not isinstance(scaling, Mapping):
        raise ConfigError(f"{where}, ray's autoscaling_config must have keys and values.")
    numbers = {key: section.get(key, 0) for key in ("num_cpus", "num_gpus", "num_replicas")}
    numbers |= {key: scaling.get(key, 0) for key in ("min_replicas", "max_replicas")}
    for key, value in numbers.items():
        if type(value) not in (int, float) or not 0 <= value < 1e6:
            raise ConfigError(f"{where}, ray's {key} must be a number, 0 or more.")
    return section
