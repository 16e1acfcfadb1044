"""Recognises a model that needs no handler, and says from its files which task it is for."""

import ast
import importlib.util
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from stoker.domain.tasks import TASKS, CannotServe, Task

MODEL_FILES = {".onnx": TASKS["onnx"], ".joblib": TASKS["joblib"]}
DESCRIPTIONS = ("config.json", "modules.json", "config_sentence_transformers.json", "README.md")  # they give the task

_BY_ARCHITECTURE = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "WhisperForConditionalGeneration": "speech-to-text",
    "ForCausalLM": "text-generation",
    "GPT2LMHeadModel": "text-generation",
}
_CARD_TASKS_OF_ENCODERS = ("text-ranking", "feature-extraction", "sentence-similarity")
_ENTRY_POINTS = ("handle", "predict", "predict_batch")
_LIBRARY_BASE = re.compile(r"(Module|Dataset|Trainer|Callback|Config|Model|Tokenizer|Pipeline|object)$")
_WRITE_A_HANDLER = "Write a handler for it, or name its task with --task."


def is_pretrained(folder: Path) -> bool:
    """Whether transformers or sentence-transformers saved this folder, and nobody has added a handler to it.

    Repositories on the Hub hold training scripts and the code of their architectures, which are no handlers.
    """
    config = _read(folder / "config.json", dict)
    if not ({"model_type", "architectures"} & config.keys() or _read(folder / "modules.json", list)):
        return False
    architecture = json.dumps(config.get("auto_map", ""))
    return not any(_is_handler(file) for file in folder.glob("[!.]*.py") if f'"{file.stem}.' not in architecture)


def model_files(folder: Path) -> list[Path]:
    """The ONNX and joblib files of a folder that has no code."""
    files = sorted(entry for entry in folder.iterdir() if entry.is_file() and not entry.name.startswith("."))
    has_code = any(file.suffix == ".py" for file in files)
    return [] if has_code else [file for file in files if file.suffix in MODEL_FILES]


def external_data(model_file: Path) -> list[Path]:
    """The files in which exporters put the weights of an ONNX model, such as model.onnx.data and model.onnx_data."""
    named = re.compile(rf"{re.escape(model_file.name)}[._]data(_\d+)?")
    return sorted(entry for entry in model_file.parent.iterdir() if named.fullmatch(entry.name))


def task_of(folder: Path, subject: str) -> Task:
    """Raises CannotServe unless the files leave no doubt. `subject` names the model in that message."""
    config = _read(folder / "config.json", dict)
    kind = _read(folder / "config_sentence_transformers.json", dict).get("model_type")
    if kind not in (None, "SentenceTransformer", "CrossEncoder"):
        raise CannotServe(f"{subject} is a {kind}, for which Stoker has no task.", "Write a handler for it.")
    if kind != "CrossEncoder" and (folder / "modules.json").is_file():
        return TASKS["embeddings"]
    names = config.get("architectures")
    if not (isinstance(names, list) and names):
        raise CannotServe(f"{subject} has no config.json that names its architecture.", _WRITE_A_HANDLER)
    architecture, card = str(names[0]), _task_on_card(folder)
    task = next((task for ending, task in _BY_ARCHITECTURE.items() if architecture.endswith(ending)), None)
    if task == "text-classification" and len(config.get("id2label") or "01") == 1:
        marks = {"sbert_ce_default_activation_function", "sentence_transformers"} & config.keys()
        if not (marks or kind == "CrossEncoder" or card == "text-ranking"):
            raise CannotServe(
                f"{subject} gives one score, and does not say whether it is for a text or for a query and a document.",
                "Add --task text-classification or --task reranking.",
            )
        task = "reranking"
    elif task == "text-generation" and kind == "CrossEncoder":
        task = "reranking"
    elif task == "text-generation" and card in _CARD_TASKS_OF_ENCODERS:
        raise CannotServe(f"{subject} is a {architecture}, but its card says that it is for {card}.", _WRITE_A_HANDLER)
    if task is None and architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining")):
        raise CannotServe(
            f"{subject} is a {architecture}, and has neither a head for one of Stoker's tasks nor the modules.json "
            "that says how to pool embeddings.",
            "Serve a model that was fine-tuned from it, or add --task embeddings for the mean of its token vectors.",
        )
    if task is None:
        raise CannotServe(f"{subject} is a {architecture}, for which Stoker has no task.", _WRITE_A_HANDLER)
    return TASKS[task]


def require(libraries: Iterable[str], subject: str) -> None:
    """Raises CannotServe if the server's own interpreter lacks any of them."""
    packages = (module.partition(".")[0] for module in libraries)
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise CannotServe(
            f"{subject} needs {', '.join(missing)}, which this Python environment lacks.",
            "Install Stoker with its hf extra: in Stoker's source folder, run pip install '.[hf]'.",
        )


def _read(path: Path, kind: type) -> Any:
    """Any folder may have a file of such a name, so one that holds something else counts as absent."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return kind()
    return document if isinstance(document, kind) else kind()


def _task_on_card(folder: Path) -> str | None:
    card = folder / "README.md"
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    found = re.search(r"(?m)^pipeline_tag: *[\"']?([\w-]+)", text.partition("\n---")[0])
    return found[1] if found else None


def _is_handler(file: Path) -> bool:
    if file.name == "handler.py" or file.name.endswith("_handler.py"):
        return True
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return True  # its author will want to hear of the mistake
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                if name in _ENTRY_POINTS or name.startswith("v1_"):
                    return True
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                if name in (*_ENTRY_POINTS, "*") or name.partition(".")[0] in ("ts", "mms", "stoker"):
                    return True
    # TorchServe serves a module's only class, which may inherit all its methods.
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    return len(classes) == 1 and any(not _LIBRARY_BASE.search(ast.unparse(base)) for base in classes[0].bases)
