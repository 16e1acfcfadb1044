"""Adapts pydantic's validator for an annotation to what a handler returns.

pydantic takes an instance of a dataclass on trust, although nothing has checked its values. Its own way to check one
again would run `__post_init__` and the validators a second time, and they may change a value each time that they run.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import SchemaValidator, core_schema

from stoker.worker import codec
from stoker.worker.apis.typed.schemas import core_parts

Part = dict[str, Any]  # of one of pydantic's core schemas

_CLASSES, _FIELDS = ("model", "dataclass"), ("model-fields", "dataclass-args")
_FUNCTIONS = ("function-before", "function-after", "function-wrap", "function-plain")
_REPEATABLE = ("pydantic._internal.", "stoker.worker.")  # these modules' validators leave a valid value as it is
_NOT_SCHEMAS = ("default", "expected", "members", "metadata", "serialization")
# pydantic reads one of numpy's integers as a float, which rounds a 64-bit id. Python's own pass without a call.
_AS_INT = core_schema.union_schema(
    [core_schema.int_schema(strict=True), core_schema.no_info_plain_validator_function(codec.as_plain_key)],
    mode="left_to_right",
)


def result_validator(adapter: TypeAdapter[Any]) -> SchemaValidator:
    schema: Any = adapter.core_schema
    return SchemaValidator(_Rewriter(schema).rewritten(schema, is_in_instance=False))


def needs_no_check(adapter: TypeAdapter[Any]) -> type | None:
    """The annotation's class, if pydantic has already checked all that an instance of it holds."""
    schema: Any = adapter.core_schema
    is_trusted = schema["type"] == "model" and schema.get("revalidate_instances", "never") == "never"
    return schema["cls"] if is_trusted and not _Rewriter(schema).holds_a_dataclass(schema) else None


class _Rewriter:
    """Owns the definitions of one core schema, and copies its parts with the checks that a result needs."""

    def __init__(self, whole: Part) -> None:
        self._definitions = {each["ref"]: each for each in whole.get("definitions", ())}

    def rewritten(self, part: Any, is_in_instance: bool) -> Any:
        """`is_in_instance` says that the value is a field of an instance, which a validator may have made already."""
        if type(part) in (list, tuple):
            return type(part)(self.rewritten(each, is_in_instance) for each in part)
        if not isinstance(part, dict):
            return part
        if not isinstance(kind := part.get("type"), str):  # such as a class's fields, by their names
            return {key: self.rewritten(each, is_in_instance) for key, each in part.items()}
        # A class's own validators for the whole instance stand around it, and the outermost has its reference.
        inner = part
        while "ref" in part and inner["type"] in _FUNCTIONS and "schema" in inner:
            inner = inner["schema"]
        if inner["type"] in _CLASSES:
            return self._for_class(part, inner)
        if is_in_instance and (kind == "json" or (kind in _FUNCTIONS and not _is_repeatable(part))):
            return core_schema.any_schema(ref=part.get("ref"))
        new: Any = {
            key: each if key in _NOT_SCHEMAS else self.rewritten(each, is_in_instance) for key, each in part.items()
        }
        if kind == "int":
            return core_schema.chain_schema([_AS_INT, new], ref=new.pop("ref", None))
        if kind == "default" and part.get("default", ...) is None:  # as in `error: str = None`
            new["schema"] = core_schema.nullable_schema(new["schema"])
        if kind == "union" and any(isinstance(each, dict) and each["type"] == "float" for each in part["choices"]):
            # pydantic would take numpy's integers and booleans for floats.
            return core_schema.no_info_before_validator_function(codec.as_plain_key, new, ref=new.pop("ref", None))
        return new

    def holds_a_dataclass(self, part: Any, followed: set[str] | None = None) -> bool:
        followed = set() if followed is None else followed
        for each in core_parts(part):
            if each.get("type") == "dataclass" and not _is_checked_when_made(each["cls"]):
                return True
            if each.get("type") == "definition-ref" and (name := each["schema_ref"]) not in followed:
                followed.add(name)
                if self.holds_a_dataclass(self._definitions[name], followed):
                    return True
        return False

    def _for_class(self, outer: Part, inner: Part) -> Any:
        cls = inner["cls"]
        steps: list[Any] = [{key: each for key, each in outer.items() if key != "ref"}]
        if outer is not inner and inner.get("revalidate_instances", "never") == "never":
            steps = [core_schema.no_info_wrap_validator_function(_unless_made(cls), steps[0])]
        fields = {
            name: core_schema.typed_dict_field(self.rewritten(schema, is_in_instance=True))
            for name, schema in _fields_of(inner).items()
            if not _is_checked_when_made(cls) or self.holds_a_dataclass(schema)
        }
        if fields:
            checked = core_schema.typed_dict_schema(fields)
            steps.append(core_schema.no_info_wrap_validator_function(_with_checked(cls, [*fields]), checked))
        return core_schema.chain_schema(steps, ref=outer.get("ref"))


def _is_checked_when_made(cls: type) -> bool:
    return "__pydantic_validator__" in vars(cls)


def _is_repeatable(part: Part) -> bool:
    function = part["function"]["function"]
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith(_REPEATABLE)


def _fields_of(class_schema: Part) -> dict[str, Part]:
    """Those that are sent."""
    part = class_schema["schema"]
    if class_schema.get("root_model"):
        return {"root": part}
    while part["type"] not in _FIELDS:
        part = part["schema"]
    fields = part["fields"] if isinstance(part["fields"], dict) else {each["name"]: each for each in part["fields"]}
    return {
        name: f["schema"] for name, f in fields.items() if not (f.get("init_only") or f.get("serialization_exclude"))
    }


def _unless_made(cls: type) -> Callable[[Any, Any], Any]:
    return lambda value, validate: value if isinstance(value, cls) else validate(value)


def _with_checked(cls: type, names: list[str]) -> Callable[[Any, Any], Any]:
    """Gives a copy, since the handler may keep its instance."""
    # In a union, pydantic would send the further fields of a dataclass's subclass.
    drops_subclass = not (issubclass(cls, BaseModel) or inspect.isabstract(cls))
    others = [each.name for each in dataclasses.fields(cls) if each.name not in names] if drops_subclass else []

    def with_checked(value: Any, validate: Any) -> Any:
        fields = validate({name: getattr(value, name) for name in names})
        if drops_subclass:
            new: Any = object.__new__(cls)
            getattr(new, "__dict__", {}).update(getattr(value, "__dict__", ()))
            fields.update({name: getattr(value, name) for name in others})
        else:
            new = copy.copy(value)
        for name, field in fields.items():
            object.__setattr__(new, name, field)
        return new

    return with_checked
