"""What the OpenAPI document says of OpenAI's routes. Each model may take further options."""

from typing import Any

Json = dict[str, Any]

_TEXT, _SWITCH = {"type": "string"}, {"type": "boolean"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}
_ONE_OR_MORE = {"oneOf": [_TEXT, _TEXTS]}


def _object(required: Json, **optional: Json) -> Json:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _choice(*names: str) -> Json:
    return {"type": "string", "enum": list(names)}


def _json_body(required: Json, example: Json, **optional: Json) -> Json:
    schema = _object({"model": _TEXT, **required}, **optional)
    return {"application/json": {"schema": schema, "example": {"model": "NAME", **example}}}


_MESSAGE = _object({"role": _choice("system", "developer", "user", "assistant"), "content": _TEXT})
_GENERATION: Json = {"stop": _ONE_OR_MORE, "stream": _SWITCH}
_RECORDING = {"model": _TEXT, "file": {"type": "string", "format": "binary"}}

ERROR = _object({"error": {"type": "object", "required": ["message", "type", "param", "code"]}})
BODIES: dict[str, Json] = {
    "/v1/audio/transcriptions": {
        "multipart/form-data": {"schema": _object(_RECORDING, response_format=_choice("json", "text"))}
    },
    "/v1/chat/completions": _json_body(
        {"messages": {"type": "array", "items": _MESSAGE, "minItems": 1}},
        {"messages": [{"role": "user", "content": "What is the capital of France?"}]},
        **_GENERATION,
    ),
    "/v1/completions": _json_body({"prompt": _ONE_OR_MORE}, {"prompt": "Once upon a time"}, **_GENERATION),
    "/v1/embeddings": _json_body(
        {"input": _ONE_OR_MORE}, {"input": ["A fine film"]}, encoding_format=_choice("float", "base64")
    ),
    "/v1/rerank": _json_body(
        {"query": _TEXT, "documents": _TEXTS},
        {"query": "What is the capital of France?", "documents": ["Tea is hot.", "Paris is the capital."]},
        top_n={"type": "integer", "minimum": 1},
        return_documents=_SWITCH,
    ),
}
