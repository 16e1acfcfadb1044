"""How one model is run, from all that has a say: settings, the register call, its YAML and snapshots."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.config.batch_handlers import takes_batches
from stoker.config.kinds import POSITIVE
from stoker.config.model_keys import read_model_keys
from stoker.config.settings import DECLARATIONS, Profile, Settings
from stoker.domain.spec import TUNING_KEYS, Overrides, Registration, Tuning
from stoker.domain.tasks import task_with

_BUILT_IN_HANDLERS = {"image_classifier", "image_segmenter", "object_detector", "text_classifier"}
# Processes use cores better than one process's threads do. But each takes memory, and a lone request needs threads.
_MOST_CPU_WORKERS = 4
_YAML = "the model's YAML"
# For a handler with `predict_batch`. An idle worker does not wait, so a lone request is no slower for it.
_USUAL_BATCHES = {"batch_size": 8, "max_batch_delay": None}


def resolve_tuning(
    settings: Settings,
    registration: Registration,
    name: str,
    version: str,
    handler: str,
    model_yaml: Mapping[Any, Any],
    natural_workers: int,
    gpus: int = 0,
    cpu_share: int = 1,
    directory: Path | None = None,
) -> tuple[Tuning, list[str]]:
    """Returns warnings too.

    `natural_workers` is the number of GPUs, else of CPUs; `gpus` that of GPUs alone; `cpu_share` the CPUs divided among
    the models named at start; `directory` the model's folder.
    """
    in_yaml, warnings = read_model_keys(model_yaml, _YAML)
    in_models, more = read_model_keys(settings.models.get(name, {}).get(version, {}), "the models setting")
    warnings += more
    if settings.models.get(name) and version not in settings.models[name]:
        listed = ", ".join(settings.models[name])
        warnings.append(f"The models setting tunes version {listed} of {name}, but this is version {version}.")

    given = {**registration.timeouts, **in_models, **in_yaml, **registration.batching, **registration.pinned}
    batches = _USUAL_BATCHES if "batch_size" not in given and takes_batches(handler, directory) else {}
    values = {
        **_defaults(settings, is_built_in(handler, directory)),
        **_unless_changed(settings, batches),
        **_of_task(settings, handler),
        **given,
    }
    if (ranks := values.get("torchrun", {}).get("nproc-per-node")) is not None:
        try:
            values["parallel_level"] = POSITIVE.parse(str(ranks) if isinstance(ranks, str | int) else "")
        except ValueError as error:
            warnings.append(f"In {_YAML}, torchrun's nproc-per-node is ignored: {error}.")

    workers = settings.default_workers_per_model
    if settings.load_on_demand and not workers:
        workers = 1
    elif registration.at_startup and not workers:
        if settings.profile is Profile.STOKER and (not gpus or values.get("device_type") == "cpu"):
            natural_workers = 1 if values["autoscale"] else min(cpu_share, _MOST_CPU_WORKERS)
        if gpus and values.get("device_ids") and values.get("device_type") != "cpu":
            natural_workers = min(gpus, len(values["device_ids"]))
        workers = max(1, natural_workers // max(1, values.get("parallel_level", 0)))
    # On demand, every model starts with no worker, so 0 says nothing.
    is_unsaid = registration.initial_workers is None or (settings.load_on_demand and not registration.initial_workers)
    asked = {} if is_unsaid else {"min_workers": registration.initial_workers}
    if in_yaml.get("min_workers") == 0:
        in_yaml["min_workers"] = 1
        warnings.append(f"In {_YAML}, minWorkers is 0. As in TorchServe, it is read as 1.")
    say = {
        "the models setting": in_models if registration.at_startup else {},  # as in TorchServe
        "initial_workers": asked,
        _YAML: in_yaml,
        "the snapshot": registration.pinned,
    }
    values["min_workers"], values["max_workers"] = _worker_range(workers, say, warnings)
    return Tuning(**values), warnings


def is_built_in(handler: str, directory: Path | None) -> bool:
    """A worker prefers any other module of the same name, and nothing is known about what that one does."""
    if handler in _BUILT_IN_HANDLERS:
        own = (f"{handler}.py", f"{handler}.pyc", f"{handler}*.so", f"{handler}/__init__.py")
        is_shadowed = directory and any(file for pattern in own for file in directory.glob(pattern))
        return not (is_shadowed or importlib.util.find_spec(handler))
    return handler.removeprefix("ts.torch_handler.") in _BUILT_IN_HANDLERS


def _defaults(settings: Settings, built_in: bool) -> dict[str, Any]:
    values = {field: getattr(settings, key.setting) for field, key in TUNING_KEYS.items() if key.setting}
    return values | {"idempotent": True} if built_in else values


def _of_task(settings: Settings, handler: str) -> dict[str, Any]:
    """What suits a model that has no code."""
    task = task_with(handler)
    return _unless_changed(settings, {"idempotent": True, **task.tuning}) if task else {}


def _unless_changed(settings: Settings, values: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that the operator has changed comes before what suits a kind of model."""

    def is_changed(setting: str | None) -> bool:
        return bool(setting and getattr(settings, setting) != DECLARATIONS[setting].defaults[settings.profile])

    return {field: value for field, value in values.items() if not is_changed(TUNING_KEYS[field].setting)}


def _worker_range(default: int, sources: Mapping[str, Overrides], warnings: list[str]) -> tuple[int, int]:
    """The weakest source comes first. The two numbers go together, so that no mix of sources has max below min."""
    least = most = default
    for origin, source in sources.items():
        low, high = source.get("min_workers"), source.get("max_workers")
        if low is not None and high is not None and high < low:
            warnings.append(f"In {origin}, maxWorkers ({high}) is less than minWorkers ({low}). Both are ignored.")
        elif low is not None:
            least, most = low, low if high is None else high
        elif high is not None:
            least, most = min(least, high), high
    return least, most
