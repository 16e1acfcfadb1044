"""The models that are served, the requests that they are sent, and what they must answer."""

import json
import random
import shutil
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

MODELS = Path(__file__).parent / "models"


@dataclass(frozen=True)
class Model:
    name: str
    handler: Path
    config: Mapping[str, Any] = field(default_factory=dict)  # its model-config.yaml
    extra_files: Mapping[str, Path] = field(default_factory=dict)

    @property
    def files(self) -> dict[str, Path]:
        return {"handler.py": self.handler, **self.extra_files}

    def copy_to(self, parent: Path) -> Path:
        folder = parent / self.name
        folder.mkdir()
        for name, source in self.files.items():
            shutil.copy(source, folder / name)
        return folder

    def pack(self, store: Path) -> str:
        """Writes the archive that Stoker, TorchServe and MMS all load, and returns its file name."""
        model = {"modelName": self.name, "modelVersion": "1.0", "handler": "handler.py"}
        with zipfile.ZipFile(store / f"{self.name}.mar", "w") as archive:
            for name, source in self.files.items():
                archive.write(source, name)
            if self.config:
                model["configFile"] = "model-config.yaml"
                archive.writestr(
                    "model-config.yaml", "".join(f"{k}: {json.dumps(v)}\n" for k, v in self.config.items())
                )
            archive.writestr("MAR-INF/MANIFEST.json", json.dumps({"runtime": "python", "model": model}))
        return f"{self.name}.mar"


@dataclass(frozen=True)
class Request:
    model: str
    body: bytes
    is_right: Callable[[Any], bool]  # given the reply, as `read` gives it
    content_type: str = "application/json"
    headers: Mapping[str, str] = field(default_factory=dict)
    route: str = ""  # in place of the model's own
    read: Callable[[bytes], Any] = json.loads

    @property
    def path(self) -> str:
        return self.route or f"/predictions/{self.model}"

    def to(self, model: Model) -> "Request":
        return replace(self, model=model.name)


def workers(count: int) -> dict[str, int]:
    return {"minWorkers": count, "maxWorkers": count}


def multipart(files: Mapping[str, bytes]) -> tuple[bytes, str]:
    """A body and its content type, as curl makes them."""
    boundary = "------------------------d74496d66958873e"
    head = (
        f"--{boundary}\r\n"
        'Content-Disposition: form-data; name="{}"; filename="image.bin"\r\n'
        "Content-Type: application/octet-stream\r\n\r\n"
    )
    parts = b"".join(head.format(name).encode() + content + b"\r\n" for name, content in files.items())
    return parts + f"--{boundary}--\r\n".encode(), f"multipart/form-data; boundary={boundary}"


ECHO = Model("echo", MODELS / "echo.py", workers(1))
TYPED_ECHO = Model("echo", MODELS / "typed_echo.py", workers(1))
LENGTH = Model("length", MODELS / "length.py", workers(1))

_MESSAGE = {"text": "hello", "values": [1, 2, 3]}
SMALL_JSON = Request("echo", json.dumps(_MESSAGE).encode(), lambda reply: reply == _MESSAGE)

_MEGABYTE = random.Random(0).randbytes(2**20)
_FORM, _FORM_TYPE = multipart({"data": _MEGABYTE})
BINARY = Request("length", _MEGABYTE, lambda reply: reply == {"length": 2**20}, "application/octet-stream")
MULTIPART = Request("length", _FORM, BINARY.is_right, _FORM_TYPE)
