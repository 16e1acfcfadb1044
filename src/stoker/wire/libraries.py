"""What the front and its workers must agree on to tell a model's own files from installed libraries."""

from __future__ import annotations

import os
import re

from stoker.wire.orders import Load

# The tests try to tell a warm worker from a cold one with these. Any other library is watched while it is imported.
KNOWN_PACKAGES = frozenset(
    """
    numpy scipy sklearn joblib pandas PIL torch torchvision transformers tokenizers safetensors huggingface_hub
    onnxruntime pydantic pydantic_core annotated_types typing_extensions typing_inspection ts mms
    """.split()  # noqa: SIM905
)
_INSTALLED = re.compile(r"/(site|dist)-packages(/|$)")


def is_installed(path: str) -> bool:
    return bool(_INSTALLED.search(path))


def handler_file(order: Load) -> str | None:
    path = order.handler.partition(":")[0].removesuffix(".py") + ".py"
    # The archiver flattens folders, so `src/handler.py` may now lie at the top.
    for candidate in (path, os.path.basename(path)):
        file = os.path.join(order.model_dir, candidate)
        if os.path.isfile(file):
            return file
    return None


def own_folders(order: Load) -> list[str]:
    """Where the model's own modules are looked for."""
    file = handler_file(order)
    return list(dict.fromkeys([*([os.path.dirname(file)] if file else []), order.model_dir]))


def is_within(path: str, folders: list[str]) -> bool:
    return path.startswith(tuple(os.path.join(folder, "") for folder in folders))
