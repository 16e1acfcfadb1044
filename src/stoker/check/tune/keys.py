"""A setting as keys of a model's YAML, where the handler may read them too."""

from collections.abc import Mapping
from typing import Any

from stoker.config.model_keys import read_model_keys
from stoker.domain.spec import Tuning
from stoker.policy.tuning.space import Setting


def keys_of(setting: Setting, present: Tuning) -> dict[str, int | str]:
    workers, threads, size, delay = setting
    # A model that follows demand goes on doing so, up to the number that is of use.
    least = min(workers, present.min_workers or 1) if present.autoscale else workers
    keys: dict[str, int | str] = {"minWorkers": least, "maxWorkers": workers, "threads": threads, "batchSize": size}
    return keys | {"maxBatchDelay": "auto" if delay is None else delay} if size > 1 else keys


def has_own_threads_key(model_yaml: Mapping[Any, Any]) -> bool:
    """TorchServe has no such key, so a value that the server cannot read was meant for the handler."""
    _, warnings = read_model_keys({"threads": model_yaml.get("threads")}, "")
    return bool(warnings)
