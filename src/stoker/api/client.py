"""Calls a running server over HTTP."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import httpx
import msgspec

from stoker.api.payloads import encode
from stoker.config.addresses import Address
from stoker.domain.errors import ConfigError, StokerError
from stoker.domain.incident import Incident
from stoker.domain.rollout import RolloutStatus
from stoker.policy.incident_text import from_json, render

_CONNECT_SECONDS = 10.0
_MOST_QUOTED = 500
_POLL_SECONDS = 0.5
_Self = TypeVar("_Self", bound="Client")
_T = TypeVar("_T")


class Unreachable(StokerError):
    """No whole answer came from the server."""


class RequestFailed(StokerError):
    """The server answered with an error. `incident` is set where the server shows it to this caller."""

    def __init__(self, status: int, content: bytes, headers: Mapping[str, str] = {}) -> None:
        body = _object_in(content)
        text = content[:_MOST_QUOTED].decode(errors="replace").strip()
        super().__init__(str(body.get("message") or text or "The server gave no reason."), str(body.get("cause", "")))
        self.status, self.content, self.headers = status, content, headers
        self.type: str | None = body.get("type")
        self.incident_id: str | None = body.get("incident")
        with contextlib.suppress(ValueError):
            self.incident = from_json(body.get("detail"))

    def __str__(self) -> str:
        summary = f"{self.message.rstrip('.')} (HTTP {self.status})."
        if self.incident:
            return f"{summary}\n{render(self.incident)}"
        return " ".join(filter(None, [summary, self.cause, self.incident_id and f"It is incident {self.incident_id}."]))


@dataclass(frozen=True)
class Answer:
    """A model's reply."""

    content: bytes
    status: int
    headers: Mapping[str, str] = field(repr=False)  # names in any case

    @property
    def version(self) -> str | None:
        """The version of the model that answered. TorchServe does not say."""
        return unquote(self.headers["x-model-version"]) if "x-model-version" in self.headers else None

    @property
    def text(self) -> str:
        return self.content.decode()

    def json(self) -> Any:
        return json.loads(self.content)


class Worker(msgspec.Struct, frozen=True, rename="camel"):
    """One worker of a model, as the server describes it."""

    id: str
    status: str
    pid: int | None = None
    requests: int | None = None
    memory_usage: int = 0
    private_memory: int | None = None
    gpu: bool = False
    node: str | None = None  # on a cluster


class Model(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """One version of a model. What a server leaves out is None."""

    name: str = msgspec.field(name="modelName")
    version: str = msgspec.field(name="modelVersion", default="")
    state: str | None = None
    is_default: bool | None = msgspec.field(name="defaultVersion", default=None)
    min_workers: int = 0
    max_workers: int = 0
    batch_size: int = 1
    batching_note: str | None = None
    workers: list[Worker] = []
    queued: int | None = None
    notices: list[str] = []
    notice_topics: list[str] = []
    rollout: RolloutStatus | None = None


class Client:
    """One address of a server: `http://HOST:PORT`, `https://HOST:PORT` or `unix:PATH`. Threads may share it."""

    def __init__(self, url: str, *, key: str | None = None, timeout: float | None = None) -> None:
        base, socket_path, is_local = _locate(url)
        if key and not (key.isascii() and key.isprintable()):
            raise ConfigError("A key has only printable ASCII characters.")
        self.url = url
        # A transport of our own keeps local calls away from any proxy that the environment names.
        transport = httpx.HTTPTransport(uds=socket_path, verify=base.scheme == "https") if is_local else None
        self._http = httpx.Client(
            base_url=base,
            transport=transport,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)),
        )

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def predict(
        self, model: str, data: object = b"", *, content_type: str | None = None, headers: Mapping[str, str] = {}
    ) -> Answer:
        """`model` is NAME or NAME/VERSION. `data` is bytes, text, a Path, or anything that JSON can hold."""
        with self._predicting(model, data, content_type, headers) as reply:
            return Answer(reply.read(), reply.status_code, reply.headers)

    def stream(
        self, model: str, data: object = b"", *, content_type: str | None = None, headers: Mapping[str, str] = {}
    ) -> Iterator[bytes]:
        """Like `predict`, but gives the reply's bytes as they arrive."""
        with self._predicting(model, data, content_type, headers) as reply:
            yield from reply.iter_bytes()

    def models(self, name: str | None = None) -> list[Model]:
        """Every version of every model, or of one."""
        return [self._read(_model, each) for each in self._describe(name)]

    def incidents(self, model: str | None = None) -> list[Incident]:
        """The latest first."""
        body = self._ask("GET", "/incidents")
        found = self._read(lambda body: [from_json(each) for each in body["incidents"]], body)
        return [incident for incident in found if model in (None, incident.model)]

    def register(
        self,
        source: str,
        *,
        name: str | None = None,
        workers: int = 1,
        batch_size: int | None = None,
        wait: bool = True,
    ) -> str:
        """`source` is an archive: its name in the store, its path on the server, or its URL."""
        options = {"model_name": name, "initial_workers": workers, "batch_size": batch_size, "synchronous": wait}
        return self._order("POST", "/models", url=source, **options)

    def scale(self, model: str, workers: int, *, max_workers: int | None = None, wait: bool = True) -> str:
        return self._order(
            "PUT", f"/models/{_path(model)}", min_worker=workers, max_worker=max_workers, synchronous=wait
        )

    def unregister(self, model: str) -> str:
        return self._order("DELETE", f"/models/{_path(model)}")

    def set_default(self, model: str) -> str:
        """`model` is NAME/VERSION. It gets all the requests that name no version, at once."""
        return self._order("PUT", f"/models/{_version_path(model)}/set-default")

    def rollout(
        self,
        model: str,
        *,
        canary: float | None = None,
        shadow: bool = False,
        step_seconds: int | None = None,
        step_requests: int | None = None,
        workers: int | None = None,
        wait: bool = True,
    ) -> RolloutStatus:
        """`model` is NAME/VERSION, and `canary` a per cent. A rollback is an outcome, and raises nothing."""
        options = {"step_seconds": step_seconds, "step_requests": step_requests, "workers": workers}
        body = self._ask("POST", f"/models/{_version_path(model)}/rollout", canary=canary, shadow=shadow, **options)
        status = self._read(_rollout, body)
        updates = self.follow_rollout(status)
        while wait and not status.is_over:
            status = next(updates)
        return status

    def rollout_status(self, name: str) -> RolloutStatus:
        """Of the model's running rollout, or else its latest."""
        return self._read(_rollout, self._ask("GET", f"/rollouts/{_name_path(name)}"))

    def follow_rollout(self, status: RolloutStatus) -> Iterator[RolloutStatus]:
        """Gives its status twice a second, and last its outcome."""
        while not status.is_over:
            time.sleep(_POLL_SECONDS)
            before, status = status, self.rollout_status(status.model_name)
            if (status.version, status.shadow) != (before.version, before.shadow):
                raise StokerError(f"The rollout of version {before.version} has ended, and another has begun.")
            yield status

    def rollback(self, name: str) -> str:
        """Ends the model's rollout or, if there is none, returns to its previous default version."""
        return self._order("POST", f"/models/{_name_path(name)}/rollback")

    def _describe(self, name: str | None) -> list[Any]:
        if name is not None:
            return self._versions(name)
        found = []
        for each in self._names():
            try:
                found += self._versions(each)
            except RequestFailed as failed:
                if failed.status != 404:  # else it has just been unregistered
                    raise
        return found

    def _names(self) -> Iterator[str]:
        token: str | None = None
        seen: set[str | None] = set()
        while token not in seen:
            seen.add(token)
            page = self._ask("GET", "/models", next_page_token=token)
            yield from self._read(lambda page: [str(model["modelName"]) for model in page["models"]], page)
            token = page.get("nextPageToken")

    def _versions(self, model: str) -> list[Any]:
        path, found = f"/models/{_path(model)}", None
        if "/" not in model:
            with contextlib.suppress(RequestFailed):  # MMS has no such route
                found = self._ask("GET", f"{path}/all")
        found = found or self._ask("GET", path)
        return found if isinstance(found, list) else [found]

    def _order(self, method: str, path: str, **query: Any) -> str:
        return self._read(lambda body: str(body["status"]), self._ask(method, path, **query))

    def _ask(self, method: str, path: str, **query: Any) -> Any:
        with self._exchange(method, path, params={k: v for k, v in query.items() if v is not None}) as reply:
            return self._read(json.loads, reply.read())

    def _read(self, reader: Callable[[Any], _T], body: Any) -> _T:
        try:
            return reader(body)
        except (ValueError, LookupError, TypeError, AttributeError, msgspec.ValidationError):
            raise StokerError(f"{self.url} does not answer as a model server's management API does.") from None

    def _predicting(
        self, model: str, data: object, content_type: str | None, headers: Mapping[str, str]
    ) -> contextlib.AbstractContextManager[httpx.Response]:
        sent = httpx.Headers(dict(headers), encoding="utf-8")
        content, sent["Content-Type"] = encode(data, sent.get("Content-Type") or content_type)
        return self._exchange("POST", f"/predictions/{_path(model)}", content=content, headers=sent)

    @contextlib.contextmanager
    def _exchange(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        if self._http.is_closed:
            raise Unreachable("This client has been closed.")
        try:
            with self._http.stream(method, path, **request) as reply:
                if reply.status_code >= 400:
                    raise RequestFailed(reply.status_code, reply.read(), reply.headers)
                yield reply
        except httpx.LocalProtocolError as error:
            raise ConfigError(f"The request cannot be sent: {error}.") from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Unreachable(f"Cannot connect to {self.url}: {error}.") from None
        except httpx.TimeoutException:
            raise Unreachable(f"{self.url} did not answer in time.") from None
        except httpx.HTTPError as error:
            raise Unreachable(f"The reply from {self.url} was cut off: {str(error).rstrip('.')}.") from None


def is_on_this_machine(url: str) -> bool:
    return _locate(url)[2]


def _locate(url: str) -> tuple[httpx.URL, str | None, bool]:
    """The base of every request, the Unix socket if there is one, and whether it is on this machine."""
    try:
        if url.lower().startswith("unix:"):
            return httpx.URL("http://localhost"), Address.parse(url).path, True
        base = httpx.URL(url if "://" in url else f"http://{url}")
        return base, None, Address.parse(f"{base.scheme}://{base.netloc.decode()}").is_loopback
    except (ValueError, httpx.InvalidURL):
        raise ConfigError(f"{url!r} is not an address such as http://127.0.0.1:8080 or unix:/path.") from None


def _path(model: str) -> str:
    parts = model.split("/")
    if len(parts) > 2 or not all(part.strip(".") for part in parts):
        raise ConfigError(f"{model!r} is not a model's NAME or NAME/VERSION.")
    return quote(model, errors="replace")


def _name_path(name: str) -> str:
    if "/" in name:
        raise ConfigError(f"{name!r} is not a model's NAME alone. Leave out the version.")
    return _path(name)


def _version_path(model: str) -> str:
    if "/" not in model:
        raise ConfigError(f"{model!r} names no version. Give NAME/VERSION.")
    return _path(model)


def _rollout(body: Any) -> RolloutStatus:
    return msgspec.convert(body, RolloutStatus)


def _model(description: dict[str, Any]) -> Model:
    queued = description.get("jobQueueStatus", {}).get("pendingRequests")
    return msgspec.convert({**description, "queued": queued}, Model)


def _object_in(content: bytes) -> dict[str, Any]:
    try:
        body = json.loads(content)
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}
