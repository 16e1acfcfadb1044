"""Reads the fields that hold a request's texts."""

from __future__ import annotations

from typing import Any

from stoker.worker.apis.typed.openai.request import BadField, Request

MOST_TEXTS = 2048  # OpenAI's limit for embeddings
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def take_texts(request: Request, name: str) -> list[str]:
    """For a field that is one text or a list of them."""
    given = request.take(name, (str, list), "a string or a list of strings")
    if isinstance(given, list) and given and type(given[0]) in (int, list):
        raise BadField(
            f"{name} must be text, not token ids, which mean different words to each model. "
            "LangChain sends text with check_embedding_ctx_length=False.",
            name,
            "invalid_type",
        )
    return checked_texts([given] if isinstance(given, str) else given, name)


def checked_texts(texts: list[Any], name: str) -> list[str]:
    if not 0 < len(texts) <= MOST_TEXTS:
        raise BadField(f"{name} must have from 1 to {MOST_TEXTS} items, not {len(texts)}.", name, "invalid_value")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise BadField(f"{name}[{index}] must be a string.", name, "invalid_type")
    return texts


def take_messages(request: Request) -> list[dict[str, str]]:
    """Each has a role and a content, as chat templates expect."""
    messages = request.take("messages", list, "a list")
    if not messages:
        raise BadField("messages must not be empty.", "messages", "invalid_value")
    return [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _message(message: Any, where: str) -> dict[str, str]:
    if not isinstance(message, dict):
        raise BadField(f"{where} must be an object with a role and a content.", where, "invalid_type")
    role = message.get("role")
    if not (isinstance(role, str) and role in _ROLES):
        raise BadField(f"{where}.role must be one of {', '.join(_ROLES)}.", f"{where}.role", "unsupported_value")
    for name, value in message.items():
        # A reply that a client sends back has fields such as `tool_calls`, with nothing in them.
        if name not in ("role", "content") and value not in (None, []):
            raise BadField(f"{where}.{name[:80]} is not supported.", f"{where}.{name[:80]}", "unsupported_parameter")
    return {"role": _ROLES[role], "content": _content(message.get("content"), f"{where}.content")}


def _content(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not (isinstance(content, list) and all(map(_is_text_part, content))):
        raise BadField(f"{where} must be a string, or a list of parts of the type text.", where, "unsupported_value")
    return "\n".join(part["text"] for part in content)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
