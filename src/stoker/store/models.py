"""Opens what a registration names, and says what model is in it."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker.config import sagemaker
from stoker.domain.errors import BadArchive, BadRequest
from stoker.domain.spec import Origin, Registration
from stoker.domain.tasks import task_with
from stoker.store.documents import Unreadable, read_text, read_yaml
from stoker.store.download import file_name
from stoker.store.hub import fetch_model, is_on_hub
from stoker.store.locate import Fetched, Locator
from stoker.store.manifest import infer_model, model_in_file, read_manifest
from stoker.store.pack import MODEL_MANIFEST
from stoker.store.pretrained import MODEL_FILES
from stoker.store.scratch import Scratch, remove_tree
from stoker.store.targets import split_function, without_suffix
from stoker.store.unpack import unpack
from stoker.store.urls import is_path_segment, is_url, not_allowed, shown

_UNSUPPORTED_RUNTIMES = {
    "lsp": "TorchServe's C++ backend (runtime LSP) is not supported. Pack the model with a Python handler.",
    "python2": "Python 2 is not supported. If the handler runs on Python 3, register it with runtime=python.",
}


@dataclass(frozen=True)
class Package:
    """A model's files on this disk, and what its manifest says."""

    directory: Path
    manifest: dict[str, Any] | None
    name: str
    version: str
    handler: str
    runtime: str
    model_yaml: dict[Any, Any] = field(default_factory=dict)
    requirements: Path | None = None
    facts: dict[str, str] = field(default_factory=dict)
    origin: Origin | None = None
    archive: Path | None = None  # the file that `directory` was unpacked from
    # Removes what was unpacked and downloaded; never a user's folder or store file.
    discard: Callable[[], None] = field(default=lambda: None, repr=False, compare=False)
    # Until this is called, `discard` spares a download that an earlier run left in the store.
    adopt: Callable[[], None] = field(default=lambda: None, repr=False, compare=False)


class ModelStore:
    """Finds, downloads and unpacks the archives that registrations name."""

    def __init__(
        self,
        folder: Path | None,
        scratch: Scratch,
        *,
        allowed_urls: Sequence[str],
        max_unpacked_size: int,
        default_handler: str | None,
        paths_are_in_store: bool = False,
    ) -> None:
        self._scratch = scratch
        self._max_unpacked_size = max_unpacked_size
        self._default_handler = default_handler or None
        self._locator = Locator(folder, scratch, allowed_urls, max_unpacked_size, paths_are_in_store)

    def stop(self) -> None:
        """Makes downloads, unpacks and installs give up, now and from now on."""
        self._scratch.stopping.set()

    def fetch(self, url: str, *, s3_sse_kms: bool = False, keep: bool = True) -> Fetched:
        """The file or folder at a URL, or of that name in the store. With `keep`, a download is saved in the store."""
        return self._locator.fetch(url, sign=s3_sse_kms, keep=keep)

    def open(self, registration: Registration, hollow: bool = False, *, remote_code: bool = False) -> Package:
        """With `hollow`, an archive's large files stay empty: the package describes the model, and cannot run it.

        With `remote_code`, a model on the Hub comes with its Python files.
        """
        if registration.runtime:
            _runtime(registration.runtime, BadRequest)  # before a download that may take minutes
        if is_on_hub(registration.url):
            return self._open_from_hub(registration, remote_code)
        url, function, sign = registration.url, "", registration.s3_sse_kms
        if registration.from_command_line:
            url, function = split_function(url)
            fetched = self._locator.fetch_trusted(url, sign=sign)
        elif registration.origin and registration.origin.sha256:
            fetched = self._locator.fetch_again(url, registration.origin, sign=sign)
        else:
            keep = not registration.transient  # no snapshot will ask for its copy
            fetched = self._locator.fetch(url, sign=sign, at_startup=registration.at_startup, keep=keep)
        path = fetched.path
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(fetched.discard)
            try:
                directory, manifest = self._contents(path, function, registration, cleanup, hollow)
                fields = self._describe(path, directory, manifest, registration)
            except Unreadable as error:
                raise BadArchive(error.message, f"In {shown(path.name)}, {error.cause}") from None
            except OSError as error:
                raise BadArchive("Invalid model archive.", f"{path} cannot be read: {error.strerror}.") from None
            discard = cleanup.pop_all().close
            is_unpacked = directory.is_relative_to(self._scratch.path) and path.is_file() and directory != path.parent
            return Package(
                directory,
                manifest,
                **fields,
                origin=fetched.origin,
                archive=path if is_unpacked else None,
                discard=discard,
                adopt=fetched.adopt,
            )

    def remove_download(self, origin: Origin | None) -> None:
        """For a model from a snapshot that is given up without having been opened."""
        if origin and origin.sha256 and (copy := self._locator.find_copy(origin)):
            copy.adopt()
            copy.discard()

    def _open_from_hub(self, registration: Registration, remote_code: bool) -> Package:
        """Its origin names the commit, so that a restart brings back the same weights when the branch has moved on."""
        url = registration.url
        # A snapshot has the address with its commit, which the operator's patterns need not foresee.
        spellings = [url, re.sub(r"@[0-9a-f]{40}$", "", url)] if registration.at_startup else [url]
        if not (registration.from_command_line or any(map(self._locator.allows, spellings))):
            raise not_allowed(url, "The setting allowed_urls lists the URLs that models may come from.")
        if registration.handler and not task_with(registration.handler):
            raise BadRequest("A model on the Hub takes no handler.", "Its own files say what its task is.")
        location = registration.origin.location if registration.origin else url
        model = fetch_model(location, self._scratch, registration.handler, with_code=remote_code)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(remove_tree, model.folder)
            manifest = _manifest_for(model.id, model.manifest)
            fields = self._describe(Path(model.id), model.folder, manifest, registration)
            return Package(model.folder, manifest, **fields, origin=Origin(model.url), discard=cleanup.pop_all().close)

    def _contents(
        self, path: Path, function: str, registration: Registration, cleanup: contextlib.ExitStack, hollow: bool
    ) -> tuple[Path, dict[str, Any] | None]:
        if path.is_dir():
            directory = inside_wrapper(path)
            manifest = read_manifest(directory)
            if manifest is None and registration.from_command_line:
                model = infer_model(directory, registration.handler or self._default_handler)
                manifest = _manifest_for(path.name, model)
            return directory, manifest
        if registration.from_command_line and path.suffix == ".py":
            handler = f"{path.name}:{function}" if function else path.name
            return path.parent, _manifest_for(path.stem, {"handler": handler})
        if registration.from_command_line and path.suffix in MODEL_FILES:
            return path.parent, _manifest_for(path.stem, model_in_file(path))
        directory = unpack(path, self._scratch, max_size=self._max_unpacked_size, hollow=hollow)
        cleanup.callback(remove_tree, directory)
        return directory, read_manifest(directory)

    def _describe(
        self, path: Path, directory: Path, manifest: dict[str, Any] | None, registration: Registration
    ) -> dict[str, Any]:
        model = (manifest or {}).get("model") or {}
        source = shown(path.name)
        lack = f"The manifest of {source} names none." if manifest else f"{source} has no {MODEL_MANIFEST}."

        name = registration.name or _text(model, "modelName")
        if not name and registration.at_startup:
            own = file_name(registration.url) if is_url(registration.url) else path.name  # a copy may have another
            name = re.sub(r"\W", "_", without_suffix(own))
        if not name:
            raise BadArchive("Model name is not defined.", f"{lack} Give the parameter model_name.")
        version = _text(model, "modelVersion") or "1.0"
        _check_servable("name", name, source)
        _check_servable("version", version, source)
        runtime = _runtime(registration.runtime or _text(manifest or {}, "runtime").strip() or "python", BadArchive)
        handler = registration.handler or _text(model, "handler") or self._default_handler
        if not handler:
            advice = "Give the parameter handler, or set default_service_handler."
            raise BadArchive("Model handler is not defined.", f"{lack} {advice}")

        config = _member(directory, model, "configFile")
        requirements = _member(directory, model, "requirementsFile")
        if handler == sagemaker.HANDLER:
            places = (directory / "code" / "requirements.txt", directory / "requirements.txt")
            requirements = next(filter(os.path.isfile, places), None)
        facts = {}
        with contextlib.suppress(Unreadable):
            facts["requirements"] = read_text(requirements or directory / "requirements.txt")
        return {
            "name": name,
            "version": version,
            "handler": handler,
            "runtime": runtime,
            "model_yaml": read_yaml(config) if config else {},
            "requirements": requirements,
            "facts": facts,
        }


def _manifest_for(name: str, model: dict[str, str]) -> dict[str, Any]:
    return {"runtime": "python", "model": {"modelName": name, "modelVersion": "1.0", **model}}


def inside_wrapper(folder: Path) -> Path:
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX"))]
    return entries[0] if len(entries) == 1 and os.path.isfile(entries[0] / MODEL_MANIFEST) else folder


def _text(part: dict[str, Any], key: str) -> str:
    value = part.get(key)
    if isinstance(value, dict | list | bool) or "\0" in str(value):
        raise Unreadable(Path(MODEL_MANIFEST), f'has a "{key}" that is not text')
    return "" if value is None else str(value)


def _member(directory: Path, model: dict[str, Any], key: str) -> Path | None:
    if not (name := _text(model, key).replace("\\", "/")):
        return None
    if name.startswith("/") or ".." in name.split("/"):
        raise Unreadable(Path(MODEL_MANIFEST), f'has a "{key}" outside the model\'s folder: {name!r}')
    return directory / name


def _runtime(runtime: str, error: type[BadRequest | BadArchive]) -> str:
    if runtime.lower() not in ("python", "python3"):
        cause = _UNSUPPORTED_RUNTIMES.get(runtime.lower(), "The runtime must be python or python3.")
        raise error(f"Invalid RuntimeType value: {shown(runtime)}", cause)
    return runtime.lower()


def _check_servable(what: str, value: str, source: str) -> None:
    if not is_path_segment(value) or len(value) > 255:
        raise BadArchive(
            f"Invalid model {what}: {shown(value[:255])}",
            f"The {what} of {source} must be 1 to 255 printable characters, with no slash and not only dots.",
        )
