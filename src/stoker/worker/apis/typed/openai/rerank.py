"""/v1/rerank, in Cohere's form."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from typing import Any

from stoker.worker.apis.typed.openai.methods import Method
from stoker.worker.apis.typed.openai.request import BadField, Request
from stoker.worker.apis.typed.openai.texts import checked_texts
from stoker.worker.apis.typed.writing import BadResult


async def answer(request: Request, method: Method) -> None:
    query = method.validated("query", request.take("query", str, "a string"))
    texts = checked_texts([_text_of(each) for each in request.take("documents", list, "a list")], "documents")
    top_n = request.take("top_n", int, "a whole number", None)
    if top_n is not None and top_n < 1:
        raise BadField("top_n must be 1 or more.", "top_n", "invalid_value")
    with_documents = request.take("return_documents", bool, "true or false", False)
    documents, options = method.validated("documents", texts), method.options(request)

    given = await method.call([query, documents], options)
    if isinstance(given, (Mapping, Set)):
        raise BadResult(f"v1_rerank must give scores in the documents' order, and gave a {type(given).__name__}.")
    scores = [float(score) for score in given]
    if len(scores) != len(texts):
        raise BadResult(f"v1_rerank gave {len(scores)} scores for {len(texts)} documents.")
    if not all(map(math.isfinite, scores)):
        raise BadResult("v1_rerank gave a score that is not finite.")

    results = []
    for index in sorted(range(len(scores)), key=lambda index: -scores[index])[:top_n]:
        document = {"document": {"text": texts[index]}} if with_documents else {}
        results.append({"index": index, "relevance_score": scores[index], **document})
    request.answer({"id": request.id, "model": request.model, "results": results})


def _text_of(document: Any) -> Any:
    if not isinstance(document, dict):
        return document
    if list(document) != ["text"]:
        raise BadField('A document must be a string, or an object with "text" alone.', "documents", "unsupported_value")
    return document["text"]
