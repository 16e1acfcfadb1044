"""Serves those requests of a batch that are for OpenAI's routes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from stoker.wire.orders import WireCall
from stoker.wire.routes import METHODS
from stoker.worker.apis.typed.callers import Caller, Outbox
from stoker.worker.apis.typed.openai import completions, embeddings, rerank, transcriptions
from stoker.worker.apis.typed.openai.methods import Method
from stoker.worker.apis.typed.openai.request import BadField, Request
from stoker.worker.apis.typed.values import Reject
from stoker.worker.apis.typed.writing import BadResult

_ONE_BY_ONE = {
    "v1_audio_transcriptions": transcriptions.answer,
    "v1_chat_completions": completions.answer,
    "v1_completions": completions.answer,
    "v1_rerank": rerank.answer,
}


class OpenAiRoutes:
    """Owns a handler's methods for OpenAI's routes."""

    def __init__(self, handler: object, has_loop: bool) -> None:
        """`has_loop` says whether an event loop runs while a batch is served."""
        functions = {name: getattr(handler, name, None) for name in METHODS}
        self._methods = {name: Method(name, each, has_loop) for name, each in functions.items() if callable(each)}

    async def serve(self, calls: list[tuple[Caller, WireCall]], outbox: Outbox, is_alone: bool) -> None:
        """`is_alone` says whether the whole batch is a single request."""
        to_embed = []
        for caller, call in calls:
            if not caller.is_waiting:
                continue
            outbox.flush()  # a reply that is ready does not wait for this request
            request = Request(call, caller, outbox)
            with _failing_alone(request, is_alone):
                request.read()
                method = self._method_for(request)
                if request.route in _ONE_BY_ONE:
                    await _ONE_BY_ONE[request.route](request, method)
                else:
                    to_embed.append(embeddings.read(request, method))
        for group in embeddings.grouped(to_embed):
            outbox.flush()
            await self._embed(group, is_alone)

    async def _embed(self, group: list[embeddings.Wanted], is_alone: bool) -> None:
        try:
            results = await embeddings.computed(group, self._methods["v1_embeddings"])
        except (Reject, BadResult) as error:
            if isinstance(error, Reject) and len(group) > 1:
                # Nothing says whose request was refused, and the others must neither fail nor read the message.
                for each in group:
                    with _failing_alone(each.request, is_alone):
                        await self._embed([each], is_alone)
            else:
                for each in group:
                    each.request.caller.fail(error)
            return
        for each, result in zip(group, results):
            with _failing_alone(each.request, is_alone):
                embeddings.answer(each, result)

    def _method_for(self, request: Request) -> Method:
        if method := self._methods.get(request.route):
            return method
        served = " and ".join(METHODS[name] for name in self._methods) or "none of OpenAI's routes"
        message = f"The model {request.model} does not serve {METHODS[request.route]}. It serves {served}."
        raise BadField(message, "model", "unsupported_route")


@contextlib.contextmanager
def _failing_alone(request: Request, is_alone: bool) -> Iterator[None]:
    """An exception that is the whole batch's goes to the worker's loop, which guards against a poisoned process."""
    try:
        yield
    except BadField as mistake:
        request.refuse(mistake)
    except Exception as error:
        if is_alone and not isinstance(error, (Reject, BadResult)):
            raise
        request.caller.fail(error)
