"""What the tasks for text share: the limit on a text's length, and passes of texts that are alike in length."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from stoker import Reject

T = TypeVar("T")

MOST_TEXTS = 2048
# The tokens of one pass through the model, and the share of them that may be padding. A CPU pays for every token, and
# is at its best with a few hundred. A GPU pays mostly for the pass.
_ON_A_CPU, _ON_A_GPU = (512, 0.08), (16384, 0.5)
_CHARACTERS_FOR_A_TOKEN = 16  # far more than is usual, so that a text that fits is seldom tokenized twice
_SPARE_TOKENS = 128  # a cut through a word changes the last few tokens

Truncate = Annotated[bool | None, Field(description="Cut a text that is too long for the model; do not refuse it.")]


class Request(BaseModel):
    """A body in which a misspelt option is refused."""

    model_config = ConfigDict(extra="forbid")


def beginning(text: str, limit: int, tokenizer: Any) -> str:
    """The whole text, or a part of it that has the same first `limit` tokens and is still too long.

    A tokenizer needs over a hundred times a text's size in memory, so one whole book would take gigabytes.
    """
    size = _CHARACTERS_FOR_A_TOKEN * limit
    while size < len(text) and len(tokenizer(text[:size], verbose=False)["input_ids"]) < limit + _SPARE_TOKENS:
        size *= 4
    return text[:size]


def readable(text: str, limit: int, tokenizer: Any) -> str:
    """Enough of a text for a model that may be asked to truncate it. A few tokenizers keep the end."""
    return beginning(text, limit, tokenizer) if getattr(tokenizer, "truncation_side", "") == "right" else text


def fitted(
    lengths: Sequence[int], limit: int, truncate: bool, noun: str = "Text", in_part: Container[int] = ()
) -> list[int]:
    """How many tokens of each the model will read. Raises Reject if it would drop some without being asked to.

    `in_part` has the positions of the texts of which only the beginning was counted.
    """
    for index, length in enumerate(lengths):
        if length > limit and not truncate:
            subject = f"{noun} {index}" if len(lengths) > 1 else f"The {noun.lower()}"
            count = f"over {length - _SPARE_TOKENS}" if index in in_part else length
            raise Reject(
                f"{subject} has {count} tokens, and the model reads at most {limit}. "
                'Split it, or send "truncate": true to have its end cut off.',
                422,
            )
    return [min(length, limit) for length in lengths]


def passes(lengths: Sequence[int], device: str, may_pad: bool = True) -> list[list[int]]:
    """The positions of the texts, in groups that need little padding."""
    most_tokens, most_padding = _ON_A_CPU if device == "cpu" else _ON_A_GPU
    groups: list[list[int]] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        length = lengths[index]
        padded = length * (len(groups[-1]) + 1) if groups else 0
        if may_pad and groups and padded <= most_tokens and padded - tokens - length <= most_padding * padded:
            groups[-1].append(index)
            tokens += length
        else:
            groups.append([index])
            tokens = length
    return groups


def in_passes(items: Sequence[T], groups: Iterable[list[int]], run: Callable[[list[T]], Iterable[Any]]) -> list[Any]:
    """The result for each item, in the items' order."""
    results: list[Any] = [None] * len(items)
    for group in groups:
        for index, result in zip(group, run([items[index] for index in group]), strict=True):
            results[index] = result
    return results
