"""The reply of a classifier."""

from pydantic import BaseModel


class Label(BaseModel):
    """One class, and the model's score for it."""

    label: str
    score: float
