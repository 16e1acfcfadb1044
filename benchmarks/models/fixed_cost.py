"""Stands in for a model on a GPU: a batch takes the same time whatever it holds."""

import time
from typing import Any


def handle(batch: list[dict[str, Any]] | None, context: Any) -> list[Any]:
    time.sleep(0.02)
    return [row["body"] for row in batch or ()]
