"""A handler's method for one route. Its parameters say which options a request may have."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from stoker.worker.apis.typed import values
from stoker.worker.apis.typed.entry import Unservable
from stoker.worker.apis.typed.media import marked
from stoker.worker.apis.typed.openai.request import BadField, Request
from stoker.worker.apis.typed.signature import is_request, keeps_extra_fields
from stoker.worker.event_loop import resolve

# The fields that go to the first parameters of each method, whatever those are called.
_INPUTS = {
    "v1_audio_transcriptions": ("file",),
    "v1_chat_completions": ("messages",),
    "v1_completions": ("prompt",),
    "v1_embeddings": ("input",),
    "v1_rerank": ("query", "documents"),
}
# With these values an option asks for nothing, and client libraries send them unasked.
_NO_EFFECT: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0, 0.0),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0, 0.0),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none",),
    "tools": ([],),
    "top_p": (1, 1.0),
}
_LABELS = ("user", "safety_identifier")  # they name the caller's own user, and change no answer
# A reply has no place for what these ask, so no handler could honour them.
_UNANSWERABLE = ("n", "logprobs", "top_logprobs", "tools", "functions", "audio")
_STOKERS_OWN = ("model", "stream", "stream_options", "stop", "encoding_format", "top_n", "return_documents")
_FINITE = ConfigDict(allow_inf_nan=False)
_MOST_SHOWN = 80


class Method:
    """Owns one method of a handler, and a validator for each of its parameters."""

    def __init__(self, name: str, function: Callable[..., Any], has_loop: bool) -> None:
        self.name, self._function, self._has_loop = name, function, has_loop
        hints = typing.get_type_hints(function, include_extras=True)
        named = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        self._request_names = [each.name for each in named if is_request(hints.get(each.name))]
        if self._request_names and name == "v1_embeddings":
            raise Unservable(f"{name} takes a Request, but one call serves several.", "Remove that parameter.")
        named, inputs = [each for each in named if each.name not in self._request_names], _INPUTS[name]
        if len(named) < len(inputs):
            raise Unservable(f"{name} has too few parameters.", f"Let it take the request's {' and '.join(inputs)}.")
        fields = [*inputs, *(parameter.name for parameter in named[len(inputs) :])]
        if unanswerable := [field for field in fields if field in _UNANSWERABLE]:
            raise Unservable(
                f"{name} takes {unanswerable[0]}, for which a reply has no place.", "Remove that parameter."
            )
        if own := [field for field in fields if field in _STOKERS_OWN]:
            raise Unservable(f"{name} takes {own[0]}, which the server handles itself.", "Remove that parameter.")
        self._input_names = [each.name for each in named[: len(inputs)]]
        self._validators = {field: _validator(named[at], hints) for at, field in enumerate(fields)}
        self._options = fields[len(inputs) :]
        # A misspelt field inside an option would be ignored too.
        self._closed = [name for name in self._options if not keeps_extra_fields(self._validators[name])]
        defaults = {each.name: each.default for each in named[len(inputs) :]}
        # Python would pass a `Field(100, le=500)` itself, and not its 100.
        self._fields = {name: each for name, each in defaults.items() if isinstance(each, FieldInfo)}
        self._required = [name for name, each in defaults.items() if each is inspect.Parameter.empty]
        self._required += [name for name, field in self._fields.items() if field.is_required()]

    def takes(self, option: str) -> bool:
        return option in self._options

    def validated(self, field: str, value: Any) -> Any:
        extra: Any = "forbid" if field in self._closed else None
        try:
            return self._validators[field].validate_python((value,), extra=extra)[0]
        except ValidationError as error:
            first = error.errors()[0]
            steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"][1:])
            raise BadField(f"{field}{''.join(steps)}: {first['msg']}.", field, "invalid_value") from None

    def options(self, request: Request) -> dict[str, Any]:
        """The keyword arguments for the fields that are left. One that would have to be ignored is refused."""
        arguments: dict[str, Any] = {name: request.for_handler() for name in self._request_names}
        for name, value in request.fields.items():
            if name in self._options:
                arguments[name] = self.validated(name, value)
            elif name not in _LABELS and not _has_no_effect(name, value):
                raise BadField(self._unsupported(name), name[:_MOST_SHOWN], "unsupported_parameter")
        for name in self._required:
            if name not in arguments:
                raise BadField(f"{name} is required.", name, "missing_required_parameter")
        for name in self._fields.keys() - arguments.keys():
            arguments[name] = self._fields[name].get_default(call_default_factory=True, validated_data=arguments)
        return arguments

    async def call(self, inputs: list[Any], options: dict[str, Any]) -> Any:
        result = self._function(**dict(zip(self._input_names, inputs)), **options)
        if inspect.isawaitable(result):
            result = await self.wait(result)
        if isinstance(result, values.Reject):
            raise result
        return result

    async def wait(self, awaitable: Any) -> Any:
        return await awaitable if self._has_loop else resolve(awaitable)

    async def let_loop_turn(self) -> None:
        """A generator that never waits would keep the loop from hearing that its client has left."""
        if self._has_loop:
            import asyncio  # most handlers never need it

            await asyncio.sleep(0)

    def _unsupported(self, name: str) -> str:
        which = "this value of " if name in _NO_EFFECT else ""
        offered = f" Its own options are {', '.join(self._options)}." if self._options else ""
        return f"This model does not support {which}{name[:_MOST_SHOWN]}.{offered}"


def _validator(parameter: inspect.Parameter, hints: dict[str, Any]) -> TypeAdapter[Any]:
    """It takes a tuple of one value, since pydantic refuses a configuration for a bare model or dataclass."""
    annotation = marked(hints.get(parameter.name, Any))
    if isinstance(parameter.default, FieldInfo) and parameter.default.metadata:
        annotation = typing.Annotated[(annotation, *parameter.default.metadata)]
    return TypeAdapter(typing.cast(Any, tuple)[annotation], config=_FINITE)


def _has_no_effect(name: str, value: Any) -> bool:
    # Types are compared too, since `logprobs: 0` asks for something and `logprobs: false` does not.
    return any(type(value) is type(each) and value == each for each in _NO_EFFECT.get(name, ()))
