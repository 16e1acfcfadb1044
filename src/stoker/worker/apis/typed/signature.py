"""What the annotations of `predict` or `predict_batch` say, as pydantic's validators and as JSON schemas."""

from __future__ import annotations

import collections.abc as abc
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model
from pydantic.fields import FieldInfo

from stoker.worker.apis.typed.entry import PREDICT_BATCH, Unservable
from stoker.worker.apis.typed.media import UNIONS, marked
from stoker.worker.apis.typed.schemas import Schema, core_parts
from stoker.worker.apis.typed.values import Reject, Request

_STREAMS = (abc.Iterator, abc.Generator, abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable)
_LISTS = (list, abc.Sequence, abc.Iterable)
_EMPTY = inspect.Parameter.empty


class Type(NamedTuple):
    """One annotation's validator and schema."""

    adapter: TypeAdapter[Any]
    schema: Schema
    extra: Literal["forbid"] | None = None  # what becomes of unknown fields. None leaves it to each class.


class Signature:
    """Owns the types of one handler's requests and replies, and knows how to pass its arguments.

    One parameter is the body, and several are its fields. Each of `predict_batch`'s is a list, with an item for each
    request.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.name, self.is_batched = name, name == PREDICT_BATCH
        plain = inspect.unwrap(function)
        self.is_generator = inspect.isgeneratorfunction(plain) or inspect.isasyncgenfunction(plain)
        self.is_async = inspect.iscoroutinefunction(plain) or inspect.isasyncgenfunction(plain)
        hints = self._hints(function)
        parameters = list(inspect.signature(function).parameters.values())
        types = {parameter.name: self._type_of(parameter, hints) for parameter in parameters}
        self.request_name = next((name for name, hint in types.items() if is_request(hint)), None)
        parameters = [parameter for parameter in parameters if parameter.name != self.request_name]
        self.names = [parameter.name for parameter in parameters]
        self.has_fields = len(parameters) != 1
        self.default: Any = _EMPTY  # of the body, for a request that has none
        try:
            self.input = self._fields(parameters, types) if self.has_fields else self._body(parameters[0], types)
            whole, piece = self._split_result(hints.get("return", Any))
            self.output = None if whole is _EMPTY else _typed(whole, "serialization")
            self.piece = None if piece is _EMPTY else _typed(piece, "serialization")
        except (PydanticUserError, NameError, TypeError) as error:
            reason = str(error).splitlines()[0].partition(". Set `")[0].rstrip(".")
            raise Unservable(
                f"An annotation of {name} cannot be used: {reason}.",
                "Use types that pydantic validates, numpy arrays, PIL.Image.Image or stoker.File.",
            ) from None

    def arguments(self, value: Any) -> dict[str, Any]:
        """Those for one request, from its validated body."""
        return dict(zip(self.names, vars(value).values())) if self.has_fields else {self.names[0]: value}

    def _hints(self, function: Callable[..., Any]) -> dict[str, Any]:
        while isinstance(function, functools.partial):
            function = function.func
        try:
            is_function = inspect.isroutine(inspect.unwrap(function))
            return get_type_hints(function if is_function else type(function).__call__, include_extras=True)
        except (NameError, TypeError, AttributeError) as error:
            raise Unservable(
                f"The annotations of {self.name} cannot be read: {error}.",
                "Import or define each of their types at the top of the module, and not under TYPE_CHECKING.",
            ) from None

    def _type_of(self, parameter: inspect.Parameter, hints: dict[str, Any]) -> Any:
        name = parameter.name
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise Unservable(
                f"{self.name} takes {parameter}, which cannot be passed by name.",
                "Give it plain parameters: one for the body, or one for each of its fields.",
            )
        if name not in hints:
            example = "list[str]" if self.is_batched else "str"
            raise Unservable(
                f"The parameter {name} of {self.name} has no annotation.",
                f"Say what a request holds, as in {name}: {example}. typing.Any takes anything.",
            )
        if not self.is_batched:
            return hints[name]
        if (item := _item_of(hints[name])) is _EMPTY:
            raise Unservable(
                f"The parameter {name} of predict_batch is not annotated as a list.",
                f"It has an item for each request, so write {name}: list[...].",
            )
        return item

    def _body(self, parameter: inspect.Parameter, types: dict[str, Any]) -> Type:
        annotation = types[parameter.name]
        if isinstance(parameter.default, FieldInfo):
            annotation = Annotated[annotation, parameter.default]
            if not parameter.default.is_required():
                self.default = parameter.default.get_default(call_default_factory=True)
        elif not self.is_batched:
            self.default = parameter.default
        return _strict(_typed(annotation, "validation"))

    def _fields(self, parameters: list[inspect.Parameter], types: dict[str, Any]) -> Type:
        # Numbered, because a parameter may have a name that a model's field may not, such as `json` or `model_config`.
        fields: dict[str, Any] = {}
        for number, parameter in enumerate(parameters):
            default = parameter.default
            is_required = default is _EMPTY or (self.is_batched and not isinstance(default, FieldInfo))
            hint = marked(types[parameter.name])
            if not any(getattr(note, "alias", None) for note in getattr(hint, "__metadata__", ())):
                hint = Annotated[hint, Field(alias=parameter.name)]
            fields[f"field{number}"] = hint if is_required else (hint, default)
        model = create_model("Request", __config__=ConfigDict(extra="forbid"), **fields)
        return _strict(_typed(model, "validation"))

    def _split_result(self, annotation: Any) -> tuple[Any, Any]:
        """The type of one request's whole reply and that of a piece of its stream. Either may be missing."""
        if self.is_generator:
            is_of_pieces = (get_origin(annotation) or annotation) in (*_STREAMS, abc.Iterable, type(None))
            piece = next(iter(get_args(annotation)), Any) if is_of_pieces else annotation
            if not (is_of_pieces or self.is_batched) and (item := _item_of(annotation)) is not _EMPTY:
                piece = Union[item, annotation]  # `-> list[str]` may mean the whole stream or one piece
            return _EMPTY, _union(_options(self._of_one(piece), but_for=type(None) if self.is_batched else Reject))
        annotation = self._of_one(annotation)
        if annotation is Any:
            return Any, Any
        streams = [option for option in _options(annotation) if (get_origin(option) or option) in _STREAMS]
        pieces = [piece for stream in streams for piece in _options(next(iter(get_args(stream)), Any))]
        return _union([option for option in _options(annotation) if option not in streams]), _union(pieces)

    def _of_one(self, annotation: Any) -> Any:
        """A batch's results may also be an array, whose annotation says nothing of one row."""
        item = _item_of(annotation) if self.is_batched else annotation
        return Any if item is _EMPTY else item


def _typed(annotation: Any, mode: Any) -> Type:
    annotation = marked(annotation)
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(annotation, config=ConfigDict(ser_json_bytes="base64"))
    except PydanticUserError as error:
        if error.code != "type-adapter-config-unused":
            raise
        adapter = TypeAdapter(annotation)
    return Type(adapter, Schema.of(adapter, mode))


def _strict(taken: Type) -> Type:
    """A misspelt field is refused, or the answer would be to another question. A class that wants otherwise says so."""
    if keeps_extra_fields(taken.adapter):
        return taken
    taken.schema.close_objects()
    return taken._replace(extra="forbid")


def keeps_extra_fields(adapter: TypeAdapter[Any]) -> bool:
    return any(part.get("extra_fields_behavior") in ("allow", "ignore") for part in core_parts(adapter.core_schema))


def is_request(annotation: Any) -> bool:
    """`Request | None` too, or it would be a field, and a client could write its own headers there."""
    if get_origin(annotation) is Annotated:
        return is_request(get_args(annotation)[0])
    return annotation is Request or (get_origin(annotation) in UNIONS and any(map(is_request, get_args(annotation))))


def _item_of(annotation: Any) -> Any:
    return next(iter(get_args(annotation)), Any) if (get_origin(annotation) or annotation) in _LISTS else _EMPTY


def _options(annotation: Any, but_for: type = Reject) -> list[Any]:
    options = get_args(annotation) if get_origin(annotation) in UNIONS else (annotation,)
    return [option for option in options if option is not Reject and option is not but_for]


def _union(options: list[Any]) -> Any:
    return Union[tuple(options)] if options else _EMPTY
