"""/v1/embeddings. The requests of a batch whose options are equal share one call of the handler."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple, Optional

from stoker.openai import Embeddings
from stoker.worker.apis.typed.openai.methods import Method
from stoker.worker.apis.typed.openai.request import Request
from stoker.worker.apis.typed.openai.texts import take_texts
from stoker.worker.apis.typed.values import Reject
from stoker.worker.apis.typed.writing import BadResult

_Result = tuple[Any, Optional[Sequence[int]]]


class Wanted(NamedTuple):
    """What one request asks for."""

    request: Request
    texts: list[str]
    options: dict[str, Any]
    in_base64: bool


def read(request: Request, method: Method) -> Wanted:
    texts = method.validated("input", take_texts(request, "input"))
    in_base64 = request.take_choice("encoding_format", ("float", "base64")) == "base64"
    return Wanted(request, texts, method.options(request), in_base64)


def grouped(wanted: list[Wanted]) -> list[list[Wanted]]:
    groups: list[list[Wanted]] = []
    for each in wanted:
        if group := next((group for group in groups if group[0].options == each.options), None):
            group.append(each)
        else:
            groups.append([each])
    return groups


async def computed(group: list[Wanted], method: Method) -> list[_Result]:
    """Each request's vectors, and its counts of tokens."""
    texts = [text for each in group for text in each.texts]
    result = await method.call([texts], group[0].options)
    vectors, tokens = result if isinstance(result, Embeddings) else (result, None)
    if type(result) is tuple:  # in a batch of two, `return vectors, tokens` would pass for two vectors
        raise BadResult("v1_embeddings must give a list, an array or stoker.openai.Embeddings, and gave a tuple.")
    if len(vectors) != len(texts):
        raise BadResult(f"v1_embeddings gave {len(vectors)} vectors for {len(texts)} texts.")
    if tokens is not None and len(tokens) != len(texts):
        raise BadResult(f"v1_embeddings gave {len(tokens)} counts of tokens for {len(texts)} texts.")
    results, start = [], 0
    for each in group:
        own = slice(start, start + len(each.texts))
        results.append((vectors[own], None if tokens is None else tokens[own]))
        start = own.stop
    return results


def answer(wanted: Wanted, result: _Result) -> None:
    vectors, tokens = [_numbers(vector) for vector in result[0]], result[1]
    if len(sizes := set(map(len, vectors))) > 1:
        raise BadResult(f"v1_embeddings gave vectors of unequal length, from {min(sizes)} to {max(sizes)}.")
    data = [
        {"object": "embedding", "index": index, "embedding": _encoded(vector, wanted.in_base64)}
        for index, vector in enumerate(vectors)
    ]
    reply: dict[str, Any] = {"object": "list", "model": wanted.request.model, "data": data}
    if tokens is not None:
        reply["usage"] = dict.fromkeys(("prompt_tokens", "total_tokens"), int(sum(tokens)))
    wanted.request.answer(reply)


def _numbers(vector: Any) -> list[float]:
    if isinstance(vector, Reject):
        raise vector
    if isinstance(vector, (Mapping, Set, str, bytes)):
        raise BadResult(
            f"v1_embeddings must give a list or an array for each text, and gave a {type(vector).__name__}."
        )
    numbers = vector.tolist() if hasattr(vector, "tolist") else [float(number) for number in vector]
    if not math.isfinite(sum(numbers)):
        raise BadResult("v1_embeddings gave a vector with a number that is not finite.")
    return numbers


def _encoded(numbers: list[float], in_base64: bool) -> list[float] | str:
    return base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode() if in_base64 else numbers
