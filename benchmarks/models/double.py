"""A typed handler that doubles an array."""

import numpy


def predict(x: numpy.ndarray) -> numpy.ndarray:
    return x * 2
