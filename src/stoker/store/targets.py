"""What the arguments of `stoker serve` stand for."""

import difflib
import os
import re
from pathlib import Path

from stoker.domain.errors import ConfigError
from stoker.domain.spec import Registration
from stoker.domain.tasks import TASKS
from stoker.store.hub import is_on_hub, split_address
from stoker.store.pack import MODEL_MANIFEST
from stoker.store.pretrained import is_pretrained, model_files
from stoker.store.urls import is_url, shown

ARCHIVE_SUFFIXES = (".mar", ".tar.gz", ".tgz", ".model")
_NOT_TARGETS = {
    ".properties": "Pass a config file with --config.",
    **dict.fromkeys(
        (".pt", ".pth", ".safetensors"),
        "Weights need a handler: put them in a folder with a handler.py, and name the folder.",
    ),
}


def expand_target(target: str, task: str | None = None) -> list[Registration]:
    """`[NAME=]path-or-URL` as registrations: one, or one for each model of a store."""
    name, location = split_name(target)
    locations = [location]
    if is_on_hub(location):
        split_address(location)
    if not is_url(location):
        path = Path(os.path.expanduser(split_function(location)[0]))
        try:
            path.stat()
            if path.is_dir():
                locations = [str(model) for model in _models_in(path)] or locations
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "Not a valid path"
            raise ConfigError(f"Cannot serve {shown(location)}: {reason}.", did_you_mean(path)) from None
        if (advice := _NOT_TARGETS.get(path.suffix)) and path.is_file():
            raise ConfigError(f"{shown(location)} is not a handler or an archive.", advice)
    if name and len(locations) > 1:
        raise ConfigError(f"{location} is a store of {len(locations)} models, which cannot all be called {name}.")
    handler = handler_of_task(task, location)
    return [Registration(url, name, handler, from_command_line=True, at_startup=True) for url in locations]


def handler_of_task(task: str | None, location: str) -> str | None:
    """What --task asks for."""
    if task and not (is_on_hub(location) or is_pretrained(Path(os.path.expanduser(location)))):
        raise ConfigError(
            f"--task does not apply to {shown(location)}.",
            "It is for a model on the Hub, or a folder that transformers saved and that has no handler.",
        )
    return TASKS[task].handler if task else None


def split_name(target: str) -> tuple[str | None, str]:
    """`NAME=LOCATION` as its two parts, unless a file is called that."""
    named = None if os.path.exists(split_function(target)[0]) else re.fullmatch(r"([^=/:]+)=(.+)", target)
    return (named[1], named[2]) if named else (None, target)


def did_you_mean(missing: Path) -> str:
    """A question that names the most similar archive or handler in the same folder, or nothing."""
    try:
        names = [name for name in os.listdir(missing.parent) if name.endswith((*ARCHIVE_SUFFIXES, ".py"))]
    except (OSError, ValueError):
        return ""
    if missing.name in names:
        return ""
    by_stem = {without_suffix(name).removesuffix(".py"): name for name in sorted(names, reverse=True)}
    close = difflib.get_close_matches(without_suffix(missing.name).removesuffix(".py"), by_stem, n=1, cutoff=0.7)
    return f"Did you mean {shown(by_stem[close[0]])}?" if close else ""


def split_function(location: str) -> tuple[str, str]:
    """`file.py:function` as its two parts; anything else with an empty function."""
    found = None if is_url(location) else re.fullmatch(r"(.+\.py):(\w+)", location)
    return (found[1], found[2]) if found else (location, "")


def without_suffix(file_name: str) -> str:
    suffix = next((suffix for suffix in ARCHIVE_SUFFIXES if file_name.endswith(suffix)), "")
    return file_name.removesuffix(suffix)


def _models_in(folder: Path) -> list[Path]:
    """The models of a store, or nothing if the folder is itself a model."""
    if _is_plainly_a_model(folder):
        return []
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__")))
    # SentencePiece's files end in .model too.
    archives = [entry for entry in entries if entry.name.endswith(ARCHIVE_SUFFIXES) and _could_be_archive(entry)]
    has_code = any(entry.suffix == ".py" for entry in entries)
    if (has_code or is_pretrained(folder)) and not any(entry.suffix == ".mar" for entry in archives):
        return []
    folders = [entry for entry in entries if entry.is_dir() and _is_model_folder(entry, lone_source=not has_code)]
    if not archives and not folders and not model_files(folder):
        raise ConfigError(
            f"There is nothing to serve in {folder}.",
            "It holds no handler (.py), no archive (.mar, .tar.gz, .model) and no folder with either. "
            "Nor is it a model that needs no handler (config.json, .onnx, .joblib).",
        )
    return sorted(archives + folders)


def _could_be_archive(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix != ".model":
        return True
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _is_plainly_a_model(folder: Path) -> bool:
    return any(os.path.isfile(folder / name) for name in (MODEL_MANIFEST, "MANIFEST.json", "handler.py"))


def _is_model_folder(folder: Path, *, lone_source: bool) -> bool:
    if _is_plainly_a_model(folder) or any(folder.glob("*_handler.py")):
        return True
    return lone_source and len(list(folder.glob("*.py"))) == 1
