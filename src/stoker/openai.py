"""What a typed handler may give back on OpenAI's routes, beside plain text and vectors.

Handlers import this module in a worker, so it runs on Python 3.9 with nothing installed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

__all__ = ["Embeddings", "Usage"]


class Embeddings(NamedTuple):
    """A vector for each text, and the number of tokens that the model read of each."""

    vectors: Any  # a two-dimensional array, or a list of lists
    tokens: Sequence[int]


class Usage(NamedTuple):
    """The tokens that a completion has used so far. Of those that a handler yields, the latest counts."""

    prompt_tokens: int
    completion_tokens: int
    reached_limit: bool = False  # the text ends here because no more tokens are allowed
