"""The five likeliest labels of a picture, as the image-classification pipeline of transformers gives them."""

from typing import Any

from PIL.Image import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification, pipeline

from stoker import Reject
from stoker.tasks.labels import Label
from stoker.tasks.pretrained import load_model, load_part
from stoker.tasks.source import Source

# Many processors enlarge a picture until its shorter side fits, so a strip of 1 by 50,000 pixels would take gigabytes.
_MOST_ELONGATION = 200


class ImageClassification:
    """The handler of the task."""

    def load(self, context: Any) -> None:
        source = Source.of(context)
        self._pipeline = pipeline(
            "image-classification",
            model=load_model(AutoModelForImageClassification, source),
            image_processor=load_part(AutoImageProcessor, source),
            device=source.device,
        )

    def predict_batch(self, pictures: list[Image]) -> list[list[Label] | Reject]:
        fits = [max(picture.size) <= _MOST_ELONGATION * min(picture.size) for picture in pictures]
        fitting = [picture for picture, fit in zip(pictures, fits, strict=True) if fit]
        results = iter(self._pipeline(fitting, batch_size=len(fitting)) if fitting else ())
        refusal = Reject(f"One side of the picture is more than {_MOST_ELONGATION} times as long as the other.", 422)
        return [[Label(**label) for label in next(results)] if fit else refusal for fit in fits]
