"""The two kinds of side that a comparison can have: a model that is run here, and a running server's URL."""

import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

import httpx

from stoker.adapters.errors import describe_error, too_large
from stoker.api.client import Unreachable, is_on_this_machine
from stoker.check.answers import LONGEST_STREAM, Outcome, Sample, route_in
from stoker.check.captured import CapturedRequest, with_headers
from stoker.check.harness import Harness
from stoker.config.settings import Settings
from stoker.domain.capture import CapturedCall
from stoker.domain.errors import ConfigError, StokerError
from stoker.domain.secrets import HIDDEN
from stoker.domain.spec import Registration
from stoker.store.urls import shown
from stoker.system.listeners import listening_tree
from stoker.system.memory import process_memory
from stoker.wire.orders import Header
from stoker.wire.protocols import FILES_HEADER, INTERNAL
from stoker.wire.routes import METHODS, ROUTE_HEADER

Input = Sample | CapturedRequest
Ask = Callable[[Input], Awaitable[Outcome]]

# They describe one connection or one encoding of the body, or a route added them for the handler.
_NOT_SENT_ON = (
    b"accept-encoding", b"connection", b"content-length", b"content-type", b"expect", b"explain", b"host",
    b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade", b"url_path",
)  # fmt: skip


class NoAnswer(StokerError):
    """This input got nothing that could be compared. Others still may."""


@dataclass(frozen=True)
class Memory:
    """A proportional set size, in which a page that several processes share is divided among them."""

    size: int
    of: str


class Side(Protocol):
    """What answers the inputs. An outcome has the status and the body that an HTTP client would get."""

    name: str
    is_remote: bool
    memory: Memory | None  # at the end of its first use

    def running(self) -> contextlib.AbstractAsyncContextManager[Ask]: ...


class LocalSide:
    """Owns a model that is loaded afresh, in one worker, each time that it is used."""

    is_remote = False

    def __init__(self, settings: Settings, model: Registration, headers: Sequence[Header], route: str) -> None:
        """`route` is the other side's, to which the inputs from files go here too."""
        self._route = route
        self.name = shown(model.url)
        self.memory: Memory | None = None
        self._settings, self._model, self._headers = settings, model, headers

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Ask]:
        async with Harness.running(self._settings) as harness:
            await harness.open(self._model)
            async with harness.loaded() as model:

                async def ask(request: Input) -> Outcome:
                    await model.pool.settled()  # the wait for a crashed worker's replacement is no latency
                    return await self._ask(harness, request)

                yield ask
                if not self.memory and (
                    size := sum(process_memory(pid).pss for worker in model.pool.workers for pid in worker.group.pids)
                ):
                    self.memory = Memory(size, "one worker")

    async def _ask(self, harness: Harness, request: Input) -> Outcome:
        limit = harness.tuning.max_request_size
        try:
            if isinstance(request, Sample) and len(request.content) > limit:
                raise too_large(limit)
            headers, inputs = await request.as_sent()
            if self._route and isinstance(request, Sample):
                headers.append((ROUTE_HEADER, self._route.encode()))
            call = with_headers(CapturedCall("", headers, inputs), self._headers)
            outcome = await harness.ask(CapturedRequest(request.name, call))
            if outcome.failure:
                raise outcome.failure
        except StokerError as error:
            body = describe_error(error, in_detail=False)
            reason = error.incident.cause if error.incident else body.get("cause", "")
            return Outcome(0, body["code"], f"{body['message'].rstrip('.')}. {reason}".strip().encode())
        if outcome.is_cut:
            raise NoAnswer("Its stream did not end.")
        return outcome


class RemoteSide:
    """Owns the connection to a server's prediction URL."""

    is_remote = True

    def __init__(self, url: str, headers: Sequence[Header], key: str | None, doubt: str, timeout: float) -> None:
        """`doubt` is what to say if the server refuses the key."""
        self.name = shown(url)
        self.memory: Memory | None = None
        self._is_near = is_on_this_machine(url)
        self._url, self._headers, self._doubt, self._timeout = httpx.URL(url), list(headers), doubt, timeout
        if key and not any(name.lower() == b"authorization" for name, _ in headers):
            self._headers.append((b"Authorization", b"Bearer " + os.fsencode(key)))

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Ask]:
        # A transport of our own keeps local calls away from any proxy that the environment names.
        transport = httpx.AsyncHTTPTransport() if self._is_near else None
        async with httpx.AsyncClient(transport=transport, timeout=httpx.Timeout(None, connect=10)) as client:
            yield lambda request: self._ask(client, request)
        port = self._url.port or (443 if self._url.scheme == "https" else 80)
        if (
            self._is_near
            and not self.memory
            and (tree := await asyncio.to_thread(listening_tree, self._url.host, port))
        ):
            name, pids = tree
            if size := sum(process_memory(pid).pss for pid in pids):
                self.memory = Memory(size, f"{name} (pid {pids[0]}) and its {len(pids) - 1} child processes")

    async def _ask(self, client: httpx.AsyncClient, request: Input) -> Outcome:
        if isinstance(request, CapturedRequest) and (route := route_in(request.call.headers)) != route_of(self.name):
            raise NoAnswer(
                f"The request was for {METHODS.get(route, 'a prediction')}, and the URL is for another route."
            )
        headers, content = _over_http(request, self._headers)
        try:
            outcome = await asyncio.wait_for(self._exchange(client, headers, content), self._timeout)
        except asyncio.TimeoutError:
            raise NoAnswer(f"It did not answer within {self._timeout:g} s.") from None
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise Unreachable(f"Cannot connect to {self.name}: {error or 'timed out'}.") from None
        except httpx.LocalProtocolError:
            raise ConfigError(f"A header of {request.name} cannot be sent over HTTP.") from None
        except httpx.HTTPError as error:
            raise NoAnswer(f"Its reply was cut off ({type(error).__name__}).") from None
        self._check_reached_model(outcome)
        return outcome

    async def _exchange(self, client: httpx.AsyncClient, headers: list[Header], content: bytes) -> Outcome:
        began, body = monotonic(), bytearray()
        async with client.stream("POST", self._url, headers=headers, content=content) as reply:
            async for piece in reply.aiter_bytes():
                body += piece
                if len(body) > LONGEST_STREAM:
                    raise NoAnswer("Its stream did not end.")
        content_type = reply.headers.get("content-type", "")
        return Outcome(monotonic() - began, reply.status_code, bytes(body), content_type=content_type)

    def _check_reached_model(self, outcome: Outcome) -> None:
        """A wrong key or URL says nothing about the model's answers."""
        kind = None
        if outcome.status >= 400:
            with contextlib.suppress(ValueError, AttributeError, RecursionError):
                kind = json.loads(outcome.body).get("type")
        if kind == "InvalidKeyException":
            raise StokerError(f"{self.name} needs its inference key.", self._doubt)
        if 300 <= outcome.status < 400 or kind in (
            "ModelNotFoundException", "ModelVersionNotFoundException", "ResourceNotFoundException",
            "MethodNotAllowedException",
        ):  # fmt: skip
            advice = "Give the URL that clients post to, such as http://127.0.0.1:8080/predictions/NAME."
            raise StokerError(f"{self.name} does not lead to a model. {outcome}", advice)


def route_of(url: str) -> str:
    """The handler's method if the URL is one of OpenAI's routes, and otherwise nothing."""
    path = url.partition("?")[0].rstrip("/")
    return next((route for route, ending in METHODS.items() if path.endswith(ending)), "")


def _over_http(request: Input, given: Sequence[Header]) -> tuple[list[Header], bytes]:
    """A capture holds a request's fields and not its body, so a form is put together again."""
    if isinstance(request, Sample):
        own, media_type, content = [], request.media_type, request.content
    else:
        call = request.call
        if (b"explain", b"True") in call.headers:
            raise NoAnswer("It asked for an explanation, which a prediction URL does not give.")
        own = [each for each in call.headers if each[0].lower() not in _NOT_SENT_ON and each[1] != HIDDEN.encode()]
        file_names = json.loads(dict(own).get(FILES_HEADER, b"{}"))
        own = [each for each in own if not each[0].startswith(INTERNAL)]
        if [name for name, _, _ in call.inputs] == ["body"] or not call.inputs:
            _, media_type, content = call.inputs[0] if call.inputs else ("", "", b"")
        else:
            # Only a part with a file name is decoded by its type.
            files = [
                (name, (file_names.get(name) or name if kind else None, value, kind or None))
                for name, kind, value in call.inputs
            ]
            form = httpx.Request("POST", "/", files=files)
            media_type, content = form.headers["Content-Type"], form.read()
    if media_type:
        own.append((b"Content-Type", media_type.encode(errors="replace")))
    return with_headers(CapturedCall("", own, []), given).headers, content
