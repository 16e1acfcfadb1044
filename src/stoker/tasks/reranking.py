"""How well each document answers a query, as `CrossEncoder.predict` scores it."""

from typing import Annotated, Any

from pydantic import Field
from sentence_transformers import CrossEncoder

from stoker.tasks.sentence_model import SentenceModel
from stoker.tasks.source import Source
from stoker.tasks.texts import MOST_TEXTS, Request, Truncate
from stoker.worker.apis.typed.entry import Unservable


class Search(Request):
    """The reply has a score for each document, in their order."""

    query: str
    documents: Annotated[list[str], Field(min_length=1, max_length=MOST_TEXTS)]
    truncate: Truncate = None


class Reranking:
    """The handler of the task."""

    def load(self, context: Any) -> None:
        self._encoder = SentenceModel(CrossEncoder, "scores", Source.of(context), takes_pairs=True)
        if (labels := self._encoder.model.num_labels) != 1:
            raise Unservable(
                f"The model gives {labels} scores for each document, and a ranking needs one.",
                "Serve it with --task text-classification, and send text and text_pair.",
            )

    def predict(self, search: Search) -> list[float]:
        return self.v1_rerank(search.query, search.documents, search.truncate, raw_scores=True)

    def v1_rerank(
        self, query: str, documents: list[str], truncate: bool | None = None, raw_scores: bool = False
    ) -> list[float]:
        """Cohere's scores lie between 0 and 1, and its clients compare them with thresholds."""
        pairs = [(query, document) for document in documents]
        logits = self._encoder.compute(pairs, self._encoder.lengths(pairs, truncate, "Query with document"))
        # In float32, the best documents would all score 1, and lose their order.
        scores = self._encoder.model.activation_fn(logits) if raw_scores else logits.double().sigmoid()
        return list(scores.flatten().tolist())
