"""Turns transformers' `generate`, which calls back with each token, into generators of tokens and of text."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import StoppingCriteriaList

_CONTEXT_TOKENS = 8


class _Streamer:
    """Owns the queue into which `generate` puts the prompt, and then each new token. None is its end."""

    def __init__(self) -> None:
        self.tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def put(self, tokens: torch.Tensor) -> None:
        for token in tokens.flatten().tolist():
            self.tokens.put(token)

    def end(self) -> None:
        self.tokens.put(None)


def generated_tokens(model: Any, prompt: list[int], seed: int | None, **options: Any) -> Generator[int, None, None]:
    """Closing it ends the generation, and returns once the model is free."""
    streamer, is_closed = _Streamer(), threading.Event()

    def should_stop(so_far: torch.Tensor, scores: Any, **more: Any) -> torch.Tensor:
        return torch.tensor([is_closed.is_set()], device=so_far.device)

    def generate() -> None:
        ids = torch.tensor([prompt], device=model.device)
        options.update(streamer=streamer, stopping_criteria=StoppingCriteriaList([should_stop]), num_beams=1)
        # The generator's state is put back, or one caller's seed would decide the next caller's answer.
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else [], enabled=seed is not None):
            if seed is not None:
                torch.manual_seed(seed)
            model.generate(ids, attention_mask=torch.ones_like(ids), **options)

    with ThreadPoolExecutor(1, "generate") as thread:
        generating = thread.submit(generate)
        generating.add_done_callback(lambda _: streamer.end())
        try:
            yield from itertools.islice(iter(streamer.tokens.get, None), len(prompt), None)
        finally:
            is_closed.set()
        generating.result()


class Detokenizer:
    """Owns the latest tokens of a text. A token's text depends on those before it, and may be part of a character."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._given = prompt[-_CONTEXT_TOKENS:]  # tokens whose text the caller has
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """The text that is now complete, which may be none."""
        self._held.append(token)
        text = self.rest()
        if not text or text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._given, self._held = self._held, []
        return text

    def rest(self) -> str:
        return self._decode(self._given + self._held)[len(self._decode(self._given)) :]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text
