"""Least squares with no negative coefficient, for a handful of terms.

numpy and scipy would do this, but they would double the memory of the front, which needs them for nothing else.
"""

from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

_NOTHING_NEW = 1e-7  # a term with less than this share of its own is a combination of the others


class Fit(NamedTuple):
    """A coefficient for each term, and the sum of the squared errors that remain."""

    coefficients: list[float]
    error: float


class Regression:
    """Owns the sums of products of some terms and a target, from which any subset of the terms can be fitted."""

    def __init__(self, terms: Sequence[Sequence[float]], target: Sequence[float], scales: Sequence[float]) -> None:
        """Each row is multiplied by its scale, so its error counts by the square of that."""
        columns = [list(map(mul, column, scales)) for column in (*terms, target)]
        self._products = [[0.0] * len(columns) for _ in columns]
        for i, one in enumerate(columns):
            for j, other in enumerate(columns[: i + 1]):
                self._products[i][j] = self._products[j][i] = sum(map(mul, one, other))

    def fit(self, allowed: Sequence[int]) -> Fit:
        """Uses only the `allowed` terms. Of two that explain the target equally well, the earlier one is used."""
        table = [row.copy() for row in self._products]
        used: set[int] = set()

        def gain(term: int) -> float:
            slope, own = table[term][-1], table[term][term]
            is_new = own > _NOTHING_NEW * self._products[term][term]
            return round(slope * slope / own / self._products[-1][-1], 10) if slope > 0 and is_new else 0.0

        for _ in range(3 * len(allowed)):
            best = max((term for term in allowed if term not in used), key=gain, default=None)
            if best is None or not gain(best):
                break
            _pivot(table, best)
            used.add(best)
            while negative := [term for term in used if table[term][-1] < 0]:
                _pivot(table, negative[-1])
                used.remove(negative[-1])
        coefficients = [table[term][-1] if term in used else 0.0 for term in range(len(table) - 1)]
        return Fit(coefficients, max(0.0, table[-1][-1]))


def _pivot(table: list[list[float]], term: int) -> None:
    """The sweep operator: takes a term into the fit, or out again. The last column holds the coefficients."""
    pivot = table[term][term]
    table[term][term] = 1.0
    table[term] = chosen = [value / pivot for value in table[term]]
    for index, row in enumerate(table):
        if index != term:
            factor, row[term] = row[term], 0.0
            table[index] = [value - factor * other for value, other in zip(row, chosen, strict=True)]
