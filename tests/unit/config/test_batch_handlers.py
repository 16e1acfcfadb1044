import pytest

from stoker.config.batch_handlers import takes_batches

FUNCTION = "def predict_batch(texts: list[str]): ...\n"
CLASS = "class Model:\n    async def predict_batch(self, a: 'List[int]', *, b: Sequence[str]): ...\n"
TYPES = """
import enum, torch.nn as nn
from pydantic import BaseModel
class A(BaseModel): ...
class B(A): ...
class C(str, enum.Enum): ...
class D(nn.Module): ...
def load():
    with open("weights") as handle: ...
"""


@pytest.mark.parametrize(
    "source, handler, expected",
    [
        (FUNCTION, "handler.py", True),
        (FUNCTION, "src/handler:predict_batch", True),
        (TYPES + CLASS, "handler", True),
        (CLASS, "handler.py:Model", True),
        (CLASS + "class Other: ...", "handler.py:Other", False),
        (FUNCTION + "def serve(data, context): ...", "handler.py:serve", False),
        ("def predict_batch(data: list, context): ...", "handler.py:predict_batch", False),
        ("def predict(text: str): ...", "handler.py", False),
        (FUNCTION + "def handle(data, context): ...", "handler.py", False),
        (CLASS + "    def handle(self, data, context): ...", "handler.py", False),
        (CLASS + "handle = Model().serve", "handler.py", False),
        (CLASS + "Model.handle = serve", "handler.py", False),
        (CLASS + "def f():\n    global handle", "handler.py", False),
        (FUNCTION + "from other import serve as handle", "handler.py", False),
        (FUNCTION + "from other import *", "handler.py", False),
        (FUNCTION + "from base import Base\nclass Mine(Base): ...", "handler.py", False),
        (FUNCTION + "from base import Base\nclass Base(Base): ...", "handler.py", False),
        (FUNCTION + "class Mine(make_base()): ...", "handler.py", False),
        (FUNCTION + "def broken(", "handler.py", False),
        (FUNCTION + "\0", "handler.py", False),
        (FUNCTION, "image_classifier", False),
    ],
)
def test_only_a_handler_that_cannot_be_torchserves_takes_batches(tmp_path, source, handler, expected):
    (tmp_path / "handler.py").write_text(source)
    assert takes_batches(handler, tmp_path) is expected
