"""The scores of a text's labels, as the text-classification pipeline of transformers gives them."""

from typing import Any

from transformers import AutoModelForSequenceClassification

from stoker import Reject
from stoker.tasks.labels import Label
from stoker.tasks.source import Source
from stoker.tasks.text_pipeline import TextPipeline
from stoker.tasks.texts import Request, Truncate


class Text(Request):
    """`text_pair` is for a model that compares two texts. The reply has every label, the likeliest first."""

    text: str
    text_pair: str | None = None
    truncate: Truncate = None


class TextClassification:
    """The handler of the task."""

    def load(self, context: Any) -> None:
        self._pipeline = TextPipeline(
            "text-classification", AutoModelForSequenceClassification, Source.of(context), top_k=None, truncation=True
        )

    def predict_batch(self, texts: list[Text]) -> list[list[Label] | Reject]:
        results = self._pipeline.answer(texts, lambda text, pair: {"text": text, "text_pair": pair})
        return [each if isinstance(each, Reject) else [Label(**label) for label in each] for each in results]
