"""Photographs as JPEG files of mixed sizes, and ResNet-18 to classify them."""

import io
import random
import sys
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks import peers
from benchmarks.work import MODELS, Model, Request, workers

_PHOTOGRAPHS = [
    ("matplotlib", "matplotlib/mpl-data/sample_data/grace_hopper.jpg"),
    ("scikit-learn", "sklearn/datasets/images/china.jpg"),
    ("scikit-learn", "sklearn/datasets/images/flower.jpg"),
]
_BOW_TIE = 457  # the ImageNet class that the model gives the first
_NARROWEST, _WIDEST = 200, 1600  # pixels
_DOWNLOAD = """
import os
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
from huggingface_hub import hf_hub_download
print(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
"""


def resnet(name: str, processes: int, threads: int, **config: Any) -> Model:
    options = {"threads": threads, "weights": _weights()}
    return Model(
        name, MODELS / "resnet.py", {**workers(processes), "startupTimeout": 600, **config, "handler": options}
    )


def portrait(model: Model) -> Request:
    return Request(model.name, _photographs()[0], lambda reply: reply == {"class": _BOW_TIE}, "image/jpeg")


def mixed(count: int, seed: int = 0) -> list[bytes]:
    """Random crops, each saved at a random width and quality."""
    chance, files = random.Random(seed), []
    originals = [Image.open(io.BytesIO(content)) for content in _photographs()]
    for _ in range(count):
        original = chance.choice(originals)
        left, top, right, bottom = (chance.uniform(0, 0.2) * side for side in original.size * 2)
        crop = original.crop((left, top, original.width - right, original.height - bottom))
        width = round(_NARROWEST * (_WIDEST / _NARROWEST) ** chance.random())
        file = io.BytesIO()
        crop.resize((width, width * crop.height // crop.width)).save(file, "JPEG", quality=chance.randint(60, 95))
        files.append(file.getvalue())
    return files


def _photographs() -> list[bytes]:
    return [Path(str(distribution(package).locate_file(path))).read_bytes() for package, path in _PHOTOGRAPHS]


@cache
def _weights() -> str:
    return peers.run(sys.executable, "-c", _DOWNLOAD)
