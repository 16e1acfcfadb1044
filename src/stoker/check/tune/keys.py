"""A setting as keys of a model's YAML, where the handler may read them too."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.config.model_keys import read_model_keys
from stoker.config.tuning import is_built_in
from stoker.domain.spec import ModelSpec, Tuning
from stoker.domain.tasks import task_with
from stoker.policy.tuning.space import Setting

_BATCH_SIZE = re.compile(rb"batch_?size", re.IGNORECASE)


def keys_of(setting: Setting, present: Tuning) -> dict[str, int | str]:
    workers, threads, size, delay = setting
    # A model that follows demand goes on doing so, up to the number that is of use.
    least = min(workers, present.min_workers or 1) if present.autoscale else workers
    keys: dict[str, int | str] = {"minWorkers": least, "maxWorkers": workers, "threads": threads, "batchSize": size}
    return keys | {"maxBatchDelay": "auto" if delay is None else delay} if size > 1 else keys


def may_read_batch_size(spec: ModelSpec) -> bool:
    """Whether the handler may fit itself to the batch size as it loads, as by padding every batch to it. Blocking."""
    name = Path(spec.handler.partition(":")[0]).name.removesuffix(".py")
    files = list(spec.directory.rglob("*.py"))
    if not (task_with(spec.handler) or is_built_in(spec.handler, spec.directory) or any(name == f.stem for f in files)):
        return True  # its source is elsewhere
    try:
        return any(_BATCH_SIZE.search(file.read_bytes()) for file in files)
    except OSError:
        return True


def has_own_threads_key(model_yaml: Mapping[Any, Any]) -> bool:
    """TorchServe has no such key, so a value that the server cannot read was meant for the handler."""
    _, warnings = read_model_keys({"threads": model_yaml.get("threads")}, "")
    return bool(warnings)
