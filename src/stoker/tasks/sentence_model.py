"""A model of sentence-transformers, as embeddings and reranking use it."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from sentence_transformers.util import batch_to_device

from stoker.tasks.exported import Run, exported
from stoker.tasks.pretrained import load_sentence_model
from stoker.tasks.source import Source
from stoker.tasks.texts import fitted, in_passes, passes, readable

Item = str | tuple[str, str]


class SentenceModel:
    """Owns the library's model, and its copy in ONNX Runtime if there is one.

    The library tokenizes and computes. This class only forms the passes, since the library's own are padded to the
    longest of 32 texts.
    """

    def __init__(self, model_class: Any, output: str, source: Source, *, takes_pairs: bool) -> None:
        self.model, self._output, self._source = load_sentence_model(model_class, source), output, source
        self._prompt = self.model.prompts.get(self.model.default_prompt_name)
        self._limit = int(min(self.model.max_seq_length or sys.maxsize, sys.maxsize))
        self._tokenizer = getattr(self.model, "tokenizer", None)
        self._run: Run = self._on_torch
        if source.device == "cpu":
            self._run = exported(self.model, output, self._features, takes_pairs=takes_pairs) or self._on_torch

    def lengths(self, items: Sequence[Item], truncate: bool | None, noun: str = "Text") -> list[int]:
        """In tokens. Raises Reject for an item that is too long."""
        whole = {"text": {"truncation": False, "verbose": False}}
        parts = self._readable(items)
        lengths = [self._features([part], processing_kwargs=whole)["input_ids"].numel() for part in parts]
        in_part = [index for index, item in enumerate(items) if parts[index] != item]
        return fitted(lengths, self._limit, self._source.truncate if truncate is None else truncate, noun, in_part)

    def compute(self, items: Sequence[Item], lengths: Sequence[int]) -> Any:
        """A tensor with a row for each item."""
        with torch.inference_mode():
            groups = passes(lengths, self._source.device)
            return torch.stack(in_passes(self._readable(items), groups, lambda some: self._run(self._features(some))))

    def _readable(self, items: Sequence[Item]) -> list[Item]:
        texts = {text for item in items for text in ([item] if isinstance(item, str) else item)}
        parts = {text: readable(text, self._limit, self._tokenizer) for text in texts}
        return [parts[item] if isinstance(item, str) else (parts[item[0]], parts[item[1]]) for item in items]

    def _features(self, items: Sequence[Item], **options: Any) -> Any:
        return self.model.preprocess(items, prompt=self._prompt, **options)

    def _on_torch(self, features: Any) -> Any:
        return self.model(batch_to_device(features, self.model.device))[self._output].float().cpu()
