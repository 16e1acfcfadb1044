"""Loads and calls a small faulty model with the worker's own code, and diagnoses what it raised."""

import json
import os
import sys
import textwrap
import types
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from stoker.domain.incident import Evidence, Fault, Kind, Phase
from stoker.policy.diagnosis import diagnose
from stoker.wire.reports import Trouble
from support.scenarios import scenario_runner

PRELUDE = "from support.mistake_tools import *\n"
IDLE_HANDLE = "\ndef handle(batch, context): return batch\n"
BASE = "from ts.torch_handler.base_handler import BaseHandler\n"


@dataclass(frozen=True)
class Model:
    """`code` is the handler, or the script under SageMaker. `setup` runs first, to write the other files."""

    code: str
    setup: str = ""
    body: bytes | None = None  # None if it is only loaded
    media_type: str = "application/octet-stream"
    batch_size: int = 1
    packaging: str = "archive"
    manifest: dict = field(default_factory=dict)
    facts: dict = field(default_factory=dict)  # what the server would add, or another machine would report


def serving(code, body=b"x", top="", **options):
    """A model whose `handle` runs `code`, with the first request in `row`."""
    start = "def handle(batch, context):\n    if batch is None: return\n    row = batch[0]\n"
    return Model(f"{top}\n{start}{textwrap.indent(textwrap.dedent(code), '    ')}\n", body=body, **options)


def recorded(type, text):
    """Code that raises the text of a public report, for a failure that needs a GPU, a network or another system."""
    return f"raise type({type!r}, (Exception,), {{}})({text!r})"


@contextmanager
def diagnosing():
    """Yields `run(model, folder)`, which gives the diagnosis, or None if the model works."""
    preamble = f"""
    import os, sys
    os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    os.environ.pop("HF_TOKEN", None)
    import stoker
    sys.path[:1] = [os.path.join(os.path.dirname(stoker.__file__), "shims"), {str(Path(__file__).parents[1])!r}]
    from support.mistakes import play
    import support.mistake_tools, stoker.worker.loading, ts.torch_handler.base_handler, PIL.Image
    from transformers import AutoModel, BertModel, BertTokenizer
    """
    with scenario_runner(preamble) as run_scenario:

        def run(model, folder):
            model = Model(model) if isinstance(model, str) else model
            (folder / "model").mkdir(parents=True)
            run_scenario(f"play({vars(model)!r})", folder)
            if not (report := (folder / "report.json").read_bytes()):
                return None
            phase, trouble = msgspec.json.decode(report, type=tuple[Phase, Trouble])
            kind = Kind.HANDLER_ERROR if phase is Phase.REQUEST else Kind.LOAD_ERROR
            evidence = Evidence(trouble.chain, facts={**trouble.facts, **model.facts})
            return diagnose(Fault(kind, "m", "1.0", phase, evidence, str(folder / "model")))

        yield run


def play(fields):
    """Runs in a process of its own, whose working folder holds the empty folder `model`."""
    from stoker.worker import importer
    from stoker.worker.apis import api_class, import_handler
    from stoker.worker.diagnostics.evidence import capture

    model, phase, facts = Model(**fields), Phase.INITIALIZE, {}
    with open("report.json", "wb") as report:  # beforehand, since a handler may use up the descriptors
        os.environ["HF_HOME"] = os.path.abspath("hub")
        os.chdir("model")
        order = _pack(model)
        api = api_class(order.handler_api)(order)
        sys.argv = [order.handler]
        importer.extend_path(order)
        try:
            api = import_handler(api, order)
            api.initialize()
            if model.body is not None:
                call = ("id", [(b"Content-Type", model.media_type.encode())], [("body", model.media_type, model.body)])
                clients = types.SimpleNamespace(inputs_decoded=lambda: None)
                phase, invocation = Phase.REQUEST, api.invocation([call] * model.batch_size, clients)
                facts = {"batch_size": str(model.batch_size), "input_types": invocation.describe_inputs(0)}
                invocation.run()
        except BaseException as error:
            trouble = capture(error.with_traceback(error.__traceback__.tb_next), order.model_dir)
            report.write(msgspec.json.encode([phase, Trouble(trouble.chain, {**trouble.facts, **facts})]))


def _pack(model):
    from stoker.wire.orders import Load
    from support.mistake_tools import write

    exec(PRELUDE + textwrap.dedent(model.setup), {})
    code, is_script = textwrap.dedent(model.code), model.packaging == "sagemaker"
    has_entry = is_script or "def handle" in code or "class H" in code
    write("code/inference.py" if is_script else "handler.py", PRELUDE + code + ("" if has_entry else IDLE_HANDLE))
    manifest = {"model": {"handler": "stoker_sagemaker" if is_script else "handler.py", **model.manifest}}
    if model.packaging == "archive":
        write("MAR-INF/MANIFEST.json", json.dumps(manifest))
    return Load("m", os.getcwd(), manifest["model"]["handler"], manifest, decode_input=not is_script)
