"""`stoker archive`."""

import contextlib
import os
import re
import shlex
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from stoker.cli.flags import TaskFlag
from stoker.domain.errors import ConfigError, StokerError
from stoker.store.exclusions import Exclusions, refuse_password_in_requirements
from stoker.store.hub import download_progress, fetch_model, is_on_hub
from stoker.store.manifest import infer_model, model_in_file, read_manifest, weights_files
from stoker.store.pack import SUFFIXES, Contents, check_name, pack, stamped
from stoker.store.pretrained import MODEL_FILES, external_data
from stoker.store.scratch import Scratch
from stoker.store.targets import ARCHIVE_SUFFIXES, handler_of_task, split_function
from stoker.store.unpack import unpack
from stoker.telemetry.terminal import progress

_FORMS = {"mar": "default", "uncompressed": "zip-store", "tgz": "tgz", "folder": "no-archive"}


class _Options(NamedTuple):
    """The flags that say what goes into the archive, and where it is written."""

    name: str | None
    model_version: str | None
    handler: str | None
    weights: Path | None
    include: list[str]
    output: Path
    form: str
    force: bool


def archive(
    source: str = ".",
    /,
    *,
    name: str | None = None,
    model_version: str | None = None,
    handler: str | None = None,
    task: TaskFlag = None,
    trust_remote_code: bool = False,
    weights: Path | None = None,
    include: list[str] | None = None,
    output: Path = Path(),
    format: Literal["mar", "uncompressed", "tgz", "folder"] = "mar",
    force: bool = False,
) -> None:
    """Pack a model folder or a handler into an archive that Stoker and TorchServe can load.

    Example: `stoker archive sentiment --model-version 2.0 --output store`

    Parameters
    ----------
    source
        A model folder, or a handler as FILE.py or FILE.py:FUNCTION. It can also be hf://ORG/NAME, a .onnx file or a
        .joblib file, but only Stoker can load an archive of those.
    name
        The model's name. By default, that of the folder or file.
    model_version
        The model's version. By default, the one in the folder's manifest, else 1.0.
    handler
        The handler, if Stoker cannot tell which it is: a file in the folder, or the name of a built-in handler.
    trust_remote_code
        Pack the Python code that comes with a Hugging Face model.
    weights
        The weights file, if it is outside the folder or the folder has several.
    include
        Another file, folder or pattern to add. A file that is named here is never left out. Can be repeated.
    output
        The folder to write to, which is created if need be. If its NAME.mar holds another version, this one is
        written as NAME_VERSION.mar.
    format
        The kind of archive.
    force
        Replace an archive of the same name.
    """
    if output.name.endswith(ARCHIVE_SUFFIXES) and not output.is_dir():
        raise ConfigError(f"--output takes a folder, not {output}.", "The archive is named by --name.")
    if handler and (task or is_on_hub(source)):
        raise ConfigError("--handler cannot go with --task or hf://.", "Download the model, and pack its folder.")
    task_handler = handler_of_task(task, source)
    with contextlib.ExitStack() as cleanup:
        location, function = split_function(source)
        path, known = Path(os.path.abspath(os.path.expanduser(location))), {}
        if is_on_hub(source):
            scratch = cleanup.enter_context(contextlib.closing(Scratch.create()))
            with progress(f"Fetching {source}") as say, download_progress(say):
                fetched = fetch_model(source, scratch, task_handler, with_code=trust_remote_code)
            path, known = fetched.folder, fetched.manifest
        elif task_handler:
            known = infer_model(path, task_handler)
        options = _Options(name, model_version, handler, weights, include or [], output, _FORMS[format], force)
        _write(source, path, function, known, options)


def _write(source: str, path: Path, function: str, known: dict[str, str], options: _Options) -> None:
    """`known` is the `model` part of the manifest, if it does not follow from the files."""
    name, model_version, handler, weights, include, output, form, force = options
    contents, exclusions = Contents(), Exclusions()
    if weights and not weights.exists():
        weights = path / weights
    elif weights and (path / weights).exists() and not weights.samefile(path / weights):
        raise ConfigError(f"--weights could mean {weights.absolute()} or {path / weights}.", "Give the whole path.")
    try:
        manifest: dict[str, Any] = (read_manifest(path) if path.is_dir() else None) or {}
        model: dict[str, Any] = dict(known or manifest.get("model") or {})
        own_name = re.sub(r"[^A-Za-z0-9_.-]+", "_", path.stem if path.is_file() else path.name).lstrip("_.-")
        name = name or str(model.get("modelName") or own_name)
        check_name(name)
        version = model_version or str(model.get("modelVersion", "1.0"))
        target = _target(output, name, version, SUFFIXES[form], force)
        exclusions.read_configs(path)
        if path.is_dir():
            if not model:
                model = infer_model(path, handler, weights if weights and weights.is_file() else None)
                if not weights:
                    _refuse_untrained(path, model)
            needed = {path / name for name in model.values() if isinstance(name, str)}
            contents.add_folder(
                path,
                lambda entry: entry.resolve() == target.resolve() or (entry not in needed and exclusions.skips(entry)),
            )
            contents.allow_replacing()
            if handler:
                model["handler"] = _add_handler(contents, path, handler)
        elif path.suffix == ".py":
            model["handler"] = contents.add_handler(f"{path}:{function}" if function else str(path))
        elif path.suffix in MODEL_FILES:
            model = model_in_file(path)
            for file in (path, *external_data(path)):
                contents.add_file(file)
        else:
            fault = "it is neither a folder nor a .py file" if path.exists() else "it does not exist"
            raise ConfigError(f"Cannot pack {source}: {fault}.")
        if weights:
            model["serializedFile"] = contents.add_file(weights)
        requirements = contents.files.get(str(model.get("requirementsFile")))
        if requirements and requirements.resolve() not in {Path(item).resolve() for item in include}:
            refuse_password_in_requirements(requirements)
        for item in include:
            exclusions.read_configs(Path(item))
            contents.add_extra(item, exclusions.skips)
        model.update(modelName=name, modelVersion=version)
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot pack {source}: {error.strerror} ({error.filename}).") from None
    manifest.pop("createdOn", None)
    pack(target, contents, stamped({"runtime": "python", **manifest, "model": model}), form=form, force=force)
    size = f", {_size(target.stat().st_size)}" if target.is_file() else ""
    print(f"Wrote {target}: {name} {model['modelVersion']}, handler {model.get('handler')}{size}")
    packed = {file.resolve() for file in contents.files.values()}
    for entry, reason in exclusions.left_out.items():
        if entry.resolve() not in packed:
            print(f"Left out {entry.relative_to(path) if entry.is_relative_to(path) else entry}: {reason}")
    print(f"Serve it with: stoker serve {shlex.quote(str(target))}")


def _target(output: Path, name: str, version: str, suffix: str, force: bool) -> Path:
    """A later version gets a name that sorts after the first's, so that a start from the store keeps its default."""
    plain, versioned = output / f"{name}{suffix}", output / f"{name}_{quote(version, safe='+')}{suffix}"
    if _packed_model(versioned) == (name, version):
        return versioned
    held = None if force else _packed_model(plain)
    return versioned if held and held[0] == name and held[1] != version else plain


def _packed_model(path: Path) -> tuple[str, str] | None:
    """The name and version in an archive, or None if it cannot be read as one."""
    if not path.exists():
        return None
    with contextlib.suppress(StokerError), contextlib.ExitStack() as cleanup:
        if not path.is_dir():
            scratch = cleanup.enter_context(contextlib.closing(Scratch.create()))
            path = unpack(path, scratch, hollow=True)
        if model := (read_manifest(path) or {}).get("model"):
            return str(model.get("modelName")), str(model.get("modelVersion", "1.0"))
    return None


def _add_handler(contents: Contents, folder: Path, handler: str) -> str:
    module = handler.partition(":")[0].removesuffix(".py")
    in_folder = any((folder / f"{stem}.py").is_file() for stem in (module, module.replace(".", "/")))
    return handler if in_folder and not module.startswith(("/", ".")) else contents.add_handler(handler)


def _size(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _refuse_untrained(folder: Path, model: dict[str, str]) -> None:
    """TorchServe would serve such an archive with random weights, unless the handler loads them itself."""
    if "modelFile" not in model or len(found := weights_files(folder, has_class=True)) < 2:
        return
    handler = folder / f"{model['handler'].partition(':')[0].removesuffix('.py')}.py"
    if not handler.is_file() or (
        b"ts.torch_handler" in (code := handler.read_bytes()) and b"def initialize" not in code
    ):
        raise ConfigError(f"The weights of {folder} could be in any of {', '.join(found)}.", "Choose with --weights.")
