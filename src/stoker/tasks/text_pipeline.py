"""A pipeline of transformers, as text and token classification use it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from transformers import AutoTokenizer, pipeline

from stoker import Reject
from stoker.tasks.pretrained import load_model, load_part
from stoker.tasks.source import Source
from stoker.tasks.texts import fitted, in_passes, passes, readable

# Padding changes the answers of some architectures, such as FNet and ConvBERT. It does not change those of these.
_IGNORE_PADDING = ("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "electra", "albert", "mpnet")


class _Request(Protocol):
    """What the requests of both tasks have."""

    text: str
    truncate: bool | None


class TextPipeline:
    """Owns the pipeline, and knows how long a text its model can read."""

    def __init__(self, task: str, auto_class: Any, source: Source, **options: Any) -> None:
        model, tokenizer = load_model(auto_class, source), load_part(AutoTokenizer, source)
        self._limit = tokenizer.model_max_length = min(tokenizer.model_max_length, _positions(model))
        self._may_pad = (
            model.config.model_type in _IGNORE_PADDING
            and tokenizer.padding_side == "right"
            and tokenizer.pad_token is not None
        )
        self._source, self._tokenizer = source, tokenizer
        self._pipeline = pipeline(task, model=model, tokenizer=tokenizer, device=source.device, **options)

    def answer(self, requests: Sequence[_Request], input_of: Callable[[str, str | None], Any]) -> list[Any]:
        """The pipeline's result for each request, or a Reject. `input_of` is given a text and its pair."""
        replies: list[Any] = [None] * len(requests)
        lengths, inputs = {}, []
        for index, request in enumerate(requests):
            whole = request.text, getattr(request, "text_pair", None)
            text = readable(request.text, self._limit, self._tokenizer)
            pair = whole[1] and readable(whole[1], self._limit, self._tokenizer)
            tokens = self._tokenizer(text, pair, verbose=False)["input_ids"]
            truncate = self._source.truncate if request.truncate is None else request.truncate
            try:
                if not tokens:
                    raise Reject("The text is empty, and this model needs at least one token.", 422)
                [lengths[index]] = fitted([len(tokens)], self._limit, truncate, in_part=[0] * ((text, pair) != whole))
                inputs.append(input_of(text, pair))
            except Reject as refusal:
                replies[index] = refusal
        groups = passes(list(lengths.values()), self._source.device, self._may_pad)
        results = in_passes(inputs, groups, lambda some: self._pipeline(some, batch_size=len(some)))
        for index, result in zip(lengths, results, strict=True):
            replies[index] = result
        return replies


def _positions(model: Any) -> int:
    """A tokenizer that was saved without its limit claims to have none."""
    positions = getattr(model.config, "max_position_embeddings", None) or -1
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)  # RoBERTa and its kin count from the position after this
    return sys.maxsize if positions < 0 else int(positions - (0 if reserved is None else reserved + 1))
