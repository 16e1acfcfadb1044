"""English texts of mixed lengths, as a text model gets them from real users."""

import math
import random
import re
from pydoc_data.topics import topics
from statistics import NormalDist

MEDIAN_WORDS, MOST_WORDS = 24, 250
SIGMA = 0.9  # of the logarithm: nine texts in ten have from 5 to 105 words

# Python's own manual is prose that every machine has. Its words vary in length and in tokens, as real ones do.
_WORDS = [word for _, page in sorted(topics.items()) for word in page.split() if re.fullmatch("[A-Za-z]+[,.]?", word)]


def mixed(count: int, seed: int = 0) -> list[str]:
    """Texts of log-normal length, in random order.

    The lengths are evenly spaced quantiles, so every seed gives the same amount of work.
    """
    chance = random.Random(seed)
    logarithm = NormalDist(math.log(MEDIAN_WORDS), SIGMA)
    lengths = [round(math.exp(logarithm.inv_cdf((rank + 0.5) / count))) for rank in range(count)]
    chance.shuffle(lengths)
    return [of_length(max(1, min(length, MOST_WORDS)), chance) for length in lengths]


def of_length(words: int, chance: random.Random) -> str:
    start = chance.randrange(len(_WORDS) - words)
    return " ".join(_WORDS[start : start + words])
