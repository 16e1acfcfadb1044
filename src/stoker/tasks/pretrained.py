"""Loads with transformers, and refuses what that library would make up: missing weights, or a missing vocabulary."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from stoker.tasks.source import Source
from stoker.worker.apis.typed.entry import Unservable

__all__ = ["Source", "load_model", "load_part"]


def load_model(auto_class: Any, source: Source) -> Any:
    """The model, on its device and ready for inference."""
    with asking_for_trust():
        model, report = auto_class.from_pretrained(
            source.folder, trust_remote_code=source.trust_remote_code, output_loading_info=True, dtype=dtype_for(source)
        )
    _refuse_random(report["missing_keys"])
    return model.to(source.device).eval()


def load_part(auto_class: Any, source: Source) -> Any:
    """A tokenizer or a processor."""
    with asking_for_trust():
        part = auto_class.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)
    _refuse_empty_vocabulary(getattr(part, "tokenizer", part))
    return part


def load_sentence_model(model_class: Any, source: Source) -> Any:
    """A model of sentence-transformers, which does not say whether it found every weight."""
    with asking_for_trust():
        model = model_class(
            source.folder,
            device=source.device,
            trust_remote_code=source.trust_remote_code,
            model_kwargs={"dtype": dtype_for(source)},
        )
    if {"image", "audio", "video"} & set(model.modalities):
        # The library would take a client's text for the URL or path of a picture, and fetch it.
        raise Unservable("The model takes more than text, which this task does not.", "Write a handler for it.")
    if (inner := model.transformers_model) is not None:
        _refuse_empty_vocabulary(model.tokenizer)
        if os.path.isfile(os.path.join(source.folder, "config.json")):
            _, report = type(inner).from_pretrained(source.folder, config=inner.config, output_loading_info=True)
            # A bare encoder's pooler is not used for embeddings, and many are saved without it.
            _refuse_random([name for name in report["missing_keys"] if not name.startswith("pooler.")])
    return model.eval()


def dtype_for(source: Source) -> Any:
    """Most CPUs only emulate half precision, in which an answer would also vary with the batch."""
    return torch.float32 if source.device == "cpu" else "auto"


@contextlib.contextmanager
def asking_for_trust() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise Unservable(
            "The model needs Python code of its own, which Stoker runs only when asked to.",
            "Read that code, pin its revision, and add --trust-remote-code.",
        ) from None


def _refuse_random(missing: Any) -> None:
    if names := sorted(missing):
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        raise Unservable(
            f"The model's files have no weights for {listed}, so its answers would be random.",
            "Serve a model that was trained for this task.",
        )


def _refuse_empty_vocabulary(tokenizer: Any) -> None:
    """Without its files, a tokenizer is made that reads every word as unknown."""
    if hasattr(tokenizer, "all_special_tokens") and len(tokenizer) <= len(tokenizer.all_special_tokens) + 2:
        raise Unservable(
            "The model's folder has no vocabulary for its tokenizer.",
            "Save the tokenizer beside the weights, with tokenizer.save_pretrained(FOLDER).",
        )
