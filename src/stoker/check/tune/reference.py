"""The answers that every setting must give: those of one worker that gets one request at a time."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from stoker.check.answers import Outcome, Sample
from stoker.policy.differences import Answer, Difference, Tolerance, differences

_GOLDEN_RATIO = 0.6180339887498949
_STRETCH = 16


def spread(samples: Sequence[Sample]) -> list[Sample]:
    """In an order of which every stretch has the whole range of sizes, so that a short run meets typical work."""
    by_size = sorted(samples, key=lambda sample: len(sample.content))
    places = sorted(range(len(by_size)), key=lambda turn: (0.5 + turn * _GOLDEN_RATIO) % 1)
    even = [sample for _, sample in sorted(zip(places, by_size, strict=True), key=lambda pair: pair[0])]
    # Left so even, every small batch would hold a long request, which in real traffic only some do.
    stretches, chance = (even[at : at + _STRETCH] for at in range(0, len(even), _STRETCH)), Random(0)
    return [sample for stretch in stretches for sample in chance.sample(stretch, len(stretch))]


class Change(NamedTuple):
    """An answer that is not its sample's reference answer."""

    sample: int  # its index
    answer: Answer
    text: str


@dataclass
class Reference:
    """Owns each sample's right answer, and knows which parts of an answer vary whatever the setting."""

    samples: list[Sample]
    outcomes: list[Outcome]
    tolerance: Tolerance
    varying: set[str] = field(default_factory=set)  # paths, with [*] for every index

    def note_repeat(self, index: int, outcome: Outcome) -> None:
        """For another answer under the same setting."""
        self.varying |= {_general(each.path) for each in self._differences(index, outcome.answer)}

    def first_change(self, answers: Iterable[tuple[int, Answer]]) -> Change | None:
        """Says how one of these answers to the samples with these indexes is wrong. Blocking."""
        for index, answer in answers:
            if found := self._differences(index, answer):
                return Change(index, answer, f"The answer to {self.samples[index].name} changes ({found[0]}).")
        return None

    @property
    def tells_samples_apart(self) -> bool:
        """Whether a request that got another's answer would be noticed."""
        return any(self._differences(0, outcome.answer) for outcome in self.outcomes[1:])

    def _differences(self, index: int, answer: Answer) -> list[Difference]:
        found = differences(self.outcomes[index].answer, answer, self.tolerance, most=None)
        return [each for each in found if not any(_is_within(_general(each.path), path) for path in self.varying)]


def _general(path: str) -> str:
    return re.sub(r"\[\d+\]", "[*]", path)


def _is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith((f"{outer}.", f"{outer}["))
