"""A handler's method for one route. Its parameters say which options a request may have."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from stoker.wire.routes import METHODS
from stoker.worker.apis.openai.request import Invalid

# The fields that each method is given first, by position.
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
_FINITE = ConfigDict(allow_inf_nan=False)
_MOST_SHOWN = 80


class Method:
    """Owns one method of a handler, and a validator for each of its parameters."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        self.is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        hints = typing.get_type_hints(function, include_extras=True)
        named = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        inputs = _INPUTS[name]
        if len(named) < len(inputs):
            raise TypeError(f"{name} must take the request's {' and '.join(inputs)}.")
        fields = [*inputs, *(parameter.name for parameter in named[len(inputs) :])]
        if unanswerable := [field for field in fields if field in _UNANSWERABLE]:
            raise TypeError(f"{name} cannot take {unanswerable[0]}, which Stoker does not support on {METHODS[name]}.")
        self._validators = {field: _validator(hints.get(named[at].name, Any)) for at, field in enumerate(fields)}
        self._options = fields[len(inputs) :]
        self._required = [each.name for each in named[len(inputs) :] if each.default is each.empty]

    def takes(self, option: str) -> bool:
        return option in self._options

    def validated(self, field: str, value: Any) -> Any:
        try:
            return self._validators[field].validate_python((value,))[0]
        except ValidationError as error:
            first = error.errors()[0]
            steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"][1:])
            raise Invalid(f"{field}{''.join(steps)}: {first['msg']}.", field, "invalid_value") from None

    def options(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments for these fields. A field that would have to be ignored is refused."""
        arguments = {}
        for name, value in fields.items():
            if name in self._options:
                arguments[name] = self.validated(name, value)
            elif name not in _LABELS and not _has_no_effect(name, value):
                raise Invalid(self._unsupported(name), name[:_MOST_SHOWN], "unsupported_parameter")
        for name in self._required:
            if name not in arguments:
                raise Invalid(f"{name} is required.", name, "missing_required_parameter")
        return arguments

    async def call(self, *inputs: Any, **options: Any) -> Any:
        result = self.function(*inputs, **options)
        return await result if inspect.isawaitable(result) else result

    def _unsupported(self, name: str) -> str:
        which = "this value of " if name in _NO_EFFECT else ""
        offered = f" Its own options are {', '.join(self._options)}." if self._options else ""
        return f"This model does not support {which}{name[:_MOST_SHOWN]}.{offered}"


def _validator(annotation: Any) -> TypeAdapter[Any]:
    """It takes a tuple of one value, since pydantic refuses a configuration for a bare model or dataclass."""
    return TypeAdapter(typing.cast(Any, tuple)[annotation], config=_FINITE)


def _has_no_effect(name: str, value: Any) -> bool:
    # Types are compared too, since `logprobs: 0` asks for something and `logprobs: false` does not.
    return any(type(value) is type(each) and value == each for each in _NO_EFFECT.get(name, ()))
