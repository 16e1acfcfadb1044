"""Runs a typed handler in this process, through the worker's own batch, and reads what the front would get."""

import json
import sys
import textwrap
import types
import uuid
from dataclasses import dataclass, field

from stoker.wire import frames, page
from stoker.wire.orders import Load
from stoker.worker.apis.typed.api import TypedApi
from stoker.worker.apis.typed.entry import typed_entry
from stoker.worker.batch import Batch, Service
from stoker.worker.event_loop import resolve

PRELUDE = """
import asyncio, dataclasses, datetime, enum
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal, Optional
import numpy as np, numpy.typing as npt
from PIL import Image
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, field_validator
from stoker import Array, File, Reject, Request
seen = []
"""


@dataclass
class Outcome:
    status: int = 0
    headers: dict = field(default_factory=dict)
    pieces: list = field(default_factory=list)
    report: dict | None = None  # of a refusal or a failure

    @property
    def body(self):
        return b"".join(self.pieces)

    @property
    def media_type(self):
        return self.headers["content-type"]

    @property
    def json(self):
        assert self.status == 200, self.report
        return json.loads(self.body)

    @property
    def fields(self):
        assert self.status == 422, self
        return dict(self.report["fields"])

    @property
    def bad_result(self):
        return self.report["trouble"]["facts"]["bad_result"]


def module_of(source):
    module = types.ModuleType(f"handler_{uuid.uuid4().hex}")
    sys.modules[module.__name__] = module
    future = "from __future__ import annotations\n" * ("# postponed" in source)
    exec(future + PRELUDE + textwrap.dedent(source), vars(module))
    return module


def task_handler(task, file):
    """Stoker's own handler for a model file."""
    return Handler(f"""
        import types
        from stoker.tasks.{task.lower()} import {task}
        class Loaded({task}):
            def load(self):
                folder = {{"model_dir": {str(file.parent)!r}, "gpu_id": None}}
                manifest = {{"model": {{"serializedFile": {file.name!r}}}}}
                super().load(types.SimpleNamespace(system_properties=folder, manifest=manifest, model_yaml_config={{}}))
    """)


def request(content=b"", media_type="", headers=(), **named):
    """A call with a whole body."""
    named = [(name.replace("_", "-").encode(), value.encode()) for name, value in named.items()]
    content = content.encode() if isinstance(content, str) else content
    return [(b"Content-Type", media_type.encode()), *named, *headers], [("body", media_type, content)]


def as_json(value, **headers):
    return request(json.dumps(value), "application/json", **headers)


def form(*fields):
    """Each is a name and its content or, for a file, a name, a media type and its content."""
    inputs = [each if len(each) == 3 else (each[0], "", each[1]) for each in fields]
    return [(b"Content-Type", b"multipart/form-data; boundary=x")], inputs


class Handler:
    def __init__(self, source, name="handler.py", **order):
        self.module, order = module_of(source), Load("m", "", name, **order)
        self.api = TypedApi(order, typed_entry(self.module, name), types.SimpleNamespace(metrics=None))
        self.api.initialize()
        self.slots, self.on_frame = memoryview(bytearray(page.SIZE)).cast("q"), lambda: None
        self._service = Service(order, self.api, self, self.slots)

    def __call__(self, call):
        return self.batch(call)[0]

    def batch(self, *calls):
        self.outcomes = [Outcome() for _ in calls]
        batch = Batch(self._service, 1, [(f"id-{n}", *call) for n, call in enumerate(calls)])
        try:
            self.send(batch.answered(resolve(batch.start())))
        except Exception as error:
            self.send(batch.raised(error))
        batch.close()
        return self.outcomes

    def send(self, sent):
        for kind, payload in frames.FrameReader().feed(sent):
            if kind == frames.RESULTS:
                for index, _, status, head, body in frames.read_results(payload)[3]:
                    outcome = self.outcomes[index]
                    outcome.status, outcome.headers = status, dict(json.loads(head)[1])
                    outcome.pieces += [body] * bool(body)
            else:
                report = json.loads(payload.partition(b"\n")[2])
                hit = self.outcomes if report["index"] is None else [self.outcomes[report["index"]]]
                for outcome in (each for each in hit if not each.report):
                    outcome.status, outcome.report = report["status"] or 503, report
        self.on_frame()
