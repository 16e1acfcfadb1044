"""The application's ingress: turns HTTP into calls, and hands each to a replica of its model."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.requests import Request
from starlette.responses import Response

from stoker.adapters.errors import describe_error
from stoker.adapters.http.browsers import InferenceGuard
from stoker.adapters.http.calls import CallReader, read_inputs
from stoker.adapters.http.inputs import ClientLeft
from stoker.adapters.http.reply_headers import common_headers, encoded
from stoker.adapters.http.routes.docs import docs_routes
from stoker.adapters.http.routes.kserve import kserve_routes
from stoker.adapters.http.routes.openapi import with_description
from stoker.adapters.http.routes.probes import probe_routes
from stoker.adapters.http.routes.sagemaker import sagemaker_routes
from stoker.adapters.http.targets import Target, torchserve_target
from stoker.adapters.ray.internals import keep_replica_on_loopback
from stoker.adapters.ray.plan import Planned
from stoker.adapters.ray.replica import ReplyHead
from stoker.adapters.ray.replies import answer_from, error_response, reply_response
from stoker.adapters.ray.view import ClusterView
from stoker.adapters.request_ids import request_ids
from stoker.adapters.tokens import Keys
from stoker.adapters.version_header import version_header
from stoker.config.addresses import is_loopback
from stoker.config.settings import Settings
from stoker.domain.call import Call
from stoker.domain.errors import CallFailed, Failure, StokerError
from stoker.domain.incident import Incident
from stoker.domain.status import ModelState
from stoker.policy.retry import may_run_again

_COORDINATOR_PATIENCE = 10.0
_LOOK_AGAIN = 1.0  # how often a request that waits asks whether it has anything to wait for


class Gateway:
    """Owns the handles to every model's deployment, and a recent view of their states."""

    async def __init__(  # type: ignore[misc]
        self, plan: Sequence[Planned], settings: Settings, coordinator: Any, models: Mapping[str, Any]
    ) -> None:
        keep_replica_on_loopback()
        self._settings, self._coordinator = settings, coordinator
        self._models = {deployment: handle.predict.options(stream=True) for deployment, handle in models.items()}
        self._view, self._viewed_at = ClusterView(plan, settings), 0.0
        keys = None if settings.disable_token_authorization else inference_key(settings)
        view, self._reader = self._view, CallReader(self._view, keys)
        routes = probe_routes(view, keys) + sagemaker_routes(view) + kserve_routes(view, keys, ["inference"])
        routes += docs_routes(view, keys, routes, torchserve_target)
        self._routes = with_description(view, routes, torchserve_target)
        self._pages = InferenceGuard.where_needed(settings)
        self._common = common_headers(settings)
        # Not Ray's ids: a client can choose those, and handlers keep one caller's state from another's by them.
        self._ids = request_ids()

    async def __call__(self, request: Request) -> Response:
        path, call = request.scope["path"], None
        try:
            target = torchserve_target(path) if request.method != "OPTIONS" else None
            if target and target.route and request.method != "POST":
                target = None
            # A RayService listens on every interface, whatever inference_address says.
            if self._pages and (not request.client or is_loopback(request.client.host)):
                fields = dict(request.scope["headers"])
                if target:
                    self._pages.check_prediction(request.method, fields)
                else:
                    self._pages.check_route(request.method, path, fields)
            if target:
                call = await self._read_call(target, request)
                response = await self._predict(call, request)
            else:
                await self._look(if_older_than=0)
                response = await answer_from(self._routes, request, self._settings.debug_errors)
        except StokerError as error:
            response = error_response(describe_error(error, self._settings.debug_errors), request)
        except ClientLeft:
            return Response(status_code=499)
        own = {name for name, _ in response.raw_headers}
        ours = self._common + (encoded([version_header(call.served_by)]) if call and call.served_by else [])
        response.raw_headers += [header for header in ours if header[0] not in own]
        return response

    async def _read_call(self, target: Target, request: Request) -> Call:
        scope = request.scope
        fields = dict(scope["headers"])
        limit = self._reader.check_head(fields, target)
        lower, inputs = await read_inputs(request.receive, fields, list(scope["headers"]), limit, self._settings)
        # Ray's proxy has lost the client's spelling, and handlers look headers up by theirs.
        spelt = [*lower, *((name.title(), value) for name, value in lower)]
        return self._reader.call(next(self._ids), target, scope["query_string"], fields, spelt, inputs)

    async def _predict(self, call: Call, request: Request) -> Response:
        planned, losses = self._view.find(call.model, call.version), 0
        if self._view.state_of(planned).state is ModelState.FAILED:
            await self._refuse_if_hopeless(planned, waited=0)
        while True:
            answer = self._models[planned.deployment].remote(call)
            try:
                head = await self._reply_head(answer, planned)
                break
            except BackPressureError:
                raise CallFailed(Failure.QUEUE_FULL, call.model) from None
            except DeploymentUnavailableError:
                await self._refuse_if_hopeless(planned, waited=0)
                raise CallFailed(Failure.NO_WORKERS, call.model) from None
            except RayActorError:
                # Nobody knows whether the call had started, so it must be taken that it had.
                if not (planned.tuning.idempotent and may_run_again(Failure.KILLED, 1, losses)):
                    raise CallFailed(Failure.KILLED, call.model, await self._find_loss(planned)) from None
                losses += 1
        call.served_by = head.version
        if not head.reply:
            return error_response(head.error or {}, request)
        return reply_response(head.reply, _pieces(head.reply.body, answer) if head.streams else None)

    async def _reply_head(self, answer: Any, planned: Planned) -> ReplyHead:
        """Ray would hold a call for ever if its model had no replica."""
        began, first = monotonic(), asyncio.ensure_future(anext(answer))
        try:
            while not (await asyncio.wait([first], timeout=_LOOK_AGAIN))[0]:
                await self._refuse_if_hopeless(planned, monotonic() - began)
        except BaseException:
            first.cancel()
            answer.cancel()
            raise
        head: ReplyHead = first.result()
        return head

    async def _refuse_if_hopeless(self, planned: Planned, waited: float) -> None:
        await self._look(if_older_than=_LOOK_AGAIN)
        if not (deployment := self._view.states.get(planned.deployment)):
            return
        if deployment.state is ModelState.FAILED:
            raise CallFailed(Failure.MODEL_FAILED, planned.name, deployment.failure)
        if deployment.state is not ModelState.READY and waited > planned.tuning.response_timeout:
            raise CallFailed(Failure.STILL_LOADING, planned.name)

    async def _look(self, if_older_than: float) -> None:
        if monotonic() - self._viewed_at >= if_older_than:
            self._viewed_at = monotonic()
            try:
                self._view.states = await asyncio.wait_for(self._coordinator.states.remote(), _COORDINATOR_PATIENCE)
            except (RayError, asyncio.TimeoutError):
                self._view.states = {}  # nothing is known to be ready

    async def _find_loss(self, planned: Planned) -> Incident | None:
        loss: Incident | None = None
        with contextlib.suppress(RayError, asyncio.TimeoutError):
            loss = await asyncio.wait_for(self._coordinator.find_loss.remote(planned.deployment), _COORDINATOR_PATIENCE)
        return loss


def inference_key(settings: Settings) -> Keys:
    """Every gateway must know the same key, so none can be generated."""
    return Keys(Path(), 0, {"inference": settings.supplied_tokens["inference"].strip()})


async def _pieces(first: bytes, answer: Any) -> AsyncIterator[bytes]:
    """An error in here makes Ray cut the connection, which alone can say that the reply is not whole."""
    try:
        yield first
        async for piece in answer:
            yield piece
    finally:
        answer.cancel()
