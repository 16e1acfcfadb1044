"""OpenAI's routes: how the front names them to a worker, and the formats that both write."""

from __future__ import annotations

from typing import Any

# No HTTP or gRPC client can send a header of this name.
ROUTE_HEADER = b":route"

# Each route's path, by the name of the handler's method that serves it.
METHODS = {
    "v1_audio_transcriptions": "/v1/audio/transcriptions",
    "v1_chat_completions": "/v1/chat/completions",
    "v1_completions": "/v1/completions",
    "v1_embeddings": "/v1/embeddings",
    "v1_rerank": "/v1/rerank",
}
TAKES_A_FORM = "v1_audio_transcriptions"  # the others take JSON


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def event(data: bytes) -> bytes:
    """One server-sent event. `data` has no line break."""
    return b"data: %s\n\n" % data
