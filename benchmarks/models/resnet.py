"""Names the ImageNet class of a picture, with ResNet-18."""
# mypy: disable-error-code="import-not-found, no-untyped-call"

import io
import re
from typing import Any

import numpy
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from transformers import ResNetConfig, ResNetForImageClassification

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
# The weights are timm's. The network is that of transformers, which needs no torchvision.
RENAMES = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^fc": "classifier.1",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    **{rf"\.conv{n + 1}": f".layer.{n}.convolution" for n in range(2)},
    **{rf"\.bn{n + 1}": f".layer.{n}.normalization" for n in range(2)},
    **{rf"^layer{n + 1}": f"resnet.encoder.stages.{n}.layers" for n in range(4)},
}


class ResNetHandler:
    def initialize(self, context: Any) -> None:
        options = context.model_yaml_config["handler"]
        torch.set_num_threads(options["threads"])
        config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
        config.num_labels = 1000
        self.model = ResNetForImageClassification(config).eval()
        self.model.load_state_dict({renamed(name): each for name, each in load_file(options["weights"]).items()})

    @torch.inference_mode()
    def handle(self, batch: list[dict[str, bytes]], context: Any) -> list[dict[str, int]]:
        pixels = torch.stack([read(row["body"]) for row in batch])
        return [{"class": each} for each in self.model((pixels - MEAN) / DEVIATION).logits.argmax(dim=1).tolist()]


def renamed(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def read(content: bytes) -> torch.Tensor:
    picture = ImageOps.fit(Image.open(io.BytesIO(content)).convert("RGB"), (224, 224))
    return torch.from_numpy(numpy.array(picture)).permute(2, 0, 1) / 255
