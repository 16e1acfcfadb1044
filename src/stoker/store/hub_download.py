"""The process that downloads a model from the Hub. It keeps a JSON file up to date, which `hub.py` reads."""

import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_download, try_to_load_from_cache
from tqdm import tqdm

from stoker.domain.tasks import CannotServe
from stoker.store.pretrained import DESCRIPTIONS, task_of
from stoker.system.files import atomic_write

_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes")
_WEIGHTS = (r"model(-\d+-of-\d+)?\.safetensors", r"pytorch_model(-\d+-of-\d+)?\.bin")  # the better first
_MODULE_FOLDER = re.compile(r"(.+_)?\d+_\w+|additional_chat_templates")  # such as sentence-transformers' 1_Pooling
_SECONDS_TO_ANSWER = 20

Report = Callable[[dict[str, Any]], None]


def wanted_files(names: Iterable[str], *, with_code: bool) -> list[str]:
    """Settings, vocabularies and one copy of the weights. Repositories often hold the weights in several formats.

    The weights come last, so a cache that has them has everything.
    """
    by_folder: dict[str, list[PurePosixPath]] = {}
    for path in map(PurePosixPath, sorted(names)):
        if all(_MODULE_FOLDER.fullmatch(part) for part in path.parent.parts) and not path.name.startswith("."):
            by_folder.setdefault(str(path.parent), []).append(path)
    small, weights = [], []
    for paths in by_folder.values():
        formats = ([path for path in paths if re.fullmatch(pattern, path.name)] for pattern in _WEIGHTS)
        weights += next(filter(None, formats), [])
        small += [path for path in paths if path.suffix in _SMALL_FILES or path.name in DESCRIPTIONS]
        small += [path for path in paths if with_code and path.suffix == ".py"]
    unwanted = ("requirements.txt", "MANIFEST.json")
    return [str(path) for path in small + weights if path.name not in unwanted]


def download(order: dict[str, Any], report: Report) -> dict[str, Any]:
    model_id, revision = order["id"], order["revision"]
    try:
        commit = str(HfApi().model_info(model_id, revision=revision, timeout=_SECONDS_TO_ANSWER).sha)
        tree = HfApi().list_repo_tree(model_id, revision=commit, recursive=True)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        raise
    except Exception as error:  # the classes of network errors differ between the library's releases
        return _from_cache(order, error)
    files = wanted_files(sizes, with_code=order["with_code"])
    descriptions = [name for name in DESCRIPTIONS if name in files]
    if not _has_weights(files) or not descriptions:
        raise CannotServe(
            f"{model_id} holds no model that transformers can load: it needs config.json, and model.safetensors or "
            "pytorch_model.bin.",
            "If it is an ONNX or joblib model, download that file and serve the file. Otherwise write a handler.",
        )
    # Asking by the revision's name makes the cache remember its commit, for a start without a network.
    hf_hub_download(model_id, descriptions[0], revision=revision)
    for name in descriptions:
        snapshot = Path(hf_hub_download(model_id, name, revision=commit)).parent
    handler = order["handler"] or task_of(snapshot, model_id).handler  # before the weights, which may take an hour
    missing = [name for name in files if not (snapshot / name).exists()]
    done, total = 0, sum(sizes[name] for name in missing)
    for name in missing:
        hf_hub_download(model_id, name, revision=commit, tqdm_class=_progress(done, sizes[name], total, report))
        done += sizes[name]
    return {"snapshot": str(snapshot.absolute()), "files": files, "handler": handler, "offline": False}


def _from_cache(order: dict[str, Any], error: Exception) -> dict[str, Any]:
    model_id = order["id"]
    found = (try_to_load_from_cache(model_id, name, revision=order["revision"]) for name in DESCRIPTIONS)
    if snapshot := next((Path(path).parent for path in found if isinstance(path, str)), None):
        names = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        if _has_weights(files := wanted_files(names, with_code=order["with_code"])):
            handler = order["handler"] or task_of(snapshot, model_id).handler
            is_news = not constants.HF_HUB_OFFLINE
            return {"snapshot": str(snapshot.absolute()), "files": files, "handler": handler, "offline": is_news}
    if constants.HF_HUB_OFFLINE:
        raise CannotServe(
            f"{model_id} is not in the cache, {constants.HF_HUB_CACHE}, and HF_HUB_OFFLINE forbids a download.",
            "Unset HF_HUB_OFFLINE, or make an archive with `stoker archive` where there is a network.",
        )
    status = getattr(getattr(error, "response", None), "status_code", None)
    reason = f"it answered with status {status}" if status else str(error).strip().partition("\n")[0]
    raise CannotServe(
        f"{model_id} is not in the cache, and {constants.ENDPOINT} did not give it: {reason or type(error).__name__}.",
        "Check the model's name, the network and HF_TOKEN. For a machine without a network, make an archive elsewhere.",
    )


def _has_weights(files: list[str]) -> bool:
    return any(name.endswith((".safetensors", ".bin")) for name in files)


def _progress(before: int, size: int, total: int, report: Report) -> type:
    class Progress(tqdm):  # type: ignore[misc]
        """Reports where tqdm would draw."""

        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": False, "mininterval": 0.5})

        def display(self, *args: Any, **options: Any) -> None:
            report({"done": before + min(self.n, size), "total": total})

    return Progress


def _outcome(order: dict[str, Any], report: Report) -> dict[str, Any]:
    model_id = order["id"]
    page, log_in = f"{constants.ENDPOINT}/{model_id}", "set HF_TOKEN in the server's environment"
    try:
        return download(order, report)
    except CannotServe as error:
        problem, fix = error.message, error.cause
    except errors.GatedRepoError:
        problem = f"{model_id} is gated, and the server has no token of an account that may read it."
        fix = f"Accept the model's terms at {page}, and {log_in}."
    except errors.RepositoryNotFoundError:
        problem, fix = f"The Hub has no public model {model_id}.", f"Check the name. If the model is private, {log_in}."
    except errors.RevisionNotFoundError:
        problem, fix = f"{model_id} has no revision {order['revision']}.", f"Name a branch, tag or commit of {page}."
    return {"problem": problem, "fix": fix}


def _end_with_the_server() -> None:
    os.read(0, 1)
    os._exit(1)


def main(order: str, report_file: str, working_directory: str) -> None:
    os.chdir(working_directory)  # the cache's path may be relative
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    writing = threading.Lock()

    def report(state: dict[str, Any]) -> None:
        with writing, atomic_write(Path(report_file)) as file:
            file.write(json.dumps(state).encode())

    report(_outcome(json.loads(order), report))
    os._exit(0)  # so that no late progress replaces the outcome


if __name__ == "__main__":
    main(*sys.argv[1:])
