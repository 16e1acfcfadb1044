"""A vector for each text, as `SentenceTransformer.encode` gives it."""

import itertools
from typing import Annotated, Any

from pydantic import Field
from sentence_transformers import SentenceTransformer

from stoker import Reject, openai
from stoker.tasks.sentence_model import SentenceModel
from stoker.tasks.source import Source
from stoker.tasks.texts import MOST_TEXTS, Request, Truncate


class Texts(Request):
    """One text, whose reply is a vector, or a list of texts, whose reply is a list of vectors."""

    text: str | Annotated[list[str], Field(min_length=1, max_length=MOST_TEXTS)]
    truncate: Truncate = None


class Embeddings:
    """The handler of the task."""

    def load(self, context: Any) -> None:
        self._encoder = SentenceModel(SentenceTransformer, "sentence_embedding", Source.of(context), takes_pairs=False)

    def predict_batch(self, requests: list[Texts]) -> list[list[float] | list[list[float]] | Reject]:
        texts: list[str] = []
        lengths: list[int] = []
        refused = {}
        for index, request in enumerate(requests):
            own = [request.text] if isinstance(request.text, str) else request.text
            try:
                lengths += self._encoder.lengths(own, request.truncate)
                texts += own
            except Reject as refusal:
                refused[index] = refusal
        vectors = iter(self._vectors(texts, lengths).tolist() if texts else ())

        def reply(text: str | list[str]) -> Any:
            return next(vectors) if isinstance(text, str) else list(itertools.islice(vectors, len(text)))

        return [refused.get(index) or reply(request.text) for index, request in enumerate(requests)]

    def v1_embeddings(self, texts: list[str], truncate: bool | None = None) -> openai.Embeddings:
        lengths = self._encoder.lengths(texts, truncate)
        return openai.Embeddings(self._vectors(texts, lengths), lengths)

    def _vectors(self, texts: list[str], lengths: list[int]) -> Any:
        return self._encoder.compute(texts, lengths)[:, : self._encoder.model.truncate_dim].numpy()
