"""A pytest plug-in that runs the fault drills, unchanged, on typed handlers with the same faults."""

import shutil
import sys
import tempfile
from pathlib import Path

# Follows the drills' own handler, whose faults it keeps and whose entry points it replaces.
FAULTY = """

from typing import Any

from pydantic import BaseModel


class Order(BaseModel, extra="allow"):
    tag: Any = None
    do: str | None = None


class Answer(BaseModel):
    version: str
    pid: int
    tag: Any
    result: Any


class Typed(Handler):
    load = Handler.initialize

    def predict_batch(self, orders: list[Order]) -> list[Answer]:
        for order in orders:
            self.write_journal("request", tag=order.tag, batch=len(orders))
        return [Answer(version=self.version, pid=os.getpid(), tag=o.tag, result=self.obey(dict(o))) for o in orders]


del Handler.initialize, Handler.handle
"""
NEEDS_PACKAGE = """
import tokenizer_that_is_absent


def predict(text: str) -> list[str]:
    return tokenizer_that_is_absent.split(text)
"""


def pytest_configure(config):
    harness, folder = sys.modules["harness"], Path(tempfile.mkdtemp(prefix="typed-handlers"))
    config.add_cleanup(lambda: shutil.rmtree(folder))
    (folder / "faulty.py").write_text((harness.HANDLERS / "faulty.py").read_text() + FAULTY)
    (folder / "needs_package.py").write_text(NEEDS_PACKAGE)
    harness.HANDLERS = folder
