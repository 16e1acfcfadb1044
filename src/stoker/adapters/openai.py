"""The front's part in OpenAI's routes: which model a request names, and how errors and models are described.

The worker reads the rest of a request and writes the reply, in `worker/apis/typed/openai`.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from stoker.adapters.errors import error_sentence, for_kserve_too
from stoker.domain.backend import Backend
from stoker.domain.errors import BadRequest
from stoker.wire.media_types import parse_media_type
from stoker.wire.orders import Input
from stoker.wire.routes import METHODS, TAKES_A_FORM, error_body, event

_PATHS = frozenset(METHODS.values())
_LONGEST_NAME = 256
_CODES = {
    "InvalidKeyException": "invalid_api_key",
    "ModelNotFoundException": "model_not_found",
    "RequestTooLargeException": "request_too_large",
    "UnsupportedRouteException": "unsupported_route",
}


class _NamesModel(msgspec.Struct):
    """The one field that the front reads. The decoder skips the others without building them."""

    model: str


_decode = msgspec.json.Decoder(_NamesModel).decode


def named_model(backend: Backend, route: str, inputs: list[Input]) -> str:
    """The name under which the model of a request's `model` field is served."""
    return served_name(backend, _model_in_form(inputs) if route == TAKES_A_FORM else _model_in_json(inputs))


def served_name(backend: Backend, wanted: str) -> str:
    """`wanted` is a model's name or, if it has a slash, its id on the Hugging Face Hub."""
    if "/" not in wanted:
        return wanted[:_LONGEST_NAME]
    names = backend.names_of_hub_model(wanted)
    if len(names) > 1:
        raise BadRequest(f"{wanted} is served under several names: {', '.join(names)}.", "Give one of them as model.")
    return names[0] if names else wanted[:_LONGEST_NAME]


def _model_in_json(inputs: list[Input]) -> str:
    if [name for name, _, _ in inputs] != ["body"]:
        raise BadRequest("The body must be a JSON object, not a form.")
    _, media_type, content = inputs[0]
    try:
        return _decode(parse_media_type(media_type).text_of(content)).model
    except msgspec.ValidationError as error:
        raise BadRequest("The body must be a JSON object with a string as its model.", f"{error}.") from None
    except (ValueError, LookupError, RecursionError) as error:
        raise BadRequest("The body is not valid JSON.", f"{str(error)[:200]}.") from None


def _model_in_form(inputs: list[Input]) -> str:
    for name, _, content in inputs:
        if name == "model":
            return content[: _LONGEST_NAME + 1].decode(errors="replace")
    raise BadRequest("The body must be a multipart form with the fields model and file.")


def model_object(name: str, created: int) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": created, "owned_by": "stoker"}


def worded_for(path: str, fields: Mapping[bytes, bytes], body: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    """The status and body of one of `describe_error`'s errors, as the clients of this path expect them."""
    # KServe has /v1/models too, and its `error` is a string. Only OpenAI's own libraries can be told from its clients.
    lists_models = path.startswith("/v1/models") and b"OpenAI/" in fields.get(b"user-agent", b"")
    if not (lists_models or path.removesuffix("/") in _PATHS):
        return body["code"], for_kserve_too(body, path)
    code = _CODES.get(body["type"])
    status = 401 if code == "invalid_api_key" else body["code"]
    param = "model" if code in ("model_not_found", "unsupported_route") else None
    worded = error_body(status, _message(body), param, code)
    worded["error"] |= {key: body[key] for key in ("incident", "detail") if key in body}
    return status, worded


def error_event(body: dict[str, Any]) -> bytes:
    """Tells a client whose stream has begun of one of `describe_error`'s errors. OpenAI's libraries raise it."""
    return event(msgspec.json.encode(error_body(body["code"], _message(body))))


def _message(body: dict[str, Any]) -> str:
    """A handler's own refusal is given as it was written."""
    return str(body["message"]) if body["type"] == "RejectedException" else error_sentence(body)
