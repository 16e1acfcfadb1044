"""The entities in a text, as the token-classification pipeline of transformers gives them."""

from typing import Any

from pydantic import BaseModel
from transformers import AutoModelForTokenClassification

from stoker import Reject
from stoker.tasks.source import Source
from stoker.tasks.text_pipeline import TextPipeline
from stoker.tasks.texts import Request, Truncate


class Text(Request):
    """The reply has its entities, in their order."""

    text: str
    truncate: Truncate = None


class Entity(BaseModel):
    """Neighbouring tokens with the same label. `start` and `end` count characters of the text."""

    entity_group: str
    score: float
    word: str
    start: int | None
    end: int | None


class TokenClassification:
    """The handler of the task."""

    def load(self, context: Any) -> None:
        self._pipeline = TextPipeline(
            "token-classification", AutoModelForTokenClassification, Source.of(context), aggregation_strategy="simple"
        )

    def predict_batch(self, texts: list[Text]) -> list[list[Entity] | Reject]:
        results = self._pipeline.answer(texts, lambda text, _: text)
        return [each if isinstance(each, Reject) else [Entity(**entity) for entity in each] for each in results]
