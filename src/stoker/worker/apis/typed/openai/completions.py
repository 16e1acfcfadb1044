"""/v1/chat/completions and /v1/completions, whole or as server-sent events."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from stoker.openai import Usage
from stoker.worker.apis.typed.openai.methods import Method
from stoker.worker.apis.typed.openai.request import BadField, Request
from stoker.worker.apis.typed.openai.stops import StopFilter
from stoker.worker.apis.typed.openai.texts import take_messages, take_texts
from stoker.worker.apis.typed.values import Reject
from stoker.worker.apis.typed.writing import BadResult

_MOST_STOPS, _LONGEST_STOP = 16, 1000
_END = object()


async def answer(request: Request, method: Method) -> None:
    is_chat = method.name == "v1_chat_completions"
    if is_chat:
        prompts = [method.validated("messages", take_messages(request))]
    else:
        prompts = [method.validated("prompt", prompt) for prompt in take_texts(request, "prompt")]
    streams = request.take("stream", bool, "true or false", False)
    reply = Reply(request, is_chat, streams, _take_include_usage(request, streams))
    stops = _take_stops(request)
    _rename_token_limit(request, method)
    options = method.options(request)
    for prompt in prompts:
        if request.caller.is_waiting:
            await _write_choice(await method.call([prompt], options), method, StopFilter(stops), reply, request)
    reply.end()


async def _write_choice(result: Any, method: Method, stops: StopFilter, reply: Reply, request: Request) -> None:
    pieces, usage = iter([result]) if isinstance(result, str) else result, None
    if not isinstance(pieces, (Iterator, AsyncIterator)):
        raise BadResult(f"{request.route} must return a str or yield, and it returned a {type(result).__name__}.")
    try:
        while request.caller.is_waiting and not stops.has_stopped:
            piece = await _next(pieces, method)
            if piece is _END:
                break
            if isinstance(piece, Usage):
                usage = piece
            elif isinstance(piece, str):
                reply.add_text(stops.feed(piece))
            elif isinstance(piece, Reject):
                raise piece
            else:
                raise BadResult(f"{request.route} must yield str or Usage, not {type(piece).__name__}.")
    finally:
        if hasattr(pieces, "aclose"):
            await method.wait(pieces.aclose())
        elif hasattr(pieces, "close"):
            pieces.close()
    reply.add_text(stops.held)
    reply.end_choice("length" if usage and usage.reached_limit and not stops.has_stopped else "stop", usage)


async def _next(pieces: Iterator[Any] | AsyncIterator[Any], method: Method) -> Any:
    await method.let_loop_turn()
    if isinstance(pieces, Iterator):
        return next(pieces, _END)
    try:
        return await method.wait(pieces.__anext__())
    except StopAsyncIteration:
        return _END


class Reply:
    """Owns the choices of one completion, and writes them in the form that the client asked for."""

    def __init__(self, request: Request, is_chat: bool, streams: bool, streams_usage: bool) -> None:
        self._request, self._is_chat, self._streams, self._streams_usage = request, is_chat, streams, streams_usage
        self._envelope = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{request.id}",
            "object": "chat.completion" + ".chunk" * streams if is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }
        self._pieces: list[str] = []
        self._choices: list[dict[str, Any]] = []
        self._usages: list[Usage | None] = []  # one for each choice that has ended

    def add_text(self, text: str) -> None:
        if not self._streams:
            self._pieces.append(text)
        elif text:
            self._send_chunk(text, None)

    def end_choice(self, reason: str, usage: Usage | None) -> None:
        if self._streams:
            self._send_chunk("", reason)
        else:
            text, self._pieces = "".join(self._pieces), []
            content = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
            self._choices.append(self._choice(content, reason))
        self._usages.append(usage)

    def end(self) -> None:
        whole = {**self._envelope, "choices": self._choices, "usage": self._usage()}
        if not self._streams:
            return self._request.answer(whole)
        if self._streams_usage:
            self._request.send_event(whole)
        self._request.end_events()

    def _send_chunk(self, text: str, reason: str | None) -> None:
        if self._is_chat and not self._request.is_streaming:
            # Not before the handler's first text, so that until then it can refuse with a status.
            self._send_choice({"delta": {"role": "assistant", "content": ""}}, None)
        self._send_choice({"delta": {"content": text} if text else {}} if self._is_chat else {"text": text}, reason)

    def _send_choice(self, content: dict[str, Any], reason: str | None) -> None:
        self._request.send_event({**self._envelope, "choices": [self._choice(content, reason)]})

    def _choice(self, content: dict[str, Any], reason: str | None) -> dict[str, Any]:
        return {"index": len(self._usages), **content, "logprobs": None, "finish_reason": reason}

    def _usage(self) -> dict[str, int] | None:
        usages = [usage for usage in self._usages if usage]
        if len(usages) < len(self._usages):
            return None
        prompt = sum(int(usage.prompt_tokens) for usage in usages)
        completion = sum(int(usage.completion_tokens) for usage in usages)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _take_include_usage(request: Request, streams: bool) -> bool:
    options = request.take("stream_options", dict, "an object", {})
    if options and not streams:
        raise BadField("stream_options needs stream to be true.", "stream_options", "invalid_value")
    includes_usage = options.pop("include_usage", None)
    if not isinstance(includes_usage, (bool, type(None))) or any(options.values()):
        message = "stream_options supports only include_usage, which is true or false."
        raise BadField(message, "stream_options", "unsupported_value")
    return bool(includes_usage)


def _take_stops(request: Request) -> list[str]:
    given = request.take("stop", (str, list), "a string or a list of strings", [])
    stops = [given] if isinstance(given, str) else given
    if len(stops) > _MOST_STOPS or not all(isinstance(stop, str) and 0 < len(stop) <= _LONGEST_STOP for stop in stops):
        message = f"stop may have up to {_MOST_STOPS} strings, each of 1 to {_LONGEST_STOP} characters."
        raise BadField(message, "stop", "invalid_value")
    return stops


def _rename_token_limit(request: Request, method: Method) -> None:
    """OpenAI has two names for it, and a handler may use either."""
    for taken, other in (("max_tokens", "max_completion_tokens"), ("max_completion_tokens", "max_tokens")):
        if method.takes(taken) and not method.takes(other) and other in request.fields:
            limit = request.fields.pop(other)
            if request.fields.setdefault(taken, limit) != limit:
                raise BadField("max_tokens and max_completion_tokens differ. Send one of them.", other, "invalid_value")
