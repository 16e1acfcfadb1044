"""A model's manifest: read from its folder, or inferred from the files in it."""

import zipfile
from pathlib import Path
from typing import Any

from stoker.domain.errors import BadArchive
from stoker.domain.tasks import CannotServe, task_with
from stoker.store.documents import Unreadable, read_json
from stoker.store.pack import MODEL_MANIFEST
from stoker.store.pretrained import MODEL_FILES, is_pretrained, model_files, task_of

_WEIGHTS = (".pt", ".pth", ".onnx")
_STATE_DICTS = (".bin", ".safetensors")  # these are of use only with a model class
_LEGACY_FILES = {"Signature": "signatureFile", "Symbol": "symbolFile", "Parameters": "parametersFile"}


def read_manifest(folder: Path) -> dict[str, Any] | None:
    if (path := folder / MODEL_MANIFEST).exists():
        manifest = read_json(path)
        if not isinstance(manifest.get("model") or {}, dict):
            raise Unreadable(path, 'has a "model" that is not a JSON object')
        return manifest
    if (path := folder / "MANIFEST.json").is_file():
        try:
            legacy = read_json(path)
        except Unreadable:
            return None  # any model may have a file of that name
        if isinstance(legacy.get("Model"), dict):
            return _from_legacy(legacy)
    return None


def _from_legacy(legacy: dict[str, Any]) -> dict[str, Any]:
    """MMS 0.x's manifest in today's shape. Its own keys stay, since legacy services read them."""
    old = legacy["Model"]
    model = {
        "modelName": old.get("Model-Name"),
        "handler": old.get("Service"),
        "description": old.get("Description"),
        "extensions": {new: old[key] for key, new in _LEGACY_FILES.items() if key in old},
    }
    manifest = {**legacy, "runtime": "python", "model": {key: value for key, value in model.items() if value}}
    if isinstance(engines := legacy.get("Engine"), dict) and engines:
        name, version = next(iter(engines.items()))
        manifest["engine"] = {"engineName": name, "engineVersion": str(version)}
    return manifest


def infer_model(folder: Path, handler: str | None = None, weights: Path | None = None) -> dict[str, str]:
    """The `model` part of a manifest, but for name and version, for a folder that has none.

    Of several weights files none is named. A handler may load them itself, and BaseHandler refuses if nothing does.
    """
    files = sorted(entry.name for entry in folder.iterdir() if entry.is_file() and not entry.name.startswith("."))
    model = {"handler": handler} if handler else _find_task(folder) or {"handler": _find_handler(folder, files)}
    if not task_with(model["handler"]):
        has_class = "model.py" in files and model["handler"].partition(":")[0] not in ("model.py", "model")
        if weights is None and len(candidates := weights_files(folder, has_class=has_class)) == 1:
            model["serializedFile"], weights = candidates[0], folder / candidates[0]
        if has_class and (weights is None or _is_state_dict(weights)):
            model["modelFile"] = "model.py"
    configs = [name for name in files if name.replace("_", "-") in ("model-config.yaml", "model-config.yml")]
    if len(configs) > 1:
        raise BadArchive(
            "Invalid model archive.", f"{folder} has no manifest, and its settings could be in {' or '.join(configs)}."
        )
    if configs:
        model["configFile"] = configs[0]
    if "requirements.txt" in files:
        model["requirementsFile"] = "requirements.txt"
    return model


def weights_files(folder: Path, *, has_class: bool) -> list[str]:
    names = sorted(entry.name for entry in folder.iterdir() if entry.is_file() and not entry.name.startswith("."))
    found = [name for name in names if name.endswith(_WEIGHTS)]
    # Alone beside a config.json, they are what from_pretrained reads, whose keys need not be those of the class.
    if has_class and (found or "config.json" not in names):
        found += [name for name in names if name.endswith(_STATE_DICTS) and _could_be_weights(folder / name)]
    return sorted(found)


def _could_be_weights(path: Path) -> bool:
    """Vocabularies and indexes end in .bin too, and Hugging Face's Trainer saves its arguments in one."""
    if path.suffix != ".bin":
        return True
    with path.open("rb") as file:
        return path.name != "training_args.bin" and file.read(2) in (b"PK", b"\x80\x02")


def model_in_file(file: Path) -> dict[str, str]:
    """The `model` part of a manifest for an ONNX or joblib file."""
    return {"handler": MODEL_FILES[file.suffix].handler, "serializedFile": file.name}


def _find_task(folder: Path) -> dict[str, str] | None:
    """None if the folder has a handler of its own, or nothing that can do without one."""
    if is_pretrained(folder):
        return {"handler": task_of(folder, str(folder)).handler}
    found = model_files(folder)
    if len(found) > 1:
        raise CannotServe(
            f"The model in {folder} could be any of {', '.join(file.name for file in found)}.", "Name the file itself."
        )
    return model_in_file(found[0]) if found else None


def _find_handler(folder: Path, files: list[str]) -> str:
    sources = [name for name in files if name.endswith(".py") and name != "__init__.py"]
    if "handler.py" in sources:
        return "handler.py"
    candidates = [name for name in sources if name.endswith("_handler.py")] or sources
    if len(candidates) == 1:
        return candidates[0]
    found = f"it could be any of {', '.join(candidates)}" if candidates else "it has no .py file"
    raise BadArchive(
        "Model handler is not defined.", f"{folder} has no manifest, and {found}. Call the handler handler.py."
    )


def _is_state_dict(weights: Path) -> bool:
    """TorchScript and ONNX carry their own code; naming a modelFile beside them would make the load fail."""
    if weights.suffix == ".onnx":
        return False
    try:
        with zipfile.ZipFile(weights) as archive:
            return not any(name.endswith("/constants.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        return True
