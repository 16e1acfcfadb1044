"""Answers with what it was sent, as a typed handler: the request is validated, and so is the reply."""

from pydantic import BaseModel


class Message(BaseModel):
    text: str
    values: list[int]


def predict(message: Message) -> Message:
    return message
