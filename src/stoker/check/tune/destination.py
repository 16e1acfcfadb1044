"""Where `stoker tune --write` puts the winner."""

import os
from pathlib import Path

from stoker.domain.errors import ConfigError
from stoker.domain.spec import Registration
from stoker.store.manifest import infer_model, read_manifest
from stoker.store.models import inside_wrapper
from stoker.store.pack import MODEL_MANIFEST
from stoker.store.targets import split_function
from stoker.store.urls import is_url, shown
from stoker.store.yaml_editing import check_editable

_USUAL_NAME = "model-config.yaml"
_KEYS = ("minWorkers", "maxWorkers", "threads", "batchSize", "maxBatchDelay")
_UNLIKELY = 7777  # a value that no key has yet, so that a trial edit changes each of them
_WITHOUT = "Without --write, the keys are printed"


def yaml_to_write(registration: Registration) -> Path:
    """The file that a server would read, which need not exist yet. Raises ConfigError before any time is spent."""
    location = registration.url
    place = Path(os.path.expanduser(split_function(location)[0]))
    refusal = f"--write needs a model folder, and {shown(location)} is"
    if is_url(location):
        raise ConfigError(
            f"{refusal} not on this machine.",
            f"{_WITHOUT}, and the `models` setting takes them. Or download the model into a folder, and tune that.",
        )
    if not place.is_dir():
        if place.suffix in (".py", ".onnx", ".joblib"):
            raise ConfigError(
                f"{refusal} a single file, which has no YAML.", "Put it in a folder of its own, and name the folder."
            )
        raise ConfigError(
            f"{refusal} an archive.", f"Tune the folder that it was packed from, and pack it again. {_WITHOUT}."
        )
    folder = inside_wrapper(place)
    if (manifest := read_manifest(folder)) is None:
        name = infer_model(folder, registration.handler or "any").get("configFile", _USUAL_NAME)
    elif not (name := (manifest.get("model") or {}).get("configFile", "")):
        raise ConfigError(
            f"The manifest of {shown(location)} names no YAML file, so a server would not read one.",
            f'Create an empty {_USUAL_NAME}, and add "configFile": "{_USUAL_NAME}" to "model" in {MODEL_MANIFEST}.',
        )
    path = folder / str(name).replace("\\", "/")
    check_editable(path, dict.fromkeys(_KEYS, _UNLIKELY))
    return path
