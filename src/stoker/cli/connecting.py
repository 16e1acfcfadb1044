"""Which server a command talks to, and with what key."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from cyclopts import Parameter

from stoker.api.client import Client, RequestFailed, Unreachable, is_on_this_machine
from stoker.cli.running import journal_folder
from stoker.config.settings import TOKEN_VARIABLES
from stoker.domain.errors import ConfigError, StokerError
from stoker.store.server_record import find_socket

Role = Literal["inference", "management"]

_KEY_FILE = Path("key_file.json")
_ROUTE = re.compile(r"^(?!unix:).*?[^/](/predictions(?:/[^/]*)?|/models/?)$")


@Parameter(name="*", group="Which server")
@dataclass(frozen=True, kw_only=True)
class Where:
    """The flags that choose a server. Without them, a command talks to the one that was started in this folder.

    Parameters
    ----------
    url
        The server's inference address for predict, or its management address for other commands. Without this flag,
        the command talks to the server that was started in this folder.
    key_file
        The key file of the server at --url. Without it, the key comes from STOKER_INFERENCE_TOKEN or
        STOKER_MANAGEMENT_TOKEN or, for a server on this machine, from ./key_file.json.
    config
        The config file of a server on this machine. Needed only if it sets journal_dir.
    journal
        The journal_dir of a server on this machine, if it is not logs/stoker.
    """

    url: str | None = None
    key_file: Path | None = None
    config: Path | None = None
    journal: Path | None = None


HERE = Where()


@contextlib.contextmanager
def connect(where: Where, role: Role = "management", timeout: float | None = None) -> Iterator[Client]:
    """Errors that pass through it gain advice in terms of the command line."""
    if where.url is None:
        with _local(journal_folder(where.config, where.journal), timeout) as client:
            yield client
        return
    key, doubt = find_key(where.url, where.key_file, role)
    try:
        with Client(where.url, key=key, timeout=timeout) as client:
            yield client
    except RequestFailed as failed:
        if failed.type == "InvalidKeyException":
            raise StokerError(f"{where.url} needs its {role} key.", doubt) from None
        if failed.status in (404, 405) and (route := _ROUTE.search(where.url)):  # any other path may be a proxy's
            raise StokerError(f"--url takes a server's address, without {route[1]}.") from None
        if failed.type == "ResourceNotFoundException":
            raise StokerError(f"{where.url} has no {role} API.", f"Give --url the server's {role} address.") from None
        raise


@contextlib.contextmanager
def _local(folder: Path, timeout: float | None) -> Iterator[Client]:
    absent = Unreachable(f"No running server was found through {folder}.", "Run this in its folder, or pass --url.")
    if not (path := find_socket(folder)):
        raise absent
    with Client(f"unix:{path}", timeout=timeout) as client:
        try:
            with contextlib.suppress(RequestFailed):  # any answer will do
                client._ask("GET", "/ping")
        except Unreachable:  # a killed server leaves its note behind
            raise absent from None
        yield client


def find_key(url: str, file: Path | None, role: Role) -> tuple[str | None, str]:
    """The key, and what to say if it is refused."""
    variable = TOKEN_VARIABLES[role]
    if file is None and (supplied := os.environ.get(variable, "").strip()):
        return supplied, f"The one in {variable} was refused."
    # That file is a local server's, and its keys are not sent to another machine unasked.
    if file is None and not (is_on_this_machine(url) and _KEY_FILE.is_file()):
        return None, f"Pass --key-file, or set {variable}."
    path = file or _KEY_FILE
    key, expiry = _read_key(path, role)
    if key is None:
        return None, f"{path} has none."
    if expiry < time.time():
        return key, f"The one in {path} has expired. GET /token?type={role} with the API key renews it."
    return key, f"The one in {path} was refused."


def _read_key(path: Path, role: Role) -> tuple[str | None, float]:
    """Reads both a key_file.json and a token_file."""
    try:
        entry = {name.lower(): entry for name, entry in json.loads(path.read_bytes()).items()}.get(role)
    except OSError as error:
        raise ConfigError(f"Cannot read the keys in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (ValueError, AttributeError):
        raise ConfigError(f'{path} must be JSON such as {{"inference": "KEY", "management": "KEY"}}.') from None
    fields = entry if isinstance(entry, dict) else {"key": entry}
    expiry = float("inf")
    with contextlib.suppress(ValueError):
        moment = datetime.fromisoformat(str(fields.get("expiration time"))[:19])
        expiry = moment.replace(tzinfo=timezone.utc).timestamp()
    return (str(fields["key"]).strip() if fields.get("key") else None), expiry
