"""Turns a model's URL, name or path into a file or folder on this machine."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stoker.domain.errors import ArchiveNotFound, DownloadFailed
from stoker.domain.spec import Origin
from stoker.store.copies import Copies, exists, is_copy_of, sha256_of
from stoker.store.download import download, file_name
from stoker.store.scratch import Scratch, remove_tree
from stoker.store.targets import did_you_mean
from stoker.store.urls import AllowedUrls, is_path_segment, is_url, not_allowed, refuse_relative, shown

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fetched:
    """A model's file or folder on this machine."""

    path: Path
    discard: Callable[[], None] = lambda: None  # removes a downloaded copy, and nothing else
    origin: Origin | None = None
    adopt: Callable[[], None] = lambda: None  # until this is called, `discard` spares a copy from an earlier run


class Locator:
    """Decides which file a URL or path means. It never takes another file because that has the same name."""

    def __init__(
        self,
        folder: Path | None,
        scratch: Scratch,
        allowed_urls: Sequence[str],
        max_size: int,
        paths_are_in_store: bool,
    ) -> None:
        self._folder = folder.absolute() if folder else None
        self._scratch = scratch
        self._allowed = AllowedUrls(allowed_urls)
        self._max_size = max_size
        self._paths_are_in_store = paths_are_in_store
        self._copies = Copies(scratch)

    def allows(self, url: str) -> bool:
        return url in self._allowed

    def fetch(self, url: str, *, sign: bool, at_startup: bool = False, keep: bool = True) -> Fetched:
        """With `keep`, a download is saved in the store."""
        refuse_relative(url)
        if not is_url(url):
            return self._find(url)
        if self._paths_are_in_store and url.lower().startswith("file:"):
            raise not_found(url, "Give a path in the model store, not a file URL.")
        if url not in self._allowed:
            raise not_allowed(url, "The setting allowed_urls lists the URLs that models may come from.")
        name = file_name(url)
        # MMS keeps no copy, and under SageMaker its store is the root folder.
        if not keep or self._folder is None or self._paths_are_in_store:
            return self._to_scratch(url, sign=sign)
        return self._to_store(url, self._folder / name, sign=sign, at_startup=at_startup)

    def fetch_again(self, url: str, origin: Origin, *, sign: bool) -> Fetched:
        """The download that a snapshot records: its copy in the store if that is unchanged, else what is at the URL."""
        if copy := self.find_copy(origin):
            return copy
        if is_url(url):
            return self.fetch(url, sign=sign, at_startup=True)
        raise not_found(
            url,
            f"The model was downloaded to {shown(origin.location)} in the store, and that file is gone or has changed. "
            "Its URL may hold a secret, so the snapshot does not have it. Register the model again.",
        )

    def find_copy(self, origin: Origin) -> Fetched | None:
        """None if it is gone or has changed. It may be the only one there is, so a failure to open it spares it."""
        path = self._folder / origin.location if self._folder and is_path_segment(origin.location) else None
        if not path or sha256_of(path, self._scratch) != origin.sha256:
            return None
        self._copies.use(path)
        return replace(self._in_use(path, origin), adopt=lambda: self._copies.adopt(path))

    def fetch_trusted(self, url: str, *, sign: bool) -> Fetched:
        """For the operator's own command line, to which no rule applies."""
        if is_url(url):
            return self._to_scratch(url, sign=sign, trusted=True)
        return Fetched(_existing(url, Path(os.path.abspath(os.path.expanduser(url)))))

    def _find(self, url: str) -> Fetched:
        if self._folder is None:
            if self._paths_are_in_store or not url.startswith("/"):
                raise not_found(url, "No model store is configured.")
            return Fetched(_existing(url, Path(url)))
        joined = self._folder / url.lstrip("/")
        path = _existing(url, joined if self._paths_are_in_store else _one_reading(url, joined, self._folder))
        self._copies.use(path)
        location = path.relative_to(self._folder) if path.is_relative_to(self._folder) else path
        return self._in_use(path, None if path == joined else Origin(str(location)))

    def _in_use(self, path: Path, origin: Origin | None) -> Fetched:
        once = contextlib.ExitStack()
        once.callback(self._copies.release, path)
        return Fetched(path, once.close, origin)

    def _to_scratch(self, url: str, *, sign: bool, trusted: bool = False) -> Fetched:
        def check_redirect(location: str) -> None:
            if not trusted:
                refuse_relative(location)
                if location not in self._allowed:
                    raise not_allowed(url, f"It redirects to {shown(location)}, which allowed_urls does not list.")

        name = file_name(url)
        folder = self._scratch.new_folder("download")
        try:
            download(
                url, folder / name, self._scratch, max_size=self._max_size, check_redirect=check_redirect, sign=sign
            )
        except BaseException:
            remove_tree(folder)
            raise
        return Fetched(folder / name, lambda: remove_tree(folder))

    def _to_store(self, url: str, wanted: Path, *, sign: bool, at_startup: bool) -> Fetched:
        target = self._copies.reserve(url, wanted, or_another=at_startup)
        with contextlib.ExitStack() as reservation:
            reservation.callback(self._copies.release, target)
            try:
                fetched = self._to_scratch(url, sign=sign)
            except DownloadFailed as error:
                if not (at_startup and is_copy_of(target, url)):
                    raise
                log.warning("%s Using %s, which an earlier run downloaded from that URL.", error.cause, target)
            else:
                if not self._move_to_store(fetched, url, target):
                    return fetched
            origin = Origin(target.name, sha256_of(target, self._scratch))
            self._copies.adopt(target)
            return Fetched(target, reservation.pop_all().close, origin)

    def _move_to_store(self, fetched: Fetched, url: str, target: Path) -> bool:
        """False if the store cannot be written to. The download then stays where it is."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(fetched.discard)
            try:
                self._copies.save(fetched.path, url, target)
            except FileExistsError:
                raise exists(target) from None
            except OSError as error:
                log.info("%s is not kept in the store %s: %s", target.name, target.parent, error.strerror)
                cleanup.pop_all()
                return False
        return True


def _one_reading(url: str, joined: Path, store: Path) -> Path:
    """A path starts at the store. It is also read as a shell would if it is absolute, leads into the store, or is a
    folder, as TorchServe's users expect."""
    typed = Path(url).absolute()
    into_store = next((store / typed.relative_to(folder) for folder in typed.parents if _same(folder, store)), None)
    if not os.path.exists(joined):
        return into_store or (typed if url.startswith("/") or os.path.isdir(url) else joined)
    is_explicit = url.startswith(("/", "./")) or (into_store and "/" in url)
    if is_explicit and os.path.exists(typed) and not _same(typed, joined):
        both = f"{shown(str(typed))} or {shown(str(joined))}"
        raise not_found(url, f"It could mean {both}. Give the full path of the one you mean, or rename one.")
    return joined


def _same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except (OSError, ValueError):
        return False


def not_found(url: str, cause: str) -> ArchiveNotFound:
    return ArchiveNotFound(f"Model not found at: {shown(url)}", cause)


def _existing(url: str, path: Path) -> Path:
    try:
        path.stat()
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "Not a valid path"
        raise not_found(url, f"{shown(str(path))}: {reason}. {did_you_mean(path)}".rstrip()) from None
    if not url or not (path.is_file() or path.is_dir()):
        raise not_found(url, f"{shown(str(path))} is not an archive or a model's folder.")
    return path
